//! `millpond init`.

use crate::support::collector::Collector;
use crate::support::output;
use crate::{failure, write};

#[test]
fn every_printed_configuration_passes_check_without_a_warning() {
    let collector = Collector::new();
    std::fs::create_dir(collector.path("in")).unwrap();
    let mut sources = vec!["avro", "avro://[::1]:1", "http", "syslog://127.0.0.1:1", "logs:in/*.log", "spool:in"];
    if cfg!(feature = "kafka") {
        sources.push("kafka://127.0.0.1:1,127.0.0.1:2/a,b");
    }
    let destinations = [
        "out",
        "hdfs://127.0.0.1:1/events/ --format gzip",
        "s3a://bucket --time-field at --time-zone Asia/Tokyo",
        "hdfs://127.0.0.1:1/t --format parquet --table db.t --metastore thrift://127.0.0.1:1",
        "avro://127.0.0.1:1",
        "avro://127.0.0.1:1,127.0.0.1:2 --time-field meta.at",
    ];
    for source in sources {
        for destination in destinations {
            write(&collector, "flume.conf", &collector.run(&format!("init --from {source} --to {destination}")));
            let report = collector.run("check -f flume.conf");
            assert!(report.contains("0 error(s), 0 warning(s)"), "{source} to {destination}: {report}");
        }
    }
}

#[test]
fn names_with_special_characters_stay_text() {
    let mut collector = Collector::new();
    let odd = r"a b\n ${env:HOME} ü #";
    std::fs::create_dir(collector.path(odd)).unwrap();
    write(&collector, &format!("{odd}/c++(1).log"), "wanted\n");
    write(&collector, &format!("{odd}/c++(1)xlog"), "unwanted\n");
    let text = output(collector.command("init --to file:out --from").arg(format!("logs:{odd}/c++(?).log")));
    write(&collector, "flume.conf", &text);
    collector.spawn("agent -f flume.conf");
    collector.wait_for_log("reading the ");
    collector.drain();
    assert_eq!(collector.run("cat out"), "wanted\n");
}

#[test]
fn the_time_zone_applies_to_event_times_and_to_directories() {
    let collector = Collector::new();
    let mut init = collector.command("init --to out --time-field at --time-zone Asia/Tokyo --columns");
    write(&collector, "flume.conf", &output(init.arg("at timestamp")));
    write(&collector, "sample", r#"{"at":"2025-01-02 03:04:05"}"#);
    let trial = collector.run("try -f flume.conf --now 2025-01-03T00:00:00Z sample");
    assert!(trial.contains("ds=2025-01-02/hour=03") && trial.contains("2025-01-01T18:04:05Z"), "{trial}");
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    let collector = Collector::new();
    for (arguments, words) in [
        ("--to out --from /var/log/a.log", "must begin with"),
        ("--to out --from kafka://broker:9092", "name the topic"),
        ("--to out --from logs:/var/*/a.log", "only in the file's name"),
        ("--to out --from logs:/", "is a directory"),
        ("--to out --from avro://4141", "not HOST:PORT"),
        ("--to collector1:4141", "write avro://"),
        ("--to out --table db.t", "needs --format"),
        ("--to out/%Y", "above the partitions"),
        ("--to out --format parquet", "--columns or --table"),
        ("--to out --format gzip --columns id", "only Parquet"),
        ("--to out --columns id", "parquet.schema"),
        ("--to avro://a:1 --table db.t", "a sender writes no files"),
        ("--to abfs://a/b", "abfs"),
        ("--to s3a://id:hunter2@bucket/a", "Leave them out"),
    ] {
        let printed = failure(&collector, &format!("init {arguments}"));
        assert!(printed.contains(words) && !printed.contains("hunter2"), "{arguments}: {printed}");
    }
}

#[test]
fn try_says_when_the_time_field_is_not_in_a_line() {
    let collector = Collector::new();
    std::fs::write(collector.path("flume.conf"), collector.run("init --to out --time-field at")).unwrap();
    std::fs::write(collector.path("sample"), "{\"at\": \"2025-01-02T03:04:05Z\"}\n{\"time\": 1}\n").unwrap();
    let trial = collector.run("try -f flume.conf --now 2025-01-03T00:00:00Z sample");
    assert!(trial.contains("line 2 gets no time of its own: it holds no time at the configured place"), "{trial}");
    assert!(!trial.contains("line 1 gets no time"), "{trial}");
}
