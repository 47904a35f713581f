//! The way back for rejected events, and their way off the machine.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::Value;

use crate::support::collector::Collector;
use crate::support::mock_s3::MockS3;
use crate::support::sender::{event, send};
use crate::support::{files_in, wait_for};
use crate::{SCRIPT, SECOND_CHANNEL, configure, failure, finished, reconfigure, running, wait_for_fault, write};

fn reject_file(collector: &Collector) -> PathBuf {
    files_in(collector.home.path()).into_iter().find(|path| path.ends_with("rejects.jsonl")).unwrap()
}

fn wait_for_rejects(collector: &Collector, events: u32) {
    wait_for("the rejects", || collector.metric("sink_rejected_events_total") == f64::from(events));
}

#[test]
fn a_retry_passes_the_masking_script_and_the_selector_that_its_event_has_not_seen() {
    let settings = |max_past: u64| {
        format!(
            "{SECOND_CHANNEL} {SCRIPT} r.interceptors=t s; r.interceptors.t.type=event_time; r.interceptors.t.column=1
             r.interceptors.t.maxPast={max_past}"
        )
    };
    let mut collector = Collector::new();
    write(&collector, "s.rhai", r#"body = body.replace_all(`\d{16}`, "XXXX"); headers.b = "cards""#);
    configure(&collector, "file", &settings(60));
    collector.start();
    send(collector.port, &[event(&[], "2024-03-05T07:08:09Z\t4111111111111111")]);
    wait_for_rejects(&collector, 1);
    assert!(collector.run("rejects").contains("interceptors of source r"));

    reconfigure(&collector, "file", &settings(3_000_000_000));
    assert!(collector.run("rejects --retry").contains("0 rejected again"));
    collector.drain();
    assert_eq!(finished(&collector, "out/cards"), "2024-03-05T07:08:09Z\tXXXX\n");
    assert_eq!(finished(&collector, "copy"), "2024-03-05T07:08:09Z\tXXXX\n");
}

#[test]
fn each_line_of_a_mixed_file_goes_on_from_its_own_stage_also_at_another_collector() {
    let hashes = "body = `${body}#`;";
    let settings = format!("{SECOND_CHANNEL} {SCRIPT} k.hdfs.path=file:out/%Y");
    let mut first = Collector::new();
    write(&first, "s.rhai", &format!("if body == `of script` {{ reject(`no`) }} {hashes}"));
    configure(&first, "file", &settings);
    first.start();
    send(first.port, &[event(&[], "of script"), event(&[], "of sink")]);
    wait_for_rejects(&first, 2);
    first.drain();
    assert_eq!(finished(&first, "copy"), "of sink#\n");

    let mut second = Collector::new();
    write(&second, "s.rhai", hashes);
    configure(&second, "file", &settings);
    second.start();
    std::fs::copy(reject_file(&first), second.path("brought")).unwrap();
    assert!(second.run("rejects brought --retry --header timestamp=1").contains("0 rejected again"));
    assert!(!second.path("brought").exists(), "the same command cannot store them twice");
    second.drain();
    let mut stored: Vec<_> = finished(&second, "out").lines().map(str::to_owned).collect();
    stored.sort();
    assert_eq!(stored, ["of script#", "of sink#"]);
    assert_eq!(finished(&second, "copy"), "of script#\n");
}

#[test]
fn each_line_of_a_file_goes_to_the_channel_that_rejected_it_and_nothing_is_guessed() {
    let mut collector = running("file", SECOND_CHANNEL);
    let line = |more: &str, body: &str| format!(r#"{{{more}"headers":{{}},"body":"{body}"}}"#);
    let of_sink = |channel: &str| line(&format!(r#""stage":"sink","channel":"{channel}","#), channel);
    write(&collector, "mixed", &[of_sink("c"), of_sink("c2"), of_sink("gone"), line("", "old")].join("\n"));
    let said = failure(&collector, "rejects mixed --retry --skip-interceptors");
    assert!(said.contains("their channel gone does not run") && said.contains("Add `--stage interceptors`"), "{said}");
    failure(&collector, "rejects --retry");
    collector.run("rejects --discard --all");
    collector.drain();
    assert_eq!([finished(&collector, "out"), finished(&collector, "copy")], ["c\n", "c2\n"]);
}

#[test]
fn a_retry_into_parquet_succeeds_before_its_file_is_closed() {
    let parquet = "k.hdfs.fileType=Parquet; k.hdfs.rollInterval=3600; k.parquet.restColumn=none; k.parquet.schema=";
    let mut collector = running("file", &format!("{parquet}other string"));
    send(collector.port, &[event(&[], r#"{"id":7}"#)]);
    wait_for_rejects(&collector, 1);
    reconfigure(&collector, "file", &format!("{parquet}other string, id bigint"));
    assert_eq!(collector.run("rejects --retry"), "channel c: 0 stored, 0 rejected again, 1 safely on their way\n");
    collector.drain();
    assert_eq!(collector.run("cat out"), "{\"other\":null,\"id\":7}\n");
}

#[test]
fn rejects_go_to_their_path_for_their_owner_alone_and_are_retried_from_there() {
    let settings = "k.hdfs.path=file:out/%Y; c.rejects.path=file:bad/%Y%m%d; c.rejects.rollInterval=1";
    let mut collector = running("file", settings);
    send(collector.port, &[event(&[("b", "x")], "one"), event(&[("b", "y")], "two")]);
    let shipped = |collector: &Collector| {
        let mut files = files_in(&collector.path("bad"));
        files.retain(|path| path.extension().is_some_and(|ending| ending == "jsonl"));
        files
    };
    wait_for("the file of rejects", || collector.path("bad").exists() && shipped(&collector).len() == 1);
    assert_eq!(shipped(&collector)[0].metadata().unwrap().permissions().mode() & 0o777, 0o600);
    collector.run("status --check");
    assert!(collector.run("rejects").contains("2: the path has a time escape"));

    assert_eq!(
        collector.run("rejects --retry --where b=x --header timestamp=1"),
        "channel c: 1 stored, 0 rejected again\n"
    );
    collector.run("drain");
    assert_eq!(finished(&collector, "out"), "one\n");
    let left: Value = serde_json::from_str(&finished(&collector, "bad")).unwrap();
    assert_eq!([&left["body"], &left["stage"], &left["channel"]], ["two", "sink", "c"]);
    collector.wait();
}

#[test]
fn a_path_for_rejects_that_queries_would_read_is_refused() {
    let collector = Collector::new();
    configure(&collector, "file", "k.hdfs.path=file:out/%Y; c.rejects.path=file:out/%Y/bad");
    assert!(failure(&collector, "check -f flume.conf").contains("queries would read the rejects"));
    configure(&collector, "file", "k.hdfs.path=file:out/%Y; c.rejects.path=file:out/%Y/_bad");
    collector.run("check -f flume.conf");
}

#[test]
fn an_interceptors_old_reject_is_not_taken_for_a_sinks_and_a_renamed_file_is_named_by_the_drain() {
    let mut collector = running("file", "c.dataDirs=data");
    let line = r#"{"sink":"k","reason":"json: the body is no JSON object","headers":{},"body":"4111"}"#;
    write(&collector, "old", line);
    assert!(failure(&collector, "rejects old --retry --stage sink").contains("would store them unmasked"));
    std::fs::rename(reject_file(&collector), collector.path("data/millpond/rejects.old")).unwrap();
    assert!(collector.run("drain").contains("rejects.old is a renamed reject file"));
    collector.wait();
}

#[test]
fn rejects_go_to_a_bucket_and_are_retried_from_there() {
    let s3 = MockS3::up(&[]);
    let mut collector = s3.collector("fs.s3a.access.key=key fs.s3a.secret.key=secret");
    configure(
        &collector,
        "memory",
        "k.hdfs.path=file:out/%Y; c.rejects.path=s3a://lab/bad/%Y; c.rejects.rollInterval=1",
    );
    collector.start();
    send(collector.port, &[event(&[], "one")]);
    wait_for("the object", || s3.keys().iter().any(|key| key.ends_with(".jsonl")));
    assert_eq!(collector.run("rejects --retry --header timestamp=1"), "channel c: 1 stored, 0 rejected again\n");
    collector.drain();
    assert_eq!(finished(&collector, "out"), "one\n");
    assert_eq!(s3.keys(), [""; 0]);
}

#[test]
fn rejects_that_cannot_leave_wait_on_the_machine_and_say_why() {
    let settings = "k.hdfs.path=file:out/%Y; c.rejects.rollInterval=1; c.rejects.path=file:";
    let mut collector = running("file", &format!("{settings}flume.conf/bad"));
    send(collector.port, &[event(&[], "one")]);
    assert!(wait_for_fault(&collector, "REJECTS NOT SENT").contains("flume.conf/bad"));
    wait_for("the reject to be in reach", || collector.run("status").contains("REJECTS: 1 event(s)"));
    reconfigure(&collector, "file", &format!("{settings}bad"));
    collector.drain();
    assert_eq!(finished(&collector, "bad").lines().count(), 1);
}

#[test]
fn a_chosen_part_is_retried_into_its_own_channel_or_discarded() {
    let mut collector = running("file", &format!("{SECOND_CHANNEL} k.hdfs.path=file:out/%{{b}}/%Y"));
    let long = "long ".repeat(100_000);
    send(
        collector.port,
        &[
            event(&[("b", "x")], "one"),
            event(&[("b", "y")], &*long),
            event(&[("timestamp", "soon")], "three"),
            event(&[("timestamp", "later")], "four"),
        ],
    );
    wait_for_rejects(&collector, 4);
    for text in [collector.run("rejects"), failure(&collector, "status --check")] {
        assert!(
            ["4 event(s)", "2: header timestamp is \"...\"", "2: the path has a time escape", "retr"]
                .iter()
                .all(|words| text.contains(words)),
            "{text}"
        );
    }
    assert!(collector.run("rejects --where b=x").contains("sink k {b=x} one\n"));

    assert_eq!(failure(&collector, "rejects --retry"), "channel c: 0 stored, 4 rejected again\n");
    assert_eq!(
        collector.run("rejects --retry --reason escape --header timestamp=1"),
        "channel c: 2 stored, 0 rejected again\n"
    );
    assert!(failure(&collector, "rejects --discard").contains("--all"));
    assert_eq!(collector.run("rejects --discard --where timestamp=soon"), "channel c: 1 event(s) discarded\n");
    let left: Value = serde_json::from_str(&collector.run("rejects --json")).unwrap();
    assert_eq!((&left["events"], &left["reasons"][0]["samples"][0]["body"]), (&1.into(), &"four".into()));
    collector.run("rejects --discard --all");
    assert!(collector.run("status --check").lines().next().unwrap().ends_with("nothing needs a person"));
    collector.drain();
    assert_eq!(finished(&collector, "out"), format!("one\n{long}\n"));
    assert_eq!(finished(&collector, "copy"), format!("one\n{long}\nthree\nfour\n"));
}

#[test]
fn rejects_in_a_journal_that_was_left_are_shown_fail_the_drain_and_can_be_retried() {
    let mut collector = running("memory", "k.hdfs.path=file:out/%Y");
    send(collector.port, &[event(&[], "no time")]);
    collector.wait_until_delivered();
    collector.kill();
    configure(&collector, "file", "k.hdfs.path=file:out/%Y");
    collector.start();
    assert!(failure(&collector, "status --check").contains("NEEDS A PERSON (REJECTS)"));
    assert!(failure(&collector, "drain").contains("holds rejected events"));
    collector.wait();
    collector.start();
    assert!(collector.run("rejects --retry --header timestamp=1").contains("1 stored"));
    collector.drain();
    assert_eq!((&*finished(&collector, "out"), files_in(&collector.path("out")).len()), ("no time\n", 1));
}
