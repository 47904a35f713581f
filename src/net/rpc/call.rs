//! Handshake, calls and replies. A call in the usual schema is decoded in place.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::foreign::{BadProtocol, PROTOCOL, Protocol};
use super::notes::{self, CollectorNote, SenderNote};
use crate::base::avro::{self, Malformed, Reader};
use crate::base::event::{Batch, BatchBuilder, Event, excerpt};

/// What every Flume client sends and expects. Hashes are only keys, so ours need not be that of our text.
pub const HASH: [u8; 16] = 0x86aa_dae2_c454_74c0_fe93_ffd0_f235_0a65_u128.to_be_bytes();
pub const MAX_EVENTS: u32 = 1_000_000;
const MAX_PROTOCOLS: usize = 64;

/// The protocols that clients have sent, by their hash.
#[derive(Default)]
pub struct Protocols(Mutex<HashMap<[u8; 16], Arc<Protocol>>>);

/// The server's side of the conversation on one connection.
#[derive(Default)]
pub struct Session {
    /// The client's protocol, once the handshake has named it.
    protocol: Option<Arc<Protocol>>,
    /// The note that came with the last call, if the client is a Millpond.
    pub note: Option<SenderNote>,
}

#[derive(Debug, PartialEq)]
pub enum Call {
    Append(Batch),
    AppendBatch(Batch),
    /// A ping, or a handshake that the client must repeat.
    Nothing,
    /// The call is to be answered with this error.
    Bad(String),
}

impl Call {
    /// Whether its sender keeps the events until it gets an OK. Clients that send single events may never send one
    /// again, and Log4j's appender never does.
    pub fn is_from_sender_that_resends(&self) -> bool {
        matches!(self, Self::AppendBatch(batch) if !batch.events().next().is_some_and(is_from_log4j_appender))
    }
}

/// An agent that passes such an event on resends it. That shows only if the agent has added a header.
fn is_from_log4j_appender(event: Event) -> bool {
    let mut has_own_header = false;
    let mut has_other_header = false;
    event.each_header(|name, _| {
        if name.starts_with(b"flume.client.log4j.") {
            has_own_header = true;
        } else if !name.starts_with(b"flume.avro.schema.") {
            has_other_header = true;
        }
    });
    has_own_header && !has_other_header
}

#[derive(Debug, thiserror::Error)]
pub enum BadMessage {
    #[error("its handshake is malformed: {0}")]
    Handshake(Malformed),
    #[error("its protocol is of no use: {0}")]
    Protocol(#[from] BadProtocol),
    #[error("a call is malformed: {0}")]
    Call(Malformed),
}

impl Session {
    /// The start of the reply, and the call. After an error the connection is of no use.
    pub fn receive(&mut self, message: &Bytes, known: &Protocols) -> Result<(Vec<u8>, Call), BadMessage> {
        let mut reader = Reader::new(message);
        let mut greeting = Vec::new();
        if self.protocol.is_none() {
            let hello = Hello::read(&mut reader).map_err(BadMessage::Handshake)?;
            self.protocol = known.find(&hello)?;
            greeting = hello.answer(self.protocol.is_some());
        }
        let Some(protocol) = &self.protocol else { return Ok((greeting, Call::Nothing)) };
        self.note = notes::read(&mut reader).map_err(BadMessage::Call)?;
        let call = read_call(message, reader, protocol).map_err(BadMessage::Call)?;
        Ok((greeting, call))
    }
}

struct Hello<'a> {
    client_hash: [u8; 16],
    text: Option<&'a [u8]>,
    knows_us: bool,
}

impl<'a> Hello<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let client_hash = reader.fixed(16)?.try_into().map_err(|_| avro::CUT_SHORT)?;
        let text = optional(reader, Reader::bytes)?;
        let knows_us = reader.fixed(16)? == HASH;
        optional(reader, |reader| reader.map(|_, _| ()))?;
        Ok(Self { client_hash, text, knows_us })
    }

    fn answer(&self, client_known: bool) -> Vec<u8> {
        if client_known && self.knows_us {
            return vec![0; 4];
        }
        let mut out = vec![if client_known { 2 } else { 4 }, 2];
        avro::put_bytes(&mut out, PROTOCOL.as_bytes());
        [&out[..], &[2], &HASH, &[0]].concat()
    }
}

pub fn optional<'a, T>(
    reader: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Option<T>, Malformed> {
    match reader.long()? {
        0 => Ok(None),
        1 => read(reader).map(Some),
        _ => Err(Malformed("a choice is out of range")),
    }
}

impl Protocols {
    fn find(&self, hello: &Hello) -> Result<Option<Arc<Protocol>>, BadProtocol> {
        let Some(text) = hello.text else {
            return Ok(if hello.client_hash == HASH {
                Some(Arc::default())
            } else {
                self.0.lock().get(&hello.client_hash).cloned()
            });
        };
        let protocol = Arc::new(Protocol::parse(text)?);
        let mut known = self.0.lock();
        if known.len() >= MAX_PROTOCOLS {
            known.clear();
        }
        known.insert(hello.client_hash, protocol.clone());
        Ok(Some(protocol))
    }
}

fn read_call(message: &Bytes, mut reader: Reader, protocol: &Protocol) -> Result<Call, Malformed> {
    let name = reader.bytes()?;
    let call = match name {
        b"" => return Ok(Call::Nothing),
        b"append" => Call::Append,
        b"appendBatch" => Call::AppendBatch,
        _ => return Ok(Call::Bad(format!("there is no message {}, only append and appendBatch", excerpt(name)))),
    };
    Ok(match protocol.decode(name, reader) {
        Some(decoded) => decoded.map_or_else(|why| Call::Bad(why.to_string()), call),
        None if name == b"append" => call(read_events(message, &mut reader, 1)?),
        None => call(read_array(message, &mut reader)?),
    })
}

fn read_array(message: &Bytes, reader: &mut Reader) -> Result<Batch, Malformed> {
    let mut first = Batch::default();
    let mut joined = BatchBuilder::default();
    while let count @ 1.. = reader.block()? {
        if count > u64::from(MAX_EVENTS - first.count - joined.count) {
            return Err(Malformed("it has more than a million events"));
        }
        let block = read_events(message, reader, count as u32)?;
        if first.count + joined.count == 0 {
            first = block;
        } else {
            // Java sends a single block, so only other clients pay for a copy.
            for event in [std::mem::take(&mut first), block].iter().flat_map(Batch::events) {
                joined.copy(event);
            }
        }
    }
    Ok(if joined.count > 0 { joined.finish() } else { first })
}

fn read_events(message: &Bytes, reader: &mut Reader, count: u32) -> Result<Batch, Malformed> {
    let start = message.len() - reader.rest.len();
    for _ in 0..count {
        Event::scan(reader, |_, _| ())?;
    }
    let bytes = message.slice(start..message.len() - reader.rest.len());
    // A slice keeps its whole frame in memory, and is counted by its own length.
    let in_place = bytes.len() >= message.len() / 2;
    Ok(Batch { count, bytes: if in_place { bytes } else { Bytes::copy_from_slice(&bytes) }, rejected: Vec::new() })
}

/// The reply that says OK or FAILED.
pub fn status_reply(is_taken: bool, note: Option<&CollectorNote>) -> Vec<u8> {
    let mut out = Vec::new();
    notes::put(&mut out, note);
    out.extend([0, if is_taken { 0 } else { 2 }]);
    out
}

pub fn error_reply(text: &str) -> Vec<u8> {
    let mut out = vec![0, 1, 0];
    avro::put_bytes(&mut out, text.as_bytes());
    out
}
