use crate::support::collector::Collector;
use crate::support::sender::{event, send};
use crate::support::{files_in, now_ms, wait_for};
use crate::{configure, failure, running};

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
    let (yesterday, now) = (now_ms() / DAY_MS * DAY_MS - DAY_MS, now_ms());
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
    let (whole, exact) = (chrono::SecondsFormat::Secs, chrono::SecondsFormat::Millis);
    let expected = serde_json::json!({
        "version": 1, "revision": 2, "period": {"start": time(yesterday, whole), "end": time(yesterday + DAY_MS, whole)},
        "events": 3, "bytes": 15, "late_events": 1, "uncounted_files": 0,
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
        ("k.partition.expect.b=x, y", "then manifest _manifest.json, marker _SUCCESS, command sh; also without events"),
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
