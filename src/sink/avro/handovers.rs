//! The batches of one channel that have gone to a Millpond, which has not confirmed them yet.
//!
//! Such a batch is a handover. It is in flight while a sink waits for its reply, and otherwise in doubt. The ledger has
//! each handover before its first byte is sent, so a start finds all batches that some collector may have.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::base::event::{Batch, BatchBuilder};
use crate::journal::{Channel, Claim, Fate, Replay, Section};
use crate::net::rpc::notes::{BatchId, Run};

/// The handovers, by their serial numbers.
const HANDOVERS: Section<Handover> = Section::new("handovers");
/// This section has one value, under the empty key.
const NUMBERING: Section<Numbering> = Section::new("handover-numbering");

#[derive(Clone, Serialize, Deserialize)]
struct Handover {
    id: BatchId,
    collector: u64,
    /// The host and port at which the collector was.
    address: String,
    sent_ms: i64,
    events: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Numbering {
    sender: u64,
    next_serial: u64,
}

pub struct Handovers {
    channel: Arc<Channel>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` until a sink needs it.
    run: Option<Run>,
    /// The handovers in doubt, by their serial numbers.
    doubts: BTreeMap<u64, Doubt>,
    resent_elsewhere: u64,
}

struct Doubt {
    handover: Handover,
    events: Claim,
}

/// What `status` shows of a channel's batches in doubt.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Doubts {
    pub events: u64,
    /// When the oldest batch was sent.
    pub oldest_ms: Option<i64>,
    /// The address to which it was sent.
    pub address: String,
    /// The events that were sent elsewhere since the start. Each may be stored twice.
    pub possible_repeats: u64,
}

/// A handover in flight. Dropping it leaves the handover in doubt.
pub struct Flight {
    owner: Arc<Handovers>,
    handover: Handover,
    /// The events that have yet to be read from the journal, if the batch is sent again.
    unread: Replay,
    events: Claim,
}

impl Handovers {
    /// Claims the events that the last run has left in doubt. It must be called before any sink of the channel runs.
    pub fn new(channel: Arc<Channel>) -> Arc<Self> {
        let stored: Vec<_> = {
            let sections = channel.sections();
            HANDOVERS.keys(&sections).filter_map(|key| HANDOVERS.get(&sections, key)).collect()
        };
        let handovers = Arc::new(Self { channel, state: Mutex::default() });
        for handover in stored {
            let events = handovers.channel.claim_again(&handover.events);
            drop(handovers.flight(handover, events));
        }
        handovers
    }

    fn flight(self: &Arc<Self>, handover: Handover, events: Claim) -> Flight {
        Flight { owner: self.clone(), handover, unread: Replay::new(&self.channel), events }
    }

    fn numbering(&self) -> Option<Numbering> {
        NUMBERING.get(&self.channel.sections(), "")
    }

    pub fn run(&self) -> Run {
        let random = || self.channel.env.machine.random();
        *self.state.lock().run.get_or_insert_with(|| {
            let numbering = self.numbering().unwrap_or_else(|| Numbering { sender: random(), next_serial: 0 });
            Run { sender: numbering.sender, id: random(), first_serial: numbering.next_serial }
        })
    }

    /// Gives this sender another id, as a collector has found that it is a copy of some other one.
    pub fn take_new_id(&self) {
        let run = Run { sender: self.channel.env.machine.random(), ..self.run() };
        self.state.lock().run = Some(run);
    }

    /// Begins the handover of these events to a collector, and returns once the ledger on disk has it.
    pub async fn begin(self: &Arc<Self>, mut events: Claim, series: u64, collector: u64, address: String) -> Flight {
        let sender = self.run().sender;
        let ranges = events.ranges();
        let handover = {
            let mut sections = self.channel.sections();
            let serial = NUMBERING.get(&sections, "").map_or(0, |numbering| numbering.next_serial);
            NUMBERING.set(&mut sections, "", &Numbering { sender, next_serial: serial + 1 });
            let sent_ms = self.channel.env.now_ms();
            let handover = Handover { id: BatchId { series, serial }, collector, address, sent_ms, events: ranges };
            HANDOVERS.set(&mut sections, &serial.to_string(), &handover);
            handover
        };
        let flight = self.flight(handover, events);
        self.channel.save().await;
        flight
    }

    /// Takes up the oldest batch that is in doubt with this collector.
    pub fn resume(self: &Arc<Self>, collector: u64) -> Option<Flight> {
        let is_its_own = |_: &u64, doubt: &mut Doubt| doubt.handover.collector == collector;
        let (_, doubt) = self.state.lock().doubts.extract_if(.., is_its_own).next()?;
        let mut flight = self.flight(doubt.handover, self.channel.empty_claim());
        flight.unread.events.absorb(doubt.events);
        Some(flight)
    }

    pub fn are_all_confirmed(&self) -> bool {
        HANDOVERS.keys(&self.channel.sections()).next().is_none()
    }

    pub fn has_doubt_at(&self, address: &str) -> bool {
        self.state.lock().doubts.values().any(|doubt| doubt.handover.address == address)
    }

    /// Lets any sink have the batches that went to this address at least so long ago.
    pub fn release_overdue(&self, address: &str, patience: Duration) {
        let now_ms = self.channel.env.now_ms();
        self.release(|handover| {
            handover.address == address && now_ms.saturating_sub(handover.sent_ms) >= patience.as_millis() as i64
        });
    }

    /// Lets any sink have all batches in doubt. Returns the number of their events.
    pub fn release_all(&self) -> u64 {
        self.release(|_| true)
    }

    fn release(&self, is_chosen: impl Fn(&Handover) -> bool) -> u64 {
        let mut state = self.state.lock();
        let released: Vec<_> = state.doubts.extract_if(.., |_, doubt| is_chosen(&doubt.handover)).collect();
        let mut total = 0;
        for (_, Doubt { handover, events }) in released {
            tracing::warn!(
                channel = self.channel.name,
                events = events.len(),
                "a batch that {} has never confirmed goes to any collector now, and may be stored twice",
                handover.address
            );
            total += events.len();
            self.forget(&handover);
        }
        state.resent_elsewhere += total;
        total
    }

    fn forget(&self, handover: &Handover) {
        HANDOVERS.remove(&mut self.channel.sections(), &handover.id.serial.to_string());
    }

    pub fn doubts(&self) -> Doubts {
        let state = self.state.lock();
        let oldest = state.doubts.values().next().map(|doubt| &doubt.handover);
        Doubts {
            events: state.doubts.values().map(|doubt| doubt.events.len()).sum(),
            oldest_ms: oldest.map(|handover| handover.sent_ms),
            address: oldest.map(|handover| handover.address.clone()).unwrap_or_default(),
            possible_repeats: state.resent_elsewhere,
        }
    }
}

impl Flight {
    pub fn id(&self) -> BatchId {
        self.handover.id
    }

    /// Reads the batch of a handover that was in doubt.
    pub async fn read_again(&mut self) -> Batch {
        let mut batch = BatchBuilder::default();
        while let Some(mut record) = self.unread.next().await {
            record.batch().events().for_each(|event| batch.copy(event));
            for index in 0..record.batch().count {
                record.hand_to(index, &mut self.events, None);
            }
        }
        batch.finish()
    }

    /// The collector has the batch. Returns the number of its events.
    pub fn confirmed(mut self) -> u64 {
        self.owner.channel.discard(self.events.take(), Fate::Stored)
    }

    /// The collector does not have the batch, and no copy is on its way there. The events go back to waiting.
    pub fn withdrawn(mut self) {
        // The handover goes first, as another sink may begin a new one for these events at once.
        self.owner.forget(&self.handover);
        drop(self.events.take());
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut events = self.events.take();
        events.absorb(self.unread.events.take());
        if events.is_empty() {
            self.owner.forget(&self.handover);
        } else {
            let doubt = Doubt { handover: self.handover.clone(), events };
            self.owner.state.lock().doubts.insert(self.handover.id.serial, doubt);
        }
    }
}
