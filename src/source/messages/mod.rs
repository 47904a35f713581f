//! The netcat and syslog sources, which get one message on each line of a connection, or in each datagram.

mod format;
mod names;
mod syslog;
mod tcp;
mod udp;

pub use format::{Format, PeerHeaders, Syntax};
pub use syslog::{CustomFormat, Dialect, KeptFields, Rewrite, Syslog};
pub use tcp::{TcpService, TcpSettings};
pub use udp::{UdpSettings, UdpSource};
