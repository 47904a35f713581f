//! The task of one Avro sink: it connects, sends one batch at a time, and pauses after a failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, sleep, sleep_until};

use super::Settings;
use super::batches::{Cutter, Gathered, Size};
use super::handovers::{Flight, Handovers};
use super::progress::Progress;
use crate::base::event::Batch;
use crate::base::host;
use crate::base::limits::{AVRO_FAREWELL, SENDER_HEARTBEAT, SINK_TICK, back_off};
use crate::journal::{Channel, Claim, Fate};
use crate::net::rpc::client::{self, Connection};
use crate::net::rpc::notes::{BatchId, CollectorNote, SenderNote};
use crate::sink::handle::{CollectorKind, Condition, Handle, View};
use crate::sink::pool::Pool;
use crate::sink::rejects::Rejects;

/// What the Avro sinks of one channel share.
#[derive(Clone)]
pub struct Shared {
    pub handovers: Arc<Handovers>,
    pub progress: Arc<Progress>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Connection(#[from] client::Error),
    #[error("the collector refuses the batch. Its log, or `millpond status` there, says why")]
    Refused,
    #[error("cannot write {path}: {error}. Check the disk")]
    Rejects { path: String, error: std::io::Error },
}

struct Sink {
    handle: Arc<Handle>,
    settings: Settings,
    /// The collector's host and port.
    address: String,
    channel: Arc<Channel>,
    pool: Arc<Pool>,
    shared: Shared,
    /// The series that the next batch continues. A batch in doubt ends its series.
    series: Option<u64>,
    /// Why the sink is paused.
    failure: Option<Failure>,
    failures_in_a_row: u32,
    collector_kind: CollectorKind,
}

struct Link {
    connection: Box<dyn Connection>,
    /// `None` for Flume.
    collector: Option<CollectorNote>,
    last_call: Instant,
}

pub fn start(handle: Arc<Handle>, settings: Settings, channel: Arc<Channel>, pool: Arc<Pool>, shared: Shared) {
    let address = settings.destination.to_string();
    let mut sink = Sink {
        handle: handle.clone(),
        settings,
        address,
        channel: channel.clone(),
        pool,
        shared,
        series: None,
        failure: None,
        failures_in_a_row: 0,
        collector_kind: CollectorKind::NotReached,
    };
    channel.spawn(async move {
        let last_batch_is_given_up = async {
            handle.stop.cancelled().await;
            sleep(AVRO_FAREWELL).await;
        };
        tokio::select! {
            biased;
            () = sink.run() => {}
            () = last_batch_is_given_up => {}
        }
        handle.report_stopped();
    });
}

impl Sink {
    async fn run(&mut self) {
        let stop = self.handle.stop.clone();
        while !stop.is_cancelled() {
            self.release_overdue_and_publish();
            let pause = match self.use_one_connection().await {
                Ok(()) => SINK_TICK,
                Err(failure) => {
                    tracing::error!(
                        sink = self.handle.name,
                        "the sink pauses, and events wait in the journal: {}: {failure}",
                        self.address
                    );
                    self.handle.stats.failures.add(1);
                    self.failure = Some(failure);
                    self.failures_in_a_row += 1;
                    self.release_overdue_and_publish();
                    back_off(self.failures_in_a_row)
                }
            };
            stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    /// Releases the batches that have been in doubt for too long, and shows the sink's state to others.
    fn release_overdue_and_publish(&self) {
        let handovers = &self.shared.handovers;
        if let Some(patience) = self.settings.resend_elsewhere_after {
            handovers.release_overdue(&self.address, patience);
        }
        let is_paused = self.failure.is_some();
        self.handle.set_condition(Condition { is_paused, ..Condition::default() });
        let paused = self.failure.as_ref().map(|failure| format!("cannot send to {}: {failure}", self.address));
        self.handle.show(View { paused, collector: Some(self.collector_kind), ..View::default() });
    }

    fn resume(&mut self) {
        self.failure = None;
        self.failures_in_a_row = 0;
        self.release_overdue_and_publish();
    }

    /// Returns without an error when the sink is to stop, or to connect anew.
    async fn use_one_connection(&mut self) -> Result<(), Failure> {
        let stop = self.handle.stop.clone();
        let Some(link) = stop.run_until_cancelled(self.connect()).await else { return Ok(()) };
        let mut link = link?;
        self.handle.stats.connections_opened.add(1);
        let result = self.converse(&mut link).await;
        self.handle.stats.connections_closed.add(1);
        result
    }

    /// A first call without events shows whether the collector is a Millpond.
    async fn connect(&mut self) -> Result<Link, Failure> {
        let mut connection = self.pool.services.collectors.connect(&self.settings.destination).await?;
        let reply = connection.append(&Batch::default(), Some(&self.note(None))).await?;
        self.collector_kind = if reply.note.is_some() { CollectorKind::Millpond } else { CollectorKind::Flume };
        // A collector that is full answers such a call too.
        self.failure.take_if(|failure| matches!(failure, Failure::Connection(_)));
        self.release_overdue_and_publish();
        Ok(Link { connection, collector: reply.note, last_call: Instant::now() })
    }

    async fn converse(&mut self, link: &mut Link) -> Result<(), Failure> {
        let stop = self.handle.stop.clone();
        let connected = Instant::now();
        let mut cutter = Cutter::new(self.channel.clone());
        while self.settings.reconnect_after.is_none_or(|age| connected.elapsed() < age) {
            if let Some(flight) = link.collector.and_then(|note| self.shared.handovers.resume(note.collector)) {
                self.send_again(link, flight).await?;
                continue;
            }
            let has_events = tokio::select! {
                biased;
                () = stop.cancelled() => return self.say_goodbye(link).await,
                () = self.events_wait(&cutter) => true,
                () = sleep_until(link.last_call + SENDER_HEARTBEAT) => false,
            };
            // Behind a load balancer, the next connection may reach the collector that a batch waits for.
            let seeks_another =
                connected.elapsed() >= SENDER_HEARTBEAT && self.shared.handovers.has_doubt_at(&self.address);
            if link.connection.is_closed() || seeks_another {
                break;
            } else if has_events {
                self.send_next(link, &mut cutter).await?;
            } else {
                self.send_heartbeat(link).await?;
                self.resume();
            }
        }
        Ok(())
    }

    async fn events_wait(&self, cutter: &Cutter) {
        while !cutter.has_rest() {
            if self.handle.is_standing_by() {
                sleep(SINK_TICK).await;
                continue;
            }
            self.channel.readable().await;
            if !self.handle.is_standing_by() {
                break;
            }
        }
    }

    fn note(&self, batch: Option<BatchId>) -> SenderNote {
        let Shared { handovers, progress } = &self.shared;
        let upstream = progress.upstream();
        let backlog = self.channel.undelivered();
        SenderNote {
            name: format!("{}:{}", *host::NAME, self.channel.id()),
            run: handovers.run(),
            batch,
            read_until_ms: progress.delivered_until_ms(),
            backlog,
            faults: self.pool.own_faults.load(Relaxed),
            is_relay: upstream.is_relay,
            has_ended: upstream.has_ended && backlog == 0,
        }
    }

    /// Returns whether the collector has taken the batch.
    async fn call(&mut self, link: &mut Link, batch: &Batch, id: Option<BatchId>) -> Result<bool, Failure> {
        let note = link.collector.map(|_| self.note(id));
        let reply = link.connection.append(batch, note.as_ref()).await?;
        link.last_call = Instant::now();
        if reply.note.is_some_and(|note| note.sender_is_copy) {
            self.shared.handovers.take_new_id();
            self.series = None;
        }
        Ok(reply.is_taken)
    }

    /// Tells a Millpond how far this sender has come. Flume would only count one more batch.
    async fn send_heartbeat(&mut self, link: &mut Link) -> Result<(), Failure> {
        link.last_call = Instant::now();
        if link.collector.is_some() {
            self.call(link, &Batch::default(), None).await?;
        }
        Ok(())
    }

    async fn say_goodbye(&mut self, link: &mut Link) -> Result<(), Failure> {
        // The sink stops either way, and the collector shows a sender that has fallen silent.
        let _ = self.send_heartbeat(link).await;
        Ok(())
    }

    async fn send_next(&mut self, link: &mut Link, cutter: &mut Cutter) -> Result<(), Failure> {
        let handle = self.handle.clone();
        let mut rejects = Rejects::new(&self.channel, &handle.name);
        let size = Size::for_collector(link.collector, self.settings.batch_size);
        let Gathered { batch, events, is_full } = cutter.gather(size, &mut rejects);
        if let Some(write) = rejects.take()
            && let Err(not_written) = write.write(&self.channel, &handle.stats).await
        {
            return Err(Failure::Rejects { path: rejects.path, error: not_written.error });
        }
        if batch.count == 0 {
            return Ok(());
        }
        handle.stats.taken.add(batch.count.into());
        if is_full { &handle.stats.full_batches } else { &handle.stats.short_batches }.add(1);
        if let Some(note) = link.collector {
            return self.hand_over(link, note.collector, &batch, events).await;
        } else if !self.call(link, &batch, None).await? {
            return Err(Failure::Refused);
        }
        self.delivered(&batch, self.channel.discard(events, Fate::Stored));
        Ok(())
    }

    async fn hand_over(
        &mut self,
        link: &mut Link,
        collector: u64,
        batch: &Batch,
        events: Claim,
    ) -> Result<(), Failure> {
        let series = self.series.take().unwrap_or_else(|| self.channel.env.machine.random());
        let flight = self.shared.handovers.begin(events, series, collector, self.address.clone()).await;
        self.series = Some(series);
        if link.connection.is_closed() {
            flight.withdrawn();
            return Err(client::Error::Closed.into());
        }
        match self.call(link, batch, Some(flight.id())).await {
            Ok(true) => {
                self.delivered(batch, flight.confirmed());
                Ok(())
            }
            Ok(false) => {
                flight.withdrawn();
                Err(Failure::Refused)
            }
            Err(failure) => {
                self.series = None;
                Err(failure)
            }
        }
    }

    /// A batch that is refused stays in doubt, since its first copy may still be on its way to the collector's journal.
    async fn send_again(&mut self, link: &mut Link, mut flight: Flight) -> Result<(), Failure> {
        let batch = flight.read_again().await;
        if !self.call(link, &batch, Some(flight.id())).await? {
            return Err(Failure::Refused);
        }
        self.delivered(&batch, flight.confirmed());
        Ok(())
    }

    fn delivered(&mut self, batch: &Batch, events: u64) {
        self.handle.stats.stored.add(events);
        self.handle.stats.bytes.add(batch.bytes.len() as u64);
        let tap = &self.pool.tap;
        if tap.watched() {
            _ = batch.events().all(|event| tap.offer(&self.handle.name, event, || self.address.clone()));
        }
        self.resume();
    }
}
