//! The sending side, for the Avro sink and for `millpond send`.

use std::io;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::budget::Budget;
use super::call::{HASH, optional};
use super::deflate::Deflated;
use super::frame::frame;
use super::notes::{self, CollectorNote, SenderNote};
use super::reader::{FrameReader, Receiving, Stream};
use crate::base::avro::{self, Malformed, Reader};
use crate::base::event::{Batch, excerpt};
use crate::base::limits::MIB;
use crate::net::tls;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub host: String,
    pub port: u16,
    pub deflate_level: Option<u32>,
    pub tls: Option<tls::ClientSettings>,
    pub connect_timeout: Duration,
    pub request_timeout: Duration,
}

impl std::fmt::Display for Destination {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("no answer came within {0:?}")]
    Timeout(Duration),
    #[error(transparent)]
    Keys(#[from] tls::BadTls),
    #[error("the TLS handshake failed: {0}. Compare ssl, compression-type and the certificates at both ends")]
    Handshake(io::Error),
    #[error("the collector closed the connection. Its log may say why")]
    Closed,
    #[error("the server does not know Flume's protocol")]
    Foreign,
    #[error("its reply is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("the collector reports an error: {0}")]
    Reported(String),
}

pub struct Reply {
    /// False if the collector has refused the batch.
    pub is_taken: bool,
    /// `None` unless the collector is a Millpond, and has got a note.
    pub note: Option<CollectorNote>,
}

/// Connects to collectors. The simulation passes a fake.
#[async_trait::async_trait]
pub trait Dialer: Send + Sync {
    async fn connect(&self, destination: &Destination) -> Result<Box<dyn Connection>, Error>;
}

#[async_trait::async_trait]
pub trait Connection: Send {
    /// Sends one batch. After an error, the collector may or may not have it, and the connection is of no use.
    async fn append(&mut self, batch: &Batch, note: Option<&SenderNote>) -> Result<Reply, Error>;

    /// Whether the collector has closed the connection since its last reply.
    fn is_closed(&mut self) -> bool;
}

pub struct RealDialer;

#[async_trait::async_trait]
impl Dialer for RealDialer {
    async fn connect(&self, destination: &Destination) -> Result<Box<dyn Connection>, Error> {
        let limit = destination.connect_timeout;
        let opened = timeout(limit, open_in_either_order(destination)).await;
        let stream = opened.map_err(|_| Error::Timeout(limit))??;
        Ok(Box::new(Client { stream, frames: FrameReader::new(MIB), serial: 0, timeout: destination.request_timeout }))
    }
}

/// With both TLS and deflate, Flume compresses first up to release 1.9, and encrypts first from 1.10 on.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    EncryptFirst,
    CompressFirst,
}

/// A Flume that expects the other order may stay silent. So the second order is tried beside the first, a little later.
async fn open_in_either_order(destination: &Destination) -> Result<Box<dyn Stream>, Error> {
    const HEAD_START: Duration = Duration::from_secs(1);
    let newer = open(destination, Order::EncryptFirst);
    if destination.deflate_level.is_none() || destination.tls.is_none() {
        return newer.await;
    }
    let older = async {
        sleep(HEAD_START).await;
        open(destination, Order::CompressFirst).await
    };
    Ok(select_ok([newer.boxed(), older.boxed()]).await?.0)
}

async fn open(destination: &Destination, order: Order) -> Result<Box<dyn Stream>, Error> {
    let host = destination.host.trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, destination.port)).await?;
    socket.set_nodelay(true)?;
    let deflate_if = |stream: Box<dyn Stream>, wanted: Order| -> Box<dyn Stream> {
        match destination.deflate_level {
            level @ Some(_) if order == wanted => Box::new(Deflated::new(stream, level)),
            _ => stream,
        }
    };
    let mut stream = deflate_if(Box::new(socket), Order::EncryptFirst);
    if let Some(tls) = &destination.tls {
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        let connector = tokio_rustls::TlsConnector::from(tls.load()?);
        stream = Box::new(connector.connect(name, stream).await.map_err(Error::Handshake)?);
    }
    Ok(deflate_if(stream, Order::CompressFirst))
}

struct Client {
    stream: Box<dyn Stream>,
    frames: FrameReader,
    serial: u32,
    timeout: Duration,
}

impl Client {
    async fn next_message(&mut self) -> Result<bytes::Bytes, Error> {
        let budget = Budget::default();
        let frame = self.frames.next(&mut self.stream, &budget, &Receiving::default()).await?;
        Ok(frame.ok_or(Error::Closed)?.message)
    }
}

#[async_trait::async_trait]
impl Connection for Client {
    async fn append(&mut self, batch: &Batch, note: Option<&SenderNote>) -> Result<Reply, Error> {
        let greets = self.serial == 0;
        let mut head = if greets { [&HASH[..], &[0], &HASH, &[0]].concat() } else { Vec::new() };
        notes::put(&mut head, note);
        avro::put_bytes(&mut head, b"appendBatch");
        if batch.count > 0 {
            avro::put_long(&mut head, batch.count.into());
        }
        self.serial = self.serial.wrapping_add(1).max(1);
        let limit = self.timeout;
        let exchange = async {
            let written = self.stream.write_all(&frame(self.serial, &[&head, &batch.bytes, &[0]])).await;
            let flushed = written.and(self.stream.flush().await);
            // A Millpond that stops refuses the next call before it closes, so there may be a reply even after an error.
            self.next_message().await.map_err(|error| flushed.err().map_or(error, Error::Io))
        };
        let message = timeout(limit, exchange).await.map_err(|_| Error::Timeout(limit))??;
        let mut reader = Reader::new(&message);
        if greets && !read_greeting(&mut reader)? {
            return Err(Error::Foreign);
        }
        let note = notes::read(&mut reader)?;
        match (reader.fixed(1)?, reader.long()?) {
            ([0], status) => Ok(Reply { is_taken: status == 0, note }),
            _ => Err(Error::Reported(excerpt(reader.bytes()?))),
        }
    }

    fn is_closed(&mut self) -> bool {
        self.next_message().now_or_never().is_some()
    }
}

/// Whether the call was run.
fn read_greeting(reader: &mut Reader) -> Result<bool, Malformed> {
    let outcome = reader.long()?;
    optional(reader, Reader::bytes)?;
    optional(reader, |reader| reader.fixed(16))?;
    optional(reader, |reader| reader.map(|_, _| ()))?;
    Ok(outcome < 2)
}
