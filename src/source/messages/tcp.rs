//! Messages over TCP. A connection is not read while its last messages wait for room, so none is dropped.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use super::format::{Format, Peer};
use super::names::Names;
use crate::base::event::BatchBuilder;
use crate::base::limits::{GATHERING_CONNECTIONS, KIB, LONGEST_MESSAGE, WHOLE_FRAME};
use crate::net::rpc::reader::Stream;
use crate::source::listener::{Listening, Ports, Protocol};
use crate::source::senders::Sender;
use crate::source::splitting::{Piece, Splitter};

/// The buffer of a connection that waits for its next bytes.
const FIRST_READ: usize = KIB;
/// How long a source that stops goes on taking what has arrived.
const LAST_READS: Duration = Duration::from_secs(1);
/// A sender that takes no answer for this long gets no more answers. It may never have meant to read them.
const ANSWER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub struct TcpSettings {
    pub ports: Ports,
    pub format: Format,
    /// A longer message is cut into several events.
    pub max_message: usize,
    /// Whether each line is answered with `OK` once the journal has it.
    pub answers: bool,
}

pub struct TcpService {
    listening: Arc<Listening>,
    settings: TcpSettings,
    names: Names,
    gathering: Semaphore,
}

struct Connection<'a> {
    service: &'a TcpService,
    stream: Box<dyn Stream>,
    sender: &'a Sender,
    peer: Peer,
    splitter: Splitter,
    answers: bool,
    was_reset: bool,
}

/// What a connection has found when it last read.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// The unfinished message has waited for too long, and is taken as it is.
    Overdue,
    Ended,
}

impl TcpService {
    pub fn new(listening: Arc<Listening>, settings: TcpSettings) -> Self {
        Self { listening, settings, names: Names::default(), gathering: Semaphore::new(GATHERING_CONNECTIONS) }
    }
}

#[async_trait::async_trait]
impl Protocol for TcpService {
    async fn serve(&self, socket: TcpStream, sender: &Sender) {
        let TcpSettings { format, max_message, answers, .. } = &self.settings;
        let own_port = socket.local_addr().map_or(0, |address| address.port());
        let Some(stream) = self.listening.open(socket, sender.peer.ip()).await else { return };
        let peer = self.names.peer(&self.listening.env, format, sender.peer, own_port).await;
        let splitter = Splitter::new(format.framing(), *max_message);
        Connection { service: self, stream, sender, peer, splitter, answers: *answers, was_reset: false }.run().await;
    }
}

impl Connection<'_> {
    async fn run(mut self) {
        let stop = &self.service.listening.stop;
        let mut last_read = Instant::now();
        let mut stopped = None;
        loop {
            let mut first = [0; FIRST_READ];
            let (len, mut state) = tokio::select! {
                biased;
                read = self.stream.read(&mut first) => match read {
                    Ok(len @ 1..) => (len, State::Open),
                                        Ok(0) => (0, State::Ended),
                    Err(error) => {
                        self.was_reset |= is_reset(&error);
                        (0, State::Ended)
                    }
                },
                () = stop.cancelled() => (0, State::Ended),
                () = sleep_until(last_read + WHOLE_FRAME), if self.splitter.has_unfinished() => (0, State::Overdue),
            };
            if stop.is_cancelled() && stopped.get_or_insert_with(Instant::now).elapsed() >= LAST_READS {
                state = State::Ended;
            }
            let Some(lines) = self.take(&first[..len], state).await else { return };
            self.answer(lines).await;
            if state == State::Ended {
                return;
            }
            last_read = Instant::now();
        }
    }

    /// Puts the messages of these bytes, and of all that have arrived behind them. Returns how many lines were whole,
    /// or `None` if they are lost.
    async fn take(&mut self, first: &[u8], state: State) -> Option<usize> {
        let TcpService { listening, settings, gathering, .. } = self.service;
        let _permit = gathering.acquire().await;
        let mut bytes = Vec::with_capacity(if first.len() == FIRST_READ { 2 * LONGEST_MESSAGE } else { 0 });
        bytes.extend_from_slice(first);
        while first.len() == FIRST_READ
            && bytes.len() < bytes.capacity()
            && let Some(Ok(1..)) = self.stream.read_buf(&mut bytes).now_or_never()
        {}

        let now_ms = listening.env.now_ms();
        let mut batch = BatchBuilder::default();
        let mut whole_lines = 0;
        let mut cuts = 0;
        let mut add = |piece: Piece| {
            whole_lines += usize::from(!piece.is_cut);
            cuts += u64::from(piece.is_cut);
            settings.format.add_event(piece, &self.peer, now_ms, &mut batch);
        };
        self.splitter.feed(&bytes, &mut add);
        if state == State::Ended && self.was_reset && self.splitter.has_unfinished() {
            let sender = self.sender.peer.ip();
            tracing::error!(source = listening.intake.name, %sender, "a connection was reset in the middle of a line");
            listening.intake.stats.has_been_reset.note(now_ms);
        }
        if state != State::Open {
            self.splitter.finish(&mut add);
        }
        drop(bytes);
        listening.intake.note_cut_lines(cuts);
        let events = batch.count.into();
        if events > 0 {
            listening.intake.put_only_copy(batch.finish(), &listening.stop).await.then_some(())?;
            self.sender.accepted(events, listening.env.now_ms());
        }
        Some(whole_lines)
    }

    async fn answer(&mut self, lines: usize) {
        if self.answers && lines > 0 {
            let write = async {
                self.stream.write_all(&b"OK\n".repeat(lines)).await?;
                self.stream.flush().await
            };
            let written = timeout(ANSWER_PATIENCE, write).await;
            self.answers = matches!(written, Ok(Ok(())));
            self.was_reset |= matches!(&written, Ok(Err(error)) if is_reset(error));
        }
    }
}

/// A sender's kernel resets a connection that is closed with unread answers, and drops all that it has not sent yet.
fn is_reset(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::ConnectionReset | std::io::ErrorKind::BrokenPipe)
}
