//! The guides of the manual that need real servers. `tests/e2e/guides.rs` has the others.

use crate::support::guide::Guide;
use crate::support::hdfs::Hdfs;
use crate::support::java::{FLUME_1_11, Flume};
use crate::support::s3::S3;
use crate::support::sender::{event, send};
use crate::support::usual;

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn switching() {
    let hdfs = Hdfs::new(1, 1).up("");
    let reader = hdfs.collector();
    let port = reader.port;
    let home = reader.home.path().display().to_string();
    let settings = usual(port, "file", &format!("{}/events", hdfs.url()))
        + &format!("c.dataDirs={home}/data; c.checkpointDir={home}/checkpoint; k.hdfs.inUsePrefix=_;");
    reader.configure(&settings);
    // Flume has left a file in use. Its sink cannot write now, so it has a backlog too.
    std::fs::create_dir(reader.path("events")).unwrap();
    std::fs::write(reader.path("events/_FlumeData.1709622489124.tmp"), "left\ntor").unwrap();
    hdfs.tool(&format!("FsShell -put {home}/events /"));
    let broken = format!("{settings} k.hdfs.path=file:/dev/null/events");
    let mut flume = Flume::start(&hdfs.class_path(FLUME_1_11), &broken, &[port]);
    send(port, &vec![event(&[], "waiting"); 500]);

    let here =
        [["/etc/flume/conf", &home], ["hdfs://namenode:8020", &hdfs.url()], ["--older-than 2m", "--older-than 0"]];
    let mut guide = Guide::open("switching", reader, &here);
    guide.follow_up_to("2. Stop Flume, and take over its backlog");
    flume.daemon.terminate();
    guide.follow();
    let stored = guide.reader.run(&format!("cat {}/events", hdfs.url()));
    assert_eq!(stored, "left\n".to_owned() + &"waiting\n".repeat(500));
}

#[test]
#[ignore = "needs MinIO: tests/second-tier"]
fn s3() {
    let s3 = S3::up();
    Guide::open("s3", s3.collector(""), &[["my-bucket", "lab"]]).follow();
}

#[cfg(feature = "kafka")]
mod with_kafka {
    use super::*;
    use crate::support::hive::Hive;
    use crate::support::kafka::{Broker, Record, record};
    use crate::support::metastore::Metastore;
    use crate::support::{append, wait_for};

    #[test]
    #[ignore = "needs Java: tests/second-tier"]
    fn kafka_to_hive() {
        let hdfs = Hdfs::new(1, 1).up("");
        let metastore = Metastore::for_hive(&hdfs);
        let broker = Broker::new().up("", "");
        let mut hive = Hive::start(Some(&metastore));
        broker.create("clicks", 2);
        let bodies = [
            r#"{"id":1,"at":"2024-03-05T07:08:09Z","page":"/"}"#,
            r#"{"id":2,"at":1709622490000,"page":"/","campaign":"spring"}"#,
            r#"{"id":3,"at":"2024-03-05 15:08:11","page":"/cart"}"#,
        ];
        broker.producer("clicks").send(bodies.map(record));

        let mut reader = hdfs.collector();
        reader.variables.push(("TZ", "Asia/Shanghai".into()));
        let here = [
            ["hdfs://namenode:8020", &hdfs.url()],
            ["hive:9083", &format!("127.0.0.1:{}", metastore.port)],
            ["broker1:9092", &broker.address],
        ];
        let mut guide = Guide::open("kafka-to-hive", reader, &here);
        let blocks = guide.text.split("```sql\n").skip(1);
        let statements: Vec<_> = blocks.filter_map(|block| Some(block.split("```").next()?.to_owned())).collect();
        hive.run("CREATE DATABASE logs");
        hive.run(&statements[0]);
        guide.follow_up_to("3. Start the collector");
        let haste = ["partition.delay=0", "partition.quiet=2", "hdfs.rollInterval=1", "partition.lateRollInterval=1"];
        append(&guide.reader.path("clicks.conf"), haste.map(|key| format!("collector.sinks.files.{key}\n")).concat());
        guide.follow();

        wait_for("the partition", || hive.run("SHOW PARTITIONS logs.clicks") == ["ds=2024-03-05/hour=07"]);
        assert_eq!(hive.run(&statements[1]), ["/\t2", "/cart\t1"]);
        let mut rows = hive.run("SELECT id, `at`, `_rest` FROM logs.clicks");
        rows.sort();
        let expected = [
            "1\t2024-03-05 15:08:09\tNULL",
            "2\t2024-03-05 15:08:10\t{\"campaign\":\"spring\"}",
            "3\t2024-03-05 15:08:11\tNULL",
        ];
        assert_eq!(rows, expected);
        assert!(guide.reader.run("status").contains("nothing needs a person"));
    }

    /// A wrong filter has dropped every tenth event of an hour.
    #[test]
    #[ignore = "needs Java: tests/second-tier"]
    fn backfill() {
        let hdfs = Hdfs::new(1, 1).up("");
        let broker = Broker::new().up("", "");
        broker.create_with("clicks", 1, &[["retention.ms", "-1"]]);
        let at = |number: i64| Record { timestamp_ms: Some(1_709_622_489_000 + number), ..record(number.to_string()) };
        broker.producer("clicks").send((0..300).map(at));

        let mut reader = hdfs.collector();
        let path = format!("{}/warehouse/clicks/ds=%Y-%m-%d/hour=%H", hdfs.url());
        let right = crate::kafka::reading(&broker, "clicks", "file", &path)
            + "k.partition.manifest=_manifest.json; k.partition.marker=_SUCCESS; k.partition.delay=0
               k.partition.quiet=1; k.partition.lateRollInterval=1; r.kafka.consumer.group.id=warehouse;";
        let filter = "r.interceptors=f; r.interceptors.f.type=regex_filter; r.interceptors.f.regex=[^7]$";
        reader.configure(&(right.clone() + filter));
        reader.start();
        let hour = "/warehouse/clicks/ds=2024-03-05/hour=07";
        wait_for("the marker", || hdfs.list(hour).iter().any(|file| file["pathSuffix"] == "_SUCCESS"));
        reader.configure(&right);
        wait_for("the reload", || reader.metric("config_reloads_total") > 0.0);

        let here = [["hdfs://namenode:8020", &*hdfs.url()], ["broker1:9092", &broker.address]];
        Guide::open("backfill", reader, &here).follow();
    }
}
