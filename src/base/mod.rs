//! What every other module needs: events, the clock, the disk, limits, counters and the log.
//!
//! It touches this machine only, and uses no other module.

pub mod avro;
pub mod budget;
pub mod counter;
pub mod disk;
pub mod env;
pub mod event;
pub mod host;
pub mod limits;
pub mod log;
pub mod memory;
pub mod path;
pub mod process;
pub mod secrets;
