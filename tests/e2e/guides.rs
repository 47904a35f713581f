//! The guides of the manual that need no server. `tests/lab/guides.rs` has the others.

use crate::support::collector::Collector;
use crate::support::guide::Guide;
use crate::support::{output, repository, wait_for};

fn follow(name: &str) {
    Guide::open(name, Collector::new(), &[]).follow();
}

#[test]
fn first_table() {
    follow("first-table");
}

#[test]
fn senders() {
    follow("senders");
}

#[test]
fn complete_partitions() {
    follow("complete-partitions");
}

#[test]
fn small_files() {
    follow("small-files");
}

#[test]
fn schema_change() {
    follow("schema-change");
}

#[test]
fn interceptors() {
    follow("interceptors");
}

#[test]
fn on_call() {
    follow("on-call");
}

/// The reader has a collector of the last release, which is stopped.
#[test]
fn upgrade() {
    let reader = Collector::new();
    let fixture = repository("tests/fixtures/format-2/.");
    output(std::process::Command::new("cp").arg("-r").arg(fixture).arg(reader.home.path()));
    let file = format!("flume.conf -Dport={} -Ddelay=0", reader.port);
    let mut guide = Guide::open("upgrade", reader, &[["/etc/millpond/flume.conf", &file]]);
    guide.follow();
    // The fixture holds a torn file, so `cat` fails until the collector has recovered that file.
    wait_for("the backlog", || {
        let cat = guide.reader.command("cat out").output().unwrap();
        cat.status.success() && cat.stdout == b"parked\nfinished 1\nfinished 2\nsynced\n"
    });
}

#[test]
fn each_guide_has_a_test() {
    let tests = ["tests/e2e/guides.rs", "tests/lab/guides.rs"].map(|file| std::fs::read_to_string(repository(file)));
    let tests = tests.map(Result::unwrap).concat();
    for guide in crate::support::files_in(&repository("docs/guides")) {
        let name = guide.file_stem().unwrap().to_str().unwrap();
        // `tests/lab/package.rs` installs the package.
        assert!(name == "install" || tests.contains(&format!("(\"{name}\"")), "no test follows {guide:?}");
    }
}
