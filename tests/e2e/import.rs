//! `millpond import`. The second tier has it read what real Flume leaves.

use std::path::PathBuf;

use crate::support::collector::Collector;
use crate::support::flume_log::write_log;
use crate::support::sender::{event, send};
use crate::support::{files_in, wait_for};
use crate::{configure, failure, finished};

const KEYS: &str = "c.dataDirs=one, two; c.checkpointDir=check; c.capacity=100";

fn with_logs(events: u32) -> Collector {
    let collector = Collector::new();
    configure(&collector, "file", KEYS);
    write_log(&collector.path("two"), 1, (0..events / 2).map(|number| number.to_string()));
    write_log(&collector.path("one"), 2, (events / 2..events).map(|number| number.to_string()));
    collector
}

fn lines(events: u32) -> String {
    (0..events).map(|number| format!("{number}\n")).collect()
}

fn delivered(collector: &mut Collector) -> String {
    collector.start();
    collector.drain();
    finished(collector, "out")
}

fn journal_file(collector: &Collector, start: &str) -> Option<PathBuf> {
    files_in(&collector.path("one/millpond"))
        .into_iter()
        .find(|path| path.file_name().unwrap().to_str().unwrap().starts_with(start))
}

#[test]
fn check_status_and_drain_tell_of_a_backlog_that_is_not_imported() {
    let mut collector = with_logs(1000);
    let words = "Flume's logs hold 1000 event(s) that are not delivered";
    assert!(collector.run("check -f flume.conf").contains(words));
    collector.start();
    assert!(!collector.command("status --check").output().unwrap().status.success());
    wait_for("the count", || collector.run("status").contains(words));
    assert!(collector.run("status").contains("FLUME BACKLOG"));
    configure(&collector, "file", "c.dataDirs=elsewhere");
    collector.wait_for_log("the configuration is reloaded");
    assert!(failure(&collector, "drain").contains(words));
    collector.wait();
    configure(&collector, "file", KEYS);

    collector.run("import -f flume.conf --apply");
    assert!(!collector.run("check -f flume.conf").contains("Flume's logs"));
    assert_eq!(delivered(&mut collector), lines(1000));
}

#[test]
fn logs_without_events_are_no_fault_and_a_flume_that_stops_later_is_noticed() {
    let mut collector = with_logs(0);
    assert!(!collector.run("check -f flume.conf").contains("Flume's logs"));
    assert_eq!(delivered(&mut collector), "");

    let mut collector = with_logs(10);
    let flumes_lock = std::fs::File::create(collector.path("two/in_use.lock")).unwrap();
    assert!(collector.run("check -f flume.conf").contains("Flume runs on these dataDirs"));
    collector.start();
    collector.wait_for_log("Flume runs on these dataDirs");
    drop(flumes_lock);
    assert!(failure(&collector, "drain").contains("hold 10 event(s)"));
}

#[test]
fn it_plans_first_and_refuses_while_either_program_runs() {
    let mut collector = with_logs(500);
    let before = files_in(collector.home.path());
    let plan = collector.run("import -f flume.conf");
    assert!(
        plan.contains("500 event(s)") && plan.contains("--apply") && files_in(collector.home.path()) == before,
        "{plan}"
    );

    // Flume only keeps it open.
    let lock = std::fs::File::create(collector.path("two/in_use.lock")).unwrap();
    for command in ["import -f flume.conf", "import -f flume.conf --apply"] {
        assert!(failure(&collector, command).contains("Stop Flume first"));
    }
    drop(lock);
    collector.start();
    collector.wait_for_log("millpond import -f FILE");
    assert!(failure(&collector, "import -f flume.conf --apply").contains("a collector has its journal open"));
    collector.stop();

    assert!(collector.run("import -f flume.conf --apply").contains("500 event(s)"));
    assert!(collector.path("two/log-1.imported").exists() && !collector.path("two/log-1.meta").exists());
    assert!(collector.run("import -f flume.conf --apply").contains("nothing to import"));
    assert_eq!(delivered(&mut collector), lines(500));
    assert!(!collector.log().contains("millpond import"));
}

#[test]
fn a_killed_import_is_undone_and_keeps_what_the_journal_had() {
    let mut collector = with_logs(200_000);
    // Without a sink, the event stays in the journal.
    collector.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type=file; {KEYS}",
        collector.port
    ));
    collector.start();
    send(collector.port, &[event(&[], "earlier")]);
    collector.kill();
    configure(&collector, "file", KEYS);
    let bytes = |collector: &Collector| -> u64 {
        let segments = files_in(&collector.path("one/millpond"))
            .into_iter()
            .filter(|path| path.extension() == Some("segment".as_ref()));
        segments.filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    };
    collector.spawn("import -f flume.conf --apply");
    wait_for("some events in the journal", || bytes(&collector) > 100_000);
    collector.kill();
    assert!(journal_file(&collector, "import-from-1").is_some(), "the import has finished before the kill");
    assert!(collector.run("import -f flume.conf --apply").contains("200,000 event(s)"));
    assert!(delivered(&mut collector) == format!("earlier\n{}", lines(200_000)));
}

#[test]
fn an_import_that_stops_while_it_moves_files_aside_doubles_nothing() {
    let mut collector = with_logs(300);
    collector.run("import -f flume.conf --apply");
    // As a kill leaves it after the first of the two logs.
    std::fs::rename(collector.path("one/log-2.imported"), collector.path("one/log-2")).unwrap();
    let log = collector.path("one/log-2").metadata().unwrap();
    let origin = format!("log-1 0 0\nlog-2 {} {}", log.len(), std::os::unix::fs::MetadataExt::mtime(&log));
    std::fs::write(collector.path("one/millpond/imported"), origin).unwrap();
    assert!(collector.run("import -f flume.conf --apply").contains("Only Flume's files are left"));
    assert!(journal_file(&collector, "import").is_none() && !collector.path("one/log-2").exists());
    assert_eq!(delivered(&mut collector), lines(300));
}
