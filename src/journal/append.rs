//! The way into a channel. A batch is appended as a record, and the record is then published or cancelled.

use std::ops::Range;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::accounts::{Account, Fate};
use super::channel::Channel;
use super::claim::Claim;
use super::delivery::Delivery;
use super::ledger::{Bookmark, Origin};
use super::record::Record;
use super::replies::Call;
use super::requests::{Abandoned, Append, AppendError, Write};
use super::tail::Tail;
use crate::base::event::Batch;

/// Who else has a batch, and will hand it over again. By default nobody does.
#[derive(Default)]
pub struct Provenance {
    /// Set if the batch is from Kafka or from a reject file.
    pub origin: Option<Origin>,
    /// Set if the record is its source's whole batch. Such a record must not be cancelled.
    pub bookmarks: Option<Arc<[Bookmark]>>,
    /// Set if its sender sends it again unless it gets an OK.
    pub call: Option<Arc<Call>>,
    pub abandoned: Option<Abandoned>,
}

/// A record that is as durable as the channel's type promises, and that no sink can see yet. If it is dropped, one with
/// an [`Origin`] stays pending, and any other is published.
pub struct Appended {
    channel: Arc<Channel>,
    record: Option<Record>,
    call: Option<Arc<Call>>,
}

impl Appended {
    pub fn publish(mut self) {
        if let Some(record) = self.record.take_if(|record| record.origin.is_some()) {
            self.channel.settle(record.numbers.start, true, Some(record));
        }
    }

    /// Sinks take no later record until this one is published, which must follow at once.
    pub fn answer_begins(&self) {
        if let Some(record) = self.record.as_ref().filter(|record| record.origin.is_none()) {
            self.channel.delivery.state.lock().answer_begins(record.numbers.start);
        }
    }

    pub fn is_pending(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.origin.is_some())
    }

    pub fn is_note(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.batch.is_note())
    }

    pub fn numbers(&self) -> Range<u64> {
        self.record.as_ref().map(|record| record.numbers.clone()).unwrap_or_default()
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    /// The account must count the record's events as waiting. It hears what becomes of them.
    pub fn enter_in(&self, account: &Arc<Account>) {
        self.channel.accounts.enter(account, |waiting| _ = waiting.insert_range(self.numbers()));
    }

    /// Keeps a pending record, and hands its events to the caller in place of any sink.
    pub fn into_claim(mut self) -> Claim {
        let mut claim = self.channel.empty_claim();
        let mut delivery = self.channel.delivery.state.lock();
        let settled = self.record.take().and_then(|record| self.channel.ledger().settled(record.numbers.start, true));
        if let Some(numbers) = settled {
            delivery.withdrawn(numbers.clone());
            self.channel.stats.put.add(numbers.end - numbers.start);
            claim.numbers().insert_range(numbers);
        }
        claim
    }

    /// Returns once no restart can bring the record back.
    pub async fn cancel(mut self) {
        let Some(Record { numbers, origin, .. }) = self.record.take() else { return };
        if origin.is_some() {
            self.channel.settle(numbers.start, false, None);
        } else {
            self.channel.ledger().given_up(&numbers.clone().collect());
            self.channel.delivery.state.lock().withdrawn(numbers);
            self.channel.room.notify_waiters();
        }
        self.channel.save().await;
    }
}

impl Drop for Appended {
    fn drop(&mut self) {
        if let Some(record) = self.record.take_if(|record| record.origin.is_none()) {
            // The call's reply mark ends first, as no start may give up events that a sink has seen.
            if let Some(call) = &self.call {
                call.end();
            }
            self.channel.stats.put.add(record.batch.events_for_channel());
            let mut delivery = self.channel.delivery.state.lock();
            if record.batch.is_rejected_at_intake() {
                self.channel.publish_rejects(&mut delivery, record.numbers);
            } else {
                delivery.published(record);
            }
            drop(delivery);
            self.channel.delivery.changed.notify_waiters();
        }
    }
}

impl Channel {
    /// The append begins at the call, and runs to its end whoever stops waiting. After an error, the journal holds
    /// none of the batch.
    pub fn append(
        self: &Arc<Self>,
        batch: Batch,
        received_ms: i64,
        provenance: Provenance,
    ) -> impl Future<Output = Result<Appended, AppendError>> + use<> {
        let Provenance { origin, bookmarks, call, abandoned } = provenance;
        let mut record = Record::new(batch, received_ms);
        record.origin = origin.map(Box::new);
        record.bookmarks = bookmarks;
        let (report, outcome) = oneshot::channel();
        let mut appended = Appended { channel: self.clone(), record: None, call: call.clone() };
        // If the caller has stopped waiting, the send drops the `Appended`, which publishes it.
        let done = Box::new(move |written: Result<Record, AppendError>| {
            let _ = report.send(written.map(|record| {
                appended.record = Some(record);
                appended
            }));
        });
        self.delivery.state.lock().append_begun(record.batch.count);
        let append = Append { head: record.head(), record, call, abandoned, done };
        let _ = self.writes.send(Write::Append(Box::new(append)));
        async { outcome.await.unwrap_or(Err(AppendError::Closed)) }
    }

    fn publish_rejects(&self, delivery: &mut Delivery, numbers: Range<u64>) {
        delivery.withdrawn(numbers.clone());
        delivery.rejects_wait(&numbers.collect());
        self.rejects_arrived.notify_one();
        self.room.notify_waiters();
    }

    /// Keeps a pending record, or gives it up. `record` spares the sinks a read.
    pub(super) fn settle(&self, first: u64, is_kept: bool, record: Option<Record>) {
        let mut delivery = self.delivery.state.lock();
        let Some(numbers) = self.ledger().settled(first, is_kept) else { return };
        let holds_rejects = self.ledger().rejected_at_intake().contains(first);
        let events = record.as_ref().map_or(numbers.end - numbers.start, |record| record.batch.events_for_channel());
        match record {
            _ if !is_kept => {
                delivery.withdrawn(numbers.clone());
                self.accounts.settle(&numbers.clone().collect(), Fate::HandedBack);
            }
            _ if holds_rejects => self.publish_rejects(&mut delivery, numbers.clone()),
            Some(record) => delivery.published(record),
            None => delivery.published_on_disk(numbers.clone()),
        }
        self.stats.put.add(if is_kept { events } else { 0 });
        self.delivery.changed.notify_waiters();
        self.room.notify_waiters();
    }

    /// Ends the active segment, so that it can be deleted once it is delivered.
    pub(super) async fn seal(&self) {
        let (done, sealed) = oneshot::channel();
        let _ = self.writes.send(Write::Seal(done));
        let _ = sealed.await;
    }

    /// The task that owns the tail. One sync covers all batches that came while the one before it ran. The tail of a
    /// `memory` channel syncs only records whose other copy is given up next: those with an origin or with bookmarks.
    pub(super) async fn write(self: Arc<Self>, mut tail: Tail, mut requests: mpsc::UnboundedReceiver<Write>) {
        let mut group = Vec::new();
        while requests.recv_many(&mut group, usize::MAX).await > 0 {
            if group.iter().any(|write| matches!(write, Write::Close(_))) {
                self.write_group(tail, group).await;
                return;
            }
            tail = self.write_group(tail, std::mem::take(&mut group)).await;
        }
    }

    async fn write_group(self: &Arc<Self>, mut tail: Tail, mut writes: Vec<Write>) -> Tail {
        let segment_bytes =
            self.limits().max_bytes.map_or(u64::MAX, |max| max / 8).clamp(1, self.env.sizes.segment as u64);
        let write = move || {
            let mut results = Vec::new();
            for write in &mut writes {
                results.push(perform(write, &mut tail, segment_bytes));
            }
            (tail.sync(), writes.into_iter().zip(results), tail)
        };
        // A lone sender waits for each append, and two switches of thread would take as long as the write itself.
        let (synced, outcomes, tail) = self.env.block(write).await;
        match synced {
            Ok(synced) => self.stats.syncs.add(synced.into()),
            // The kernel may have dropped the pages, and a second sync would succeed without them.
            Err(error) => {
                let dir = self.dir.display();
                self.env.machine.halt(&format!("stopping, because the disk failed to sync the journal in {dir}: {error}. Check the disk, then start Millpond again"));
                return std::future::pending().await;
            }
        }
        for (write, result) in outcomes {
            match write {
                Write::Append(append) => (append.done)(self.end_append(append.record, result)),
                Write::Seal(done) | Write::Close(done) => drop(done),
            }
        }
        tail
    }

    fn end_append(&self, mut record: Record, written: Result<(), AppendError>) -> Result<Record, AppendError> {
        if let Err(error) = written {
            self.stats.put_errors.add(matches!(error, AppendError::Disk(_)).into());
            self.delivery.state.lock().append_failed(record.batch.count);
            return Err(error);
        }
        // In this order, since whoever sees the new end must also see that the record is not routed yet.
        self.delivery.state.lock().appended(&record);
        let mut ledger = self.ledger();
        ledger.appended(record.numbers.clone());
        record.note_in(&mut ledger);
        // The record may stay in memory for a long time, and no sink needs these.
        record.bookmarks = None;
        Ok(record)
    }
}

/// Carries a request out, as far as the page cache.
fn perform(write: &mut Write, tail: &mut Tail, segment_bytes: u64) -> Result<(), AppendError> {
    match write {
        Write::Append(append) => {
            if append.abandoned.as_ref().is_some_and(|ask| ask()) {
                return Err(AppendError::Abandoned);
            }
            let needs_sync = append.record.origin.is_some() || append.record.bookmarks.is_some();
            tail.write(&mut append.record, &mut append.head, append.call.as_deref(), segment_bytes, needs_sync)?;
        }
        Write::Seal(_) | Write::Close(_) => tail.seal(),
    }
    Ok(())
}
