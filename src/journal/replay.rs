//! Reads claimed events from the journal a second time, in order.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::channel::Channel;
use super::claim::{Claim, Taken};
use super::delivery::{Portion, first_stretch};
use super::log::Read;
use super::reading;
use super::record::Record;
use super::segment::Cursor;

pub struct Replay {
    /// What is still to be read. More may be added at any time.
    pub events: Claim,
    channel: Arc<Channel>,
    records: VecDeque<Record>,
    cursor: Option<Cursor>,
    /// The read is kept here, so that it goes on while nobody waits for it.
    reading: Option<BoxFuture<'static, (Read, Option<Cursor>)>>,
}

impl Replay {
    pub fn new(channel: &Arc<Channel>) -> Self {
        Self {
            events: channel.parking_claim(),
            channel: channel.clone(),
            records: VecDeque::new(),
            cursor: None,
            reading: None,
        }
    }

    /// The events of the oldest record that has any. `None` also while that record is being read from disk.
    pub fn take(&mut self) -> Option<Taken> {
        self.readable().now_or_never()?;
        let record = self.records.pop_front()?;
        self.channel.delivery.state.lock().transit_begins(record.numbers.start);
        let record = Portion::out_of(self.events.numbers(), record).into_record(&self.channel.env.large_buffers);
        let taken = Taken::new(&self.channel.delivery, record);
        self.forget_if_done();
        Some(taken)
    }

    /// Waits for the next record. `None` once no event is left.
    pub async fn next(&mut self) -> Option<Taken> {
        if self.read_next().await { self.take() } else { None }
    }

    /// Returns when [`Self::take`] has something.
    pub async fn readable(&mut self) {
        if !self.read_next().await {
            std::future::pending().await
        }
    }

    /// Waits until the next record is in memory. Returns false if no event is left.
    async fn read_next(&mut self) -> bool {
        loop {
            if let Some(reading) = &mut self.reading {
                let read;
                (read, self.cursor) = reading.await;
                self.reading = None;
                let gone = reading::write_off(&self.channel, &read, self.events.numbers());
                *self.events.numbers() -= gone;
                if let Read::Records(records) = read {
                    self.records = records.into();
                }
                self.forget_if_done();
            }
            let Some(first) = self.events.numbers().min() else { return false };
            if self.records.front().is_some_and(|record| record.numbers.contains(&first)) {
                return true;
            }
            self.records.clear();
            let channel = self.channel.clone();
            let cursor = self.cursor.take();
            let wanted = first_stretch(self.events.numbers());
            self.reading = Some(async move { reading::read(&channel, cursor, wanted).await }.boxed());
        }
    }

    /// Drops what has been read ahead. A sink calls this when it will take nothing for a while, as a large record
    /// here would keep other channels from reading theirs.
    pub fn rest(&mut self) {
        self.records.clear();
        self.reading = None;
    }

    /// An empty claim would still hold its period, and an open cursor a deleted segment's space.
    fn forget_if_done(&mut self) {
        if self.events.is_empty() {
            *self = Self::new(&self.channel);
        }
    }
}
