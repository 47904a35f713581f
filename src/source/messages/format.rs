//! From a message to an event. No I/O.

use std::net::{Ipv4Addr, SocketAddr};

use super::syslog::{Headers, Syslog};
use crate::base::event::BatchBuilder;
use crate::base::event::charset::Charset;
use crate::base::host;
use crate::net::listen::Endpoint;
use crate::source::splitting::{Framing, Piece};

#[derive(Clone, Debug, PartialEq)]
pub struct Format {
    pub syntax: Syntax,
    pub peer_headers: PeerHeaders,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Syntax {
    /// The message is the body, which becomes UTF-8.
    Plain(Charset),
    Syslog(Syslog),
}

/// The names of the headers that tell where a message has come from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeerHeaders {
    pub address: Option<String>,
    pub host_name: Option<String>,
    /// Its value has the form `/10.0.0.1:5140`.
    pub address_and_port: Option<String>,
    /// The port that the message has arrived at.
    pub own_port: Option<String>,
}

/// Where a message has come from.
pub struct Peer {
    own_port: u16,
    /// The names and values of the [`PeerHeaders`].
    headers: Vec<(String, String)>,
}

impl Format {
    pub fn is_syslog(&self) -> bool {
        matches!(self.syntax, Syntax::Syslog(_))
    }

    pub(super) fn framing(&self) -> Framing {
        if self.is_syslog() { Framing::Syslog } else { Framing::LineFeed }
    }

    /// `host_name` is needed only if a header shows it.
    pub(super) fn peer(&self, address: SocketAddr, host_name: Option<String>, own_port: u16) -> Peer {
        let names = &self.peer_headers;
        let text = host::java_text(address.ip());
        let with_port = if address.is_ipv6() { format!("/[{text}]:{}", address.port()) } else { format!("/{address}") };
        let all = [
            (&names.host_name, host_name.unwrap_or_else(|| text.clone())),
            (&names.address, text),
            (&names.address_and_port, with_port),
            (&names.own_port, own_port.to_string()),
        ];
        Peer { own_port, headers: all.into_iter().filter_map(|(name, value)| Some((name.clone()?, value))).collect() }
    }

    pub(super) fn add_event(&self, piece: Piece, peer: &Peer, now_ms: i64, batch: &mut BatchBuilder) {
        let mut headers = Headers::new();
        let body = match &self.syntax {
            // Bytes that are not in the charset stay as they are.
            Syntax::Plain(charset) => charset.to_utf8(piece.bytes).unwrap_or(piece.bytes.into()),
            Syntax::Syslog(_) if piece.bytes.is_empty() => return,
            Syntax::Syslog(syslog) => syslog.read(piece, peer.own_port, now_ms, &mut headers),
        };
        for (name, value) in &peer.headers {
            headers.retain(|(other, _)| *other != name.as_bytes());
            headers.push((name.as_bytes(), value.as_bytes().into()));
        }
        batch.push(&headers, &body);
    }

    /// Adds the event for a line from this machine.
    pub fn sample(&self, line: &[u8], endpoint: &Endpoint, now_ms: i64, batch: &mut BatchBuilder) {
        let peer = self.peer((Ipv4Addr::LOCALHOST, 50_000).into(), Some("localhost".to_owned()), endpoint.port);
        self.add_event(Piece { bytes: line, is_cut: false }, &peer, now_ms, batch);
    }
}
