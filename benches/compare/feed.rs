//! Where the events of a run come from.

use std::time::Duration;

use crate::load::Load;
use crate::workloads::Workload;

pub enum Feed {
    Senders(Load),
    #[cfg(feature = "kafka")]
    Topic(crate::kafka::Topic),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Flume,
    Millpond,
}

#[cfg_attr(not(feature = "kafka"), expect(unused_variables))]
impl Feed {
    /// A topic is filled with `events`, which each new collector then reads.
    pub fn new(workload: Workload, events: u64) -> Self {
        match workload.senders {
            #[cfg(feature = "kafka")]
            0 => Self::Topic(crate::kafka::Topic::new(workload, events)),
            _ => Self::Senders(Load::new(workload)),
        }
    }

    /// What a new collector needs for it.
    pub fn settings(&self, reader: Reader) -> String {
        match self {
            Self::Senders(_) => String::new(),
            #[cfg(feature = "kafka")]
            Self::Topic(topic) => topic.source(reader),
        }
    }

    /// Flume is frozen meanwhile, so that filling its topic takes none of its time.
    pub fn queue_for_flume(&self, events: u64) {
        #[cfg(feature = "kafka")]
        if let Self::Topic(topic) = self {
            topic.send_to_flume(events);
        }
    }

    /// Returns the sorted times of the replies. A topic has its events already.
    pub fn send(&self, port: u16, events: u64) -> Vec<Duration> {
        match self {
            Self::Senders(load) => load.send(port, events),
            #[cfg(feature = "kafka")]
            Self::Topic(_) => Vec::new(),
        }
    }
}
