//! The Avro source: a server for the protocol in `net::rpc`.

mod connection;
mod hangup;

pub use connection::{Service, Settings};
