//! The `millpond` binary, with a home directory of its own.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Daemon, free_port, http, output, properties, wait_for};

pub struct Collector {
    daemon: Option<Daemon>,
    pub home: TempDir,
    pub port: u16,
    pub monitor: u16,
    pub program: PathBuf,
    pub variables: Vec<(&'static str, OsString)>,
    /// The hard limit on descriptors.
    pub descriptors: u32,
}

impl Collector {
    pub fn new() -> Self {
        // The library's own tests use only the servers, and have no binary.
        let built = option_env!("CARGO_BIN_EXE_millpond").unwrap_or_default();
        let program = std::env::var_os("MILLPOND").map_or(built.into(), PathBuf::from);
        Self {
            daemon: None,
            home: TempDir::new().unwrap(),
            port: free_port(),
            monitor: free_port(),
            program,
            variables: Vec::new(),
            descriptors: 4096,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn configure(&self, short: &str) {
        std::fs::write(self.path("flume.conf"), properties(short)).unwrap();
    }

    /// A command with the home, the working directory and the variables of this collector.
    pub fn prepare(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.home.path())
            .env("TZ", "UTC");
        command
            .env("MILLPOND_STATE_DIR", self.path("state"))
            .envs(self.variables.clone())
            .current_dir(self.home.path());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.prepare(&self.program);
        command.args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        output(&mut self.command(arguments))
    }

    /// Returns at once.
    pub fn spawn(&mut self, arguments: &str) {
        self.daemon = None;
        let mut command = self.prepare("sh".as_ref());
        command
            .args(["-c", &format!("ulimit -n {}; exec \"$0\" \"$@\"", self.descriptors)])
            .arg(&self.program)
            .args(arguments.split_whitespace());
        self.daemon = Some(Daemon::start(&mut command, &self.path("log")));
    }

    pub fn start(&mut self) {
        self.spawn(&format!("agent -n a1 -f flume.conf --monitor 127.0.0.1:{}", self.monitor));
        wait_for("the collector to listen", || {
            assert!(self.exited().is_none(), "the collector has exited");
            ["listening on", "from Kafka at", "reading the "].iter().any(|words| self.log().contains(words))
        });
    }

    pub fn stop(&mut self) {
        assert!(self.terminate().success());
    }

    /// The sum over all labels.
    pub fn metric(&self, name: &str) -> f64 {
        let text = http(self.monitor, "GET /prometheus", "").expect("the monitor answers").1;
        let samples = text.lines().filter(|line| {
            line.trim_start_matches("millpond_").strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{']))
        });
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn wait_until_delivered(&self) {
        wait_for("delivery", || self.metric("channel_undelivered_events") == 0.0);
    }

    pub fn drain(&mut self) {
        let mut drain = Daemon::start(&mut self.command("drain"), &self.path("drain.log"));
        let success = drain.wait().success();
        let rejects = super::files_in(self.home.path()).iter().any(|path| path.ends_with("rejects.jsonl"));
        assert!(success != rejects && drain.log().contains("holds rejected events") == rejects, "{}", drain.log());
        assert!(self.wait().success());
    }
}

impl std::ops::Deref for Collector {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        self.daemon.as_ref().unwrap()
    }
}

impl std::ops::DerefMut for Collector {
    fn deref_mut(&mut self) -> &mut Daemon {
        self.daemon.as_mut().unwrap()
    }
}
