//! The ledger: which events are not yet delivered, which files are not yet finished, and which periods are complete.
//!
//! Only the journal changes what it says of events. Other modules get a handle on their own part: [`LedgerFiles`],
//! [`LedgerPartitions`], or a [`Section`].

mod bookmark;
mod directories;
mod entries;
mod events;
mod files;
mod periods;
mod saved;
mod section;
mod state;
mod store;
mod v1;
mod v2;
mod v3;

pub(super) use bookmark::BOOKMARKS;
pub use bookmark::Bookmark;
pub use directories::{LedgerPartitions, UnfinishedFile};
pub use entries::{
    Announcement, FileEntry, FileId, Fill, FinalName, Origin, Pending, RejectChange, SourceKind, SourcePosition, Stage,
    Transfer,
};
pub use files::LedgerFiles;
pub use periods::{Causes, Counts, Directory, Fact, Filed, Heard, Hold, Unpublished};
pub(super) use saved::SharedLedger;
pub use saved::{Closed, Empty, OnDisk, Saved, SavedFile, Unclosed};
pub use section::{Section, Sections};
pub use state::Checkpoint;
pub(super) use state::Ledger;
pub(super) use store::{LedgerStore, read, sync};
