//! What real Hive reads from Millpond's files, and from the partitions that Millpond registers.

use crate::support::collector::Collector;
use crate::support::hdfs::{Hdfs, xml};
use crate::support::hive::{Hive, read_with_classes_of};
use crate::support::java::{HIVE_2_3, HIVE_3_1};
use crate::support::metastore::Metastore;
use crate::support::sender::{Event, event, send};
use crate::support::{files_in, usual, wait_for};

const NAMES: &str = "id,t,sm,ok,f,d,price,wide,s,v,c,b,born,seen,tags,m,geo,_rest";
const TYPES: &str = "bigint;tinyint;smallint;boolean;float;double;decimal(10,2);decimal(38,10);string;varchar(3);char(2);binary;\
                     date;timestamp;array<array<string>>;map<string,int>;struct<lat:double,stops:array<struct<n:int>>>;string";
const BODIES: [&str; 3] = [
    r#"{"id":9007199254740993,"t":-128,"sm":300,"ok":true,"f":0.5,"d":0.1,"price":"-19.99","wide":1234567890123456789012345678.0123456789,"s":"页面","v":"abc","c":"xy","b":"aGk=","born":"2024-03-05","seen":"2024-03-05 15:08:09.123456","tags":[["a",null],[]],"m":{"k":1},"geo":{"lat":1.5,"stops":[{"n":1}]},"new":1}"#,
    r#"{"id":2,"d":"NaN","born":"1900-01-02","seen":"1987-07-01 12:00:00"}"#,
    r#"{"id":3,"d":7,"born":"9999-12-31","seen":"9999-12-31 23:59:59"}"#,
];
/// Hive shows a timestamp in its own zone, which is that of the bodies.
const ROWS: [&str; 3] = [
    "9007199254740993|-128|300|true|0.5|0.1|-19.99|1234567890123456789012345678.0123456789|页面|abc|xy|hi|2024-03-05|\
     2024-03-05 15:08:09.123456|[[\"a\",null],[]]|{\"k\":1}|{\"lat\":1.5,\"stops\":[{\"n\":1}]}|{\"new\":1}",
    "2|NULL|NULL|NULL|NULL|NaN|NULL|NULL|NULL|NULL|NULL|NULL|1900-01-02|1987-07-01 12:00:00|NULL|NULL|NULL|NULL",
    "3|NULL|NULL|NULL|NULL|7.0|NULL|NULL|NULL|NULL|NULL|NULL|9999-12-31|9999-12-31 23:59:59|NULL|NULL|NULL|NULL",
];
const CODECS: [&str; 4] = ["snappy", "zstandard", "gzip", "none"];
const TIME: (&str, &str) = ("timestamp", "1709622489123");

fn columns() -> String {
    let columns = NAMES.split(',').zip(TYPES.split(';')).map(|(name, r#type)| format!("`{name}` {type}"));
    columns.collect::<Vec<_>>().join(", ")
}

/// Returns the directory as a URL.
fn write(collector: &mut Collector, directory: &str, keys: &str, events: &[Event]) -> String {
    collector.configure(&(usual(collector.port, "memory", &format!("file:{directory}")) + keys));
    collector.start();
    send(collector.port, events);
    collector.drain();
    format!("file:{}", collector.path(directory).display())
}

fn write_parquet(collector: &mut Collector, directory: &str, key: &str, bodies: &[&str]) -> String {
    let keys = format!("k.hdfs.fileType=Parquet; k.parquet.schema={}; k.hdfs.timeZone=Asia/Shanghai; {key}", columns());
    write(collector, directory, &keys, &bodies.iter().map(|body| event(&[], *body)).collect::<Vec<_>>())
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn hive_4_reads_every_file_type_and_codec() {
    let mut hive = Hive::start(None);
    let mut collector = Collector::new();
    let mut tables = 0;
    let mut create = |hive: &mut Hive, columns: &str, format: &str, location: &str| {
        tables += 1;
        hive.run(&format!("CREATE EXTERNAL TABLE t{tables} ({columns}) STORED AS {format} LOCATION '{location}'"));
        format!("t{tables}")
    };
    let others = ["k.parquet.timestamps=int96", "k.parquet.dictionary=false"].map(str::to_owned);
    for (number, key) in CODECS.map(|codec| format!("k.hdfs.codeC={codec}")).iter().chain(&others).enumerate() {
        let location = write_parquet(&mut collector, &format!("parquet{number}"), key, &BODIES);
        let table = create(&mut hive, &columns(), "PARQUET", &location);
        assert_eq!(hive.run(&format!("SELECT * FROM {table}")), ROWS.map(|row| row.replace('|', "\t")), "{key}");
        // A job has another reader, and skips row groups by their statistics.
        if number == 0 || key.contains("int96") {
            let query = format!("SELECT id, max(seen) FROM {table} WHERE d = 7 AND id < 9 GROUP BY id");
            assert_eq!(hive.run(&query), ["3\t9999-12-31 23:59:59"], "{key}");
        }
    }
    // Hive names the day of an INT96 by the Julian calendar, and no file can tell it otherwise.
    for (number, [key, day]) in
        [["", "1500-01-01"], ["k.parquet.timestamps=int96", "1499-12-23"]].into_iter().enumerate()
    {
        let ancient = r#"{"born":"1500-01-01","seen":"1500-01-01 12:00:00"}"#;
        let location = write_parquet(&mut collector, &format!("ancient{number}"), key, &[ancient]);
        let table = create(&mut hive, &columns(), "PARQUET", &location);
        assert_eq!(
            hive.run(&format!("SELECT born, seen FROM {table}")),
            [format!("1500-01-01\t{day} 12:00:00")],
            "{key}"
        );
    }

    // Hadoop reads zstandard only with its native library, and lzop only with one of others. `compare.rs` has both.
    let lines = ["1\u{1}页面", "2\u{1}b"].map(|body| event(&[], body));
    let mut kinds = vec![["TEXTFILE".to_owned(), String::new()]];
    kinds.push(["SEQUENCEFILE".to_owned(), "k.hdfs.fileType=SequenceFile".to_owned()]);
    for codec in ["gzip", "default", "deflate", "bzip2", "snappy", "lz4"] {
        kinds.push(["TEXTFILE".to_owned(), format!("k.hdfs.fileType=CompressedStream; k.hdfs.codeC={codec}")]);
        kinds.push(["SEQUENCEFILE".to_owned(), format!("k.hdfs.fileType=SequenceFile; k.hdfs.codeC={codec}")]);
    }
    for (number, [format, keys]) in kinds.iter().enumerate() {
        let location = write(&mut collector, &format!("lines{number}"), keys, &lines);
        let table = create(&mut hive, "n int, s string", format, &location);
        assert_eq!(hive.run(&format!("SELECT * FROM {table}")), ["1\t页面", "2\tb"], "{keys}");
    }
    for codec in ["null", "deflate", "snappy", "bzip2", "xz", "zstandard"] {
        let keys = format!("k.serializer=avro_event; k.serializer.compressionCodec={codec}");
        let location = write(&mut collector, &format!("avro{codec}"), &keys, &[event(&[("h", "v")], "plain")]);
        let table = create(&mut hive, "headers map<string,string>, body binary", "AVRO", &location);
        assert_eq!(hive.run(&format!("SELECT * FROM {table}")), ["{\"h\":\"v\"}\tplain"], "{codec}");
    }
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn the_readers_of_hive_2_and_3_read_every_type() {
    let mut collector = Collector::new();
    // Their Parquet has no zstandard of its own.
    for key in ["hdfs.codeC=snappy", "hdfs.codeC=gzip", "hdfs.codeC=none", "parquet.dictionary=false"] {
        write_parquet(&mut collector, "out", &format!("k.parquet.timestamps=int96; k.{key}"), &BODIES);
    }
    let files = files_in(&collector.path("out"));
    let arguments: Vec<_> = [NAMES, TYPES].into_iter().chain(files.iter().map(|file| file.to_str().unwrap())).collect();
    let as_json = |row: &str| {
        let member = |((name, r#type), value): ((&str, &str), &str)| match r#type {
            _ if value == "NULL" => format!("\"{name}\":null"),
            "string" | "varchar(3)" | "char(2)" | "date" | "timestamp" => format!("\"{name}\":{value:?}"),
            _ => format!("\"{name}\":{value}"),
        };
        let members: Vec<_> = NAMES.split(',').zip(TYPES.split(';')).zip(row.split('|')).map(member).collect();
        format!("{{{}}}", members.join(","))
    };
    let expected: Vec<_> = ROWS.repeat(files.len()).into_iter().map(as_json).collect();
    for release in [HIVE_2_3, HIVE_3_1] {
        assert_eq!(read_with_classes_of(release, &arguments), expected, "{release}");
    }
}

/// Standard output, whether or not the command succeeds.
fn printed(collector: &Collector, arguments: &str) -> String {
    String::from_utf8(collector.command(arguments).output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs Java: tests/second-tier"]
fn a_table_and_its_files_are_kept_in_agreement() {
    let hdfs = Hdfs::new(1, 1);
    hdfs.configure("fs.defaultFS=file:///");
    let metastore = Metastore::for_hive(&hdfs);
    let mut hive = Hive::start(Some(&metastore));
    let root = format!("file:{}", hdfs.path("warehouse").display());
    let mut create = |name: &str, definition: &str| {
        hive.run(&format!("CREATE EXTERNAL TABLE {name} {definition} STORED AS PARQUET LOCATION '{root}/{name}'"));
    };
    create("zones", "(id bigint) PARTITIONED BY (ds string, zone string)");
    create("grown", "(id bigint) PARTITIONED BY (ds string)");
    create("dated", "(id bigint) PARTITIONED BY (ds date)");
    create("buckets", "(id bigint) PARTITIONED BY (ds string) CLUSTERED BY (id) INTO 4 BUCKETS");
    let configure = |collector: &Collector, table: &str, parts: &str, keys: &str| {
        let sink = format!(
            "k.hdfs.fileType=Parquet; k.hdfs.rollInterval=1; k.partition.table={table}; k.partition.delay=0; k.partition.quiet=1; {keys}"
        );
        collector.configure(&(usual(collector.port, "file", &format!("{root}/{table}/ds=%Y%m%d{parts}")) + &sink));
    };

    let mut collector = hdfs.collector();
    for [table, keys, words] in [
        ["dated", "", "so Hive would read"],
        ["buckets", "", "is bucketed"],
        ["grown", "k.parquet.schema=id string", "the table has id as bigint, and the files as string"],
        ["grown", "k.parquet.schema=n int, id bigint", "PARQUET_FALLBACK_SCHEMA_RESOLUTION"],
        ["grown", "", "the table has no column _rest"],
    ] {
        configure(&collector, table, "", keys);
        let report = printed(&collector, "check -f flume.conf --connect");
        assert!(report.contains(words), "{report}");
    }

    hive.run(&format!("ALTER TABLE zones ADD PARTITION (ds='20240305', zone='UTC') LOCATION '{root}/elsewhere'"));
    configure(&collector, "zones", "/zone=%{zone}", "");
    collector.start();
    let in_zone = |zone: &str, id: u32| event(&[TIME, ("zone", zone)], format!("{{\"id\":{id}}}"));
    send(collector.port, &[in_zone("Asia/Tokyo", 1), in_zone("Asia/Seoul", 2), in_zone("UTC", 3)]);
    wait_for("the partitions", || hive.run("SHOW PARTITIONS zones").len() == 3);
    assert_eq!(hive.run("SELECT id, zone FROM zones"), ["2\tAsia/Seoul", "1\tAsia/Tokyo"]);
    wait_for("the other location", || printed(&collector, "status").contains("elsewhere, so queries do not see"));

    let tokyo = "zones PARTITION (ds='20240305', zone='Asia/Tokyo')";
    hive.run(&format!("ANALYZE TABLE {tokyo} COMPUTE STATISTICS"));
    let counts_rows = |hive: &mut Hive| hive.run(&format!("DESCRIBE FORMATTED {tokyo}")).concat().contains("numRows");
    assert!(counts_rows(&mut hive));
    send(collector.port, &[in_zone("Asia/Tokyo", 4)]);
    wait_for("the statistics to go", || !counts_rows(&mut hive));
    assert_eq!(hive.run("SELECT count(*) FROM zones WHERE zone = 'Asia/Tokyo'"), ["2"]);
    collector.kill();

    let mut collectors = [0, 1].map(|_| hdfs.collector());
    for collector in &mut collectors {
        configure(collector, "grown", "", "k.parquet.addColumns=true; k.parquet.maxColumns=12; k.partition.quiet=3");
        collector.start();
    }
    for id in 0..10 {
        send(collectors[id % 2].port, &[event(&[TIME], format!("{{\"id\":{id},\"f{id}\":{id}}}"))]);
    }
    collectors.iter().for_each(Collector::wait_until_delivered);
    send(collectors[0].port, &[event(&[TIME], r#"{"id":10,"past_the_limit":1}"#)]);
    wait_for("the limit", || printed(&collectors[0], "status").contains("has reached parquet.maxColumns"));
    collectors[0].wait_until_delivered();
    wait_for("the partition", || !hive.run("SHOW PARTITIONS grown").is_empty());
    let mut rows = hive.run("SELECT id, coalesce(f0, f1, f2, f3, f4, f5, f6, f7, f8, f9, `_rest`) FROM grown");
    rows.sort_by_key(|row| row.len() * 256 + usize::from(row.as_bytes()[0]));
    let expected = (0..10).map(|id| format!("{id}\t{id}")).chain(["10\t{\"past_the_limit\":1}".to_owned()]);
    assert_eq!(rows, expected.collect::<Vec<_>>());

    let site = format!("hive.metastore.uris=thrift://localhost:{} metastore.catalog.default=spark", metastore.port);
    std::fs::write(hdfs.path("conf/hive-site.xml"), xml(&site)).unwrap();
    metastore.tool(&format!("create {root} clicks"));
    let mut collector = hdfs.collector();
    let sink = usual(collector.port, "memory", &format!("{root}/clicks/ds=%Y%m%d/hour=%H"));
    collector.configure(&(sink + "k.partition.table=logs.clicks; k.partition.delay=0; k.partition.quiet=1"));
    collector.start();
    send(collector.port, &[event(&[TIME], "x")]);
    wait_for("the partition in the other catalog", || metastore.tool("list clicks").contains("[20240305, 07]"));
}
