//! What a batch shows of its periods and its senders. No I/O.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::senders::{UNNAMED, sender_name};
use super::settings::{NEVER, Settings};
use crate::base::avro::Reader;
use crate::base::event::{Batch, Event, parse_long};
use crate::base::limits::CLOCK_SLACK;
use crate::java::time::Slots;

/// Upper bounds, in seconds past the end of the event's period.
pub const LATENESS: [i64; 13] = [0, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 86_400];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lateness {
    /// A count of events for each bound of [`LATENESS`], and one for the rest.
    pub counts: [u64; LATENESS.len() + 1],
    pub seconds: f64,
}

/// What a batch adds, once it is accepted.
pub struct Observed {
    pub lateness: Lateness,
    /// The earliest end of the periods that the batch has events for.
    pub earliest_end: i64,
    /// For each sender, the time of its latest event, or of the receipt if that is earlier.
    pub senders: HashMap<String, i64>,
    pub received_ms: i64,
    /// A Millpond has sent the batch, and reports for these senders under a name of its own.
    pub is_spoken_for: bool,
}

impl Observed {
    /// `has_stand_ins` says that the time of receipt may stand in for that of an event, which then shows nothing of how
    /// far its sender has come.
    pub fn of(batch: &Batch, received_ms: i64, has_stand_ins: bool, settings: &Settings, slots: &mut Slots) -> Self {
        let mut earliest_end = i64::MAX;
        let sender_header = settings.marking.as_ref().and_then(|marking| marking.sender_header.as_ref());
        let mut lateness = Lateness::default();
        let mut latest = HashMap::<&[u8], i64>::default();
        let mut note = |period_end: i64, events: u64| {
            earliest_end = earliest_end.min(period_end);
            lateness.add(received_ms.saturating_sub(period_end).max(0), events);
        };
        let mut reader = Reader::new(&batch.bytes);
        let mut run_end = i64::MAX;
        let mut run_events = 0;
        for _ in 0..batch.count {
            let mut sender = None;
            let event = Event::scan(&mut reader, |key, value| {
                if sender_header.is_some_and(|name| name.as_bytes() == key) {
                    sender = Some(value);
                }
            });
            let own_time = || event.ok()?.timestamp.and_then(parse_long);
            let Some(time) = (if settings.local_time { Some(received_ms) } else { own_time() }) else { continue };
            let is_stand_in = has_stand_ins && time == received_ms && !settings.local_time;
            // One line with a wrong date would let a sender that is behind pass every period.
            let is_from_the_future = time > received_ms.saturating_add(CLOCK_SLACK.as_millis() as i64);
            if let Some(sender) = sender.filter(|_| !is_stand_in && !is_from_the_future) {
                let known = latest.entry(sender).or_insert(NEVER);
                *known = time.min(received_ms).max(*known);
            }
            let Some(slot) = slots.of(time) else { continue };
            if slot.period_end != run_end {
                note(run_end, run_events);
                run_end = slot.period_end;
                run_events = 0;
            }
            run_events += 1;
        }
        note(run_end, run_events);
        let named = latest.into_iter().map(|(name, time)| (sender_name(Some(name)).into_owned(), time));
        Self {
            lateness,
            earliest_end,
            senders: named.filter(|(name, _)| name != UNNAMED).collect(),
            received_ms,
            is_spoken_for: false,
        }
    }
}

impl Lateness {
    fn add(&mut self, late_ms: i64, events: u64) {
        self.counts[LATENESS.partition_point(|bound| bound * 1000 < late_ms)] += events;
        self.seconds += late_ms as f64 / 1000.0 * events as f64;
    }
}
