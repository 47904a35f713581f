//! The Debian package and the tarball that `docker/package` builds.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::sender::{event, send};
use crate::support::{Daemon, files_in, free_port, listens, output, repository, wait_for};

/// A view of this machine in which a package can be installed. What changes in it stays in a temporary directory.
struct Machine {
    /// This process holds the mount namespace.
    holder: Daemon,
    dir: TempDir,
}

impl Machine {
    fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "this test installs a package in a mount namespace, as root");
        let dir = TempDir::new().unwrap();
        let script = "for top in etc usr var; do
                mkdir $top $top.work && mount -t overlay overlay -o lowerdir=/$top,upperdir=$top,workdir=$top.work /$top
            done
            mount -t tmpfs tmpfs /run
            echo mounted
            exec sleep infinity";
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-ec", script]).current_dir(&dir);
        let mut holder = Daemon::start(&mut unshare, &dir.path().join("holder.log"));
        wait_for("the mounts", || {
            assert!(holder.exited().is_none(), "cannot mount: {}", holder.log());
            holder.log().contains("mounted")
        });
        Self { holder, dir }
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.args(["--mount", "--target", &self.holder.id().to_string(), "sh", "-ec", line]);
        command
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        output(&mut self.shell(line))
    }

    /// Runs the unit's command with the unit's user and variables, as systemd would.
    fn start_service(&self) -> Daemon {
        let unit = self.run("cat /lib/systemd/system/millpond.service");
        let values = |key: &str| Vec::from_iter(unit.lines().filter_map(|line| line.strip_prefix(key))).join(" ");
        let command = values("ExecStart=").replace("41414", &format!("127.0.0.1:{}", free_port()));
        self.run("install -d -o millpond -m 700 /run/millpond");
        let line = as_user(&values("User="), &format!("{} {command}", values("Environment=")));
        let service = Daemon::start(&mut self.shell(&line), &self.dir.path().join("service.log"));
        service.wait_for_log("listening on");
        service
    }
}

fn as_user(user: &str, command: &str) -> String {
    format!("exec setpriv --reuid {user} --regid {user} --init-groups --reset-env --pdeathsig keep env {command}")
}

fn ending_in(dir: &Path, end: &str) -> PathBuf {
    files_in(dir).into_iter().find(|file| file.to_str().unwrap().ends_with(end)).unwrap()
}

#[test]
#[ignore = "needs Java, debhelper, lintian and root: tests/second-tier"]
fn the_package_is_installed_upgraded_over_a_backlog_and_removed() {
    let out = TempDir::new().unwrap();
    let mut package = Command::new(repository("docker/package"));
    package.env("MILLPOND", Collector::new().program).env("OUT", out.path()).env("DPKG_DEB_COMPRESSOR_LEVEL", "1");
    output(package.env("DPKG_DEB_COMPRESSOR_TYPE", "gzip"));
    let deb = ending_in(out.path(), ".deb");
    output(Command::new("lintian").args(["--fail-on", "error,warning", "--allow-root"]).arg(&deb));
    output(Command::new("tar").arg("-xf").arg(ending_in(out.path(), ".tar.gz")).current_dir(&out));
    let unpacked = output(Command::new(ending_in(out.path(), "/bin/millpond")).arg("--version"));
    assert_eq!(unpacked, format!("millpond {}\n", env!("CARGO_PKG_VERSION")));

    let machine = Machine::new();
    // systemd does not run here. These stand-ins note what the package's scripts ask of it.
    machine.run(
        r#"mkdir -p /run/systemd/system
        for program in systemctl deb-systemd-invoke; do
            printf '#!/bin/sh\necho "$*" >>/run/asked\n' >/usr/bin/$program
        done"#,
    );
    let asked = || machine.run("touch /run/asked; grep millpond /run/asked | grep -E 'start|stop' || :; rm /run/asked");
    let install = format!("dpkg --force-confold --install {}", deb.display());
    machine.run(&install);
    assert_eq!(asked(), "");
    let contents = machine.run("dpkg --listfiles millpond");
    for file in ["man1/millpond.1.gz", "man1/millpond-status.1.gz", "completions/millpond", "docs/guides/on-call.md"] {
        assert!(contents.contains(file), "{file}");
    }
    let millpond = |arguments: &str| machine.run(&as_user("millpond", &format!("millpond {arguments}")));
    assert!(millpond("check -f /etc/millpond/flume.conf").contains("0 error(s), 0 warning(s)"));
    assert_eq!(machine.run("find /etc/systemd/system -name millpond.service"), "");

    // The directory is closed to the service's user, so all events wait in the journal.
    let hdfs = Hdfs::new(1, 1).up("");
    hdfs.web("PUT", "/events", "MKDIRS");
    let port = free_port();
    let init = format!("millpond init --from avro://127.0.0.1:{port} --to {}/events", hdfs.url());
    machine.run(&format!("{init} >/etc/millpond/flume.conf"));
    let mut service = machine.start_service();
    let lines: Vec<_> = (0..1000).map(|number| format!("line {number}")).collect();
    send(port, &Vec::from_iter(lines.iter().map(|line| event(&[], line.as_str()))));
    wait_for("the backlog", || millpond("status").contains("1,000 waiting"));

    // dpkg takes the steps of an upgrade also when the version stays the same.
    machine.run(&install);
    assert_eq!(asked(), "try-restart millpond.service\n");
    assert!(service.terminate().success() && !listens(port));
    hdfs.web("PUT", "/events", "SETOWNER&owner=millpond");
    let mut service = machine.start_service();
    millpond("drain");
    assert!(service.wait().success());
    assert_eq!(millpond(&format!("cat {}/events", hdfs.url())), lines.join("\n") + "\n");

    let data = || machine.run("find /var/lib/millpond -type f -exec sha256sum {} + | sort");
    let before = data();
    assert!(before.contains("ledger.a"));
    machine.run("dpkg --purge millpond; test ! -e /usr/bin/millpond; test ! -e /etc/millpond/flume.conf");
    assert_eq!(asked(), "stop millpond.service\n");
    assert_eq!(data(), before);
}
