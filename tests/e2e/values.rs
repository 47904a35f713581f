//! A value reaches its table as it was meant, or its event is rejected.

use rustls::pki_types::PrivateKeyDer;

use crate::support::collector::Collector;
use crate::support::mock_registry::MockRegistry;
use crate::support::sender::{event, send};
use crate::support::{files_in, usual, wait_for};
use crate::{configure, failure, running};

const PARQUET: &str = "k.hdfs.fileType=Parquet;";
const BY_FIELD_AT: &str = "r.interceptors=t; r.interceptors.t.type=event_time; r.interceptors.t.jsonField=at;";
const RECORD: &str = r#"{"type":"record","name":"R","fields":[{"name":"s","type":"string"}]}"#;

fn rows(collector: &Collector, directory: &str) -> Vec<String> {
    collector.run(&format!("cat {directory}")).lines().map(str::to_owned).collect()
}

#[test]
fn what_no_column_holds_whole_is_in_the_rest_and_a_tombstone_is_no_fault() {
    let mut collector = running("memory", &format!("{PARQUET} k.parquet.schema=id string, price decimal(10,2)"));
    let bodies = [r#"{"id":"abc","Id":"7","price":0.004,"extra":[1]}"#, r#"{"id":"b","price":"-"}"#];
    send(collector.port, &bodies.map(|body| event(&[], body)));
    send(collector.port, &[event(&[("key", "abc")], "")]);
    wait_for("the tombstone", || collector.metric("sink_tombstones_total") == 1.0);
    wait_for("the note", || collector.run("status").contains("field extra has no column"));
    send(collector.port, &[event(&[], r#"{"payload":{"id":"lost"}}"#)]);
    wait_for("the reject", || collector.metric("sink_rejected_events_total") == 1.0);
    collector.drain();
    let expected = [
        r#"{"id":"abc","price":0.00,"_rest":"{\"Id\":\"7\",\"extra\":[1],\"price\":0.004}"}"#,
        r#"{"id":"b","price":null,"_rest":null}"#,
    ];
    assert_eq!(rows(&collector, "out"), expected);
}

#[test]
fn a_time_without_a_zone_is_one_instant_for_its_directory_and_its_column() {
    let keys = format!(
        "{PARQUET} {BY_FIELD_AT} k.parquet.schema=at timestamp; k.parquet.restColumn=none; k.hdfs.timeZone=UTC"
    );
    let mut collector = Collector::new();
    collector.variables.push(("TZ", "Asia/Shanghai".into()));
    let sink = usual(collector.port, "memory", "file:out/%Y%m%d%H") + &keys;
    collector.configure(&sink);
    collector.start();
    // It is years old, as in a backfill.
    send(collector.port, &[event(&[], r#"{"at":"2024-03-05 15:08:09"}"#)]);
    collector.drain();
    assert_eq!(rows(&collector, "out/2024030507"), [r#"{"at":"2024-03-05T07:08:09Z"}"#]);

    let second = "rb.type=avro; rb.bind=127.0.0.1; rb.port=1; rb.channels=c; rb.interceptors=t
                  rb.interceptors.t.type=event_time; rb.interceptors.t.jsonField=at; rb.interceptors.t.timeZone=UTC";
    collector.configure(&format!("{sink}; {second}"));
    assert!(failure(&collector, "check -f flume.conf").contains("parquet.timeZone"));
    collector.configure(&format!("{sink}; {second}; k.parquet.timeZone=UTC"));
    collector.run("check -f flume.conf");
}

#[test]
fn a_repeated_key_gives_one_hour_with_and_without_the_json_interceptor() {
    for first in ["", "r.interceptors=j t; r.interceptors.j.type=json"] {
        let keys = format!("{PARQUET} {BY_FIELD_AT} {first}; k.parquet.schema=at timestamp; k.hdfs.path=file:out/%H");
        let mut collector = running("memory", &keys);
        send(collector.port, &[event(&[], r#"{"at":"2024-03-05T01:00:00Z","at":"2024-03-05T02:00:00Z"}"#)]);
        collector.drain();
        assert!(rows(&collector, "out/02")[0].starts_with(r#"{"at":"2024-03-05T02:00:00Z""#), "{first}");
    }
}

#[test]
fn a_change_that_spark_could_not_read_waits_for_its_key_also_after_a_restart() {
    let write = |collector: &mut Collector, keys: &str, id: u32| {
        configure(collector, "file", &format!("{PARQUET} k.parquet.restColumn=none; {keys}"));
        collector.start();
        send(collector.port, &[event(&[], format!("{{\"id\":{id},\"new\":1}}"))]);
        wait_for("the file", || collector.metric("sink_opened_files_total") == 1.0);
    };
    let mut collector = Collector::new();
    write(&mut collector, "k.parquet.schema=id bigint", 1);
    collector.drain();
    write(&mut collector, "k.parquet.schema=id string, new int", 2);
    wait_for("the fault", || collector.run("status").contains("UNSAFE SCHEMA CHANGE"));
    assert!(collector.run("status").contains("parquet.acceptChange = id string"));
    collector.drain();
    write(&mut collector, "k.parquet.schema=id string, new int; k.parquet.acceptChange=id string", 3);
    collector.drain();
    write(&mut collector, "k.parquet.schema=id string, new int", 4);
    assert!(collector.run("status").contains("nothing needs a person"));
    collector.drain();
    let expected = [r#"{"id":1}"#, r#"{"id":2,"new":1}"#, r#"{"id":"3","new":1}"#, r#"{"id":"4","new":1}"#];
    assert_eq!(rows(&collector, "out"), expected);
}

#[test]
fn a_registry_is_asked_once_over_tls_and_its_outage_parks_events() {
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    #[expect(deprecated, reason = "a mock needs no post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|tls| tls.with_no_client_auth().with_single_cert(vec![issued.cert.der().clone()], key));
    let registry = MockRegistry::up(Some(tls.unwrap()));
    registry.state().schemas.push(serde_json::json!({"schema": RECORD}));
    registry.state().is_down = true;
    let framed = |id: u8| event(&[], [&[0, 0, 0, 0, id][..], b"\x04hi"].concat());

    let mut collector = running("file", &format!("{PARQUET} k.parquet.input=avro"));
    send(collector.port, &[framed(1)]);
    wait_for("the reject", || collector.metric("sink_rejected_events_total") == 1.0);
    assert!(collector.run("rejects").contains("parquet.schemaRegistry"));

    collector = Collector::new();
    std::fs::write(collector.path("authority.pem"), issued.cert.pem()).unwrap();
    let keys = format!(
        "{PARQUET} k.parquet.input=avro; k.parquet.restColumn=none; k.parquet.schemaRegistry.authorities=authority.pem
         k.parquet.schemaRegistry=https://lab:lab-secret@localhost:{}",
        registry.port
    );
    configure(&collector, "file", &keys);
    collector.start();
    send(collector.port, &[framed(1), framed(1), framed(9)]);
    collector.wait_for_log("503");
    assert_eq!(collector.metric("sink_rejected_events_total"), 0.0);
    registry.state().is_down = false;
    wait_for("the unknown id", || collector.metric("sink_rejected_events_total") == 1.0);
    send(collector.port, &[framed(1)]);
    collector.drain();
    assert_eq!(rows(&collector, "out"), [r#"{"s":"hi"}"#; 3]);
    assert_eq!(registry.state().fetches, 2);
    assert!(!(collector.log() + &collector.run("check -f flume.conf")).contains("lab-secret"));
}

#[test]
fn schemas_may_be_plain_paths_and_whole_statements() {
    let mut collector = Collector::new();
    std::fs::write(collector.path("r.avsc"), RECORD).unwrap();
    let statement = "-- clicks\nCREATE EXTERNAL TABLE IF NOT EXISTS `logs`.`t` (\n  `s` string COMMENT 'a, b'\n)\nSTORED AS PARQUET;\n";
    std::fs::write(collector.path("t.sql"), statement).unwrap();
    let keys = format!("{PARQUET} k.parquet.input=avro; k.serializer.schemaURL=r.avsc; k.parquet.schemaURL=t.sql");
    configure(&collector, "memory", &keys);
    collector.start();
    send(collector.port, &[event(&[], "\x04hi")]);
    collector.drain();
    assert_eq!(rows(&collector, "out"), [r#"{"s":"hi","_rest":null}"#]);
}

#[test]
fn ten_thousand_columns_take_no_more_than_the_sinks_budget() {
    let mut collector = Collector::new();
    let columns: Vec<_> = (0..9999).map(|number| format!("c{number} bigint")).collect();
    std::fs::write(collector.path("wide.sql"), columns.join(",\n")).unwrap();
    configure(&collector, "memory", &format!("{PARQUET} k.parquet.schemaURL=wide.sql"));
    collector.start();
    let events: Vec<_> = (0..4000).map(|number| event(&[], format!("{{\"c{number}\":{number}}}"))).collect();
    send(collector.port, &events);
    wait_for("the backlog", || collector.metric("channel_backlog_events") == 0.0);
    // A changed sink rolls its files.
    configure(&collector, "memory", "");
    wait_for("the roll", || collector.metric("sink_stored_events_total") == 4000.0);
    let peak = collector.peak_mib();
    println!("{peak} MiB");
    assert!(peak < 128.0 && !files_in(&collector.path("out")).is_empty(), "{peak} MiB");
}

#[test]
fn interceptors_and_columns_share_a_format_and_a_charset() {
    let json = "r.interceptors=j t; r.interceptors.j.type=json; r.interceptors.j.onInvalid=drop; r.interceptors.t.jsonField=at";
    let delimited = "r.interceptors=t; r.interceptors.t.column=2; r.interceptors.t.delimiter=|
                     k.parquet.input=delimited; k.parquet.delimiter=|";
    // The second bytes of these two letters are a backslash and a bar.
    for (keys, body, letter) in [
        (json, &b"{\"s\":\"\xe5\x5c\",\"at\":\"3/5/2024 3:08:09 PM\"}"[..], '錦'),
        (delimited, b"\x96\x7c|3/5/2024 3:08:09 PM", '東'),
    ] {
        let keys = format!(
            "{PARQUET} {keys}; k.parquet.schema=s string, at timestamp; k.parquet.charset=GBK; k.hdfs.path=file:out/%Y%m%d
             r.interceptors.t.type=event_time; r.interceptors.t.format=d/M/yyyy h:mm:ss a"
        );
        let mut collector = running("memory", &keys);
        send(collector.port, &[event(&[], body)]);
        collector.drain();
        let row = format!(r#"{{"s":"{letter}","at":"2024-05-03T15:08:09Z","_rest":null}}"#);
        assert_eq!(rows(&collector, "out/20240503"), [row]);
    }
}

#[test]
fn each_topic_has_its_own_types_and_one_that_is_held_back_changes_no_value() {
    let mut collector =
        running("memory", &format!("{PARQUET} k.parquet.input=avro; k.hdfs.path=file:out/topic=%{{b}}"));
    let number = RECORD.replace("string", "long");
    for [topic, schema, body] in [["a", &number, "\x02"], ["b", RECORD, "\x06007"], ["a", RECORD, "\x06007"]] {
        send(collector.port, &[event(&[("b", topic), ("flume.avro.schema.literal", schema)], body)]);
    }
    collector.drain();
    assert_eq!(rows(&collector, "out/topic=a"), [r#"{"s":1,"_rest":null}"#, r#"{"s":7,"_rest":"{\"s\":\"007\"}"}"#]);
    assert_eq!(rows(&collector, "out/topic=b"), [r#"{"s":"007","_rest":null}"#]);
}

#[test]
fn a_rest_column_must_hold_everything_and_gives_each_value_a_name() {
    let mut collector = Collector::new();
    std::fs::write(collector.path("t.sql"), "id int, _rest varchar(10)").unwrap();
    configure(&collector, "memory", &format!("{PARQUET} k.parquet.schemaURL=t.sql"));
    collector.start();
    send(collector.port, &[event(&[], r#"{"id":1,"x":"a","x":"\ud83d"}"#)]);
    collector.wait_for_log("cannot hold every JSON object");
    std::fs::write(collector.path("t.sql"), "id int, _rest map<string,string>").unwrap();
    collector.wait_for_log("a field has no column");
    collector.drain();
    assert_eq!(rows(&collector, "out"), ["{\"id\":1,\"_rest\":{\"x\":\"a\",\"x#2\":\"\u{fffd}\"}}"]);
}
