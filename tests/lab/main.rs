//! The second tier, against real servers and real Flume: `tests/second-tier`. The full sizes: `tests/soak`.

mod compare;
mod durability;
mod edge;
mod faults;
mod fleet;
mod guides;
mod hadoop;
mod hive;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod kafka_troubles;
mod merging;
#[cfg(feature = "kafka")]
mod package;
mod parquet;
mod partitions;
#[cfg(feature = "kafka")]
mod replay;
mod resending;
mod s3;
mod security;
mod senders;
mod shipping;
mod soak;
#[path = "../support/mod.rs"]
mod support;
mod switching;
mod warehouse;
