use std::time::Duration;

use crate::support::collector::Collector;
use crate::support::sender::{Load, Sender, assert_exact, event, numbered, send};
use crate::support::{files_in, output, repository, wait_for};
use crate::{configure, failure, finished, running};

#[test]
fn kills_under_load_end_exact() {
    for channel in ["memory", "file"] {
        let mut collector = running(channel, "k.hdfs.rollCount=700");
        let load = Load::start(collector.port, 3, 0, Duration::from_millis(1));
        for events in [100, 3000, 500, 9000, 100] {
            load.wait_for_more(events);
            collector.kill();
            collector.start();
        }
        let tally = load.finish();
        collector.drain();
        assert_exact(&[tally], finished(&collector, "out").lines());
    }
}

#[test]
fn a_file_is_finished_the_moment_it_is_full() {
    let collector = running("memory", "k.hdfs.rollCount=2; k.hdfs.rollInterval=0");
    send(collector.port, &["a", "b", "c", "d"].map(|body| event(&[], body)));
    let names = || {
        files_in(&collector.path("out"))
            .iter()
            .filter_map(|path| path.extension()?.to_str()?.parse().ok())
            .collect::<Vec<u64>>()
    };
    wait_for("two finished files", || names().len() == 2);
    assert_eq!((names()[0] + 1, finished(&collector, "out")), (names()[1], "a\nb\nc\nd\n".to_owned()));
}

#[test]
fn bad_events_are_rejected_alone_and_can_be_sent_again() {
    let backtracker = r"r.interceptors=i; r.interceptors.i.type=regex_filter; r.interceptors.i.excludeEvents=true; r.interceptors.i.regex=^(x|x?)+\\1(?=y)";
    let mut collector =
        running("memory", &format!("k.hdfs.path=file:out/%{{b}}/%Y; r.maxInterceptorMillis=200000; {backtracker}"));
    let long = "n".repeat(300);
    let at = ("timestamp", "1709622489123");
    let bad =
        [vec![], vec![("timestamp", "soon")], vec![at, ("b", "../up")], vec![at, ("b", "a:b")], vec![at, ("b", &long)]];
    let mut events: Vec<_> = bad.iter().map(|headers| event(headers, b"bad \xff")).collect();
    events.extend([event(&[at], "x".repeat(60)), event(&[at], "good")]);
    send(collector.port, &events);
    wait_for("six rejects", || collector.metric("sink_rejected_events_total") == 6.0);
    let rejects = files_in(&collector.path("state")).into_iter().find(|path| path.ends_with("rejects.jsonl")).unwrap();
    let text = std::fs::read_to_string(&rejects).unwrap();
    assert!(
        ["no header timestamp", "soon", "leads out", "colon", "255 bytes", "gave up"]
            .iter()
            .all(|reason| text.contains(reason)),
        "{text}"
    );
    crate::reconfigure(&collector, "memory", "k.hdfs.path=file:out/%{b}/%Y");
    collector.run(&format!(
        "send -p {} --rejects {} --header b=again --header timestamp=1",
        collector.port,
        rejects.display()
    ));
    collector.drain();
    assert_eq!(finished(&collector, "out/2024"), "good\n");
    let stored = std::fs::read(&files_in(&collector.path("out/again/1970"))[0]).unwrap();
    let mut lines = Vec::from_iter(stored.split_inclusive(|byte| *byte == b'\n'));
    lines.sort();
    assert_eq!(lines.concat(), [b"bad \xff\n".repeat(5), b"x".repeat(60), b"\n".to_vec()].concat());
}

#[test]
fn rejects_are_kept_beside_a_discarding_channel_and_a_local_path_has_a_limit() {
    let discarding = "r.channels=c2 c; c2.type=memory; k2.type=null; k2.channel=c2";
    let interceptor =
        "r.interceptors=i; I.type=event_time; I.header=at; I.onFailure=reject".replace("I.", "r.interceptors.i.");
    let collector = running("memory", &format!("{discarding}; {interceptor}"));
    let now = crate::support::now_ms().to_string();
    let deep = format!("{}/", "d".repeat(200)).repeat(25);
    send(collector.port, &[event(&[], "no time"), event(&[("at", &now), ("b", &deep)], "too deep")]);
    wait_for("two rejects", || collector.metric("sink_rejected_events_total") == 2.0);
}

#[test]
fn a_full_channel_refuses_whole_batches_and_the_next_start_delivers() {
    let mut collector = Collector::new();
    collector.configure(&format!("r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type=memory; c.capacity=3; c.transactionCapacity=2; c.keep-alive=1", collector.port));
    collector.start();
    let mut sender = Sender::connect(collector.port).unwrap();
    assert!(sender.send(&vec![event(&[], "kept"); 5]).unwrap() && !sender.send(&[event(&[], "refused")]).unwrap());
    collector.wait_for_log("a batch is refused");
    assert!(
        collector
            .log()
            .lines()
            .any(|line| ["capacity = 3", "raise capacity", "peer=127.0.0.1"].iter().all(|words| line.contains(words)))
    );
    let (status, why) = crate::support::http(collector.monitor, "GET /readyz", "").unwrap();
    assert!(
        status == 503
            && why.contains("channel c is full")
            && collector.run("status").contains("backlog 5 of 3, the oldest")
    );
    collector.stop();

    collector.port = std::mem::replace(&mut collector.monitor, collector.port);
    // With another first port, the channel has another journal.
    configure(&collector, "memory", "");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "kept\n".repeat(5));
}

#[test]
fn a_full_journal_gives_its_space_back_without_another_batch() {
    let collector = running("file", "c.maxJournalBytes=1048576");
    send(collector.port, &[event(&[], vec![b'x'; 2 << 20])]);
    wait_for("the segment to be deleted and closed", || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", collector.id())).unwrap();
        let open = open.filter_map(|link| link.ok()?.path().read_link().ok());
        !open.chain(files_in(&collector.path("state"))).any(|path| path.to_string_lossy().contains(".segment"))
    });
    send(collector.port, &[event(&[], "again")]);
}

#[test]
fn damage_to_the_journal_is_named_and_the_rest_is_delivered() {
    let mut collector = Collector::new();
    collector.configure(&format!(
        "r.type=avro; r.bind=127.0.0.1; r.port={}; r.channels=c; c.type=file; c.minimumRequiredSpace=1",
        collector.port
    ));
    collector.start();
    ["before", "damaged", "after"].into_iter().for_each(|body| send(collector.port, &[event(&[], body)]));
    collector.stop();
    let find =
        |ending| files_in(collector.home.path()).into_iter().find(|path| path.to_string_lossy().ends_with(ending));
    let segment = find(".segment").unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    let body = memchr::memmem::find(&bytes, b"damaged").unwrap();
    bytes[body] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    std::fs::write(find("ledger.a").unwrap(), "garbage").unwrap();

    configure(&collector, "file", "");
    collector.start();
    collector.drain();
    assert_eq!(finished(&collector, "out"), "before\nafter\n");
    let log = collector.log();
    let kept = segment.with_extension("damaged");
    let says = |words: &[&str]| log.lines().any(|line| words.iter().all(|words| line.contains(words)));
    assert!(says(&["ledger.a", "Nothing is affected"]), "{log}");
    assert!(says(&["its events are lost", "events=1", kept.to_str().unwrap()]) && kept.exists(), "{log}");
}

#[test]
fn a_parked_directory_is_written_in_order_once_it_is_repaired() {
    let mut collector = running("file", "");
    std::fs::create_dir(collector.path("out")).unwrap();
    std::fs::write(collector.path("out/0"), "").unwrap();
    let batch = |start: u64| (start..start + 10).map(|number| numbered(number, 2)).collect::<Vec<_>>();
    send(collector.port, &batch(0));
    wait_for("the others", || {
        collector.metric("sink_stored_events_total") == 5.0 && collector.metric("sink_parked_directory_events") == 5.0
    });
    std::fs::remove_file(collector.path("out/0")).unwrap();
    send(collector.port, &batch(10));
    collector.drain();
    assert!(
        finished(&collector, "out/0")
            .lines()
            .map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap())
            .eq((0..20).step_by(2))
    );
}

#[test]
fn a_standby_sink_takes_over_only_while_the_first_is_paused() {
    let first = format!("k.hdfs.path=hdfs://127.0.0.1:{}/x", crate::support::free_port());
    let group = "g.sinks=k k2; g.processor.type=failover; g.processor.priority.k=9; g.processor.priority.k2=1";
    let collector = running("memory", &format!("{first}; {group}; k2.type=logger; k2.channel=c"));
    send(collector.port, &[event(&[("a", "1")], "hi")]);
    collector.wait_for_log("Event: { headers:{a=1} body: 68 69");
    assert!(collector.log().contains("Check that the NameNode runs"));
}

#[test]
fn a_journal_serves_one_collector_and_needs_a_writable_place() {
    let collector = running("memory", "");
    assert!(failure(&collector, "agent -f flume.conf").contains("another Millpond uses it"));
    assert!(failure(&collector, "agent -f flume.conf --state-dir flume.conf").contains("--state-dir"));
}

#[test]
fn event_time_applies_the_operators_choice_and_rejects_a_distant_time() {
    for (choice, stored) in [("receipt", 2.0), ("reject", 1.0)] {
        let interceptor = format!(
            "r.interceptors=i; I.type=event_time; I.jsonField=meta.at; I.maxPast=3000000000; I.onFailure={choice}"
        )
        .replace("I.", "r.interceptors.i.");
        let mut collector = running("memory", &format!("k.hdfs.path=file:out/%Y%m%d; {interceptor}"));
        send(
            collector.port,
            &[r#"{"meta":{"at":"2024-03-04T23:59:58Z"}}"#, r#"{"meta":{"at":"2999-01-01T00:00:00Z"}}"#, "{"]
                .map(|body| event(&[("timestamp", "1")], body)),
        );
        collector.wait_until_delivered();
        assert_eq!(
            ["sink_stored_events_total", "source_distant_times_total", "source_unreadable_times_total"]
                .map(|name| collector.metric(name)),
            [stored, 1.0, 1.0]
        );
        collector.stop();
        assert!(finished(&collector, "out/20240304").contains("23:59:58") && !collector.path("out/19700101").exists());
    }
}

#[test]
fn the_command_gets_directory_and_period_as_text_and_is_retried_across_a_restart() {
    let settings = "k.hdfs.path=file:out/%{b}/%Y%m%d; k.partition.marker=_SUCCESS; k.partition.command=sh hook; k.partition.delay=0; k.partition.quiet=1";
    let mut collector = running("memory", "");
    collector.stop();
    configure(&collector, "memory", settings);
    std::fs::write(collector.path("hook"), "echo not yet >&2; exit 3").unwrap();
    collector.start();
    send(collector.port, &[event(&[("b", "$(a b)"), ("timestamp", "1709622489123")], "x")]);
    collector.wait_for_log("exit status: 3: not yet");
    assert!(collector.path("out/$(a b)/20240305/_SUCCESS").exists());
    collector.stop();
    std::fs::write(collector.path("hook"), "printf '%s\\n' \"$@\" >ran").unwrap();
    collector.start();
    collector.wait_for_log("partition.command succeeded");
    let expected =
        format!("{}\n2024-03-05T00:00:00Z\n2024-03-06T00:00:00Z\n", collector.path("out/$(a b)/20240305").display());
    assert_eq!(std::fs::read_to_string(collector.path("ran")).unwrap(), expected);
    assert!(
        collector
            .run("partitions -f flume.conf --last 2")
            .lines()
            .rev()
            .map(|line| line.split_whitespace().nth(3).unwrap().trim_end_matches(':'))
            .take(2)
            .eq(["open", "unmarked"])
    );
}

fn started_on_fixture(name: &str, flags: &str) -> Collector {
    let mut collector = Collector::new();
    let fixture = repository(&format!("tests/fixtures/{name}/."));
    output(std::process::Command::new("cp").arg("-r").arg(fixture).arg(collector.home.path()));
    collector.spawn(format!("agent -f flume.conf -Dport={} {flags}", collector.port).trim_end());
    collector.wait_for_log("listening on");
    collector
}

/// `tests/fixtures/format-1/README.md` says what the fixture holds.
#[test]
fn what_format_1_stored_opens_whole() {
    let mut collector = started_on_fixture("format-1", "");
    assert!(collector.log().contains("backlog=2") && collector.run("status").contains("watermark 20"));
    collector.run(&format!("send -p {} --rejects data/millpond/rejects.jsonl --header b=again", collector.port));
    wait_for("the other collector to be seen", || {
        collector.run("status").contains("a marker waits for collector-2:4141")
    });
    collector.drain();
    let mut lines: Vec<_> = collector.run("cat out").lines().map(str::to_owned).collect();
    lines.sort();
    assert_eq!(lines, ["parked 1", "parked 2", "rejected", "synced"]);
    assert!(files_in(&collector.path("out")).iter().all(|path| !path.to_string_lossy().ends_with(".tmp")));
}

/// `tests/fixtures/format-2/README.md` says what the fixture holds.
#[test]
fn what_format_2_stored_opens_whole() {
    let mut collector = started_on_fixture("format-2", "-Ddelay=0");
    wait_for("the sender to be awaited", || collector.run("status").contains("a marker waits for sender web1"));
    let retry = "rejects --retry --header b=web --header timestamp=1709622489999";
    assert!(crate::failure(&collector, retry).contains("Add `--stage interceptors` if"));
    collector.run(&format!("{retry} --stage sink"));
    send(
        collector.port,
        &[event(&[("b", "now"), ("host", "web1"), ("timestamp", &crate::support::now_ms().to_string())], "now")],
    );
    wait_for("the markers", || {
        ["web", "blocked"].iter().all(|b| collector.path(&format!("out/{b}/20240305/_SUCCESS")).exists())
    });
    collector.drain();
    assert_eq!(collector.run("cat out"), "parked\nnow\nfinished 1\nfinished 2\nsynced\nrejected\n");
    assert!(collector.run("verify --deep out/web").contains(": 4 events\n"));
    assert!(
        std::fs::read_to_string(collector.path("out/web/20240305/_manifest.json")).unwrap().contains("\"web1\": 3")
    );
    assert_eq!(std::fs::read_dir(collector.path("state/collectors")).unwrap().count(), 1);
}

/// `tests/fixtures/format-3/README.md` says what the fixture holds.
#[test]
fn what_format_3_stored_opens_whole() {
    let mut collector = started_on_fixture("format-3", "-n a1 -Ddelay=0 -Dtype=bigint");
    let mut sender = collector.command(&format!("agent -n sender -f flume.conf -Dport={}", collector.port));
    let mut sender = crate::support::Daemon::start(&mut sender, &collector.path("sender.log"));
    sender.wait_for_log("backlog=1");
    sender.wait_for_log("listening on");
    collector.run("rejects -n a1 --retry --header b=web --header timestamp=1709622489999");
    collector.run("drain -n sender");
    assert!(sender.wait().success());
    wait_for("the markers", || {
        ["web", "blocked"].iter().all(|b| collector.path(&format!("out/{b}/20240305/_SUCCESS")).exists())
    });
    let configuration = std::fs::read_to_string(collector.path("flume.conf")).unwrap();
    std::fs::write(collector.path("flume.conf"), configuration.replace("${sys:type}", "string")).unwrap();
    collector.wait_for_log("the configuration is reloaded");
    send(collector.port, &[event(&[("b", "rows")], r#"{"id":4}"#)]);
    crate::wait_for_fault(&collector, "UNSAFE SCHEMA CHANGE");
    collector.drain();

    let mut lines: Vec<_> = collector.run("cat out").lines().map(str::to_owned).collect();
    lines.sort();
    assert_eq!(lines, ["finished 1", "finished 2", "in doubt", "parked", "rejected", "synced", "unmatched"]);
    let ids: Vec<_> = collector.run("cat rows").lines().map(|row| row[..7].to_owned()).collect();
    assert_eq!(ids, [r#"{"id":1"#, r#"{"id":2"#, r#"{"id":3"#, r#"{"id":4"#]);
    let manifest = std::fs::read_to_string(collector.path("out/web/20240305/_manifest.json")).unwrap();
    assert!(manifest.contains("\"uncounted_files\": 0"), "{manifest}");
}

#[test]
fn a_command_that_takes_too_long_is_killed_with_its_children() {
    let mut collector = Collector::new();
    std::fs::write(collector.path("hook"), "sleep 600 & echo $! >>children; wait").unwrap();
    let settings = "k.hdfs.path=file:out/%Y%m%d; k.partition.command=sh hook; k.partition.commandTimeout=1; k.partition.delay=0; k.partition.quiet=1";
    configure(&collector, "memory", settings);
    collector.start();
    send(collector.port, &[event(&[("timestamp", "1709622489123")], "x")]);
    wait_for("the first child to end", || {
        let children = std::fs::read_to_string(collector.path("children")).unwrap_or_default();
        children
            .split_once('\n')
            .is_some_and(|(id, _)| std::fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default().is_empty())
    });
}

#[test]
fn an_in_use_prefix_may_name_a_folder() {
    let mut collector = running("memory", "k.hdfs.inUsePrefix=_tmp/");
    send(collector.port, &[event(&[], "ours")]);
    collector.wait_until_delivered();
    assert_eq!(files_in(&collector.path("out/_tmp")).len(), 1);
    collector.stop();
    std::fs::write(collector.path("out/_tmp/F.1709622489124.tmp"), "Flume's\n").unwrap();
    collector.run("recover out --older-than 0 --apply --in-use-prefix _tmp/");
    assert_eq!((files_in(&collector.path("out/_tmp")).len(), &*finished(&collector, "out")), (0, "Flume's\nours\n"));
}
