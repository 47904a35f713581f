//! Parquet files on the local disk.

use crate::support::collector::Collector;
use crate::support::sender::{Sender, event, send};
use crate::support::{files_in, repository, wait_for};
use crate::{configure, failure, running};

const PARQUET: &str = "k.hdfs.fileType=Parquet;";
const WITHOUT_REST: &str = "k.hdfs.fileType=Parquet; k.parquet.restColumn=none;";

fn names(collector: &Collector, dir: &str) -> Vec<String> {
    files_in(&collector.path(dir)).iter().map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect()
}

#[test]
fn an_event_that_does_not_fit_is_rejected_alone_and_the_rest_survives_a_kill() {
    let keys = "k.parquet.schema=id bigint, price decimal(10,2); k.parquet.headerColumns=b; k.hdfs.codeC=zstandard";
    let mut collector = running("file", &format!("{WITHOUT_REST} {keys}"));
    let bodies = [r#"{"ID":"1","price":0.1,"extra":1}"#, r#"{"id":2,"price":"free"}"#, "nonsense", r#"{"id":3}"#];
    send(collector.port, &bodies.map(|body| event(&[("b", "x")], body)));
    wait_for("the rejects", || collector.metric("sink_rejected_events_total") == 2.0);
    wait_for("the dropped field", || collector.run("status").contains("field extra has no column: dropped 1 times"));
    assert_eq!(collector.metric("sink_dropped_fields_total"), 1.0);
    assert!(collector.run("rejects").contains(r#"column price is decimal(10,2), and "..." is not a number"#));
    wait_for("the file", || names(&collector, "out").iter().any(|name| name.starts_with("_FlumeData.")));
    collector.kill();
    collector.start();
    collector.drain();
    assert_eq!(
        collector.run("cat out"),
        "{\"id\":1,\"price\":0.10,\"b\":\"x\"}\n{\"id\":3,\"price\":null,\"b\":\"x\"}\n"
    );
    assert!(matches!(&names(&collector, "out")[..], [name] if name.ends_with(".parquet")));
}

#[test]
fn a_busy_file_gets_its_row_groups_before_its_roll_and_survives_a_kill() {
    let mut collector =
        running("file", &format!("{WITHOUT_REST} k.parquet.schema=id int, text string; k.hdfs.rollInterval=3600"));
    let bodies: Vec<_> = (0..600).map(|id| format!(r#"{{"id":{id},"text":"{id}{}"}}"#, "x".repeat(50_000))).collect();
    for batch in bodies.chunks(20) {
        send(collector.port, &Vec::from_iter(batch.iter().map(|body| event(&[], body.as_str()))));
    }
    let has_row_group = |file: &std::path::PathBuf| file.metadata().is_ok_and(|metadata| metadata.len() > 100_000);
    wait_for("the first row group", || files_in(&collector.path("out")).iter().any(has_row_group));
    assert_eq!(collector.metric("sink_stored_events_total"), 0.0);
    collector.kill();
    collector.start();
    collector.drain();
    assert!(collector.run("cat out") == bodies.join("\n") + "\n");
}

#[test]
fn each_table_has_its_own_schema_and_a_change_starts_a_new_file() {
    let mut collector =
        running("memory", &format!("{WITHOUT_REST} k.parquet.schemaURL=%{{b}}.sql; k.parquet.schemaRefresh=1"));
    std::fs::write(collector.path("one.sql"), "a int").unwrap();
    std::fs::write(collector.path("two.sql"), r#"{"type":"record","name":"R","fields":[{"name":"z","type":"long"}]}"#)
        .unwrap();
    let events = |tables: &[&str]| tables.iter().map(|b| event(&[("b", b)], r#"{"a":1,"z":2}"#)).collect::<Vec<_>>();
    send(collector.port, &events(&["one", "two", "absent", "two/x"]));
    wait_for("both files", || collector.metric("sink_opened_files_total") == 2.0);
    std::fs::write(collector.path("one.sql"), "a int, z").unwrap();
    wait_for("the fault", || collector.run("status").contains("STALE SCHEMA"));
    std::fs::write(collector.path("one.sql"), "a int, z string").unwrap();
    wait_for("the old file to close", || collector.metric("sink_closed_files_total") == 1.0);
    send(collector.port, &events(&["one", "two"]));
    wait_for("the rejects", || collector.metric("sink_rejected_events_total") == 2.0);
    let rejects = collector.run("rejects");
    assert!(rejects.contains("there is no schema") && rejects.contains("can choose a schema"), "{rejects}");
    collector.drain();
    assert_eq!(collector.run("cat out"), "{\"a\":1}\n{\"a\":1,\"z\":\"2\"}\n{\"z\":2}\n{\"z\":2}\n");
    assert_eq!(names(&collector, "out").len(), 3);
}

#[test]
fn events_that_have_waited_for_their_schema_are_not_overtaken() {
    let mut collector = running("memory", &format!("{WITHOUT_REST} k.parquet.schemaURL=%{{b}}.sql; c.capacity=100000"));
    std::fs::write(collector.path("one.sql"), "id int").unwrap();
    let lines: Vec<_> = (0..60_000).map(|id| format!("{{\"id\":{id}}}\n")).collect();
    let mut sender = Sender::connect(collector.port).unwrap();
    for batch in lines.chunks(100) {
        let events: Vec<_> = batch.iter().map(|line| event(&[("b", "one")], line.trim_end())).collect();
        assert!(sender.send(&events).unwrap());
    }
    collector.drain();
    assert!(collector.run("cat out") == lines.concat(), "the rows are not in the order in which they were sent");
}

#[test]
fn two_names_of_one_schema_keep_their_order_in_a_file() {
    let settings = format!("{WITHOUT_REST} k.hdfs.path=file:out; k.parquet.schemaURL=%{{b}}.sql");
    let mut collector = running("memory", &settings);
    let names = ["even", "odd"];
    for name in names {
        std::fs::write(collector.path(&format!("{name}.sql")), "id int").unwrap();
    }
    let lines: Vec<_> = (0..10).map(|id| format!("{{\"id\":{id}}}\n")).collect();
    let events: Vec<_> = (0..10).map(|id| event(&[("b", names[id % 2])], lines[id].trim_end())).collect();
    send(collector.port, &events);
    collector.drain();
    assert_eq!(collector.run("cat out"), lines.concat());
}

#[test]
fn avro_bodies_bring_their_own_columns_and_other_events_are_kept_whole() {
    let mut collector = running("memory", &format!("{WITHOUT_REST} k.parquet.input=avro"));
    let schema = r#"{"type":"record","name":"R","fields":[{"name":"s","type":"string"}]}"#;
    send(collector.port, &[event(&[("flume.avro.schema.literal", schema)], "\x04hi")]);
    collector.drain();
    configure(&collector, "memory", PARQUET);
    collector.start();
    send(collector.port, &[event(&[("b", "whole")], "plain")]);
    collector.drain();
    assert_eq!(collector.run("cat out"), "{\"s\":\"hi\"}\nplain\n");
    assert!(collector.run("cat --json out/whole").contains(r#""headers":{"b":"whole"}"#));
}

#[test]
fn a_large_file_is_verified_and_one_without_a_footer_is_set_aside() {
    let marks =
        "k.hdfs.path=file:out/%Y%m%d; k.partition.manifest=_manifest.json; k.partition.delay=0; k.partition.quiet=1";
    let mut collector = running("memory", &format!("{PARQUET} k.hdfs.codeC=none; {marks}"));
    let body = |number: u32| format!("{number:-<10000}");
    send(
        collector.port,
        &(0..1000).map(|number| event(&[("timestamp", "1709622489123")], body(number))).collect::<Vec<_>>(),
    );
    wait_for("the manifest", || collector.path("out/20240305/_manifest.json").exists());
    collector.drain();
    assert!(collector.run("verify --deep out").contains(": 1000 events\n"));
    let whole = std::fs::read(&files_in(&collector.path("out/20240305"))[0]).unwrap();
    assert!(whole.len() > 9 << 20, "it is read in ranges");
    std::fs::create_dir(collector.path("left")).unwrap();
    std::fs::write(collector.path("left/_F.1709622489124.parquet.tmp"), &whole).unwrap();
    std::fs::write(collector.path("left/_F.1709622489125.parquet.tmp"), &whole[..whole.len() - 9]).unwrap();
    assert!(failure(&collector, "cat left/_F.1709622489125.parquet.tmp").contains("without a footer"));
    collector.run("recover left --older-than 0 --apply --in-use-prefix _");
    assert_eq!(names(&collector, "left"), [".millpond-torn.F.1709622489125.parquet", "F.1709622489124.parquet"]);
    assert!(collector.run("cat left").lines().eq((0..1000).map(body)));
}

#[test]
fn what_schema_prints_is_a_configuration_for_its_samples() {
    for (samples, options, row) in [
        ("\u{feff}{\"id\":1,\"a b\":[1.5]}\r\n\r\nbroken\n", "", r#"{"id":1,"a b":[1.5],"_rest":null}"#),
        ("day\tn\r\n2024-03-05\t007\r\n", r"--delimiter \t --names", r#"{"day":"2024-03-05","n":"007","_rest":null}"#),
    ] {
        let mut collector = Collector::new();
        std::fs::write(collector.path("samples"), samples).unwrap();
        let printed = collector.run(&format!("schema samples --table logs.t {options}"));
        let (keys, table) = printed.split_once("\n\n").unwrap();
        assert!(table.starts_with("CREATE EXTERNAL TABLE `logs`.`t` (\n  `"), "{table}");
        configure(&collector, "memory", &(PARQUET.to_owned() + &keys.replace("parquet.", "k.parquet.")));
        collector.start();
        send(collector.port, &[event(&[], samples.lines().nth(usize::from(!options.is_empty())).unwrap())]);
        collector.drain();
        assert_eq!(collector.run("cat out"), format!("{row}\n"));
    }
}

#[test]
fn the_examples_for_parquet_and_s3_have_no_findings() {
    let mut collector = Collector::new();
    collector.variables = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "x".into())).into();
    for name in ["parquet", "s3"] {
        let report = collector.run(&format!("check -f {}", repository(&format!("examples/{name}.conf")).display()));
        assert!(report.contains("0 error(s), 0 warning(s)"), "{report}");
    }
}
