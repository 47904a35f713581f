//! Records from Kafka, while it is not known whether their offsets are committed.
//!
//! Such a record is pending from its append. No sink sees it and no period passes it, also after a restart, until its
//! source settles it: kept if the group will not read its events again, and otherwise given up.

use std::io;

use super::channel::Channel;
use super::ledger::{Ledger, Pending};
use super::log::SegmentLog;
use super::segment::Found;

/// All that are pending now.
pub fn list(channel: &Channel) -> Vec<Pending> {
    channel.ledger().pending().cloned().collect()
}

/// It does nothing if the record has been settled before. One that is given up may come back until the next save.
pub fn settle(channel: &Channel, first: u64, is_kept: bool) {
    channel.settle(first, is_kept, None);
}

/// At a start: notes those among the records from `number` on, which are newer than the ledger.
pub(super) fn catch_up(log: &SegmentLog, ledger: &mut Ledger, mut number: u64) -> io::Result<()> {
    let mut cursor = None;
    while number < log.end() {
        number = match log.seek(&mut cursor, log.segment_of(number), number, u64::MAX)? {
            Found::Record(record) => {
                record.pending().into_iter().for_each(|pending| ledger.awaits_commit(pending));
                record.numbers.end
            }
            Found::Gap { until: Some(next) } => next,
            Found::Gap { until: None } | Found::TooLarge => log.segment_end(number),
        };
    }
    Ok(())
}
