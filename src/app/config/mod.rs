//! From a Flume properties file to checked types, with every fault reported at its line.

mod agent;
mod avro_sink;
mod channels;
mod file_options;
mod finding;
mod groups;
mod hdfs_sink;
mod input;
mod interceptors;
mod jaas;
mod kafka;
mod kafka_client;
mod kafka_security;
mod lints;
mod listening;
mod metastore;
mod one_reading;
mod parquet;
mod partitions;
pub mod properties;
mod reading;
mod registry;
mod rejects;
mod section;
mod selectors;
mod sinks;
mod sources;
mod substitute;
#[cfg(test)]
mod tests;
mod tls_keys;
mod url_keys;
mod way_out;

use std::collections::BTreeSet;

pub use agent::{Agent, Output, Sink, Source};
pub use finding::{Finding, Severity};
pub use input::{Context, File};
pub use kafka_security::JAAS_FILE;
pub use parquet::delimiter;

use section::{KINDS, Section, Table};

pub const MAX_FILE_BYTES: usize = 16 << 20;

/// With errors among the findings, the agent holds only the components that have none.
pub struct Loaded {
    pub agent: Agent,
    pub findings: Vec<Finding>,
}

impl Loaded {
    pub fn errors(&self) -> usize {
        self.findings.iter().filter(|finding| finding.severity == Severity::Error).count()
    }
}

/// Later files override earlier ones.
pub fn load(files: &[File], name: Option<&str>, context: &Context, now_ms: i64) -> Loaded {
    let mut findings = Vec::new();
    let entries: Vec<_> = files.iter().flat_map(|file| properties::parse(file, &mut findings)).collect();
    let agents: BTreeSet<_> = entries
        .iter()
        .filter_map(|entry| entry.key.split_once('.').filter(|(_, kind)| KINDS[..3].contains(kind)))
        .map(|(name, _)| name.to_owned())
        .collect();
    let agent = match choose(&agents, name) {
        Ok(name) => {
            let mut entries = substitute::apply(entries, name, &agents, context, now_ms, &mut findings);
            for entry in entries.values_mut() {
                url_keys::strip(entry, &mut findings);
            }
            let table = Table::new(entries);
            let agent = read_agent(&table.section(name), context, now_ms);
            findings.extend(table.finish(name));
            agent
        }
        Err((message, remedy)) => {
            let file = files.first().map_or("", |file| &file.name);
            findings.push(Finding {
                severity: Severity::Error,
                file: file.to_owned(),
                line: None,
                text: None,
                message,
                remedy,
            });
            Agent::default()
        }
    };
    findings.sort_by_key(|finding| (files.iter().position(|file| file.name == finding.file), finding.line));
    findings.dedup();
    Loaded { agent, findings }
}

fn choose<'a>(agents: &'a BTreeSet<String>, name: Option<&str>) -> Result<&'a str, (String, String)> {
    let all = agents.iter().cloned().collect::<Vec<_>>().join(", ");
    match (name, agents.first()) {
        (_, None) => Err((
            "the file defines no agent".into(),
            "List its parts, as in `a1.sources = r1`, `a1.channels = c1` and `a1.sinks = k1`".into(),
        )),
        (Some(name), _) => agents
            .get(name)
            .map(String::as_str)
            .ok_or((format!("the file has no agent `{name}`"), format!("Give -n one of: {all}"))),
        (None, Some(only)) if agents.len() == 1 => Ok(only),
        (None, _) => Err(("the file has several agents".into(), format!("Choose with -n: {all}"))),
    }
}

fn read_agent(root: &Section, context: &Context, now_ms: i64) -> Agent {
    root.components("configfilters").iter().for_each(way_out::check_filter);
    let channel_sections = root.components("channels");
    let sink_sections = root.components("sinks");
    let source_sections = root.components("sources");
    let listed: Vec<_> = channel_sections.iter().map(|channel| channel.name().to_owned()).collect();
    if listed.is_empty() || sink_sections.is_empty() && source_sections.is_empty() {
        root.error("channels", "the agent has nothing to run", "List at least a channel, and a source or a sink");
    }
    let sources = source_sections.iter().filter_map(|source| sources::read(source, &listed, context)).collect();
    let mut agent = Agent { name: root.name().to_owned(), sources, ..Agent::default() };
    for section in channel_sections.iter().filter(|channel| channel.get("type") == Some(kafka::CHANNEL)) {
        let name = section.name();
        let has_sources = source_sections.iter().any(|source| source.list("channels").contains(&name));
        let has_sinks = sink_sections.iter().any(|sink| sink.get("channel") == Some(name));
        let kafka::Channel { reading, writing } = kafka::channel(section, has_sources, has_sinks, context);
        agent.sources.extend(reading.map(|settings| sources::of_channel(name, settings)));
        agent.kafka_channels.extend(writing.map(|destination| (name.to_owned(), destination)));
    }
    let channels: Vec<_> =
        channel_sections.iter().filter_map(|channel| channels::read(channel, &agent, context)).collect();
    for section in &channel_sections {
        let is_file =
            channels.iter().any(|channel| channel.name == section.name() && channel.kind == crate::journal::Kind::File);
        agent.flume_dirs.extend(is_file.then(|| (section.name().to_owned(), channels::flume_dirs(section, context))));
    }
    let mut sinks: Vec<_> =
        sink_sections.iter().filter_map(|sink| sinks::read(sink, &listed, &channels, context, now_ms)).collect();
    for group in root.components("sinkgroups").iter() {
        groups::apply(group, &mut sinks, &sink_sections);
    }
    for sink in &mut sinks {
        one_reading::follow_event_time(&root.child("sinks").child(&sink.name), sink, &agent.sources);
    }
    for source in agent.sources.iter_mut() {
        one_reading::follow_charset(source, &sinks);
    }
    for section in &channel_sections {
        if let Some(destination) = rejects::read(section, &agent, &sinks, context) {
            agent.rejects.insert(section.name().to_owned(), destination);
        }
    }
    for batcher in agent.sources.iter_mut().map(|source| &mut source.batcher) {
        let fed = sinks.iter().filter(|sink| batcher.channels.contains(&sink.channel));
        batcher.orders_headers = fed.filter_map(Sink::files).any(|files| files.layout.shows_headers());
        // A Kafka channel keeps the rejects of a Kafka source only at least once, so it comes last.
        batcher.reject_channels.sort_by_key(|index| {
            let channel = &batcher.channels[*index];
            (!agent.rejects.contains_key(channel), agent.kafka_channels.contains_key(channel))
        });
    }
    let agent = Agent { channels, sinks, ..agent };
    lints::check(root, &agent);
    agent
}
