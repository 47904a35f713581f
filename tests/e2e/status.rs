use std::io::Write;
use std::net::TcpStream;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::collector::Collector;
use crate::support::sender::{event, frame, send};
use crate::support::{Daemon, free_port, output, wait_for};
use crate::{configure, failure, finished, running, wait_for_fault};

#[test]
fn a_journal_whose_channel_is_gone_is_shown_and_fails_the_drain() {
    let mut collector = running("memory", "k.hdfs.path=file:flume.conf/x");
    send(collector.port, &[event(&[], "kept")]);
    wait_for_fault(&collector, "NEEDS A PERSON (PARKED)");
    collector.kill();
    collector.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c2; c2.type=memory; k.type=null; k.channel=c2",
        collector.port
    ));
    collector.start();
    assert!(wait_for_fault(&collector, "NO SINK").contains("Configure a sink for a channel named c\n"));
    assert!(failure(&collector, "drain").contains("Give channel c one"));
    collector.wait();
    configure(&collector, "file", "");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "kept\n");
}

#[test]
fn a_paused_sink_needs_a_person_although_senders_are_served() {
    let collector = running("memory", &format!("k.hdfs.path=hdfs://127.0.0.1:{}/t", free_port()));
    send(collector.port, &[event(&[], "kept")]);
    assert!(wait_for_fault(&collector, "NEEDS A PERSON (PAUSED)").contains("Check that the NameNode runs"));
}

#[test]
fn collectors_that_share_a_file_and_a_state_directory_keep_their_journals_apart() {
    let mut collector = Collector::new();
    collector.configure("r.type=avro; r.bind=127.0.0.1; r.port=${sys:port}; r.channels=c; c.type=memory");
    for port in [collector.port, collector.monitor] {
        collector.spawn(&format!("agent -f flume.conf -Dport={port}"));
        collector.wait_for_log("listening on");
        send(port, &[event(&[], "x")]);
        assert_eq!(collector.run("status").matches("\nchannel ").count(), 1);
        collector.stop();
    }
}

#[test]
fn a_failing_command_and_a_refused_file_are_shown_with_their_cause() {
    let settings = "k.hdfs.path=file:out/%Y%m%d; k.partition.command=sh hook; k.partition.delay=0; k.partition.quiet=1";
    let collector = running("memory", settings);
    std::fs::write(collector.path("hook"), "echo no table >&2; exit 3").unwrap();
    send(collector.port, &[event(&[("timestamp", "1709622489123")], "x")]);
    assert!(wait_for_fault(&collector, "COMMAND FAILS").contains("out/20240305: exit status: 3: no table"));
    std::fs::write(collector.path("hook"), "").unwrap();
    wait_for("the fault to end", || collector.metric("faults") == 0.0);
    configure(&collector, "memory", &format!("{settings}; k.hdfs.rollSize=big"));
    let page = wait_for_fault(&collector, "REFUSED");
    assert!(
        page.contains("the first at flume.conf:") && page.contains("big") && page.contains("check -f flume.conf"),
        "{page}"
    );
}

#[test]
fn counters_last_through_a_reload_which_names_its_changes() {
    let collector = running("memory", "");
    send(collector.port, &[event(&[], "x")]);
    collector.wait_until_delivered();
    configure(&collector, "memory", "k.hdfs.rollCount=9; r.maxConnections=5");
    collector.wait_for_log("source r is changed, sink k is changed");
    assert_eq!(
        ["source_accepted_events_total", "sink_stored_events_total"].map(|name| collector.metric(name)),
        [1.0; 2]
    );
}

#[test]
fn status_answers_when_every_descriptor_is_in_use() {
    let collector = running("memory", "");
    let limit = collector.metric("process_open_fds") as u64 + 5;
    prlimit(
        Pid::from_raw(collector.id() as i32),
        Resource::Nofile,
        Rlimit { current: Some(limit), maximum: Some(limit) },
    )
    .unwrap();
    let _senders: Vec<_> = (0..50).map(|_| TcpStream::connect(("127.0.0.1", collector.port)).unwrap()).collect();
    collector.wait_for_log("cannot accept a connection");
    (0..3).for_each(|_| drop(wait_for_fault(&collector, "NO DESCRIPTORS")));
}

#[test]
fn a_slow_sender_is_named() {
    let collector = running("memory", "");
    let mut slow = TcpStream::connect(("127.0.0.1", collector.port)).unwrap();
    slow.write_all(&frame(true, &[event(&[], vec![0; 50_000])])[..40_000]).unwrap();
    assert!(
        wait_for_fault(&collector, "SLOW SENDERS").contains(&format!("a batch from {}", slow.local_addr().unwrap()))
    );
}

#[test]
fn tail_chooses_by_sink_and_header() {
    let collector =
        running("memory", "r.channels=c c2; c2.type=memory; c2.capacity=100000; k2.type=null; k2.channel=c2");
    assert!(failure(&collector, "tail --sink k3").contains("There are: "));
    let mut tail =
        Daemon::start(&mut collector.command("tail --sink k2 --where b=rare --count 2"), &collector.path("tail"));
    let mut events = vec![event(&[("b", "common")], "hay"); 500];
    events.push(event(&[("b", "rare")], "needle"));
    wait_for("two samples", || {
        send(collector.port, &events);
        tail.exited().is_some()
    });
    assert_eq!(tail.log(), "k2 discarded {b=rare} needle\n".repeat(2));
}

#[test]
fn a_journal_may_be_moved_and_is_shown_if_it_is_copied_or_missing() {
    for (command, fault) in
        [("mv old new", None), ("cp -a old new", Some("is a copy of it")), ("mv old away", Some("it is not there"))]
    {
        let mut collector = running("file", "c.dataDirs=old; k.hdfs.path=file:flume.conf/x");
        send(collector.port, &[event(&[], "once")]);
        collector.kill();
        let shell =
            |line: &str| output(std::process::Command::new("sh").args(["-c", line]).current_dir(collector.path("")));
        shell(command);
        configure(&collector, "file", "c.dataDirs=new");
        collector.start();
        if let Some(words) = fault {
            assert!(
                wait_for_fault(&collector, "JOURNAL").contains(words) && failure(&collector, "drain").contains(words)
            );
            collector.wait();
            let _ = std::fs::remove_dir_all(collector.path("old"));
            let _ = std::fs::rename(collector.path("away"), collector.path("old"));
            collector.start();
        }
        collector.drain();
        assert_eq!(finished(&collector, "out"), "once\n", "{command}");
    }
}

#[test]
fn the_manual_lists_each_metric_with_its_help_text() {
    let mut collector = Collector::new();
    let path = format!("file://{}/%Y%m%d", collector.path("out").display());
    collector.configure(&crate::support::usual(collector.port, "file", &path));
    collector.start();
    let (_, text) = crate::support::http(collector.monitor, "GET /prometheus", "").unwrap();
    let manual = std::fs::read_to_string(crate::support::repository("docs/reference/metrics.md")).unwrap();
    let served: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("# HELP millpond_")?.split_once(' ')).collect();
    assert!(served.len() > 50);
    for (name, help) in served {
        let is_its_row = |row: &str| row.starts_with(&format!("| `millpond_{name}`")) && row.contains(help);
        assert!(manual.lines().any(is_its_row), "docs/reference/metrics.md lacks millpond_{name}: {help}");
    }
}

#[test]
fn an_in_use_file_that_someone_else_has_deleted_needs_a_person() {
    let mut collector = running("file", "");
    // The second file cannot be created before the ledger is saved with the first one's safe length.
    for bucket in ["first", "second"] {
        send(collector.port, &[event(&[("b", bucket)], "delivered")]);
        collector.wait_until_delivered();
    }
    collector.kill();
    std::fs::remove_file(&crate::support::files_in(&collector.path("out/first"))[0]).unwrap();
    collector.start();
    assert!(wait_for_fault(&collector, "TAKEN AWAY").contains("with 1 events, was moved or deleted"));
}
