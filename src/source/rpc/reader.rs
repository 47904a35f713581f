//! Reads frames within a budget of memory that all connections of a source share.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::frame::Deframer;
use crate::limits::{FRAME_BUDGET, MIB, PACE, PACE_BYTES, SENDER_SILENCE, WHOLE_FRAME};

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// What a connection may hold outside the budget.
const FREE: usize = 1024;

thread_local! {
    // Shared, so that a silent connection holds no buffer.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 128 << 10]);
}

pub struct Budget {
    bytes: Semaphore,
    /// Lets one frame finish when the budget is spent, so that half-received frames cannot deadlock.
    overdraft: Mutex<()>,
    /// Each frame that waits for memory holds a clone.
    waiting: Arc<()>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: Semaphore::new(FRAME_BUDGET), overdraft: Mutex::new(()), waiting: Arc::new(()) }
    }
}

/// A frame's part of the budget.
#[derive(Default)]
pub struct Charge<'a> {
    permits: Vec<SemaphorePermit<'a>>,
    overdraft: Option<MutexGuard<'a, ()>>,
}

impl<'a> Charge<'a> {
    async fn add(&mut self, budget: &'a Budget, bytes: usize) {
        if self.overdraft.is_none() {
            let _waiting = budget.waiting.clone();
            tokio::select! {
                biased;
                Ok(permit) = budget.bytes.acquire_many(bytes as u32), if bytes <= FRAME_BUDGET / 4 => self.permits.push(permit),
                turn = budget.overdraft.lock() => self.overdraft = Some(turn),
            }
        }
    }
}

pub struct Frame<'a> {
    pub serial: u32,
    pub message: Bytes,
    pub began: Instant,
    _charge: Charge<'a>,
}

pub struct FrameReader {
    limit: usize,
    /// What was read past the end of the last frame.
    carry: Bytes,
    /// The size of the last frame, which the next is likely to have too.
    usual: usize,
}

impl FrameReader {
    pub fn new(limit: usize) -> Self {
        Self { limit, carry: Bytes::new(), usual: 0 }
    }

    /// `None` if the peer closed between frames.
    pub async fn next<'a>(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        budget: &'a Budget,
    ) -> io::Result<Option<Frame<'a>>> {
        let (mut frame, mut charge, mut room) = (Deframer::default(), Charge::default(), FREE);
        let mut serial = match self.read(stream, &mut frame, room).await {
            Err(error)
                if !frame.started()
                    && matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) =>
            {
                return Ok(None);
            }
            result => result?,
        };
        let began = Instant::now();
        let (mut heard, mut lap) = (began, (0, began));
        loop {
            if let Some(serial) = serial {
                self.usual = frame.message.len();
                if self.usual < frame.message.capacity() / 4 * 3 {
                    frame.message.shrink_to_fit();
                }
                return Ok(Some(Frame { serial, message: frame.message.into(), began, _charge: charge }));
            }
            if room - frame.message.len() < FREE / 2 {
                let more =
                    if room == FREE { (self.usual + self.usual / 8).clamp(16 << 10, MIB) } else { room.min(16 * MIB) };
                charge.add(budget, more).await;
                (heard, lap) = (Instant::now(), (frame.message.len(), Instant::now()));
                room += more;
                frame.message.reserve_exact(room - frame.message.len());
            }
            let most = room - frame.message.len();
            if let Ok(result) = timeout(PACE, self.read(stream, &mut frame, most)).await {
                (serial, heard) = (result?, Instant::now());
            }
            if frame.message.len() >= lap.0 + PACE_BYTES {
                lap = (frame.message.len(), heard);
            }
            let in_the_way = room > FREE && Arc::strong_count(&budget.waiting) > 1 && lap.1.elapsed() >= PACE;
            if serial.is_none() && (in_the_way || heard.elapsed() >= SENDER_SILENCE || began.elapsed() >= WHOLE_FRAME) {
                return Err(io::Error::other("it stalled in the middle of a frame. Check the sender and the network"));
            }
        }
    }

    /// Feeds the frame with 1 to `most` bytes.
    async fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        frame: &mut Deframer,
        most: usize,
    ) -> io::Result<Option<u32>> {
        if !self.carry.is_empty() {
            let offered = self.carry.len().min(most);
            let mut input = &self.carry[..offered];
            let serial = frame.feed(&mut input, self.limit).map_err(io::Error::other)?;
            self.carry.advance(offered - input.len());
            if self.carry.is_empty() {
                self.carry = Bytes::new();
            }
            return Ok(serial);
        }
        let mut poll = |context: &mut std::task::Context, scratch: &mut Vec<u8>| {
            let len = most.min(scratch.len());
            let mut buffer = ReadBuf::new(&mut scratch[..len]);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
            let mut input = buffer.filled();
            if input.is_empty() {
                return Poll::Ready(Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it hung up in the middle of a frame",
                )));
            }
            let serial = frame.feed(&mut input, self.limit).map_err(io::Error::other);
            self.carry = Bytes::copy_from_slice(input);
            Poll::Ready(serial)
        };
        std::future::poll_fn(|context| SCRATCH.with_borrow_mut(|scratch| poll(context, scratch))).await
    }
}
