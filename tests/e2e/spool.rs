//! The `spooldir` source.

use std::fs;
use std::time::{Duration, SystemTime};

use crate::support::collector::Collector;
use crate::support::{append, files_in, numbered_lines, wait_for};
use crate::{configure_source, finished, wait_for_accepted, wait_for_fault};

fn spooling(settings: &str) -> Collector {
    let collector = Collector::new();
    fs::create_dir(collector.path("spool")).unwrap();
    configure_source(&collector, &format!("r.type=spooldir; r.spoolDir=spool; r.pollDelay=20; {settings}"));
    collector
}

/// Moves a finished file into the directory.
fn drop_in(collector: &Collector, name: &str, content: impl AsRef<[u8]>) {
    let draft = collector.path("draft");
    fs::write(&draft, content).unwrap();
    fs::File::open(&draft).unwrap().set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    fs::rename(draft, collector.path("spool").join(name)).unwrap();
}

fn names(collector: &Collector) -> Vec<String> {
    let files = files_in(&collector.path("spool"));
    files.iter().map(|path| path.strip_prefix(collector.path("spool")).unwrap().display().to_string()).collect()
}

#[test]
fn a_bad_file_is_named_and_gives_nothing_until_it_is_corrected() {
    let mut collector = spooling("");
    drop_in(&collector, "a", [numbered_lines(1..100_000).as_bytes(), b"caf\xe9\n"].concat());
    drop_in(&collector, "b", "0\n");
    collector.start();
    assert!(wait_for_fault(&collector, "FILE SET ASIDE").contains("spool/a is not UTF-8 in the line at byte 588888"));
    wait_for("the good file", || names(&collector) == ["a", "b.COMPLETED"]);
    drop_in(&collector, "a", numbered_lines(1..100_000));
    wait_for("the corrected file", || collector.path("spool/a.COMPLETED").exists());
    drop_in(&collector, "b", "100000");
    wait_for("the name that is used again", || names(&collector) == ["a.COMPLETED", "b.1.COMPLETED", "b.COMPLETED"]);
    wait_for("the fault to end", || collector.run("status").contains("nothing needs a person"));

    append(&collector.path("spool/b.1.COMPLETED"), "too late\n");
    assert!(wait_for_fault(&collector, "LINES LOST").contains("spool/b has grown after it was completed"));
    collector.drain();
    assert!(finished(&collector, "out") == numbered_lines(0..100_001));
}

#[test]
fn kills_repeat_no_line_of_a_spool_file() {
    for policy in ["r.deletePolicy=immediate", "r.trackingPolicy=tracker_dir"] {
        let mut collector = spooling(&format!("{policy}; c.capacity=20000"));
        for file in 0..6 {
            drop_in(&collector, &file.to_string(), numbered_lines(file * 50_000..(file + 1) * 50_000));
        }
        let is_done = |collector: &Collector| {
            !collector.path("spool/5").exists() || collector.path("spool/.flumespool/5.COMPLETED").exists()
        };
        for _ in 0..4 {
            collector.start();
            wait_for("some lines", || collector.metric("source_accepted_events_total") > 0.0 || is_done(&collector));
            collector.kill();
        }
        collector.start();
        wait_for("the last file", || is_done(&collector));
        collector.drain();
        assert!(finished(&collector, "out") == numbered_lines(0..300_000), "{policy}");
    }
}

#[test]
fn a_file_that_changes_after_its_first_lines_is_set_aside_for_good() {
    let mut collector = spooling("c.capacity=10; k.channel=c2; c2.type=memory");
    drop_in(&collector, "a", numbered_lines(0..100_000));
    collector.start();
    wait_for_accepted(&collector, 1);
    collector.kill();
    append(&collector.path("spool/a"), "more\n");
    configure_source(&collector, "r.type=spooldir; r.spoolDir=spool");
    collector.start();
    assert!(
        wait_for_fault(&collector, "FILE SET ASIDE")
            .contains("spool/a has changed after its first 131072 bytes were taken")
    );
    drop_in(&collector, "b", "");
    wait_for("the other file", || collector.path("spool/b.COMPLETED").exists());
}
