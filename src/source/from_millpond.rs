//! Answers the calls of sending Millponds: it notes how far each sender has come, and takes each of its batches once.

use std::net::IpAddr;

use tokio::time::Instant;

use super::intake::Intake;
use super::repeats::{LastBatch, Repeats, Verdict};
use crate::base::event::Batch;
use crate::intake::batcher::{Arrival, Refusal};
use crate::net::rpc::notes::{CollectorNote, SenderNote};
use crate::partition::{SenderProgress, sender_name};

/// What the keys of the bookmarks for sending Millponds begin with.
const SENDER: &str = "sender ";

/// The answer to a call of a sending Millpond.
pub struct Answer {
    pub outcome: Result<(), Refusal>,
    pub note: CollectorNote,
}

impl Intake {
    /// It must be called once the bookmarks have their journals, and before the first call of a sender.
    pub fn recall_senders(&self) {
        self.fleet.lock().recall(self.bookmarks.all(SENDER));
    }

    /// Runs the call of a sending Millpond. A batch that has been taken before counts as taken.
    pub async fn put_from_millpond(&self, batch: Batch, note: &SenderNote, sender: IpAddr, max_frame: usize) -> Answer {
        let batcher = self.batcher();
        let now_ms = batcher.env.now_ms();
        let name = sender_name(Some(note.name.as_bytes()));
        let changes = self.fleet.lock().heard(&name, note, sender, now_ms);
        let saved = changes.saved.map(|sender| self.bookmarks.draft(&format!("{SENDER}{name}"), &sender));
        let forgotten: Vec<_> = changes.forgotten.iter().map(|name| format!("{SENDER}{name}")).collect();
        self.bookmarks.change(saved.as_slice(), &forgotten);
        let progress = match note.read_until_ms {
            _ if note.has_ended => SenderProgress::Ended,
            Some(time_ms) => SenderProgress::ReadUntil(time_ms),
            None => SenderProgress::Unknown,
        };
        batcher.sender_reports(&name, progress);

        let collector = self.repeats.collector_id(&self.bookmarks, &batcher.env).await;
        let mut reply = CollectorNote { collector, max_frame, sender_is_copy: false };
        let Some(id) = note.batch.filter(|_| batch.count > 0) else { return Answer { outcome: Ok(()), note: reply } };
        let _only_call_of_series = self.repeats.lock(id.series).await;
        let last = LastBatch::of(&batch, id, note.run, now_ms);
        match self.repeats.judge(&self.bookmarks, id.series, &last) {
            Verdict::New => {}
            Verdict::Repeat => {
                self.stats.repeated_batches.add(1);
                return Answer { outcome: Ok(()), note: reply };
            }
            Verdict::NumbersAreReused => {
                tracing::warn!(
                    source = self.name,
                    sender = &*name,
                    "a sender was cloned or restored, and may repeat events"
                );
                self.fleet.lock().has_reused_numbers(&name, now_ms);
                reply.sender_is_copy = true;
            }
        }
        let events = batch.count.into();
        let arrival = Arrival { speaks_for_its_senders: !note.is_relay, ..Arrival::sent(Instant::now()) };
        let bookmark = Repeats::bookmark(&self.bookmarks, id.series, &last);
        let outcome = self.put_with_bookmarks(batch, arrival, vec![bookmark]).await;
        if outcome.is_ok() {
            self.repeats.taken(&self.bookmarks, last);
            self.fleet.lock().delivered(&name, events);
        }
        Answer { outcome, note: reply }
    }
}
