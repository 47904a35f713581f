//! `millpond replay` on a real broker.

use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::Signal;

use crate::kafka::{local, reading};
use crate::support::collector::Collector;
use crate::support::kafka::{Broker, Record, record};
use crate::support::s3::S3;
use crate::support::{files_in, now_ms, wait_for};

const HOUR_MS: i64 = 3_600_000;
const KEYS: &str = "r.interceptors=s; r.interceptors.s.type=script; r.interceptors.s.file=s.rhai; k.hdfs.rollCount=40
                    k.partition.manifest=_manifest.json; k.partition.marker=_SUCCESS; k.partition.delay=0; k.partition.quiet=1
                    k.partition.lateRollInterval=1;";
/// It spoils every event, and rejects those that end in 7. Both scripts reject those that end in 99.
const BUGGY: &str = r#"if body.ends_with("7") || body.ends_with("99") { reject("no") } body = "bad " + body;"#;
const FIXED: &str = r#"if body.ends_with("99") { reject("no") }"#;

fn time(ms: i64) -> String {
    chrono::DateTime::from_timestamp_millis(ms).unwrap().to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

fn refusal(collector: &Collector, arguments: &str) -> String {
    let output = collector.command(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn manifest(collector: &Collector, directory: &str) -> serde_json::Value {
    let output = collector.command(&format!("verify --deep --json {directory}")).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

#[test]
#[ignore = "needs Java and MinIO: tests/second-tier"]
fn a_replay_repairs_a_bug_in_a_script_beside_a_running_collector() {
    let broker = Broker::new().up("", "");
    let s3 = S3::up();
    let on_disk = Collector::new();
    let path = local(&on_disk, "out");
    repair(&broker, on_disk, "disk", &path);
    repair(&broker, s3.collector(""), "s3", "s3a://lab/out");
    assert!(s3.unfinished_parts().is_empty());

    let collector = Collector::new();
    std::fs::write(collector.path("s.rhai"), FIXED).unwrap();
    let start_ms = (now_ms() / HOUR_MS - 5) * HOUR_MS;
    let replay = format!("replay -f flume.conf --from {} --to {}", time(start_ms), time(start_ms + HOUR_MS));
    broker.create_with("compacted", 1, &[["cleanup.policy", "compact"]]);
    broker.create("short", 1);
    broker.producer("short").send([0, 1].map(|_| Record { timestamp_ms: Some(start_ms), ..record("x") }));
    broker.remove_before("short", 1);
    for (topic, more, words) in [
        ("compacted", "", "is compacted"),
        ("short", "", "retention has reached the margin"),
        ("disk", "r.kafka.consumer.group.id=new", "has no commit"),
        ("disk", "r2.type=avro; r2.bind=127.0.0.1; r2.port=1; r2.channels=c", "source r2 also feeds sink k"),
        ("disk", "k.hdfs.path=file:out/%Y%m", "lies inside a period"),
    ] {
        collector.configure(&(reading(&broker, topic, "file", "file:out/%Y%m%d%H") + KEYS + more));
        let said = refusal(&collector, &replay);
        assert!(said.contains(words), "{said}");
    }
}

/// Three hours get 300 events each, and the middle one is replayed while late records come for it.
fn repair(broker: &Broker, mut collector: Collector, topic: &str, root: &str) {
    broker.create(topic, 2);
    let producer = broker.producer(topic);
    let first_ms = (now_ms() / HOUR_MS - 5) * HOUR_MS;
    let at = |hour: i64, number: i64| Record {
        timestamp_ms: Some(first_ms + hour * HOUR_MS + number),
        partition: Some(number as i32 % 2),
        ..record(number.to_string())
    };
    producer.send((0..900).map(|number| at(number / 300, number)));
    let directory = |hour: i64| {
        let start = chrono::DateTime::from_timestamp_millis(first_ms + hour * HOUR_MS).unwrap();
        format!("{root}/{}", start.format("%Y%m%d%H"))
    };
    std::fs::write(collector.path("s.rhai"), BUGGY).unwrap();
    broker.create(&format!("{topic}-quiet"), 1);
    let group = format!("r.kafka.consumer.group.id={topic}; r.kafka.topics={topic},{topic}-quiet;");
    collector.configure(&(reading(broker, topic, "file", &format!("{root}/%Y%m%d%H")) + KEYS + &group));
    collector.start();
    wait_for("the manifests", || (0..3).all(|hour| manifest(&collector, &directory(hour))["rejected_events"] == 33));
    std::fs::write(collector.path("s.rhai"), FIXED).unwrap();
    collector.signal(Signal::HUP);
    collector.wait_for_log("the configuration is reloaded");

    let replay =
        format!("replay -f flume.conf --from {} --to {}", time(first_ms + HOUR_MS), time(first_ms + 2 * HOUR_MS));
    let lines = |hour| Vec::from_iter(collector.run(&format!("cat {}", directory(hour))).lines().map(str::to_owned));
    let spoiled = lines(1);
    let plan = collector.run(&replay);
    assert!(plan.contains("and 33 rejects become 297 events in") && plan.contains("267 events become 297"), "{plan}");
    assert_eq!(lines(1), spoiled);
    // Each of these would take events out of the table.
    let elsewhere =
        "r2.type=avro; r2.bind=127.0.0.1; r2.port=1; r2.channels=c2; c2.type=memory; k2.type=hdfs; k2.channel=c2";
    let usual = std::fs::read(collector.path("flume.conf")).unwrap();
    std::fs::write(collector.path("drops.rhai"), "drop()").unwrap();
    for (more, words) in [
        ("r.interceptors.s.file=drops.rhai".to_owned(), "267 fewer events"),
        (format!("r.kafka.topics={topic}"), "has been written by a collector of topic"),
        (format!("{elsewhere}; k2.hdfs.path={root}/%{{part}}%Y%m%d%H"), "sink k2 also writes into"),
    ] {
        collector.configure(&(reading(broker, topic, "file", &format!("{root}/%Y%m%d%H")) + KEYS + &group + &more));
        std::fs::rename(collector.path("flume.conf"), collector.path("other.conf")).unwrap();
        std::fs::write(collector.path("flume.conf"), &usual).unwrap();
        let said = refusal(&collector, &format!("{} --apply", replay.replace("flume.conf", "other.conf")));
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(lines(1), spoiled);

    // The first run is killed once it has begun to replace files.
    let mut killed = collector.command(&format!("{replay} --apply")).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = std::io::BufRead::lines(std::io::BufReader::new(killed.stdout.take().unwrap()));
    assert!(said.any(|line| line.unwrap().contains("rejects --retry")));
    std::thread::sleep(Duration::from_millis(fastrand::u64(20..200)));
    killed.kill().unwrap();
    killed.wait().unwrap();

    let has_ended = AtomicBool::new(false);
    let (done, late) = std::thread::scope(|scope| {
        // The pauses grow, so that at last there is a moment without a late record on its way.
        let late = scope.spawn(|| {
            let numbers = (1000..).zip((0..).map(|step| 300 * step)).take_while(|_| !has_ended.load(Relaxed));
            let produce = |(number, pause_ms)| {
                producer.send([at(1, number)]);
                std::thread::sleep(Duration::from_millis(if number < 1004 { pause_ms } else { 3 * pause_ms }));
                number
            };
            numbers.map(produce).collect::<Vec<_>>()
        });
        let done = collector.command(&format!("{replay} --apply")).output().unwrap();
        has_ended.store(true, Relaxed);
        (done, late.join().unwrap())
    });
    assert!(done.status.success(), "{done:?}");
    let expected = Vec::from_iter((300..600).filter(|number| number % 100 != 99).chain(late));
    wait_for("the late records", || manifest(&collector, &directory(1))["events"] == expected.len());
    let assert_repaired = || {
        let mut numbers = Vec::from_iter(lines(1).iter().map(|line| line.parse::<i64>().unwrap()));
        numbers.sort_unstable();
        assert_eq!(numbers, expected);
        let verdict = manifest(&collector, &directory(1));
        assert!(verdict["ok"] == true && verdict["rejected_events"] == 3 && verdict["gone_files"] == 0, "{verdict}");
    };
    assert_repaired();
    assert!([0, 2].into_iter().flat_map(lines).filter(|line| line.starts_with("bad ")).count() == 2 * 267);
    wait_for("the old rejects to be retired", || collector.run("rejects --json").contains(r#""events":66"#));
    let copies = files_in(collector.home.path()).into_iter().find(|path| path.ends_with("replaced-by-replay.jsonl"));
    assert_eq!(std::fs::read_to_string(copies.unwrap()).unwrap().lines().count(), 33);
    assert!(collector.metric("kafka_rebalances_total") <= 1.0, "the group is not touched");

    // The replay's own rejects can be retried, and only those of its last run land.
    std::fs::write(collector.path("s.rhai"), "").unwrap();
    collector.signal(Signal::HUP);
    wait_for("the reload", || collector.log().matches("the configuration is reloaded").count() == 2);
    for file in
        files_in(&collector.path("state")).iter().filter(|path| path.to_string_lossy().ends_with("-rejects.jsonl"))
    {
        collector.run(&format!("rejects --retry {}", file.display()));
    }
    wait_for("the retried events", || manifest(&collector, &directory(1))["rejected_events"] == 0);
    assert_eq!(lines(1).len(), expected.len() + 3);
    // The script might have given the rejects of the other hours a time in this one, so the files have had them too.
    collector.run("rejects --retry");
    wait_for("the other hours", || {
        [0, 2].into_iter().all(|hour| manifest(&collector, &directory(hour))["events"] == 300)
    });
    assert_eq!([0, 1, 2].map(|hour| lines(hour).len()), [300, expected.len() + 3, 300]);
    collector.stop();
}
