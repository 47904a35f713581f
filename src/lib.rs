//! Millpond replaces the collector tier of Apache Flume: Avro sources, channels and HDFS sinks.
//!
//! The product is the `millpond` command, and [`main`] is all that this library offers. `docs/maintainers/architecture.md` maps
//! the modules, and `tests/layout.rs` checks that each imports only from those below it.

mod app;
mod base;
mod commit;
mod format;
mod intake;
mod java;
mod journal;
mod net;
mod partition;
#[cfg(test)]
mod sim;
mod sink;
mod source;
mod store;
/// The real servers, for the tests of the contracts.
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;
mod table;
#[cfg(test)]
mod testing;
mod tools;

pub use app::cli::main;
