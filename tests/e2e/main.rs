//! The binary as users run it, writing to the local disk. These need nothing but Rust.

mod accounts;
mod commands;
mod delivery;
mod guides;
mod import;
mod init;
mod interceptors;
mod isolation;
mod listeners;
mod logs;
mod machine;
mod merging;
mod operation;
mod parquet;
mod partitions;
mod reference;
mod rejects;
mod replies;
mod retention;
mod s3;
mod sending;
mod spool;
mod status;
#[path = "../support/mod.rs"]
mod support;
mod values;
mod wire;

use support::collector::Collector;
use support::{files_in, usual, wait_for};

/// The source runs the script `s.rhai`.
const SCRIPT: &str = "r.interceptors=s; r.interceptors.s.type=script; r.interceptors.s.file=s.rhai;";
/// The source feeds a second channel too, which writes under `copy`.
const SECOND_CHANNEL: &str = "r.channels=c c2; c2.type=memory; c2.capacity=100000; k2.type=hdfs; k2.channel=c2
                              k2.hdfs.path=file:copy; k2.hdfs.fileType=DataStream; k2.hdfs.rollCount=0; k2.hdfs.rollSize=0;";

/// It writes under `out/<header b>`.
fn running(channel: &str, settings: &str) -> Collector {
    let mut collector = Collector::new();
    configure(&collector, channel, settings);
    collector.start();
    collector
}

/// The source `r` is given by the settings, and its events go to one text file under `out`.
fn configure_source(collector: &Collector, settings: &str) {
    collector.configure(&format!(
        "r.channels=c; c.type=memory; c.capacity=1000000; c.minimumRequiredSpace=1; k.type=hdfs; k.channel=c; k.hdfs.path=file:out
         k.hdfs.fileType=DataStream; k.hdfs.rollCount=0; k.hdfs.rollSize=0; k.hdfs.rollInterval=0; {settings}"
    ));
}

#[track_caller]
fn wait_for_accepted(collector: &Collector, events: usize) {
    wait_for("the events", || collector.metric("source_accepted_events_total") >= events as f64);
}

fn configure(collector: &Collector, channel: &str, settings: &str) {
    collector.configure(&(usual(collector.port, channel, "file:out/%{b}") + "c.minimumRequiredSpace=1;" + settings));
}

fn write(collector: &Collector, name: &str, text: &str) {
    std::fs::write(collector.path(name), text).unwrap();
}

/// Returns once the collector runs with the new settings.
fn reconfigure(collector: &Collector, channel: &str, settings: &str) {
    let reloads = collector.metric("config_reloads_total");
    configure(collector, channel, settings);
    collector.signal(rustix::process::Signal::HUP);
    wait_for("the reload", || collector.metric("config_reloads_total") > reloads);
}

/// Returns the whole page.
#[track_caller]
fn wait_for_fault(collector: &Collector, kind: &str) -> String {
    wait_for(kind, || collector.run("status").lines().next().unwrap().contains(kind));
    failure(collector, "status --check")
}

/// The text of all files below a directory, none of which may be in use.
#[track_caller]
fn finished(collector: &Collector, dir: &str) -> String {
    let read = |path: &std::path::PathBuf| {
        assert!(path.extension().is_none_or(|extension| extension != "tmp"), "{path:?} is in use");
        std::fs::read_to_string(path).unwrap()
    };
    files_in(&collector.path(dir)).iter().map(read).collect()
}

/// The output of a command that must fail.
#[track_caller]
fn failure(collector: &Collector, arguments: &str) -> String {
    let output = collector.command(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}
