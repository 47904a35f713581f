//! Merges and retention on real HDFS and MinIO, as Hadoop and Hive see them.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::collector::Collector;
use crate::support::hdfs::Hdfs;
use crate::support::hive::Hive;
use crate::support::java::{FLUME_1_11, Flume, total};
use crate::support::metastore::Metastore;
use crate::support::s3::{KEY, S3, SECRET};
use crate::support::sender::{Load, assert_exact, event, send};
use crate::support::{files_in, free_port, now_ms, usual, wait_for};

/// Periods of ten seconds, with a file for each 300 events. Each collector has several files in each.
const KEYS: [&str; 10] = [
    "hdfs.round=true",
    "hdfs.roundValue=10",
    "hdfs.rollCount=300",
    "hdfs.inUsePrefix=_",
    "partition.delay=2",
    "partition.quiet=1",
    "partition.manifest=_manifest.json",
    "partition.marker=_SUCCESS",
    "partition.merge=true",
    "hdfs.rollSize=0",
];

/// Sink `k` writes Parquet to HDFS and fills a table. Sink `k2` writes gzip to MinIO.
fn configure(collector: &Collector, hdfs: &Hdfs, metastore: &Metastore, more: &str) {
    let common = ["k", "k2"].map(|sink| KEYS.map(|key| format!("{sink}.{key}\n")).concat()).concat();
    let own = format!(
        "k.hdfs.fileType=Parquet; k.parquet.input=delimited; k.partition.table=default.t
         k.partition.metastore=thrift://127.0.0.1:{}; r.channels=c c2; c2.type=memory; c2.capacity=1000000
         k2.type=hdfs; k2.channel=c2; k2.hdfs.path=s3a://lab/t/ds=%Y%m%d%H%M%S; k2.hdfs.fileType=CompressedStream; k2.hdfs.codeC=gzip\n",
        metastore.port
    );
    let first = usual(collector.port, "file", &format!("{}/t/ds=%Y%m%d%H%M%S", hdfs.url()));
    collector.configure(&(first + &common + &own + more));
}

#[test]
#[ignore = "needs Java and MinIO: tests/second-tier"]
fn two_collectors_that_are_killed_and_frozen_leave_one_file_in_each_directory_until_it_expires() {
    let s3 = S3::up();
    let of_s3 = format!("fs.s3a.endpoint={} fs.s3a.access.key={KEY} fs.s3a.secret.key={SECRET}", s3.url());
    let hdfs = Hdfs::new(1, 1).up(&of_s3);
    // Only the clients turn the trash on.
    hdfs.configure(&format!("{of_s3} fs.trash.interval=60"));
    let metastore = Metastore::for_hive(&hdfs);
    let mut hive = Hive::start(Some(&metastore));
    let location = format!("LOCATION '{}/t'", hdfs.url());
    hive.run(&format!("CREATE EXTERNAL TABLE t (line string) PARTITIONED BY (ds string) STORED AS PARQUET {location}"));
    let mut collectors = [0, 1].map(|_| {
        let mut collector = hdfs.collector();
        collector.variables.push(("AWS_EC2_METADATA_DISABLED", "true".into()));
        configure(&collector, &hdfs, &metastore, "");
        collector.start();
        collector
    });
    let loads = [0, 1]
        .map(|index| Load::start(collectors[index].port, 1, index as u64 * 10_000_000, Duration::from_millis(200)));
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..4 {
        let collector = &mut collectors[round % 2];
        let closings = |collector: &Collector| collector.log().matches("are complete on this collector").count();
        let before = closings(collector);
        wait_for("a period to be closed", || closings(collector) > before);
        // Its merges begin with the next round.
        std::thread::sleep(Duration::from_millis(random.u64(300..1200)));
        if round < 2 {
            collector.kill();
            collector.start();
        } else {
            collector.freeze();
            std::thread::sleep(Duration::from_secs(12));
            collector.signal(Signal::CONT);
        }
    }
    let tallies = loads.map(Load::finish);
    let end_ms = now_ms();
    let are_marked = crate::support::try_for(Duration::from_secs(240), || {
        let rows = collectors[0].run("partitions -f flume.conf --json --last 30");
        let is_open = |row: &str| {
            let row: serde_json::Value = serde_json::from_str(row).unwrap();
            let start_ms =
                chrono::DateTime::parse_from_rfc3339(row["start"].as_str().unwrap()).unwrap().timestamp_millis();
            start_ms <= end_ms && (row["state"] == "open" || !row["waits_for"].is_null())
        };
        !rows.lines().any(is_open)
    });
    let report = |one: &Collector| one.run("status") + &one.run("partitions -f flume.conf --last 40");
    assert!(are_marked, "the last markers did not come:\n{}", collectors.each_ref().map(report).concat());

    let reader = &collectors[0];
    for root in [format!("{}/t", hdfs.url()), "s3a://lab/t".to_owned()] {
        reader.run(&format!("verify --deep {root}"));
    }
    let mut files = BTreeMap::<String, Vec<String>>::new();
    let keys = || s3.keys("t%2Fds%3D");
    for key in keys() {
        let (directory, name) = key.rsplit_once('/').unwrap();
        files.entry(format!("s3 {directory}")).or_default().push(name.to_owned());
        if !name.starts_with(['.', '_']) {
            let copy = reader.path("copy").join(name);
            s3.request(
                "GET",
                &format!("/lab/{}", key.replace('=', "%3D")),
                &["--create-dirs", "-o", copy.to_str().unwrap()],
            );
        }
    }
    let name_of = |entry: serde_json::Value| entry["pathSuffix"].as_str().unwrap().to_owned();
    for directory in hdfs.list("/t").into_iter().map(name_of).filter(|name| name.starts_with("ds=")) {
        files.insert(
            format!("hdfs {directory}"),
            hdfs.list(&format!("/t/{directory}")).into_iter().map(name_of).collect(),
        );
    }
    for (directory, names) in &files {
        let visible = names.iter().filter(|name| !name.starts_with(['.', '_'])).count();
        assert!(visible <= 1 && names.contains(&"_SUCCESS".to_owned()), "{directory}: {names:?}");
    }
    let merged = files.values().flatten().filter(|name| name.contains(".merged-")).count();
    assert!(merged >= 8, "{files:?}");
    let events = assert_exact(&tallies, hive.run("SELECT line FROM t").iter().map(String::as_str));
    assert_eq!(hive.run("SELECT count(*) FROM t"), [events.to_string()]);
    // This Hive has no client for S3.
    hive.run(&format!("CREATE EXTERNAL TABLE objects (line string) LOCATION 'file:{}'", reader.path("copy").display()));
    assert_exact(&tallies, hive.run("SELECT line FROM objects").iter().map(String::as_str));

    let partitions = hive.run("SHOW PARTITIONS t");
    let moved = partitions[0].replace("ds=", "ds='") + "'";
    hive.run(&format!("ALTER TABLE t PARTITION ({moved}) SET LOCATION '{}/elsewhere'", hdfs.url()));
    // The counts do not name the empty directories that were marked before `partition.keep` was set.
    reader.run(&format!("mark {}/t -f flume.conf --adopt", hdfs.url()));
    for collector in &collectors {
        configure(collector, &hdfs, &metastore, "k.partition.keep=5s; k2.partition.keep=5s");
        collector.signal(Signal::HUP);
    }
    let last = partitions.last().unwrap();
    wait_for("the removal", || {
        let is_old = |name: &str| name.starts_with("ds=") && name <= last.as_str();
        !hdfs.list("/t").into_iter().any(|entry| is_old(&name_of(entry)))
            && keys().iter().all(|key| !key.contains("FlumeData"))
    });
    let left = Vec::from_iter(hive.run("SHOW PARTITIONS t").into_iter().filter(|name| name <= last));
    assert_eq!(left, partitions[..1], "only the partition that points elsewhere stays");
    let user = name_of(hdfs.list("/user").remove(0));
    assert_eq!(collectors[0].run(&format!("cat /user/{user}/.Trash/Current/t")).lines().count(), events);
}

/// Real Flume writes so many files of each kind, and Hadoop reads them before and after `millpond merge`.
pub fn merges_the_files_of_flume(kinds: &[String], files: usize) {
    let hdfs = Hdfs::new(1, 1).up("dfs.blocksize=1m");
    let mut sources = Vec::new();
    let mut settings = String::new();
    let component = regex::Regex::new(r"(^|[\s;])([rck])\.").unwrap();
    for (index, keys) in kinds.iter().enumerate() {
        sources.push(free_port());
        let own = usual(sources[index], "memory", &format!("{}/t/{index}/%Y%m%d", hdfs.url()))
            + "k.hdfs.rollCount=3; k.hdfs.batchSize=2; k.hdfs.idleTimeout=5;"
            + keys;
        let numbered = component.replace_all(&own, format!("${{1}}${{2}}{index}."));
        settings += &(numbered.replace("=c;", &format!("=c{index};")) + "\n");
    }
    let mut flume = Flume::start(&hdfs.class_path(FLUME_1_11), &settings, &sources);
    for port in &sources {
        let events =
            (0..3 * files).map(|number| event(&[("timestamp", "1709622489123")], format!("{number} of {port}")));
        send(*port, &events.collect::<Vec<_>>());
    }
    let mut written = 0;
    while written < (3 * files * kinds.len()) as u64 {
        let now = || total(&flume.metrics(), "SINK", "EventDrainSuccessCount");
        wait_for("Flume's files", || now() > written);
        written = now();
    }
    let is_in_use = |entry: &serde_json::Value| entry["pathSuffix"].as_str().unwrap().ends_with(".tmp");
    for index in 0..kinds.len() {
        wait_for("Flume's last file", || !hdfs.list(&format!("/t/{index}/20240305")).iter().any(is_in_use));
    }
    flume.daemon.kill();

    let records = || {
        let mut by_directory = BTreeMap::<String, Vec<String>>::new();
        let stored = hdfs.dump("/t");
        for file in &stored {
            let own = by_directory.entry(file.path.rsplit_once('/').unwrap().0.to_owned()).or_default();
            // A container's description is listed once.
            let is_first = own.is_empty();
            own.extend(file.records.iter().filter(|record| is_first || !record.starts_with("# ")).cloned());
        }
        (stored.len(), by_directory)
    };
    let (files_before, before) = records();
    let collector = hdfs.collector();
    collector.configure(&settings);
    let said = collector.run("merge /t -f flume.conf --apply");
    println!("{said}");
    assert!(
        files_before == files * kinds.len() && said.contains("0 files could not be merged"),
        "{files_before}: {said}"
    );
    assert!(records() == (kinds.len(), before), "{said}");
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn hadoop_reads_the_same_from_every_kind_of_flumes_files_once_they_are_merged() {
    let mut kinds =
        vec![String::new(), "k.hdfs.fileType=SequenceFile".to_owned(), "k.serializer=avro_event".to_owned()];
    kinds.push("k.serializer=avro_event; k.serializer.compressionCodec=snappy".to_owned());
    kinds.push("k.serializer=avro_event; k.hdfs.fileType=CompressedStream; k.hdfs.codeC=gzip".to_owned());
    for codec in ["gzip", "default", "bzip2", "snappy", "lz4"] {
        kinds.push(format!("k.hdfs.fileType=CompressedStream; k.hdfs.codeC={codec}"));
        kinds.push(format!("k.hdfs.fileType=SequenceFile; k.hdfs.codeC={codec}"));
    }
    merges_the_files_of_flume(&kinds, 4);
}

/// The command's first rename is the one that tries whether the store is safe for merging.
#[test]
#[ignore = "needs strace: tests/second-tier"]
fn a_command_that_is_killed_while_it_tries_the_store_leaves_nothing_after_its_next_run() {
    let collector = Collector::new();
    collector.configure(&usual(collector.port, "memory", "file:out/%Y%m%d"));
    let day = collector.path("out/20240305");
    std::fs::create_dir_all(&day).unwrap();
    for name in ["FlumeData.1709622489001", "FlumeData.1709622489002"] {
        std::fs::write(day.join(name), "line\n").unwrap();
    }
    let merge = "merge out -f flume.conf --apply";
    let mut killed = collector.prepare("strace".as_ref());
    killed.args(["-f", "-e", "trace=renameat2", "-e", "inject=renameat2:signal=KILL"]);
    killed.arg(&collector.program).args(merge.split(' ')).output().unwrap();
    let left = files_in(&day);
    assert!(left.iter().any(|path| path.to_string_lossy().contains(".millpond-trial-")), "{left:?}");

    collector.run(merge);
    assert_eq!(day.read_dir().unwrap().count(), 1, "{:?}", files_in(&day));
    assert_eq!(collector.run("cat out"), "line\nline\n");
}
