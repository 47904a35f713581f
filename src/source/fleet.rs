//! What the Millponds that send to one source have last said of themselves. Plain state.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{LATELY, SENDERS, SILENT_SENDER_IS_LISTED};
use crate::net::rpc::notes::SenderNote;

#[derive(Default)]
pub struct Fleet {
    senders: BTreeMap<String, FleetSender>,
    /// When the silent senders were last forgotten.
    tidied_ms: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FleetSender {
    pub name: String,
    pub address: IpAddr,
    pub heard_ms: i64,
    pub backlog: u64,
    /// Collectors have all that the sender's sources had up to this time.
    pub read_until_ms: Option<i64>,
    pub faults: u64,
    /// When it last showed that it was cloned or restored.
    pub reused_numbers_ms: Option<i64>,
}

impl Fleet {
    pub fn heard(&mut self, name: &str, note: &SenderNote, address: IpAddr, now_ms: i64) {
        if now_ms.abs_diff(self.tidied_ms) >= LATELY.as_millis() as u64 {
            self.tidied_ms = now_ms;
            self.senders.retain(|_, sender| now_ms - sender.heard_ms < SILENT_SENDER_IS_LISTED.as_millis() as i64);
        }
        let old = self.senders.remove(name);
        if note.has_ended || self.senders.len() >= SENDERS {
            return;
        }
        let sender = FleetSender {
            name: name.to_owned(),
            address,
            heard_ms: now_ms,
            backlog: note.backlog,
            read_until_ms: note.read_until_ms.map(|time_ms| time_ms.clamp(0, now_ms.max(0))),
            faults: note.faults,
            reused_numbers_ms: old.and_then(|old| old.reused_numbers_ms),
        };
        self.senders.insert(name.to_owned(), sender);
    }

    /// The sender's note has counted the events of its own batch as backlog.
    pub fn delivered(&mut self, name: &str, events: u64) {
        if let Some(sender) = self.senders.get_mut(name) {
            sender.backlog = sender.backlog.saturating_sub(events);
        }
    }

    pub fn has_reused_numbers(&mut self, name: &str, now_ms: i64) {
        if let Some(sender) = self.senders.get_mut(name) {
            sender.reused_numbers_ms = Some(now_ms);
        }
    }

    pub fn senders(&self) -> Vec<FleetSender> {
        self.senders.values().cloned().collect()
    }

    /// How far the slowest of the senders that were heard lately is behind.
    pub fn behind(&self, now_ms: i64) -> Duration {
        let recent = self.senders.values().filter(|sender| now_ms - sender.heard_ms < LATELY.as_millis() as i64);
        let behind = |sender: &FleetSender| match sender.read_until_ms {
            Some(time_ms) => Duration::from_millis((now_ms - time_ms).max(0).unsigned_abs()),
            None => Duration::MAX,
        };
        recent.map(behind).max().unwrap_or_default()
    }
}
