//! Avro RPC as Flume speaks it: frames, compression, calls and replies, and a client.

pub mod budget;
pub mod call;
pub mod client;
pub mod deflate;
pub mod foreign;
pub mod frame;
pub mod notes;
pub mod reader;
#[cfg(test)]
pub mod tests;
