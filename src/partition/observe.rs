//! What a batch shows of its periods and its senders. No I/O.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::senders::{UNNAMED, sender_name};
use super::settings::{NEVER, Settings};
use crate::avro::Reader;
use crate::event::{Batch, Event, TIMESTAMP, parse_long};
use crate::time::Slots;

/// Upper bounds, in seconds past the end of the event's period.
pub const LATENESS: [i64; 13] = [0, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 86_400];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lateness {
    /// One for each bound of [`LATENESS`], and one for the rest.
    pub counts: [u64; LATENESS.len() + 1],
    pub seconds: f64,
}

/// What a batch adds, once it is accepted.
pub struct Observed {
    pub lateness: Lateness,
    /// For each sender, the time of its latest event, or of the receipt if that is earlier.
    pub senders: HashMap<String, i64>,
    pub received_ms: i64,
}

pub fn senders_of(settings: &Settings, batch: &Batch, received_ms: i64) -> HashMap<String, i64> {
    let Some(header) = settings.marking.as_ref().and_then(|marking| marking.sender_header.as_ref()) else {
        return Default::default();
    };
    let (mut reader, mut latest) = (Reader::new(&batch.bytes), HashMap::<&[u8], i64>::default());
    for _ in 0..batch.count {
        let (mut sender, mut timestamp) = (None, None);
        let _ = Event::scan(&mut reader, |key, value| {
            if key == header.as_bytes() {
                sender = Some(value);
            } else if key == TIMESTAMP {
                timestamp = Some(value);
            }
        });
        let time = if settings.local_time { Some(received_ms) } else { timestamp.and_then(parse_long) };
        if let Some((sender, time)) = sender.zip(time) {
            let known = latest.entry(sender).or_insert(NEVER);
            *known = time.min(received_ms).max(*known);
        }
    }
    latest
        .into_iter()
        .map(|(name, time)| (sender_name(Some(name)).into_owned(), time))
        .filter(|(name, _)| name != UNNAMED)
        .collect()
}

/// `heard` is told the end of each period that the batch has events for.
pub fn lateness_of(
    settings: &Settings,
    slots: &mut Slots,
    batch: &Batch,
    received_ms: i64,
    mut heard: impl FnMut(i64),
) -> Lateness {
    let mut lateness = Lateness::default();
    let mut note = |period_end: i64, events: u64| {
        heard(period_end);
        let late_ms = received_ms.saturating_sub(period_end).max(0);
        lateness.counts[LATENESS.partition_point(|bound| bound * 1000 < late_ms)] += events;
        lateness.seconds += late_ms as f64 / 1000.0 * events as f64;
    };
    if settings.local_time {
        slots.of(received_ms).into_iter().for_each(|slot| note(slot.period_end, batch.count.into()));
        return lateness;
    }
    let (mut reader, mut run_end, mut run_events) = (Reader::new(&batch.bytes), i64::MAX, 0);
    for _ in 0..batch.count {
        let mut timestamp = None;
        let _ =
            Event::scan(&mut reader, |key, value| timestamp = if key == TIMESTAMP { Some(value) } else { timestamp });
        let Some(slot) = timestamp.and_then(parse_long).and_then(|ms| slots.of(ms)) else { continue };
        if slot.period_end != run_end {
            note(run_end, run_events);
            (run_end, run_events) = (slot.period_end, 0);
        }
        run_events += 1;
    }
    note(run_end, run_events);
    lateness
}
