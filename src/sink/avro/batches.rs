//! Cuts a channel's records into batches for a collector.

use std::sync::Arc;

use crate::base::event::{Batch, BatchBuilder, RejectStage, Rejection};
use crate::base::limits::{HANDOVER_BYTES, HANDOVER_EVENTS, KIB};
use crate::journal::{Channel, Claim, Taken};
use crate::net::rpc::notes::CollectorNote;
use crate::sink::rejects::{Rejects, TakenEvent};

/// The part of a frame that is left free for the call's name and its note.
const CALL_BYTES: usize = KIB / 2;

/// How large a collector's batches may be.
#[derive(Clone, Copy)]
pub struct Size {
    events: u32,
    bytes: usize,
    /// The collector takes no larger event.
    event_bytes: usize,
}

impl Size {
    pub fn for_collector(note: Option<CollectorNote>, batch_size: u32) -> Self {
        let Some(note) = note else {
            return Self { events: batch_size, bytes: HANDOVER_BYTES, event_bytes: usize::MAX };
        };
        let event_bytes = note.max_frame.saturating_sub(CALL_BYTES);
        Self { events: HANDOVER_EVENTS, bytes: HANDOVER_BYTES.min(event_bytes), event_bytes }
    }
}

/// A batch with the claim on its events.
pub struct Gathered {
    pub batch: Batch,
    pub events: Claim,
    pub is_full: bool,
}

/// Dropping it puts the events of its record back to waiting.
pub struct Cutter {
    channel: Arc<Channel>,
    /// The part of a record that the last batch had no room for.
    rest: Option<Taken>,
}

impl Cutter {
    pub fn new(channel: Arc<Channel>) -> Self {
        Self { channel, rest: None }
    }

    pub fn has_rest(&self) -> bool {
        self.rest.is_some()
    }

    /// Takes as many events as wait, up to the size. Those that the collector could never take go to `rejects`.
    pub fn gather(&mut self, size: Size, rejects: &mut Rejects) -> Gathered {
        let mut batch = BatchBuilder::default();
        let mut events = self.channel.empty_claim();
        while let Some(mut record) = self.rest.take().or_else(|| self.channel.take()) {
            let all = record.batch().clone();
            batch.bytes.reserve(all.bytes.len().min(size.bytes));
            for (index, event) in (0..).zip(all.events()) {
                let has_room = batch.count < size.events && batch.bytes.len() + event.raw.len() <= size.bytes;
                if !has_room && batch.count > 0 {
                    drop(record.split_front(index));
                    self.rest = Some(record);
                    return Gathered { batch: batch.finish(), events, is_full: true };
                } else if event.raw.len() > size.event_bytes {
                    let reason =
                        "the event is larger than the collector's maxFrameBytes. Raise that key there, and retry";
                    let event = TakenEvent { record: &mut record, index, raw: all.bytes.slice_ref(event.raw) };
                    rejects.push(event, Rejection::at(RejectStage::Sink, reason), None);
                } else {
                    batch.copy(event);
                    record.hand_to(index, &mut events, None);
                }
            }
        }
        Gathered { is_full: batch.count == size.events, batch: batch.finish(), events }
    }
}
