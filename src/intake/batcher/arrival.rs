//! A batch as a source hands it over.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::event::{Batch, CountedIn, OnlyFor};
use crate::journal::replies::Call;
use crate::journal::{Abandoned, Account, Bookmark, Origin};

/// What a source knows of how a batch came.
pub struct Arrival {
    /// When the batch began to arrive.
    pub since: Instant,
    /// `None` for a sender that may never send it again.
    pub abandoned: Option<Abandoned>,
    /// Its sender waits for the reply, and sends it again unless that is an OK.
    pub is_resent_unless_answered: bool,
    /// Set if its sender is known to wait for less than is usual: how long the interceptors may take.
    pub patience: Option<Duration>,
    /// Whether the source hands over fewer events in place of this batch after [`Refusal::TooLarge`].
    pub can_be_split: bool,
    /// Its source would lose its place in Kafka's group while the batch waited for `keep-alive`. So a batch that would add
    /// to parked or rejected events is refused at once, and the source offers it again.
    pub must_keep_polling: bool,
    /// The retry that the events belong to, if they come from a reject file.
    pub retry: Option<Retrying>,
    /// Set by `Batcher::put_with_bookmarks`.
    pub bookmarks: Option<Arc<[Bookmark]>>,
    /// Its source is stopping, and nobody else has the events. So only a full disk refuses them.
    pub is_last_copy: bool,
    /// Its sender tells by itself how far it has come, so no marker waits for the names in `partition.senderHeader`.
    pub speaks_for_its_senders: bool,
}

pub struct Retrying {
    /// The retry's own, which hears what becomes of its events.
    pub account: Arc<Account>,
    /// The manifests that have counted these events as rejected.
    pub counted_in: Vec<CountedIn>,
    pub only_for: Option<Arc<OnlyFor>>,
}

impl Arrival {
    /// The arrival of a batch that somebody has begun to send at that time.
    pub fn sent(since: Instant) -> Self {
        Self {
            since,
            abandoned: None,
            is_resent_unless_answered: false,
            patience: None,
            can_be_split: false,
            must_keep_polling: false,
            retry: None,
            bookmarks: None,
            is_last_copy: false,
            speaks_for_its_senders: false,
        }
    }

    /// The arrival of a batch that the collector has fetched itself.
    pub fn fetched() -> Self {
        Self { can_be_split: true, must_keep_polling: true, ..Self::sent(Instant::now()) }
    }
}

/// Events that a source has in one piece.
#[derive(Clone)]
pub struct Part {
    pub batch: Batch,
    pub received_ms: i64,
    pub entry: Entry,
    /// Where the other copy of the events is, if they are from Kafka or from a reject file.
    pub origin: Option<Origin>,
}

/// The first step that a part's events take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    Interceptors,
    Selector,
}

impl Part {
    pub fn new(batch: Batch, received_ms: i64) -> Self {
        Self { batch, received_ms, entry: Entry::Interceptors, origin: None }
    }
}

/// What is the same for all shares of one batch.
pub(super) struct Transaction {
    pub arrival: Arrival,
    /// The reply mark of the batch, if its sender sends it again unless it is answered.
    pub call: Option<Arc<Call>>,
    /// Whether some events have got the time of receipt for want of their own.
    pub has_stand_in_times: bool,
    /// Set if the batch becomes a single record, which then carries these.
    pub bookmarks: Option<Arc<[Bookmark]>>,
}
