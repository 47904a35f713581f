//! Sinks take records out of a channel. `files` writes them to a store, `avro` sends them to a collector, and `forward`
//! sends them to Kafka or discards them.
//!
//! A sink changes files only through `commit`, and lets events go only through their claims.

mod allowance;
pub mod avro;
pub mod files;
pub mod forward;
mod handle;
mod pool;
mod rejects;
mod services;
mod tap;

pub use files::naming::{Names, Naming, Numbering, without_journal_id};
pub use files::policy::Rolls;
pub use files::preview::{Placement, Preview};
pub use files::schema::SchemaSettings;
pub use files::settings::{Late, Settings};
pub use files::tables::{ColumnSource, FindingKind as ColumnFindingKind, TableSettings};
pub use files::task::start;
pub use handle::{CollectorKind, Handle, Stats, View};
pub use pool::Pool;
pub use services::Services;
pub use tap::Sample;
