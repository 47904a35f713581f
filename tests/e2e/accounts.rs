//! Nothing is dropped unless the user said so, and `status` says where each event went.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::support::collector::Collector;
use crate::support::sender::{Sender, event, send};
use crate::support::{free_port, http, try_for, wait_for};
use crate::{SCRIPT, SECOND_CHANNEL, configure, failure, finished, reconfigure, running, wait_for_fault, write};

const BY_TABLE: &str = "r.selector.type=multiplexing; r.selector.header=table; r.selector.mapping.orders=c;";

#[track_caller]
fn wait_for_status(collector: &Collector, words: &str) {
    let is_shown = try_for(Duration::from_secs(60), || collector.run("status").contains(words));
    assert!(is_shown, "{words} is not in {}", collector.run("status"));
}

#[test]
fn status_adds_up_for_a_source_with_every_fate() {
    let mut collector = Collector::new();
    write(&collector, "s.rhai", "if body == `two` { emit(`more`, headers) } if body == `bad` { reject(`bad`) }");
    let settings = "r.interceptors=s noise; r.interceptors.noise.type=regex_filter; r.interceptors.noise.regex=noise
                    r.interceptors.noise.excludeEvents=true; r.selector.mapping.both=c c2";
    configure(&collector, "file", &format!("{SECOND_CHANNEL} {SCRIPT} {BY_TABLE} {settings}"));
    std::fs::create_dir(collector.path("out")).unwrap();
    write(&collector, "out/blocked", "");
    collector.start();
    let orders = [("table", "orders")];
    let events = [
        event(&orders, "two"),
        event(&orders, "bad"),
        event(&orders, "noise"),
        event(&[("table", "both")], "copied"),
        event(&[("table", "Orders")], "unmatched"),
        event(&[("table", "orders"), ("b", "blocked")], "parked"),
    ];
    send(collector.port, &events);
    wait_for_status(
        &collector,
        "6 accepted + 1 emitted by scripts + 1 copies for further channels = \
         4 stored + 1 waiting + 1 rejected + 1 kept as unmatched + 1 dropped by interceptor noise\n",
    );
    let settled = collector.metric("source_settled_events_total");
    assert_eq!(collector.metric("source_entered_events_total"), settled + collector.metric("source_waiting_events"));
}

#[test]
fn events_that_match_no_channel_are_kept_and_fail_no_drain() {
    let settings = format!("{BY_TABLE} c.rejects.path=file:bad; c.rejects.rollInterval=1;");
    let mut collector = running("file", &settings);
    assert!(collector.run("check -f flume.conf").contains("`a1.sources.r.selector.unmatched = drop`"));
    send(collector.port, &[event(&[("table", "Orders")], "kept")]);
    wait_for_fault(&collector, "UNMATCHED");
    assert!(collector.run("drain").contains("unmatched.jsonl"));
    collector.wait();
    assert!(!collector.path("bad").exists());

    configure(&collector, "file", &format!("{settings} r.selector.mapping.Orders=c"));
    collector.start();
    assert_eq!(collector.run("rejects --retry"), "channel c: 1 stored, 0 rejected again\n");
    collector.run("status --check");
    reconfigure(&collector, "file", &format!("{settings} r.selector.unmatched=drop"));
    send(collector.port, &[event(&[("table", "other")], "dropped")]);
    wait_for_status(&collector, "1 dropped by selector.unmatched");
    collector.run("status --check");
    collector.drain();
    assert_eq!(finished(&collector, "out"), "kept\n");
}

#[test]
fn past_their_limit_unmatched_events_are_dropped_and_counted_and_stop_no_intake() {
    let collector = running("file", &format!("{BY_TABLE} c.maxUnmatchedBytes=100000; c.maxJournalBytes=20000000"));
    for _ in 0..60 {
        send(collector.port, &vec![event(&[], vec![b'x'; 10_000]); 50]);
    }
    collector.wait_until_delivered();
    assert!(failure(&collector, "status --check").contains("so further ones are dropped"));
    assert!(collector.metric("channel_unmatched_file_bytes") < 1_000_000.0);
    assert!(collector.metric("source_dropped_events_total") > 2800.0);
    assert_eq!(collector.metric("source_settled_events_total"), 3000.0);
}

#[test]
fn a_sender_that_keeps_failing_is_named_with_its_cause_and_a_port_scan_is_not() {
    let causes = [
        ("r.ipFilter=true; r.ipFilterRules=deny:ip:*", "ipFilterRules"),
        ("r.compression-type=deflate", "compression-type"),
        ("r.maxFrameBytes=1024", "maxFrameBytes"),
    ];
    let collectors = causes.map(|(settings, _)| running("memory", settings));
    let scanned = running("memory", "");
    wait_for("the faults", || {
        for collector in &collectors {
            let answer = Sender::connect(collector.port).unwrap().send(&[event(&[], vec![b'x'; 5000])]);
            assert!(answer.is_err());
        }
        drop(TcpStream::connect(("127.0.0.1", scanned.port)).unwrap());
        let mut probe = TcpStream::connect(("127.0.0.1", scanned.port)).unwrap();
        probe.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let _ = probe.read_to_end(&mut Vec::new());
        collectors.iter().all(|collector| collector.metric("source_failing_senders") == 1.0)
    });
    for (collector, (_, cause)) in collectors.iter().zip(causes) {
        let page = wait_for_fault(collector, "FAILING SENDERS");
        let line = page.lines().find(|line| line.contains("calls of 127.0.0.1")).unwrap();
        assert!(line.contains(cause), "{line}");
    }
    scanned.run("status --check");
}

fn assert_shown_nowhere(collector: &Collector, secret: &str) {
    let metrics = http(collector.monitor, "GET /prometheus", "").unwrap().1;
    for text in [metrics, collector.run("status"), collector.run("status --json"), collector.log()] {
        assert!(!text.contains(secret), "{text}");
    }
}

#[test]
fn a_token_in_the_url_of_a_schema_is_shown_nowhere() {
    let url = format!("http://127.0.0.1:{}/schema?private_token=s3cret", free_port());
    let collector = running("memory", &format!("k.hdfs.fileType=Parquet; k.parquet.schemaURL={url}"));
    send(collector.port, &[event(&[], "{}")]);
    wait_for_fault(&collector, "PARKED");
    assert_shown_nowhere(&collector, "s3cret");
}

#[test]
fn a_password_in_the_output_of_a_command_is_shown_nowhere() {
    let settings = "k.hdfs.path=file:out/%Y%m%d; k.partition.command=sh hook; k.partition.delay=0; k.partition.quiet=1";
    let collector = running("memory", settings);
    write(
        &collector,
        "hook",
        "echo 'cannot open jdbc:hive2://h/d;user=u;password=s3cret with --password s3cret' >&2; exit 3",
    );
    send(collector.port, &[event(&[("timestamp", "1709622489123")], "x")]);
    assert!(wait_for_fault(&collector, "COMMAND FAILS").contains("cannot open jdbc:hive2"));
    assert_shown_nowhere(&collector, "s3cret");
}

#[test]
fn no_label_holds_text_from_a_body() {
    let settings = "k.hdfs.fileType=Parquet; k.parquet.schema=id bigint
                    r.interceptors=j; r.interceptors.j.type=json; r.interceptors.j.headers=b=user";
    let collector = running("memory", settings);
    std::fs::create_dir(collector.path("out")).unwrap();
    write(&collector, "out/bob@example.org", "");
    let bodies = [r#"{"id":1,"ann@example.org":2}"#, r#"{"id":2,"user":"bob@example.org"}"#];
    send(collector.port, &bodies.map(|body| event(&[], body)));
    wait_for_status(&collector, "ann@example.org");
    reconfigure(&collector, "memory", &format!("{settings}; k.hdfs.rollCount=1"));
    wait_for_fault(&collector, "PARKED");
    assert!(!http(collector.monitor, "GET /prometheus", "").unwrap().1.contains("example.org"));
}
