//! Moves the lines of a channel's reject file to `rejects.path` or `rejects.topic`.
//!
//! Lines go back into the journal first, as events. From there they reach a file exactly once, like any others. If the
//! process dies before that, the next start returns them to the reject file.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::keeper::Keeper;
use super::{Destination, Path};
use crate::base::event::{Batch, BatchBuilder, RejectStage, Rejection};
use crate::base::limits::{KIB, SHIPPED_BYTES, SINK_TICK, back_off};
use crate::base::path::join_path;
use crate::commit::{FileInProgress, Summary};
use crate::journal::rejects::{self, Line, Reject, RejectFile, Window};
use crate::journal::{AppendError, Claim, Fate, FileEntry, Fill, FinalName, Origin, Provenance, Transfer, Unit};
use crate::net::kafka::{self, Outbox, Outcome};
use crate::store::{self, Safety};

/// Between two tries of lines that a topic has refused for good.
const REFUSED_REST: Duration = Duration::from_secs(60);
/// How many bytes of lines are sent to try a destination that has failed.
const PROBE_BYTES: u64 = 16 * KIB as u64;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the reject file cannot be changed: {0}. Check the disk")]
    File(#[from] io::Error),
    #[error("the channel {0}")]
    Append(#[from] AppendError),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("{0}")]
    Kafka(String),
}

/// Lines that have left the reject file, and are in the journal.
struct Parcel {
    /// The body of each event is a line, without its line feed.
    lines: Batch,
    events: Claim,
    rejected_ms: i64,
}

struct Shipper {
    keeper: Arc<Keeper>,
    /// The way to Kafka, with the settings that it was made for.
    outbox: Option<(kafka::Destination, Arc<Outbox>)>,
    /// What has not reached the destination yet.
    parcel: Option<Parcel>,
    /// What the destination has refused for good in this round: why, and how many bytes.
    refusal: Option<String>,
    refused_bytes: u64,
    /// The last parcel has not reached the destination.
    is_failing: bool,
    /// Of the lines that have left the file since it was compacted.
    blank_bytes: u64,
}

pub async fn run(keeper: Arc<Keeper>) {
    keeper.recovery.committer.originality.confirmed().await;
    let mut shipper = Shipper {
        keeper: keeper.clone(),
        outbox: None,
        parcel: None,
        refusal: None,
        refused_bytes: 0,
        is_failing: false,
        blank_bytes: 0,
    };
    let mut waiting_since = None;
    let mut failures = 0;
    loop {
        let destination = keeper.destination();
        let has_work = destination.is_some() && keeper.channel.reject_bytes(RejectFile::Rejects) > 0;
        waiting_since = has_work.then(|| waiting_since.unwrap_or_else(Instant::now));
        let is_due = destination.as_deref().zip(waiting_since).is_some_and(|(to, since)| shipper.is_due(to, since));
        if !is_due && shipper.parcel.is_none() {
            let mut state = keeper.shipping.lock();
            state.note(0, keeper.channel.stats.delivered.get());
            if !has_work {
                state.error = None;
                state.bytes_left_behind = 0;
            }
        } else if let Err(error) = shipper.round().await {
            failures += 1;
            tracing::error!(channel = keeper.channel.name, "rejects cannot leave the machine, and wait here: {error}");
            keeper.shipping.lock().error = Some(error.to_string());
            sleep(back_off(failures)).await;
        } else {
            failures = 0;
            waiting_since = None;
        }
        sleep(if destination.is_some() { SINK_TICK } else { 10 * SINK_TICK }).await;
    }
}

impl Shipper {
    /// The reject file has had lines since `since`.
    fn is_due(&self, destination: &Destination, since: Instant) -> bool {
        let channel = &self.keeper.channel;
        let state = self.keeper.shipping.lock();
        let new_bytes = channel.reject_bytes(RejectFile::Rejects).saturating_sub(state.bytes_left_behind);
        let interval = match destination {
            _ if state.bytes_left_behind > 0 => REFUSED_REST,
            Destination::Path(path) => path.roll_interval,
            Destination::Topic(_) => 10 * SINK_TICK,
        };
        let is_urgent = state.is_hurried || channel.strain().is_some();
        since.elapsed() >= interval || new_bytes >= SHIPPED_BYTES || is_urgent && new_bytes > 0
    }

    /// Ships all that the file holds now. An operator waits for it, so it ends at the first error.
    async fn round(&mut self) -> Result<(), Error> {
        let keeper = self.keeper.clone();
        keeper.shipping.lock().is_under_way = true;
        let _exclusive = keeper.exclusive.lock().await;
        let shipped = self.ship_file().await;
        // Through a long outage, the file is not copied again at each try.
        let mut compacted = Ok(());
        if shipped.is_ok() || self.blank_bytes >= keeper.channel.reject_bytes(RejectFile::Rejects) / 2 {
            compacted = rejects::compact(&keeper.channel, RejectFile::Rejects).await;
            self.blank_bytes = 0;
        }
        let mut state = keeper.shipping.lock();
        state.is_under_way = self.parcel.is_some();
        shipped?;
        compacted?;
        state.error = self.refusal.take();
        state.bytes_left_behind = std::mem::take(&mut self.refused_bytes);
        Ok(())
    }

    async fn ship_file(&mut self) -> Result<(), Error> {
        let channel = self.keeper.channel.clone();
        self.refusal = None;
        self.refused_bytes = 0;
        self.deliver().await?;
        let mut unread = 0..channel.reject_bytes(RejectFile::Rejects);
        while !unread.is_empty()
            && let Some(destination) = self.keeper.destination()
        {
            let most_bytes = if self.is_failing { PROBE_BYTES } else { SHIPPED_BYTES };
            let window = Window::open(&channel, RejectFile::Rejects, unread.clone(), most_bytes).await?;
            let lines = for_one_file(&window.lines, &destination, channel.env.now_ms());
            unread = window.lines.get(lines.len()).map_or(window.unread.clone(), |next| next.bytes.start..unread.end);
            let packed = self.pack(&window, lines).await;
            window.close().await;
            packed?;
            self.deliver().await?;
        }
        Ok(())
    }

    /// Moves the lines from the file into the journal, and makes them the parcel.
    async fn pack(&mut self, window: &Window<'_>, lines: &[Line]) -> Result<(), Error> {
        let channel = &self.keeper.channel;
        let (Some(first), Some(last)) = (lines.first(), lines.last()) else { return Ok(()) };
        let text = window.read_bytes(first.bytes.start..last.bytes.end).await?;
        let mut batch = BatchBuilder::default();
        for Line { bytes, .. } in lines {
            let line = &text[(bytes.start - first.bytes.start) as usize..(bytes.end - first.bytes.start) as usize];
            batch.reject_next(Rejection::at(RejectStage::Shipping, ""));
            batch.push::<&str, &str>(&[], line.trim_ascii_end());
        }
        self.blank_bytes += text.len() as u64;
        drop(text);
        let batch = batch.finish();
        let now_ms = channel.env.now_ms();
        let transfer = Transfer::new(channel);
        let provenance = Provenance { origin: Some(Origin::Transfer(transfer)), ..Provenance::default() };
        let record = channel.append(batch.clone(), now_ms, provenance).await?;
        let places: Vec<Range<u64>> = lines.iter().map(|line| line.bytes.clone()).collect();
        let removed = window.remove(places, Some(transfer)).await;
        let lines = Batch { rejected: Vec::new(), ..batch };
        self.parcel = Some(Parcel { lines, events: record.into_claim(), rejected_ms: rejected_ms(first, now_ms) });
        // One ledger has the token and the record, so no save can have the one change without the other before it.
        transfer.forget(channel);
        Ok(removed?)
    }

    /// After an error, the lines are in the reject file again, where an operator can reach them. If the disk fails too,
    /// the parcel is still there.
    async fn deliver(&mut self) -> Result<(), Error> {
        let Some(mut parcel) = self.parcel.take() else { return Ok(()) };
        let result = match self.keeper.destination().as_deref() {
            Some(Destination::Path(path)) => self.write_file(path, &mut parcel).await,
            Some(Destination::Topic(topic)) => self.produce(topic, &mut parcel).await,
            None => self.put_back(&mut parcel, |_| true).await,
        };
        self.is_failing = result.is_err();
        if result.is_ok() {
            self.keeper.shipping.lock().note(parcel.lines.count.into(), self.keeper.channel.stats.delivered.get());
        } else if self.put_back(&mut parcel, |_| true).await.is_err() {
            self.parcel = Some(parcel);
        }
        result
    }

    async fn write_file(&self, path: &Path, parcel: &mut Parcel) -> Result<(), Error> {
        let channel = &self.keeper.channel;
        let committer = &self.keeper.recovery.committer;
        let directory = path.directory_at(parcel.rejected_ms);
        if committer.is_swamped() {
            return Err(store::Error::refused(store::Kind::Store, "too many files are not finished yet").into());
        }
        let stem = join_path(&directory, &path.prefix);
        let counter = committer.counters.next(&stem, None);
        let name = FinalName { stem, counter, ending: format!(".{}{}", channel.id(), Path::ENDING) };
        let in_use = match path.store.is_object_store() {
            true => name.path(),
            false => join_path(&directory, &format!(".{}.tmp", crate::base::path::split_path(&name.path()).1)),
        };
        let entry = FileEntry { name: Some(name), ..FileEntry::new(path.store.clone(), in_use, channel.env.now_ms()) };
        let id = channel.files().file_planned(entry);
        let mut text = Vec::with_capacity(parcel.lines.bytes.len());
        for line in parcel.lines.events() {
            text.extend_from_slice(line.body);
            text.push(b'\n');
        }
        let write = async {
            let fill = Fill { events: parcel.lines.count.into(), body_bytes: text.len() as u64 };
            let mut file = FileInProgress::begin(committer, id, Safety::AtClose).await?;
            let mut result = file.write_paced(Unit::new(vec![Bytes::from(text)], parcel.events.take())).await;
            if result.is_ok() {
                file.describe(Summary { fill, ..Summary::default() });
                result = file.commit().await.map(drop);
            }
            parcel.events = file.into_unsafe_events();
            result
        };
        let result = write.await;
        committer.finish(id);
        let url = path.store.url(&directory);
        Ok(result.map_err(|error| store::Error { message: format!("{url}: {error}"), ..error })?)
    }

    async fn produce(&mut self, topic: &kafka::Destination, parcel: &mut Parcel) -> Result<(), Error> {
        let channel = self.keeper.channel.clone();
        self.outbox.take_if(|(known, _)| known != topic);
        let new = || (topic.clone(), Arc::new(Outbox::new(self.keeper.kafka.clone(), topic.clone())));
        let outbox = self.outbox.get_or_insert_with(new).1.clone();
        let outcomes = outbox.send(std::slice::from_ref(&parcel.lines)).await;
        let mut refused_bytes = 0;
        for (line, outcome) in parcel.lines.events().zip(&outcomes) {
            match outcome {
                Outcome::Sent => {}
                Outcome::Failed(why) => return Err(Error::Kafka(why.clone())),
                Outcome::Rejected(why) => {
                    self.refusal = Some(format!("{topic} refuses some of them: {why}"));
                    refused_bytes += line.body.len() as u64 + 1;
                }
            }
        }
        if refused_bytes == 0 {
            channel.discard(parcel.events.take(), Fate::Stored);
            return Ok(());
        }
        self.put_back(parcel, |index| outcomes[index] != Outcome::Sent).await?;
        self.refused_bytes += refused_bytes;
        Ok(())
    }

    /// Returns the lines with the chosen indices to the reject file, and lets all events of the parcel go.
    async fn put_back(&self, parcel: &mut Parcel, is_chosen: impl Fn(usize) -> bool) -> Result<(), Error> {
        let chosen = parcel.lines.events().enumerate().filter(|(index, _)| is_chosen(*index));
        let lines = chosen.map(|(_, line)| Reject {
            received_ms: parcel.rejected_ms,
            sink: None,
            rejection: Rejection::at(RejectStage::Shipping, ""),
            event: parcel.lines.bytes.slice_ref(line.raw),
        });
        Ok(rejects::append(&self.keeper.channel, RejectFile::Rejects, lines.collect(), &mut parcel.events).await?)
    }
}

fn rejected_ms(line: &Line, now_ms: i64) -> i64 {
    line.content.as_ref().and_then(|line| line.rejected_ms()).unwrap_or(now_ms)
}

/// The first lines, as far as they belong in one directory.
fn for_one_file<'a>(lines: &'a [Line], destination: &Destination, now_ms: i64) -> &'a [Line] {
    let (Some(path), Some(first)) = (destination.path(), lines.first()) else { return lines };
    let mut last_ms = rejected_ms(first, now_ms);
    let directory = path.directory_at(last_ms);
    let belongs = |line: &&Line| {
        let ms = rejected_ms(line, now_ms);
        std::mem::replace(&mut last_ms, ms) == ms || path.directory_at(ms) == directory
    };
    &lines[..lines.iter().take_while(belongs).count()]
}
