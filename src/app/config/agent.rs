//! What a configuration comes to: the components of one agent.

use std::collections::BTreeMap;

use crate::intake::{batcher, rejects};
use crate::java::flume_log;
use crate::net::kafka::Destination;
use crate::{journal, partition, sink, source};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Agent {
    pub name: String,
    pub sources: Vec<Source>,
    pub channels: Vec<journal::Settings>,
    pub sinks: Vec<Sink>,
    /// The topic that the sources of each Kafka channel write to, by the channel's name.
    pub kafka_channels: BTreeMap<String, Destination>,
    /// Where the rejects of each channel go that does not keep them.
    pub rejects: BTreeMap<String, rejects::Destination>,
    /// The directories in which Flume keeps each file channel, by the channel's name.
    pub flume_dirs: BTreeMap<String, flume_log::Dirs>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub name: String,
    pub settings: source::Settings,
    pub batcher: batcher::Settings,
    /// Whether this source is the reading side of a Kafka channel.
    pub is_channel: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    pub name: String,
    pub channel: String,
    pub output: Output,
    /// The sinks of its failover group that come first.
    pub behind: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Files(Box<sink::Settings>),
    Avro(Box<sink::avro::Settings>),
    Kafka(Box<Destination>),
    Discard { log_bytes: Option<usize> },
}

impl Agent {
    /// The port of the first source that listens.
    pub fn first_port(&self) -> Option<u16> {
        self.sources.iter().find_map(|source| source.settings.first_port())
    }

    pub fn is_kafka_channel(&self, name: &str) -> bool {
        self.kafka_channels.contains_key(name)
            || self.sources.iter().any(|source| source.is_channel && self.fills_journal(source, name))
    }

    /// A Kafka channel's journal is filled only from its topic.
    pub fn fills_journal(&self, source: &Source, channel: &str) -> bool {
        source.batcher.channels.iter().any(|name| name == channel)
            && (source.is_channel || !self.kafka_channels.contains_key(channel))
    }
}

impl Sink {
    pub fn files(&self) -> Option<&sink::Settings> {
        if let Output::Files(settings) = &self.output { Some(settings) } else { None }
    }

    pub fn partition(&self) -> Option<&partition::Settings> {
        self.files()?.partition.as_ref()
    }
}
