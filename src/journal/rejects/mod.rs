//! The events that a channel keeps for an operator, in two files beside its journal.
//!
//! `file` has the steps on the disk, and `changes` their order around the saves of the ledger. `arrivals` takes the
//! events that were rejected before they reached a sink out of the journal. `counts` tells manifests of them.

pub(super) mod arrivals;
pub(super) mod changes;
pub mod counts;
pub(super) mod file;
mod lines;

pub use changes::{Window, append, append_file, compact, measure};
pub use lines::{Choice, ChosenPeriods, Line, Lines, Reject, RejectLine};

/// The name of the file that keeps a copy of each reject that a replay has taken over. Kafka may no longer have had the
/// reject's record, and then that copy is the only one.
pub const REPLACED_BY_REPLAY: &str = "replaced-by-replay.jsonl";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectFile {
    Rejects,
    /// Events that match no channel. A configuration of Flume's may rely on their being dropped, so they stop nothing.
    Unmatched,
}

impl RejectFile {
    pub const ALL: [Self; 2] = [Self::Rejects, Self::Unmatched];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejects => "rejects.jsonl",
            Self::Unmatched => "unmatched.jsonl",
        }
    }

    /// The second name that the file has while it is changed.
    fn link_name(self) -> &'static str {
        match self {
            Self::Rejects => "changing.link",
            Self::Unmatched => "unmatched.link",
        }
    }
}
