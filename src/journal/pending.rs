//! Records whose events also exist elsewhere, while it is not known whether that other copy has been given up.
//!
//! The other copy is in Kafka, in a reject file, or behind a source's bookmarks. Such a record is pending from its
//! append. No sink sees it and no period passes it, also after a restart, until it is settled: kept if the other copy
//! is gone, and otherwise given up.

use std::io;
use std::ops::Range;

use super::channel::Channel;
use super::ledger::{Ledger, Origin, Section, SourcePosition, Transfer};
use super::log::SegmentLog;
use super::segment::Found;

/// The tokens of the transfers that this journal has committed. A token stays until the journals that got its events have
/// saved that they keep them. A crash before that leaves it here for good.
const COMMITTED_TRANSFERS: Section<()> = Section::new("committed-retries");

#[derive(Clone, Debug, PartialEq)]
pub struct FromSource {
    pub numbers: Range<u64>,
    pub position: SourcePosition,
}

impl Transfer {
    pub fn new(home: &Channel) -> Self {
        Self { home: home.id().0, token: home.env.machine.random() }
    }

    fn key(self) -> String {
        format!("{:016x}", self.token)
    }

    /// Commits the transfer. The caller must do that in the same transition of the home's ledger that removes the rejects,
    /// or that stores the bookmarks.
    pub(super) fn commit(self, ledger: &mut Ledger) {
        COMMITTED_TRANSFERS.set(ledger.sections_mut(), &self.key(), &());
    }

    pub fn forget(self, home: &Channel) {
        COMMITTED_TRANSFERS.remove(&mut home.sections(), &self.key());
    }

    fn is_committed_in(self, channel: &Channel) -> bool {
        COMMITTED_TRANSFERS.get(&channel.sections(), &self.key()).is_some()
    }
}

/// The pending records that a source can read again.
pub fn from_sources(channel: &Channel) -> Vec<FromSource> {
    let ledger = channel.ledger();
    let all = ledger.pending().filter_map(|pending| match &pending.origin {
        Origin::Source(position) => Some(FromSource { numbers: pending.numbers.clone(), position: position.clone() }),
        Origin::Transfer(_) => None,
    });
    all.collect()
}

/// Keeps or gives up a pending record, unless it has been settled before. A record that is given up may come back until
/// the next save.
pub fn settle(channel: &Channel, first: u64, is_kept: bool) {
    channel.settle(first, is_kept, None);
}

/// Settles the records of the transfers that the last run has left open. `channels` are all that could be opened.
pub async fn settle_transfers(channels: &[std::sync::Arc<Channel>]) {
    for channel in channels {
        let inherited: Vec<_> = channel
            .ledger()
            .pending()
            .filter(|pending| pending.numbers.start < channel.first_of_run)
            .cloned()
            .collect();
        for pending in inherited {
            let Origin::Transfer(transfer) = pending.origin else { continue };
            let knows_home = channels.iter().any(|home| home.id().0 == transfer.home);
            if !knows_home {
                tracing::warn!(
                    channel = channel.name,
                    "a batch was interrupted, and the journal that knows its outcome is missing. Its events are kept, and may come a second time"
                );
            }
            let is_kept = !knows_home || channels.iter().any(|home| transfer.is_committed_in(home));
            channel.settle(pending.numbers.start, is_kept, None);
            channel.save().await;
        }
    }
}

/// Tells the ledger at a start which of the records from `number` on are pending or rejected. Those are newer than the
/// ledger.
pub(super) fn catch_up(log: &SegmentLog, ledger: &mut Ledger, mut number: u64) -> io::Result<()> {
    let mut cursor = None;
    while number < log.end() {
        number = match log.seek(&mut cursor, log.segment_of(number), number, u64::MAX)? {
            Found::Record(record) => {
                record.note_in(ledger);
                record.numbers.end
            }
            Found::Gap { until: Some(next) } => next,
            Found::Gap { until: None } | Found::TooLarge => log.segment_end(number),
        };
    }
    Ok(())
}
