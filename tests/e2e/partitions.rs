use rustix::process::Signal;

use crate::support::collector::Collector;
use crate::support::sender::{Event, event, send};
use crate::support::{files_in, now_ms, output, wait_for};
use crate::{SCRIPT, configure, failure, running, wait_for_fault, write};

const BILLING: &str = "k.hdfs.path=file:out/%{b}/ds=%Y%m%d; k.partition.manifest=_manifest.json; k.partition.marker=_SUCCESS; k.partition.command=sh hook; k.partition.delay=0; k.partition.quiet=3; k.partition.lateRollInterval=1";
const DAY_MS: i64 = 86_400_000;

fn write_hook(collector: &Collector) {
    std::fs::write(
        collector.path("hook"),
        "echo \"$MILLPOND_REASON $MILLPOND_EVENTS ${MILLPOND_MANIFEST#*/out/}\" >>runs",
    )
    .unwrap();
}

fn runs(collector: &Collector) -> String {
    std::fs::read_to_string(collector.path("runs")).unwrap_or_default()
}

fn day(ms: i64) -> String {
    chrono::DateTime::from_timestamp_millis(ms).unwrap().format("ds=%Y%m%d").to_string()
}

#[test]
fn a_manifest_counts_what_is_there_and_verify_finds_each_difference() {
    let collector = running("memory", &format!("{BILLING}; k.partition.senderHeader=host"));
    write_hook(&collector);
    let yesterday = now_ms() / DAY_MS * DAY_MS - DAY_MS;
    let now = now_ms();
    let dir = format!("t/{}", day(yesterday));
    let path = |name: &str| collector.path("out").join(&dir).join(name);
    let from = |host, ms: i64| event(&[("b", "t"), ("host", host), ("timestamp", &ms.to_string())], "four");
    std::fs::create_dir_all(path("")).unwrap();
    std::fs::write(path("FlumeData.1"), "Flume's\n").unwrap();
    send(collector.port, &[from("a", yesterday + 5), from("b", yesterday + 7), from("a", now)]);
    wait_for("the sender to be named", || collector.run("status").contains("a marker waits for sender b\n"));
    assert!(collector.metric("partition_sender_awaited") == 1.0 && !path("_SUCCESS").exists());
    send(collector.port, &[from("b", now)]);
    wait_for("the first run", || runs(&collector) == format!("complete  {dir}/_manifest.json\n"));
    std::fs::remove_file(path("FlumeData.1")).unwrap();
    assert!(failure(&collector, "verify out").contains("FlumeData.1 is missing"));

    send(collector.port, &[from("c", yesterday + 1)]);
    wait_for("the second run", || runs(&collector).ends_with(&format!("\nlate 3 {dir}/_manifest.json\n")));
    let mut manifest: serde_json::Value =
        serde_json::from_slice(&std::fs::read(path("_manifest.json")).unwrap()).unwrap();
    let files = manifest.as_object_mut().unwrap().remove("files").unwrap();
    let time = |ms, format| chrono::DateTime::from_timestamp_millis(ms).unwrap().to_rfc3339_opts(format, true);
    let whole = chrono::SecondsFormat::Secs;
    let exact = chrono::SecondsFormat::Millis;
    let expected = serde_json::json!({
        "version": 1, "revision": 2, "period": {"start": time(yesterday, whole), "end": time(yesterday + DAY_MS, whole)},
        "events": 3, "bytes": 15, "late_events": 1, "uncounted_files": 0,
        "rejected_events": 0, "unplaced_rejected_events": 0, "gone_files": [],
        "earliest_event": time(yesterday + 1, exact), "latest_event": time(yesterday + 7, exact),
        "senders": {"a": 1, "b": 1, "c": 1}, "silent_senders": [],
    });
    assert_eq!((manifest, &files[0]["events"], &files[1]["bytes"]), (expected, &2.into(), &5.into()));
    assert!(
        collector.run("verify out --deep").contains(": 3 events\n")
            && collector.log().contains("get a file of their own")
    );
    assert!(collector.run("partitions -f flume.conf").contains("3 events (1 late), 15 B in 2 files"));

    let first = path(files[0]["name"].as_str().unwrap());
    std::fs::write(&first, "four four\n").unwrap();
    collector.run("verify out");
    assert!(failure(&collector, "verify out --deep").contains("holds 1 records, and not 2"));
    std::fs::write(&first, "four\n").unwrap();
    std::fs::write(path("stray"), "x").unwrap();
    let text = failure(&collector, "verify out");
    assert!(text.contains("has 5 bytes, and not 10") && text.contains("stray is not in the manifest"), "{text}");
    assert!(failure(&collector, "verify out --manifest other").contains("there is no other"));
}

#[test]
fn an_hour_without_a_directory_from_before_the_markers_lacks_no_marker() {
    let keys = "k.hdfs.path=file:out/%Y%m%d%H; k.partition.marker=_SUCCESS; k.partition.delay=0; k.partition.quiet=1";
    let collector = running("memory", keys);
    let list = || collector.run("partitions -f flume.conf");
    wait_for("the past hours", || list().contains("it ended before markers were turned on, and has no directory"));
}

#[test]
fn adopting_fails_while_a_collector_has_not_completed_the_period() {
    let collector = running("memory", "k.hdfs.path=file:out/%Y%m%d; k.partition.marker=_SUCCESS; k.partition.keep=30d");
    std::fs::create_dir_all(collector.path("out/20240305")).unwrap();
    wait_for("the collector's state", || collector.run("partitions -f flume.conf").contains("running"));
    assert!(failure(&collector, "mark out -f flume.conf --adopt").contains("1 directories are not adopted"));
}

#[test]
fn directories_from_before_the_markers_are_shown_as_unmarked_and_can_be_marked_by_hand() {
    let collector = running("memory", BILLING);
    write_hook(&collector);
    let [old, today] = [now_ms() - 2 * DAY_MS, now_ms() + 60_000].map(|ms| collector.path("out/t").join(day(ms)));
    for dir in [&old, &today] {
        std::fs::create_dir_all(dir).unwrap();
        std::fs::write(dir.join("F.1.tmp"), "Flume's\n").unwrap();
    }
    wait_for("the old day to be closed", || {
        collector.run("partitions -f flume.conf").contains("unmarked: 1 directories have no marker")
    });
    assert!(failure(&collector, "mark out -f flume.conf").contains("F.1.tmp is in use") && files_in(&old).len() == 1);
    std::fs::rename(old.join("F.1.tmp"), old.join("F.1")).unwrap();
    let text = collector.run("mark out -f flume.conf");
    assert!(text.contains("1 of 2 directories") && text.contains("its period lasts until"), "{text}");
    assert!(
        collector.run("mark out/t/ -f flume.conf").contains("it is marked already")
            && runs(&collector).lines().count() == 1
    );
    assert!(
        collector.run("verify out").contains("0 events, and 1 file(s) that are not counted")
            && old.join("_SUCCESS").exists()
    );
    assert!(!collector.run("partitions -f flume.conf").contains("have no marker"));
    assert!(failure(&collector, "mark state -f flume.conf").contains("no directory at or below"));
}

#[test]
fn check_sums_up_the_partitions_and_warns_of_what_would_mislead_a_reader() {
    let collector = Collector::new();
    for (settings, words) in [
        (
            "k.partition.expect.b=x, y",
            "then come: manifest _manifest.json, marker _SUCCESS, command sh. An empty period gets these too",
        ),
        ("k.partition.late=divert; k.partition.latePath=/late", "late events go to /late"),
        ("k.partition.command=./absent", "there is no program ./absent"),
        ("k.partition.marker=DONE", "would read DONE as data"),
        (
            "k.partition.table=%{b}; k.partition.metastore=thrift://a, thrift://b:1",
            "would read files that are in use as data",
        ),
        ("k.hdfs.fileType=CompressedStream; k.hdfs.codeC=gzip; k.hdfs.fileSuffix=.log", "End the suffix with .gz"),
    ] {
        configure(&collector, "memory", &format!("{BILLING}; {settings}"));
        assert!(collector.run("check -f flume.conf").contains(words), "{settings}");
    }
    for (settings, words) in [
        ("k.partition.expect.c=x", "hdfs.path has no %{c}"),
        ("k.partition.table=t", "no metastore is named"),
        ("k.partition.metastore=thrift://a", "partition.table is missing"),
        ("k.partition.table=%{c}; k.partition.metastore=thrift://a", "only headers that hdfs.path has"),
        ("k.partition.table=t; k.partition.metastore=a:1", "is no thrift:// address"),
        ("k.partition.manifest=a/b", "no plain file name"),
        (
            "k.hdfs.path=file:out/ds=%Y%m%d/%H; k.partition.table=t; k.partition.metastore=thrift://a",
            "the part %H of hdfs.path",
        ),
    ] {
        configure(&collector, "memory", &format!("{BILLING}; {settings}"));
        assert!(failure(&collector, "check -f flume.conf").contains(words), "{settings}");
    }
}

#[test]
fn what_is_marked_by_hand_is_complete_for_a_collector_that_starts_later() {
    let mut collector = Collector::new();
    configure(&collector, "memory", &format!("{BILLING}; k.partition.expect.b=t, empty"));
    write_hook(&collector);
    std::fs::create_dir_all(collector.path("out/t/ds=20240305")).unwrap();
    assert!(
        collector.run("mark out -f flume.conf").contains("2 of 2")
            && collector.run("mark out/t/ds=20240304 -f flume.conf").contains("1 of 1")
    );
    assert!(collector.path("out/empty/ds=20240305/_SUCCESS").exists());
    collector.start();
    send(collector.port, &[event(&[("b", "t"), ("timestamp", "1709622489123")], "x")]);
    wait_for("a fourth run", || runs(&collector).lines().count() == 4);
    assert!(runs(&collector).ends_with("late 1 t/ds=20240305/_manifest.json\n"));
}

#[test]
fn a_drain_names_the_directories_whose_manifest_lacks_a_late_file() {
    let mut collector = running("memory", &format!("{BILLING}; k.partition.lateRollInterval=600"));
    write_hook(&collector);
    let yesterday = now_ms() - DAY_MS;
    let dir = format!("out/t/{}", day(yesterday));
    send(collector.port, &[dated("t", yesterday, "in time")]);
    wait_for("the first run", || runs(&collector).starts_with("complete 1 "));

    send(collector.port, &[dated("t", yesterday, "late"), dated("t", now_ms(), "of an open period")]);
    let text = collector.run("drain");
    collector.wait();
    let named = Vec::from_iter(text.lines().filter(|line| line.contains("/out/t/")));
    let is_listed = collector.command("verify out").output().unwrap().status.success();
    // A round may fall between the late file's end and the drain's, and revise the manifest.
    assert!(is_listed || matches!(named[..], [line] if line.ends_with(&dir)), "{text}");
    collector.run(&format!("mark {dir} -f flume.conf --again"));
    assert!(collector.run("verify out").contains(": 2 events\n"));
}

fn manifest(collector: &Collector, dir: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(collector.path("out").join(dir).join("_manifest.json")).unwrap()).unwrap()
}

fn dated(table: &str, ms: i64, body: &str) -> Event {
    event(&[("b", table), ("timestamp", &ms.to_string())], body)
}

#[test]
fn marking_again_lists_the_files_that_have_gone_and_counts_those_of_others() {
    let collector = running("memory", &format!("{BILLING}; k.hdfs.rollCount=2"));
    write_hook(&collector);
    let yesterday = now_ms() - DAY_MS;
    let dir = format!("t/{}", day(yesterday));
    let path = |name: &str| collector.path("out").join(&dir).join(name);
    send(collector.port, &vec![dated("t", yesterday, "four"); 5]);
    wait_for("the first run", || runs(&collector).starts_with("complete 5 "));

    let gone = manifest(&collector, &dir)["files"][0].clone();
    std::fs::remove_file(path(gone["name"].as_str().unwrap())).unwrap();
    std::fs::write(path("FlumeData.1"), "one\ntwo\nthree\nfour\n").unwrap();
    collector.run("mark out -f flume.conf --again");
    let revised = manifest(&collector, &dir);
    assert_eq!(revised["events"], 7);
    assert_eq!(revised["revision"], 2);
    assert_eq!(revised["gone_files"], serde_json::json!([gone]));
    assert!(collector.run("verify out --deep").contains(": 7 events; 1 file(s) have gone\n"));
    assert!(collector.run("partitions -f flume.conf").contains("7 events (0 late)"));

    send(collector.port, &[dated("t", yesterday, "late")]);
    wait_for("a run that has the count of Flume's file", || runs(&collector).contains("late 8 "));

    std::fs::write(path("FlumeData.2.gz"), [0x1f, 0x8b, 8, 0, 0]).unwrap();
    assert!(collector.run("mark out -f flume.conf --again").contains("FlumeData.2.gz is not counted"));
    assert_eq!(manifest(&collector, &dir)["uncounted_files"], 1);
}

#[test]
fn a_directory_of_mostly_rejects_is_marked_only_once_they_are_accepted() {
    let mut collector = Collector::new();
    write(&collector, "s.rhai", r#"if body == "bad" { reject("it is bad"); }"#);
    configure(&collector, "memory", &format!("{SCRIPT} {BILLING}"));
    write_hook(&collector);
    collector.start();
    let yesterday = now_ms() - DAY_MS;
    let mut events = vec![dated("t", yesterday, "bad"); 100];
    events.extend([dated("u", yesterday, "good"), dated("u", yesterday, "bad")]);
    send(collector.port, &events);
    let [held, other] = ["t", "u"].map(|table| format!("{table}/{}", day(yesterday)));
    wait_for_fault(&collector, "TOO MANY REJECTS");
    wait_for("the other directory", || runs(&collector) == format!("complete 1 {other}/_manifest.json\n"));
    assert_eq!(manifest(&collector, &other)["rejected_events"], 1);
    wait_for("the cause", || collector.run("partitions -f flume.conf").contains("which has too many rejects"));
    assert!(collector.run("partitions -f flume.conf").contains("101 events are rejected"));
    assert!(collector.run("mark out -f flume.conf").contains("100 of its events are rejected, and 0 stored"));

    assert!(collector.run("mark out -f flume.conf --accept-rejects").contains("no longer waits for its rejects"));
    wait_for("its run", || runs(&collector).ends_with(&format!("complete 0 {held}/_manifest.json\n")));
    assert_eq!(manifest(&collector, &held)["rejected_events"], 100);
}

#[test]
fn retire_releases_the_marker_that_waits_for_a_sender_whom_the_log_names() {
    let collector = running("memory", &format!("{BILLING}; k.partition.senderHeader=host"));
    write_hook(&collector);
    let yesterday = now_ms() - DAY_MS;
    send(collector.port, &[event(&[("b", "t"), ("host", "web7"), ("timestamp", &yesterday.to_string())], "x")]);
    wait_for("the log to name it", || {
        collector.log().lines().any(|line| line.contains("waits for senders") && line.contains("web7"))
    });
    assert!(failure(&collector, "retire web8 -f flume.conf").contains("none knows such a sender"));
    wait_for("it to be known", || collector.command("retire web7 -f flume.conf").output().unwrap().status.success());
    wait_for("the run", || runs(&collector).starts_with("complete 1 "));
    assert_eq!(manifest(&collector, &format!("t/{}", day(yesterday)))["silent_senders"], serde_json::json!(["web7"]));
}

#[test]
fn the_recover_line_of_retire_finishes_the_files_of_its_sink() {
    let mut collector = running("file", &format!("{BILLING}; k.hdfs.inUsePrefix=_in use'; k.hdfs.inUseSuffix=.open"));
    send(collector.port, &[dated("t", now_ms() + DAY_MS, "kept")]);
    collector.wait_until_delivered();
    let mut listed = String::new();
    wait_for("it to join", || {
        listed = collector.run("partitions -f flume.conf");
        listed.contains("  collector ")
    });
    let name = listed.split("  collector ").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    collector.signal(Signal::KILL);
    wait_for("its end", || collector.exited().is_some());

    let text = collector.run(&format!("retire {name} -f flume.conf --force"));
    let line = text.split_once("left open: millpond ").unwrap().1;
    output(std::process::Command::new("sh").args(["-c", &format!("\"$0\" {line}")]).arg(&collector.program));
    let files = files_in(&collector.path("out/t"));
    assert!(files.len() == 1 && files[0].file_name().unwrap().to_str().unwrap().starts_with("FlumeData."), "{files:?}");
    assert_eq!(std::fs::read_to_string(&files[0]).unwrap(), "kept\n");
}

#[test]
fn a_line_that_flumes_extractor_does_not_match_lets_no_sender_pass() {
    let chain = "r.interceptors=t x; r.interceptors.t.type=timestamp; r.interceptors.x.type=regex_extractor
                 r.interceptors.x.regex=^([0-9]+); r.interceptors.x.serializers=s; r.interceptors.x.serializers.s.name=timestamp";
    let collector = running("memory", &format!("{BILLING}; k.partition.senderHeader=host; {chain}"));
    write_hook(&collector);
    let line = |text: String| event(&[("b", "t"), ("host", "web7")], text);
    send(collector.port, &[line(format!("{} an error", now_ms() - DAY_MS)), line("  at Main.run".to_owned())]);
    wait_for("the sender to be awaited", || collector.log().contains("waits for senders"));
    assert_eq!(runs(&collector), "");
}
