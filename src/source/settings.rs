//! The settings of a source of any kind.

use super::listener::Ports;
use super::{exec, http, kafka, messages, rpc, spool, tail};
use crate::base::event::{Batch, BatchBuilder};
use crate::net::listen::Endpoint;

#[derive(Clone, Debug, PartialEq)]
pub enum Settings {
    Avro(Box<rpc::Settings>),
    Kafka(Box<kafka::Settings>),
    Tail(Box<tail::Settings>),
    Spool(Box<spool::Settings>),
    Exec(Box<exec::Settings>),
    Http(Box<http::Settings>),
    /// `netcat`, `syslogtcp` or `multiport_syslogtcp`.
    Tcp(Box<messages::TcpSettings>),
    /// `netcatudp` or `syslogudp`.
    Udp(Box<messages::UdpSettings>),
}

impl Settings {
    pub fn rpc(&self) -> Option<&rpc::Settings> {
        if let Self::Avro(settings) = self { Some(settings) } else { None }
    }

    pub fn kafka(&self) -> Option<&kafka::Settings> {
        if let Self::Kafka(settings) = self { Some(settings) } else { None }
    }

    /// The TCP ports that the source is to listen on.
    pub fn ports(&self) -> Option<&Ports> {
        match self {
            Self::Avro(settings) => Some(&settings.ports),
            Self::Http(settings) => Some(&settings.ports),
            Self::Tcp(settings) => Some(&settings.ports),
            _ => None,
        }
    }

    pub fn is_udp(&self) -> bool {
        matches!(self, Self::Udp(_))
    }

    /// The addresses that the source is to listen on, with TCP or with UDP.
    pub fn endpoints(&self) -> &[Endpoint] {
        match self {
            Self::Udp(settings) => std::slice::from_ref(&settings.endpoint),
            _ => self.ports().map_or(&[], |ports| &ports.endpoints),
        }
    }

    pub fn first_port(&self) -> Option<u16> {
        Some(self.endpoints().first()?.port)
    }

    /// What the source reads, unless it listens. It never has a command's arguments, which may hold a secret.
    pub fn what_it_reads(&self) -> Option<String> {
        match self {
            Self::Kafka(settings) => Some(settings.to_string()),
            Self::Tail(settings) => Some(settings.to_string()),
            Self::Spool(settings) => Some(settings.to_string()),
            Self::Exec(settings) => Some(settings.to_string()),
            _ => None,
        }
    }

    /// Whether the source itself may set the `timestamp` header.
    pub fn sets_timestamp(&self) -> bool {
        match self {
            Self::Tcp(settings) => settings.format.is_syslog(),
            Self::Udp(settings) => settings.format.is_syslog(),
            _ => false,
        }
    }

    /// The events that the source would make of one line, for `millpond try`. `offset` counts the lines before it for
    /// Kafka, and their bytes for a file.
    pub fn sample(&self, line: &[u8], offset: u64, now_ms: i64) -> Result<Batch, http::BadRequest> {
        let mut batch = BatchBuilder::default();
        match self {
            Self::Kafka(settings) => return Ok(kafka::sample(settings, line, offset as i64, now_ms)),
            Self::Http(settings) => return settings.handler.sample(line),
            Self::Tail(settings) => settings.sample(line, offset, &mut batch),
            Self::Spool(settings) => settings.sample(line, &mut batch),
            Self::Tcp(settings) => settings.format.sample(line, &settings.ports.endpoints[0], now_ms, &mut batch),
            Self::Udp(settings) => settings.format.sample(line, &settings.endpoint, now_ms, &mut batch),
            Self::Avro(_) | Self::Exec(_) => batch.push_body(line),
        }
        Ok(batch.finish())
    }
}
