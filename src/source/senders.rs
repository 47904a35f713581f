//! What `millpond status` shows of the senders of one source.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use crate::base::counter::Counter;
use crate::base::limits::SLOW_SENDER;
use crate::net::rpc::reader::Receiving;
use crate::source::interface::{SenderStatus, SlowFrame};

/// What `status` knows of one connection.
pub struct Sender {
    pub peer: SocketAddr,
    pub receiving: Receiving,
    pub is_millpond: AtomicBool,
    events: Counter,
    last_ms: AtomicI64,
}

impl Sender {
    pub fn new(peer: SocketAddr) -> Self {
        Self {
            peer,
            receiving: Receiving::default(),
            is_millpond: false.into(),
            events: Counter::default(),
            last_ms: AtomicI64::new(0),
        }
    }

    pub fn accepted(&self, events: u64, now_ms: i64) {
        self.events.add(events);
        self.last_ms.store(now_ms, Relaxed);
    }

    pub fn status(&self) -> SenderStatus {
        let frame =
            SlowFrame { bytes: self.receiving.bytes.load(Relaxed), waited_ms: self.receiving.waited_ms.load(Relaxed) };
        SenderStatus {
            peer: self.peer,
            events: self.events.get(),
            is_millpond: self.is_millpond.load(Relaxed),
            last_ms: Some(self.last_ms.load(Relaxed)).filter(|ms| *ms > 0),
            slow: Some(frame).filter(|frame| u128::from(frame.waited_ms) >= SLOW_SENDER.as_millis()),
        }
    }
}
