//! The Avro sink, which sends a channel's events to a collector: to Flume at least once, and to Millpond exactly once.
//!
//! Before a batch goes to a Millpond, the ledger saves its events and that collector. Until that collector has
//! answered, no other gets those events. The collector remembers the last batch of each series, and so takes none
//! twice. `handovers` has the sender's half of that, and `source/repeats.rs` the collector's.

mod batches;
mod handovers;
mod progress;
mod task;

use std::time::Duration;

pub use handovers::{Doubts, Handovers};
pub use progress::{Progress, Upstream};
pub use task::{Shared, start};

use crate::net::rpc::client::Destination;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub destination: Destination,
    /// The most events in a batch for Flume, whose channel may take no more. A Millpond gets larger batches.
    pub batch_size: u32,
    /// A connection of this age is replaced by a new one.
    pub reconnect_after: Option<Duration>,
    /// After this time, a batch in doubt goes to any collector, and may be stored twice.
    pub resend_elsewhere_after: Option<Duration>,
}
