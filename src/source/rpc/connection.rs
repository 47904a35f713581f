//! One sender's connection. Calls are run and answered in the order in which they arrive.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::hangup::{Heartbeat, Socket};
use crate::base::event::Batch;
use crate::base::limits::{DENIED_LOOK, DENIED_LOOKS_AT_ONCE, DNS_LOOKUPS, GOODBYE, SENDER_SILENCE};
use crate::intake::batcher::{Arrival, Receipt, Refusal};
use crate::net::filter;
use crate::net::rpc::budget::Budget;
use crate::net::rpc::call::{self, Call, Session};
use crate::net::rpc::deflate::Deflated;
use crate::net::rpc::frame::{frame, may_be_from_sender};
use crate::net::rpc::notes::SenderNote;
use crate::net::rpc::reader::{FrameReader, Stream};
use crate::source::from_millpond::Answer;
use crate::source::listener::{Listening, Ports, Protocol};
use crate::source::senders::Sender;
use crate::source::troubles::Trouble;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub ports: Ports,
    pub deflate: bool,
    pub filter: Vec<filter::Rule>,
    pub max_frame: usize,
}

/// What the connections of one source share.
pub struct Service {
    listening: Arc<Listening>,
    settings: Settings,
    heartbeat: Arc<Heartbeat>,
    lookups: Semaphore,
    denied_looks: Semaphore,
    protocols: call::Protocols,
    budget: Budget,
}

struct Connection {
    stream: Box<dyn Stream>,
    /// What lies under the stream.
    socket: Socket,
}

#[async_trait::async_trait]
impl Protocol for Service {
    async fn accompany(&self) {
        self.heartbeat.run().await;
    }

    /// When the source stops, the connection is closed after the reply to the call that it has begun.
    async fn serve(&self, socket: TcpStream, sender: &Sender) {
        let peer = sender.peer;
        let Some(Some(start)) = self.listening.stop.run_until_cancelled(self.await_start(&socket, peer)).await else {
            return;
        };
        let result = match self.listening.stop.run_until_cancelled(self.open(socket, &start)).await {
            Some(Ok(connection)) => self.converse(connection, sender).await,
            Some(Err(error)) => Err(error),
            None => Ok(()),
        };
        if let Err(error) = result {
            self.listening.intake.stats.bad_connections.add(1);
            if error.kind() == io::ErrorKind::TimedOut {
                self.note_trouble(sender, |trouble| trouble.stalls += 1);
            }
            if may_be_from_sender(&start) {
                self.listening.call_failed(peer.ip(), format!("its connection is closed, because {error}"));
            }
            tracing::warn!(source = self.listening.intake.name, peer = %peer.ip(), "a connection is closed, because {error}");
        }
    }
}

impl Service {
    pub fn new(listening: Arc<Listening>, settings: Settings) -> Self {
        Self {
            listening,
            settings,
            heartbeat: Arc::default(),
            lookups: Semaphore::new(DNS_LOOKUPS),
            denied_looks: Semaphore::new(DENIED_LOOKS_AT_ONCE),
            protocols: Default::default(),
            budget: Default::default(),
        }
    }

    /// Returns the first bytes, which stay in the socket. `None` if the peer is denied, or hangs up without any.
    async fn await_start(&self, socket: &TcpStream, peer: SocketAddr) -> Option<Vec<u8>> {
        if self.settings.filter.is_empty() || self.is_allowed(peer).await {
            // A sender connects when it starts, and may have nothing to say for days.
            return peek(socket).await.filter(|_| socket.set_nodelay(true).is_ok());
        }
        self.listening.intake.stats.denied_connections.add(1);
        tracing::warn!(source = self.listening.intake.name, peer = %peer.ip(), "a connection is denied by ipFilterRules");
        let _look = self.denied_looks.try_acquire().ok()?;
        // A scanner hangs up at once, or sends something else. A sender may still be gathering its batch.
        let start = timeout(DENIED_LOOK, peek(socket)).await;
        if start.map_or(true, |start| start.is_some_and(|start| may_be_from_sender(&start))) {
            self.listening.call_failed(peer.ip(), "ipFilterRules deny it. Allow it there, or stop it".to_owned());
        }
        None
    }

    async fn open(&self, socket: TcpStream, start: &[u8]) -> io::Result<Connection> {
        let settings = &self.settings;
        // Up to 1.9 Flume compresses and then encrypts. From 1.10 it does the reverse.
        let zlib_outside = settings.deflate && (settings.ports.tls.is_none() || start.starts_with(&[0x78]));
        if zlib_outside && !start.starts_with(&[0x78]) && may_be_from_sender(start) {
            return Err(io::Error::other(
                "it does not compress. Set compression-type and ssl alike on sender and source",
            ));
        }
        let socket = Socket::new(socket);
        let mut stream: Box<dyn Stream> =
            if zlib_outside { Box::new(Deflated::new(socket.clone(), None)) } else { Box::new(socket.clone()) };
        stream = self.listening.secure(stream).await?;
        if settings.deflate && !zlib_outside {
            stream = Box::new(Deflated::new(stream, None));
        }
        Ok(Connection { stream, socket })
    }

    async fn is_allowed(&self, peer: SocketAddr) -> bool {
        let rules = self.settings.filter.clone();
        let _permit = self.lookups.acquire().await;
        self.listening.env.offload(move || filter::allows(&rules, peer.ip())).await
    }

    async fn converse(&self, Connection { mut stream, socket }: Connection, sender: &Sender) -> io::Result<()> {
        let peer = sender.peer;
        let mut frames = FrameReader::new(self.settings.max_frame);
        let mut session = Session::default();
        let mut waits_for_replies = true;
        let mut last_serial = 0;
        while let Some(request) = self
            .listening
            .stop
            .run_until_cancelled(frames.next(&mut stream, &self.budget, &sender.receiving))
            .await
            .transpose()?
            .flatten()
        {
            let (greeting, call) = session.receive(&request.message, &self.protocols).map_err(io::Error::other)?;
            last_serial = request.serial;
            if let (Some(note), Call::AppendBatch(batch)) = (&session.note, &call) {
                let reply = self.run_call_of_millpond(batch.clone(), note, sender).await;
                send(&mut stream, &frame(request.serial, &[&greeting, &reply])).await?;
                continue;
            }
            let stats = &self.listening.intake.stats;
            let resends = call.is_from_sender_that_resends();
            waits_for_replies &= !frames.has_read_ahead();
            let arrival = Arrival {
                abandoned: resends.then(|| socket.abandoned(&self.heartbeat, request.began, request.waited)),
                is_resent_unless_answered: resends && waits_for_replies && !socket.has_gone_on(),
                patience: self.listening.intake.patience_of(peer.ip(), self.listening.env.now_ms()),
                ..Arrival::sent(request.began)
            };
            let (batch, calls, accepted) = match call {
                Call::Append(batch) => (batch, &stats.appends, &stats.appends_accepted),
                Call::AppendBatch(batch) => (batch, &stats.batches, &stats.batches_accepted),
                Call::Nothing => {
                    send(&mut stream, &frame(request.serial, &[&greeting])).await?;
                    continue;
                }
                Call::Bad(why) => {
                    tracing::warn!(source = self.listening.intake.name, peer = %peer.ip(), "a call is refused: {why}");
                    self.listening.call_failed(peer.ip(), format!("its call is refused: {why}"));
                    send(&mut stream, &frame(request.serial, &[&greeting, &call::error_reply(&why)])).await?;
                    continue;
                }
            };
            calls.add(1);
            let receipt = self.put(batch, arrival, sender).await;
            let taken = receipt.is_some();
            accepted.add(taken.into());
            let reply = frame(request.serial, &[&greeting, &call::status_reply(taken, None)]);
            drop(request);
            let hung_up = socket.has_hung_up();
            let sent = answer(&mut stream, &reply, receipt.unwrap_or_default()).await;
            if taken && (hung_up || sent.is_err()) {
                stats.lost_replies.add(1);
                self.note_trouble(sender, |trouble| trouble.lost_replies += 1);
                if resends && sent.is_ok() {
                    self.listening.call_failed(
                        peer.ip(),
                        "it hung up before its reply, and may send that batch again. Raise its request-timeout"
                            .to_owned(),
                    );
                }
            }
            sent?;
        }
        if session.note.is_some() && self.listening.stop.is_cancelled() {
            let _ = timeout(GOODBYE, refuse_next_call(&mut stream, last_serial)).await;
        }
        Ok(())
    }

    /// Returns the reply. The sender asks again if that is lost, so nothing here depends on whether it has hung up.
    async fn run_call_of_millpond(&self, batch: Batch, note: &SenderNote, sender: &Sender) -> Vec<u8> {
        let intake = &self.listening.intake;
        sender.is_millpond.store(true, std::sync::atomic::Ordering::Relaxed);
        let events = u64::from(batch.count);
        let Answer { outcome, note } =
            intake.put_from_millpond(batch, note, sender.peer.ip(), self.settings.max_frame).await;
        if events > 0 {
            intake.stats.batches.add(1);
            intake.stats.batches_accepted.add(outcome.is_ok().into());
            self.report(outcome.as_ref().err(), events, sender);
        }
        call::status_reply(outcome.is_ok(), Some(&note))
    }

    fn note_trouble(&self, sender: &Sender, count: impl FnOnce(&mut Trouble)) {
        self.listening.intake.note_trouble(sender.peer.ip(), self.listening.env.now_ms(), count);
    }

    /// `None` if the batch is refused.
    async fn put(&self, batch: Batch, arrival: Arrival, sender: &Sender) -> Option<Receipt> {
        let events = batch.count.into();
        let outcome = self.listening.intake.put(batch, arrival).await;
        self.report(outcome.as_ref().err(), events, sender);
        outcome.ok()
    }

    fn report(&self, refusal: Option<&Refusal>, events: u64, sender: &Sender) {
        let Some(refusal) = refusal else { return sender.accepted(events, self.listening.env.now_ms()) };
        if refusal.is_abandoned() {
            self.note_trouble(sender, |trouble| trouble.abandoned_batches += 1);
        }
        if let Refusal::AbandonedInInterceptors { after } = *refusal {
            self.note_trouble(sender, |trouble| trouble.hung_up_on_interceptors(after));
        }
        // A channel that is full has a fault of its own.
        if !matches!(refusal, Refusal::Full { .. }) {
            self.listening.call_failed(sender.peer.ip(), format!("its batch is refused: {refusal}"));
        }
        tracing::warn!(source = self.listening.intake.name, peer = %sender.peer.ip(), "a batch is refused, and its sender will try again: {refusal}");
    }
}

/// A sending Millpond may have its next batch on the way. Without this refusal, that batch would be in doubt, and would
/// wait for a collector that may have been drained for good.
async fn refuse_next_call(stream: &mut Box<dyn Stream>, last_serial: u32) -> io::Result<()> {
    send(stream, &frame(last_serial.wrapping_add(1), &[&call::status_reply(false, None)])).await?;
    // A close with unread bytes would reset the connection, and the refusal could be lost.
    tokio::io::copy(stream, &mut tokio::io::sink()).await.map(drop)
}

/// `None` if the peer hangs up without a byte.
async fn peek(socket: &TcpStream) -> Option<Vec<u8>> {
    let mut start = [0; 8];
    let len = socket.peek(&mut start).await.ok().filter(|len| *len > 0)?;
    Some(start[..len].to_vec())
}

/// Nothing stands between keeping the batch and the first try to reply. The sinks do not wait for a sender that is slow
/// to take its reply.
async fn answer(stream: &mut Box<dyn Stream>, reply: &[u8], receipt: Receipt) -> io::Result<()> {
    let mut sending = std::pin::pin!(send(stream, reply));
    receipt.keep();
    let first_try = futures::poll!(&mut sending);
    receipt.publish();
    match first_try {
        Poll::Ready(sent) => sent,
        Poll::Pending => sending.await,
    }
}

async fn send(stream: &mut Box<dyn Stream>, reply: &[u8]) -> io::Result<()> {
    let write = async {
        stream.write_all(reply).await?;
        stream.flush().await
    };
    let result = timeout(SENDER_SILENCE, write).await.unwrap_or_else(|late| Err(late.into()));
    result.map_err(|error| {
        io::Error::other(format!("it did not take a reply ({error}), so it may send that batch a second time"))
    })
}
