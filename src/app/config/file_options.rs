//! The options that the HDFS sink shares with `file_roll` and with its partition keys.

use std::time::Duration;

use super::input::Context;
use super::section::{ANY, Section, is, to_seconds};
use super::way_out;
use crate::format::{AvroCodec, Serializer};
use crate::java::hadoop::Location;
use crate::java::template::{Directory, Template};
use crate::java::time::{Calendar, Rounding, Zone};
use crate::sink::SchemaSettings;
use crate::store::Address;

/// 0 or less turns a rule off.
pub fn roll_after(section: &Section, key: &str, default: i64) -> Option<u64> {
    section.number(key, ANY).unwrap_or(default).try_into().ok().filter(|limit| *limit > 0)
}

pub fn roll_time(section: &Section, key: &str, default: i64) -> Option<Duration> {
    roll_after(section, key, default).map(|seconds| to_seconds(seconds as i64))
}

pub fn serializer(section: &Section, key: &str) -> Option<Serializer> {
    let kind = section.get(key).unwrap_or("TEXT");
    let options = section.child(key);
    let named = |alias, class: &str| is(kind, alias, &format!("serialization.{class}EventSerializer$Builder"));
    let headers = named("header_and_text", "HeaderAndBodyText");
    let bodies = kind == "org.apache.flume.sink.hdfs.AvroEventSerializer$Builder";
    if headers || named("text", "BodyText") {
        return Some(Serializer::Text { headers, newline: options.flag("appendNewline", true) });
    } else if !bodies && !named("avro_event", "FlumeEventAvro") {
        way_out::serializer(section, key, kind);
        return None;
    }
    let name = options.get("compressionCodec").unwrap_or("null");
    let codec = AvroCodec::named(name).unwrap_or_else(|| {
        options.warn(
            "compressionCodec",
            format!("`{name}` is no codec of Avro's, so nothing is compressed"),
            "Write deflate, snappy, bzip2, xz or zstandard, in lower case",
        );
        AvroCodec::Null
    });
    Some(Serializer::Avro {
        bodies,
        codec,
        block_bytes: options.number("syncIntervalBytes", 32..=1 << 30).unwrap_or(2_048_000) as usize,
    })
}

/// Makes the calendar of some templates, if they have a time escape.
#[derive(Clone, Copy)]
pub struct Clock {
    pub zone: Zone,
    pub rounding: Option<Rounding>,
}

impl Clock {
    pub fn calendar(self, templates: &[&Template]) -> Option<Calendar> {
        let grain = templates.iter().filter_map(|template| template.grain()).min()?;
        Some(Calendar {
            zone: self.zone,
            rounding: self.rounding,
            grain,
            shows_offset: templates.iter().any(|template| template.shows_offset()),
        })
    }
}

pub fn template(section: &Section, key: &str, text: &str) -> Option<Template> {
    let template = section.parsed(key, Template::parse(text), "docs/reference/sinks.md lists the escapes")?;
    if let Some(letter) = template.dropped.first() {
        section.warn(
            key,
            format!("%{letter} is no escape, and gives nothing"),
            "Write %% for a percent sign, and %{name} for a header",
        );
    }
    Some(template)
}

/// The cluster, and the path on it.
pub fn directory(section: &Section, key: &str, url: &str, context: &Context) -> Option<(Option<String>, Directory)> {
    let remedy = "Write hdfs://HOST:PORT/PATH, s3a://BUCKET/PATH or file:///PATH. Hadoop's XML files come from -c DIR, HADOOP_CONF_DIR or HADOOP_HOME";
    let Location { cluster, path } = section.parsed(key, context.hadoop.locate(url), remedy)?;
    if cluster.is_none() && !url.to_lowercase().starts_with("file:") {
        section.warn(
            key,
            "the path has no scheme and fs.defaultFS names no cluster, so it is on the local disk",
            remedy,
        );
    }
    let base = if cluster.is_none() && !path.starts_with('/') {
        format!("{}/", context.working_dir.display()).replace('%', "%%")
    } else {
        String::new()
    };
    Some((cluster, Directory::new(template(section, key, &(base + path))?)))
}

/// The cluster of a schema's `hdfs:///` URL.
pub fn default_cluster(store: &Address, context: &Context) -> Option<String> {
    context.hadoop.locate("hdfs:///").ok().and_then(|location| location.cluster).or_else(|| store.cluster.clone())
}

/// Reads where the schemas come from, for a sink whose events have Avro bodies.
pub fn schemas(options: &Section, store: &Address, context: &Context) -> SchemaSettings {
    let default_cluster = default_cluster(store, context);
    let mut allowed: Vec<_> = options.list("allowedSchemaURLs").into_iter().map(str::to_owned).collect();
    if let (true, Some(cluster)) = (allowed.is_empty(), &store.cluster) {
        // The ways in which a URL can name the sink's own cluster.
        let portless = cluster.rsplit_once(':').map(|(host, _)| host).into_iter().chain([cluster.as_str(), "hdfs:"]);
        let same = |prefix: &&str| {
            context.hadoop.locate(&format!("{prefix}/")).is_ok_and(|other| other.cluster.as_ref() == Some(cluster))
        };
        allowed = portless
            .filter(same)
            .map(|prefix| if prefix == "hdfs:" { "hdfs:///" } else { prefix }.to_owned())
            .collect();
    }
    let default_url = options.get("schemaURL").map(|url| with_scheme(url, context));
    SchemaSettings { default_url, allowed, default_cluster, registry: None }
}

/// A schema's plain path is on the local disk.
pub fn with_scheme(url: &str, context: &Context) -> String {
    let has_scheme = url.split_once(':').is_some_and(|(scheme, _)| !scheme.contains('/'));
    if has_scheme { url.to_owned() } else { format!("file:{}", context.working_dir.join(url).display()) }
}
