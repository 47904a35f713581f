//! What the Millponds that send to one source have last said of themselves. Plain state.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::limits::{LATELY, SENDER_HEARTBEAT, SENDERS, SILENT_SENDER_IS_AWAITED, SILENT_SENDER_IS_LISTED};
use crate::net::rpc::notes::SenderNote;

/// A sender is saved at most this often. What is saved is then older than the truth, which only makes markers wait.
const SAVED_EVERY_MS: i64 = 60_000;

/// What must change in the saved senders, so that a restart remembers who is behind.
#[derive(Default)]
pub struct Changes {
    pub saved: Option<FleetSender>,
    pub forgotten: Vec<String>,
}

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

impl FleetSender {
    pub fn is_silent(&self, now_ms: i64) -> bool {
        now_ms - self.heard_ms > 4 * SENDER_HEARTBEAT.as_millis() as i64
    }
}

impl Fleet {
    /// Takes up the senders that the last run has saved.
    pub fn recall(&mut self, saved: BTreeMap<String, FleetSender>) {
        self.senders = saved;
    }

    pub fn heard(&mut self, name: &str, note: &SenderNote, address: IpAddr, now_ms: i64) -> Changes {
        let mut changes = Changes::default();
        if now_ms.abs_diff(self.tidied_ms) >= LATELY.as_millis() as u64 {
            self.tidied_ms = now_ms;
            let is_gone = |sender: &FleetSender| now_ms - sender.heard_ms >= SILENT_SENDER_IS_LISTED.as_millis() as i64;
            changes.forgotten =
                self.senders.extract_if(.., |_, sender| is_gone(sender)).map(|(name, _)| name).collect();
        }
        let old = self.senders.remove(name);
        if note.has_ended || self.senders.len() >= SENDERS {
            changes.forgotten.extend(old.map(|old| old.name));
            return changes;
        }
        let is_due = old.as_ref().is_none_or(|old| old.heard_ms / SAVED_EVERY_MS != now_ms / SAVED_EVERY_MS);
        let sender = FleetSender {
            name: name.to_owned(),
            address,
            heard_ms: now_ms,
            backlog: note.backlog,
            read_until_ms: note.read_until_ms.map(|time_ms| time_ms.clamp(0, now_ms.max(0))),
            faults: note.faults,
            reused_numbers_ms: old.and_then(|old| old.reused_numbers_ms),
        };
        changes.saved = is_due.then(|| sender.clone());
        self.senders.insert(name.to_owned(), sender);
        changes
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

    /// How far the slowest sender is behind.
    pub fn behind(&self, now_ms: i64) -> Duration {
        let is_awaited = |sender: &&FleetSender| now_ms - sender.heard_ms < SILENT_SENDER_IS_AWAITED.as_millis() as i64;
        let recent = self.senders.values().filter(is_awaited);
        let behind = |sender: &FleetSender| match sender.read_until_ms {
            Some(time_ms) => Duration::from_millis((now_ms - time_ms).max(0).unsigned_abs()),
            None => Duration::MAX,
        };
        recent.map(behind).max().unwrap_or_default()
    }
}
