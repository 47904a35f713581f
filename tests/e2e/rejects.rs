use crate::support::sender::{event, send};
use crate::support::{files_in, wait_for};
use crate::{configure, failure, finished, running};

#[test]
fn a_chosen_part_is_retried_into_its_own_channel_or_discarded() {
    let second = "r.channels=c c2; c2.type=memory; k2.type=hdfs; k2.channel=c2; k2.hdfs.path=file:copy; k2.hdfs.fileType=DataStream";
    let mut collector = running("file", &format!("k.hdfs.path=file:out/%{{b}}/%Y; {second}"));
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
    wait_for("four rejects", || collector.metric("sink_rejected_events_total") == 4.0);
    for text in [collector.run("rejects"), failure(&collector, "status --check")] {
        assert!(
            ["4 event(s)", "2: header timestamp is \"...\"", "2: the path has a time escape", "retr"]
                .iter()
                .all(|words| text.contains(words)),
            "{text}"
        );
    }
    assert!(collector.run("rejects --where b=x").contains("sink k {b=x} one\n"));

    assert_eq!(failure(&collector, "rejects --retry"), "channel c: 0 stored, 4 came back\n");
    assert_eq!(
        collector.run("rejects --retry --reason escape --header timestamp=1"),
        "channel c: 2 stored, 0 came back\n"
    );
    assert!(failure(&collector, "rejects --discard").contains("--all"));
    assert_eq!(collector.run("rejects --discard --where timestamp=soon"), "channel c: 1 event(s) discarded\n");
    let left: serde_json::Value = serde_json::from_str(&collector.run("rejects --json")).unwrap();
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
