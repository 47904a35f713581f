//! For what Millpond does not run: the built-in that does the same, or how to keep that part in Flume.

use super::kafka;
use super::section::{Section, is};

fn refuse(section: &Section, message: String, remedy: String) {
    section.accept_all();
    section.error("type", message, remedy);
}

fn relay(section: &Section, what: &str) -> String {
    let agent = section.prefix.split('.').next().unwrap_or_default();
    let sink = format!("  {agent}.sinks.millpond");
    format!(
        "Keep {what} in a Flume agent, and give that agent this sink in place of its HDFS sink:\n  {agent}.sinks = millpond\n{sink}.type = avro\n\
         {sink}.channel = ITS_CHANNEL\n{sink}.hostname = THIS_HOST\n{sink}.port = 4545\nHere, receive from it with a source of type avro on that port"
    )
}

fn misspelt(kind: &str, built_in: &[&str]) -> Option<String> {
    let near = built_in.iter().find(|name| {
        strsim::osa_distance(name, kind.to_lowercase().split_whitespace().next().unwrap_or_default()) <= 1
    });
    near.map(|name| format!("Write exactly `{name}`"))
}

fn other_kafka(kind: &str, class: &str) -> Option<String> {
    kind.to_lowercase().contains("kafka").then(|| format!("For Flume's own Kafka part, write exactly `{class}`"))
}

pub fn source(section: &Section, kind: &str) {
    let built_in = [
        "avro",
        "taildir",
        "spooldir",
        "exec",
        "http",
        "netcat",
        "netcatudp",
        "syslogtcp",
        "multiport_syslogtcp",
        "syslogudp",
    ];
    let remedy =
        misspelt(kind, &built_in).or(other_kafka(kind, kafka::SOURCE)).unwrap_or_else(|| relay(section, "this source"));
    refuse(
        section,
        format!("Millpond has no source of type `{kind}`, only {} and Kafka's", built_in.join(", ")),
        remedy,
    );
}

pub fn channel(section: &Section, kind: &str) {
    let remedy = misspelt(kind, &["memory", "file"]).or(other_kafka(kind, kafka::CHANNEL)).unwrap_or_else(|| {
        "Write `file`, which survives a power loss, or `memory`, which here survives a crash and spills to disk too"
            .to_owned()
    });
    refuse(section, format!("Millpond has no channel of type `{kind}`"), remedy);
}

pub fn sink(section: &Section, kind: &str) {
    let remedy = misspelt(kind, &["hdfs", "avro", "file_roll", "logger", "null"])
        .or(other_kafka(kind, kafka::SINK))
        .unwrap_or_else(|| {
            relay(section, "this sink and its source")
                + ". If the Flume agent is to serve both sinks, give each a channel of its own"
        });
    refuse(
        section,
        format!("Millpond has no sink of type `{kind}`, only hdfs, avro, file_roll, logger, null and Kafka's"),
        remedy,
    );
}

pub fn interceptor(section: &Section, kind: &str) {
    let built_in = [
        "timestamp",
        "host",
        "static",
        "remove_header",
        "regex_filter",
        "regex_extractor",
        "search_replace",
        "event_time",
        "json",
        "script",
    ];
    let hints = [
        ("time date", "event_time takes the time from a JSON field, a column, a regex group or a header"),
        ("json etl", "json drops or rejects broken events, and copies fields to headers"),
        ("regex extract header type", "json and regex_extractor copy parts of the body to headers"),
        ("filter", "regex_filter drops or keeps events by their body"),
        ("replace mask", "search_replace changes the body"),
        ("host", "host sets the collector's name or address"),
    ];
    let class = kind.rsplit('.').next().unwrap_or_default().to_lowercase();
    let hint = hints.iter().find(|(words, _)| words.split(' ').any(|word| class.contains(word)));
    let hint = hint.map_or_else(|| format!("there are {}", built_in.join(", ")), |(_, hint)| (*hint).to_owned());
    let remedy = misspelt(kind, &built_in).unwrap_or_else(|| {
        format!("See whether a built-in does the same: {hint}.\nFor the rest there is type script. examples/interceptors has recipes that route, rewrite, drop, copy and split, and `millpond try` shows what one does.\nIf it needs more than the event: {}", relay(section, "the interceptor"))
    });
    refuse(section, format!("`{kind}` is no built-in interceptor, and Millpond runs no Java"), remedy);
}

pub fn selector(section: &Section, kind: &str) {
    let remedy = misspelt(kind, &["replicating", "multiplexing", "load_balancing"]).unwrap_or_else(|| {
        format!("multiplexing routes by a header, and load_balancing spreads events. For speed, one channel is enough here.\nIf neither fits: {}", relay(section, "the selector"))
    });
    refuse(section, format!("`{kind}` is no built-in selector, and Millpond runs no Java"), remedy);
}

pub fn serializer(section: &Section, key: &str, kind: &str) {
    section.child(key).accept_all();
    let remedy = "Write TEXT, HEADER_AND_TEXT, AVRO_EVENT or org.apache.flume.sink.hdfs.AvroEventSerializer$Builder, which stores bodies that are Avro already. \
                  If none fits, keep this sink in Flume";
    section.error(key, format!("`{kind}` is no built-in serializer, and Millpond runs no Java"), remedy);
}

pub fn check_filter(section: &Section) {
    if let Some(kind) =
        section.required("type", "env").filter(|kind| !is(kind, "env", "configfilter.EnvironmentVariableConfigFilter"))
    {
        let remedy = "Put the value in an environment variable before the start, and write ${env:NAME}";
        refuse(section, format!("Millpond has no config filter of type `{kind}`, only env"), remedy.to_owned());
    }
}
