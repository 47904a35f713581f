//! The `spooldir` source, which takes finished files from a directory, one at a time, and each line once.
//!
//! A file is checked to its end before its first line is taken, so a bad one can be corrected and dropped in again. Its
//! bookmark enters the journal together with its lines, and is synced before the file is renamed or deleted.

mod deserializer;
mod directory;
mod settings;
mod task;
mod tracker;

pub use deserializer::{BadBytes, Deserializer, InputCharset, LineOptions};
pub use settings::{Completion, Order, Settings};
pub use task::SpoolSource;
