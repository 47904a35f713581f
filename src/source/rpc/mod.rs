//! Avro RPC as Flume speaks it: the server behind a source, and a client.

mod budget;
mod call;
pub mod client;
mod connection;
mod deflate;
pub mod filter;
mod foreign;
mod frame;
mod hangup;
mod inflater;
pub mod keystore;
mod reader;
mod senders;
mod server;
#[cfg(test)]
mod tests;
pub mod tls;

pub use connection::Settings;
pub use server::Server;
