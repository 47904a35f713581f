//! Which senders a period waits for. Plain functions of what has been heard from each.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::base::limits::SENDER_NAME;
use crate::java::time::{Calendar, Period};
use crate::journal::Heard;

/// A sender whose events lack the header. No period waits for it.
pub const UNNAMED: &str = "(unnamed)";

/// What a Millpond that sends to this collector says of itself.
#[derive(Clone, Copy)]
pub enum SenderProgress {
    /// Collectors have all that the sender's sources had up to this time.
    ReadUntil(i64),
    /// The sender has not yet caught up since its start.
    Unknown,
    /// The sender has been drained, and will not come back.
    Ended,
}

pub fn sender_name(header: Option<&[u8]>) -> Cow<'_, str> {
    match header {
        None | Some([]) => UNNAMED.into(),
        Some(name) => crate::base::event::text_of(&name[..name.len().min(SENDER_NAME)]),
    }
}

/// The periods that wait for a sender, of those that end after `closed`: it was heard in each or in the one before, and
/// has passed none of them.
pub fn waiting_for(heard: Heard, closed: i64, calendar: Calendar) -> impl Iterator<Item = Period> {
    let periods =
        std::iter::successors(calendar.period(heard.passed.max(closed)), move |period| calendar.period(period.end));
    periods.take_while(move |period| calendar.period_before(*period).is_some_and(|before| before.start <= heard.last))
}

/// This collector's senders, with how far any collector has seen them pass.
pub fn merged<'a>(
    own: &'a BTreeMap<String, Heard>,
    passed_elsewhere: &'a BTreeMap<String, i64>,
) -> impl Iterator<Item = (&'a String, Heard)> {
    own.iter().map(|(name, heard)| {
        (
            name,
            Heard {
                passed: passed_elsewhere.get(name).map_or(heard.passed, |passed| heard.passed.max(*passed)),
                ..*heard
            },
        )
    })
}

/// The senders that hold up periods which end by `due`.
#[derive(Clone, Default, Debug, PartialEq)]
pub struct Awaited {
    pub names: Vec<String>,
    /// The end of the earliest of those periods.
    pub period_end: Option<i64>,
}

pub fn awaited<'a>(
    senders: impl Iterator<Item = (&'a String, Heard)>,
    closed: i64,
    due: i64,
    calendar: Calendar,
) -> Awaited {
    // Many senders have been heard alike, and the calendar is slow.
    let mut first_ends = BTreeMap::new();
    let mut awaited = Awaited::default();
    for (name, heard) in senders {
        let first_end = first_ends
            .entry((heard.passed, heard.last))
            .or_insert_with(|| waiting_for(heard, closed, calendar).next().map(|period| period.end));
        if let Some(end) = first_end.filter(|end| *end <= due) {
            awaited.names.push(name.clone());
            awaited.period_end = Some(awaited.period_end.map_or(end, |earliest| earliest.min(end)));
        }
    }
    awaited
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::java::time::{Grain, Zone};

    #[test]
    fn a_sender_is_awaited_in_its_last_period_and_in_the_next() {
        let calendar = Calendar { zone: Zone::UTC, rounding: None, grain: Grain::Second, shows_offset: false };
        let ends = |passed, last, closed| {
            waiting_for(Heard { passed, last }, closed, calendar).map(|period| period.end).collect::<Vec<_>>()
        };
        assert_eq!(ends(5000, 5000, 0), [6000, 7000]);
        assert_eq!(ends(5000, 5000, 6000), [7000]);
        assert_eq!(ends(2000, 5000, 3000), [4000, 5000, 6000, 7000], "it is behind");
        assert_eq!(ends(7000, 5000, 0), [0; 0], "it has passed at another collector");
    }
}
