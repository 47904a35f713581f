//! The sink that writes files. An event passes its parts in this order:
//!
//! 1. `windows` gathers records into a `window`. On any core, the window's events are sorted by their `routing_key`, and
//!    the `encoding` of each run of events is made.
//! 2. `dispatch` asks the `router` for each run's bucket, and gives the run to an `open_file`, to the `parking` or to
//!    the rejects.
//! 3. The file's `buffer` collects runs until it has a unit.
//! 4. A job of `spilling` moves units to the disk if they must wait. A job of `writer` writes them to the store.
//!
//! The sink's `task` owns all state, and never waits for a disk or a store. Jobs do that, and report back by message.
//! `policy` and `faults` decide when to roll, sync, park and pause, and do no I/O.

mod buffer;
mod dispatch;
mod download;
mod encoding;
mod faults;
mod namer;
pub(super) mod naming;
mod open_file;
mod open_files;
mod parking;
pub(super) mod policy;
pub(super) mod preview;
mod probe;
pub mod registry;
mod router;
mod routing_key;
mod row_groups;
pub(super) mod schema;
mod schema_wait;
pub(super) mod settings;
mod shapes;
mod spilling;
mod strays;
pub(super) mod tables;
pub(super) mod task;
mod window;
mod windows;
mod writer;
