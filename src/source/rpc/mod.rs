//! Avro RPC as Flume speaks it: the server behind a source, and a client.

mod call;
pub mod client;
mod connection;
mod deflate;
pub mod filter;
mod foreign;
mod frame;
pub mod keystore;
mod reader;
mod server;
#[cfg(test)]
mod tests;
pub mod tls;

pub use connection::Settings;
pub use server::Server;
