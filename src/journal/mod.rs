//! A channel's journal: numbered events in checksummed segments, and the ledger of what has been delivered.
//!
//! [`Channel`] is the front. Behind it, four parts each own their state: the segment log, the state of delivery, the
//! ledger with its store, and the reject files.
//!
//! It touches the local disk and the reply marks, and no store.

mod accounts;
mod admission;
mod append;
pub mod bookmarks;
mod channel;
mod claim;
mod delivery;
pub mod import;
mod inspect;
mod ledger;
mod log;
mod numbers;
mod open;
pub mod pending;
mod reading;
mod record;
pub mod rejects;
mod replay;
pub mod replies;
mod requests;
mod segment;
mod settings;
mod spill;
mod spill_state;
mod stamp;
mod tail;
mod take;
#[cfg(test)]
mod tests;
mod upkeep;

pub use accounts::{Account, Fate, Sums};
pub use append::{Appended, Provenance};
pub use channel::{Channel, Claims, Overview, Stats};
pub use claim::{Awaited, Claim, Taken, Unit};
pub use delivery::ClaimedPeriod;
pub use inspect::{Leftovers, id_in, leftovers_in, watermark_in};
pub use ledger::{
    Announcement, Bookmark, Causes, Checkpoint, Closed, Counts, Directory, Empty, Fact, FileEntry, FileId, Filed, Fill,
    FinalName, Heard, Hold, LedgerPartitions, Origin, Saved, SavedFile, Section, Sections, SourcePosition, Stage,
    Transfer, Unclosed, UnfinishedFile, Unpublished,
};
pub use open::open;
pub use rejects::arrivals::UNMATCHED_LIMIT;
pub use replay::Replay;
pub use requests::{Abandoned, AppendError};
pub use settings::{Full, JournalId, Kind, Limits, Settings};
pub use spill::{Spill, SpillLost};
pub use stamp::NEW_ID;
