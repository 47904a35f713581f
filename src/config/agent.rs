//! What a configuration comes to: the components of one agent.

use crate::{batcher, journal, partition, sink, source};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Agent {
    pub name: String,
    pub sources: Vec<Source>,
    pub channels: Vec<journal::Settings>,
    pub sinks: Vec<Sink>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub name: String,
    pub settings: source::Settings,
    pub batcher: batcher::Settings,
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
    Discard { log_bytes: Option<usize> },
}

impl Sink {
    pub fn files(&self) -> Option<&sink::Settings> {
        if let Output::Files(settings) = &self.output { Some(settings) } else { None }
    }

    pub fn partition(&self) -> Option<&partition::Settings> {
        self.files()?.partition.as_ref()
    }
}
