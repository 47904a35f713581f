//! The task that moves the events which were rejected before they reached a sink from the journal to the reject files.
//!
//! They enter the journal with the rest of their batch, in records of their own. They need no sink, and are no part of
//! the backlog, so a channel that is full or paused still takes them.

use std::sync::Arc;

use tokio::time::sleep;

use super::{Reject, RejectFile, append};
use crate::base::event::RejectStage;
use crate::base::limits::{DISK_RETRY, REJECT_BUFFER, SINK_TICK};
use crate::journal::accounts::Fate;
use crate::journal::channel::Channel;
use crate::journal::claim::{Claim, Taken};
use crate::journal::replay::Replay;

/// The rule under which an account shows the unmatched events that had no room.
pub const UNMATCHED_LIMIT: &str = "maxUnmatchedBytes";

/// The events that share one write to one file.
struct Gathered {
    file: RejectFile,
    rejects: Vec<Reject>,
    events: Claim,
    bytes: usize,
    has_large_record: bool,
}

pub(in crate::journal) async fn run(channel: Arc<Channel>) {
    let mut replay = Replay::new(&channel);
    loop {
        channel.rejects_arrived.notified().await;
        // The pause lets many small batches share one write.
        sleep(SINK_TICK).await;
        *replay.events.numbers() |= channel.delivery.state.lock().take_rejects();
        let mut files = RejectFile::ALL.map(|file| Gathered::new(&channel, file));
        while let Some(taken) = replay.next().await {
            let is_unmatched = taken.batch().rejection(0).is_some_and(|first| first.stage == RejectStage::Selector);
            let [rejects, unmatched] = &mut files;
            let gathered = if is_unmatched { unmatched } else { rejects };
            gathered.add(&channel, taken);
            if gathered.bytes >= REJECT_BUFFER || gathered.has_large_record {
                gathered.write(&channel).await;
            }
        }
        for gathered in &mut files {
            gathered.write(&channel).await;
        }
    }
}

impl Gathered {
    fn new(channel: &Channel, file: RejectFile) -> Self {
        Self { file, rejects: Vec::new(), events: channel.empty_claim(), bytes: 0, has_large_record: false }
    }

    fn has_room(&self, channel: &Channel) -> bool {
        self.file == RejectFile::Rejects
            || channel.reject_bytes(self.file) + (self.bytes as u64) < channel.limits().max_unmatched_bytes
    }

    fn add(&mut self, channel: &Channel, mut taken: Taken) {
        let batch = taken.batch().clone();
        let mut dropped = channel.empty_claim();
        self.has_large_record |= taken.is_large();
        for (event, rejected) in batch.events().zip(&batch.rejected) {
            // A retry that changes nothing must lose nothing. For other transfers, the intake has looked for room.
            if !self.has_room(channel) && !taken.is_transferred() {
                taken.hand_to(rejected.index, &mut dropped, None);
                continue;
            }
            let reject = Reject {
                received_ms: taken.received_ms(),
                sink: None,
                rejection: rejected.rejection.clone(),
                event: batch.bytes.slice_ref(event.raw),
            };
            self.bytes += reject.weight();
            self.rejects.push(reject);
            taken.hand_to(rejected.index, &mut self.events, None);
        }
        channel.discard(dropped, Fate::Dropped { rule: UNMATCHED_LIMIT });
    }

    /// Writes the gathered events, and keeps trying until the disk takes them. A large record is read again for each try.
    async fn write(&mut self, channel: &Arc<Channel>) {
        let Self { file, rejects, mut events, has_large_record, .. } =
            std::mem::replace(self, Self::new(channel, self.file));
        let Some(first) = rejects.first() else { return };
        let path = channel.dir.join(file.name());
        let reason = &first.rejection.reason;
        if first.rejection.stage != RejectStage::Shipping {
            tracing::warn!(file = %path.display(), "events go to a reject file: {reason}. See `millpond rejects`");
        }
        let is_new = |reject: &&Reject| file == RejectFile::Rejects && reject.rejection.stage != RejectStage::Shipping;
        let new_rejects = rejects.iter().filter(is_new).count();
        while let Err(error) = append(channel, file, rejects.clone(), &mut events).await {
            let fault =
                format!("cannot write {}, so its events wait in the journal: {error}. Check the disk", path.display());
            tracing::error!(channel = channel.name, "{fault}");
            channel.reject_error.replace(Some(fault));
            if has_large_record {
                // Other channels, and an operator who discards rejects to make room, may be waiting for its memory.
                drop(rejects);
                sleep(DISK_RETRY).await;
                channel.delivery.state.lock().rejects_wait(&std::mem::take(events.numbers()));
                channel.rejects_arrived.notify_one();
                return;
            }
            sleep(DISK_RETRY).await;
        }
        channel.reject_error.replace(None);
        channel.stats.rejected_before_sinks.add(new_rejects as u64);
    }
}
