//! Takes rejected events on from the stage at which they stopped, under today's configuration; or discards them.
//!
//! Whatever is killed and whenever, each event is either in its reject file or in all of its journals.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::error::Error;
use super::keeper::Keeper;
use super::stored::{self, StoredFile};
use super::survey::Survey;
use crate::base::event::{BatchBuilder, CountedIn, OnlyFor, RejectStage};
use crate::base::limits::{RETRY_AWAITS_JOINING, RETRY_BYTES, RETRY_RECORDS};
use crate::intake::batcher::{self, Arrival, Batcher, Entry, Part, Refusal, Retrying, Way};
use crate::journal::rejects::{self, Choice, Line, RejectFile, RejectLine, Window};
use crate::journal::{Account, Appended, Channel, Origin, Transfer};
use crate::store::Address;

/// How the reasons of interceptors began in formats 1 and 2.
const OLD_INTERCEPTOR_REASONS: [&str; 3] = ["json: ", "script ", "event_time: "];

/// What an operator asks for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    pub choice: Choice,
    /// `None` discards the events.
    pub retry: Option<Options>,
    /// A reject file on this machine, in place of the channel's own files and those in its store. It is deleted.
    pub file: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    /// Names and values, to be set on each event.
    pub headers: Vec<(String, String)>,
    /// The stage of the lines that record none.
    pub stage: Option<RejectStage>,
    /// For the lines that name no source, or one that no longer exists.
    pub source: Option<String>,
    pub skips_interceptors: bool,
}

/// A running source, as a retry needs it.
pub struct Source {
    pub batcher: Arc<Batcher>,
    /// Whether the source takes only records in Flume's event format.
    pub decodes: bool,
    /// It is the reading side of a Kafka channel, and has no interceptors.
    pub is_channel: bool,
}

/// Why an event stays in its reject file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
enum Stays {
    #[error(
        "an earlier release has rejected them, and has not recorded where. Add `--stage interceptors` if an interceptor did, or `--stage sink` if a sink did. Choose each kind with --reason"
    )]
    NoStage,
    #[error(
        "their reason shows that an interceptor has rejected them, so `--stage sink` would store them unmasked. Add `--stage interceptors`"
    )]
    OfInterceptor,
    #[error("it is not known which source they are from. Add `--source NAME`, with one of: {sources}")]
    NoSource { sources: String },
    #[error("their source {name} does not run. Add `--source NAME`, with one of: {sources}")]
    SourceIsGone { name: String, sources: String },
    #[error(
        "source {0} still expects Flume's event format, which they do not have. Correct useFlumeEventFormat or parseAsFlumeEvent"
    )]
    Undecodable(String),
    #[error("their channel {theirs} does not run. Add `--stage sink` to put them into channel {own}")]
    ChannelIsGone { theirs: String, own: String },
    #[error("their lines have no body, or no valid Base64. Correct those lines")]
    NoBody,
    #[error(
        "a replay is running, and may write them too. If it has been interrupted, run it again. `millpond status` then names it"
    )]
    ReplayRuns,
}

/// What a retry or a discard has done.
#[derive(Default)]
pub struct Outcome {
    /// What becomes of the retried events.
    pub account: Arc<Account>,
    /// For each journal that has got some, the number behind the last.
    ends: Vec<End>,
    pub discarded: u64,
    /// How many stay, for each reason.
    pub left: BTreeMap<String, u64>,
}

struct End {
    channel: Arc<Channel>,
    number: u64,
}

impl Outcome {
    /// Whether each retried event has been put into a file, or parked, or rejected again.
    pub fn is_routed(&self) -> bool {
        self.ends.iter().all(|end| end.channel.routed_below(end.number))
    }

    fn note(&mut self, record: &Appended) {
        self.ends.retain(|end| !Arc::ptr_eq(&end.channel, record.channel()));
        self.ends.push(End { channel: record.channel().clone(), number: record.numbers().end });
    }

    fn leave(&mut self, why: impl ToString, events: u64) {
        *self.left.entry(why.to_string()).or_default() += events;
    }
}

/// The place from which a retried event goes on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Route {
    /// The event passes a source, which is given by its index among the running ones.
    Source { index: usize, entry: Entry },
    Channel {
        /// The event goes to one channel, which is given by its index in [`Run::ways`].
        way: usize,
        passes_topic: bool,
    },
}

/// A chosen line, as an event.
struct Chosen {
    line: Range<u64>,
    received_ms: i64,
    counted_in: Vec<CountedIn>,
    only_for: Option<OnlyFor>,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

struct Run<'a> {
    keeper: &'a Keeper,
    order: &'a Order,
    sources: &'a [Source],
    /// Into the channels that the sources feed, and last into the keeper's own.
    ways: Vec<Way>,
    outcome: Outcome,
    /// The size of the lines that have been removed since the last compaction.
    removed_bytes: u64,
}

/// Retries or discards the rejects that the order chooses. It must run as a task of the keeper's channel. After an
/// error, the events that it has not reached are where they were.
pub async fn run(keeper: &Keeper, order: &Order, sources: &[Source]) -> Result<Outcome, Error> {
    let _keeps_channel_open = keeper.inlet.feed();
    let _exclusive = keeper.exclusive.lock().await;
    let mut ways: Vec<_> = sources.iter().flat_map(|source| source.batcher.ways()).cloned().collect();
    ways.push(Way { inlet: keeper.inlet.clone(), outbox: None });
    // Only the state directory tells which rejects a replay has taken over.
    let deadline = Instant::now() + RETRY_AWAITS_JOINING;
    while order.retry.is_some() && ways.iter().any(|way| way.inlet.is_joining()) && Instant::now() < deadline {
        sleep(Duration::from_millis(50)).await;
    }
    let mut run = Run { keeper, order, sources, ways, outcome: Outcome::default(), removed_bytes: 0 };
    let result = run.all_files().await;
    let retried = run.outcome.account.sums().retried;
    keeper.shipping.lock().operator_has_taken(run.outcome.discarded + retried);
    stored::remove_download(keeper).await;
    let mut compacted = Ok(());
    for file in RejectFile::ALL {
        compacted = compacted.and(rejects::compact(&keeper.channel, file).await);
    }
    result?;
    compacted?;
    Ok(run.outcome)
}

impl Run<'_> {
    async fn all_files(&mut self) -> Result<(), Error> {
        if let Some(path) = &self.order.file {
            return self.stored_file(&StoredFile { address: Address::new(None), path: path.clone() }).await;
        }
        let channel = &self.keeper.channel;
        // Events that come back are appended past these ends.
        let mut ends = Vec::new();
        for file in RejectFile::ALL {
            ends.push(rejects::measure(channel, file).await?);
        }
        for (file, end) in RejectFile::ALL.into_iter().zip(ends) {
            self.lines(file, 0..end).await?;
        }
        let destination = self.keeper.destination();
        let Some(path) = destination.as_deref().and_then(super::Destination::path) else { return Ok(()) };
        for file in stored::list(self.keeper, path).await? {
            self.stored_file(&file).await?;
        }
        Ok(())
    }

    /// The lines that are not chosen stay in the channel's reject file, from where they are shipped again.
    async fn stored_file(&mut self, file: &StoredFile) -> Result<(), Error> {
        let channel = &self.keeper.channel;
        if let Some(full) = channel.lacks_disk() {
            return Err(Refusal::Full { channel: channel.name.clone(), full }.into());
        }
        if !file.download(self.keeper).await? {
            return Ok(());
        }
        let survey = stored::survey_download(self.keeper, Survey::default(), &self.order.choice, 0).await?;
        if survey.events == 0 && !self.discards_everything() {
            return Ok(());
        }
        let home = stored::home_of_download(self.keeper).await?;
        match file.take(self.keeper, home).await {
            Ok(Some(lines)) => self.lines(home, lines).await?,
            Ok(None) => {}
            Err(taken @ Error::Taken { .. }) => self.outcome.leave(taken, survey.events),
            Err(error) => return Err(error),
        }
        if self.removed_bytes > channel.reject_bytes(home) / 2 {
            rejects::compact(channel, home).await?;
            self.removed_bytes = 0;
        }
        Ok(())
    }

    fn discards_everything(&self) -> bool {
        self.order.retry.is_none() && self.order.choice.is_all()
    }

    async fn lines(&mut self, file: RejectFile, mut unread: Range<u64>) -> Result<(), Error> {
        while !unread.is_empty() {
            let mut window = Window::open(&self.keeper.channel, file, unread, RETRY_BYTES as u64).await?;
            let lines = std::mem::take(&mut window.lines);
            let result = match &self.order.retry {
                Some(options) => self.retry(&window, lines, options).await,
                None => self.discard(&window, lines).await,
            };
            unread = window.unread.clone();
            window.close().await;
            result?;
        }
        Ok(())
    }

    /// Lines that are no rejected event go only with all others.
    async fn discard(&mut self, window: &Window<'_>, mut lines: Vec<Line>) -> Result<(), Error> {
        let choice = &self.order.choice;
        lines.retain(|line| line.content.as_ref().map_or(choice.is_all(), |line| choice.covers(line)));
        if lines.is_empty() {
            return Ok(());
        }
        self.outcome.discarded += lines.len() as u64;
        self.removed_bytes += lines.iter().map(|line| line.bytes.end - line.bytes.start).sum::<u64>();
        Ok(window.remove(lines.into_iter().map(|line| line.bytes).collect(), None).await?)
    }

    async fn retry(&mut self, window: &Window<'_>, lines: Vec<Line>, options: &Options) -> Result<(), Error> {
        let now_ms = self.keeper.channel.env.now_ms();
        let mut by_route = BTreeMap::<Route, Vec<Chosen>>::new();
        let mut replayed = Vec::new();
        for Line { bytes, content } in lines {
            let Some(mut line) = content.filter(|line| self.order.choice.covers(line)) else { continue };
            match self.route(&line, options).and_then(|route| Ok((route, line.take_body().ok_or(Stays::NoBody)?))) {
                Ok((route, body)) => {
                    let received_ms = line.received_ms().unwrap_or(now_ms);
                    let mut headers = std::mem::take(&mut line.headers);
                    headers.extend(options.headers.iter().cloned());
                    // The replay has put the manifest's number of rejects right.
                    let manifests = line.counted_in.len();
                    line.counted_in
                        .retain(|place| !self.ways.iter().any(|way| way.inlet.is_replayed(place, received_ms)));
                    if line.counted_in.len() < manifests || !self.order.choice.periods.is_empty() {
                        replayed.push(bytes.clone());
                    }
                    let RejectLine { counted_in, only_for, .. } = line;
                    let chosen = Chosen { line: bytes, received_ms, counted_in, only_for, headers, body };
                    by_route.entry(route).or_default().push(chosen);
                }
                Err(why) => self.outcome.leave(why, 1),
            }
        }
        if !replayed.is_empty() {
            window.keep_copy(replayed).await?;
        }
        for (route, events) in by_route {
            let mut rest = &events[..];
            let mut most = rest.len();
            while !rest.is_empty() {
                let alike = rest.iter().take(most).take_while(|event| event.only_for == rest[0].only_for).count();
                let in_few_records =
                    rest[..alike].chunk_by(|one, next| one.received_ms == next.received_ms).take(RETRY_RECORDS);
                let (step, later) = rest.split_at(in_few_records.map(<[_]>::len).sum());
                match self.step(window, route, step).await {
                    Err(Error::Refused(Refusal::TooLarge)) => most = step.len() / 2,
                    result => rest = result.map(|()| later)?,
                }
            }
        }
        Ok(())
    }

    fn route(&self, line: &RejectLine, options: &Options) -> Result<Route, Stays> {
        if self.ways.iter().any(|way| way.inlet.has_running_replay()) {
            return Err(Stays::ReplayRuns);
        }
        let stage = match line.stage {
            RejectStage::Unknown | RejectStage::Shipping => options.stage.ok_or(Stays::NoStage)?,
            stage => stage,
        };
        let is_of_interceptor = OLD_INTERCEPTOR_REASONS.iter().any(|start| line.reason.starts_with(start));
        if stage != line.stage && stage == RejectStage::Sink && is_of_interceptor && !options.skips_interceptors {
            return Err(Stays::OfInterceptor);
        }
        let entry = match stage {
            RejectStage::Selector => Entry::Selector,
            RejectStage::Decoding | RejectStage::Interceptors if options.skips_interceptors => Entry::Selector,
            RejectStage::Decoding | RejectStage::Interceptors => Entry::Interceptors,
            RejectStage::Sink
            | RejectStage::Topic
            | RejectStage::Shipping
            | RejectStage::Counting
            | RejectStage::Unknown => {
                let way = self.way_of(line, options)?;
                return Ok(Route::Channel { way, passes_topic: stage == RejectStage::Topic });
            }
        };
        let index = self.source_of(line, options)?;
        let source = &self.sources[index];
        if stage == RejectStage::Decoding && source.decodes {
            return Err(Stays::Undecodable(source.batcher.settings.source.clone()));
        }
        Ok(Route::Source { index, entry })
    }

    /// Finds the way back for an event that has been in a channel.
    fn way_of(&self, line: &RejectLine, options: &Options) -> Result<usize, Stays> {
        let own = &self.keeper.channel.name;
        let own_way = self.ways.iter().position(|way| Arc::ptr_eq(&way.inlet, &self.keeper.inlet));
        let Some(theirs) = line.channel.as_ref().filter(|name| *name != own) else {
            return Ok(own_way.expect("the last way is its own"));
        };
        let their_way = self.ways.iter().position(|way| way.inlet.channel.name == *theirs);
        let way = their_way.or(own_way.filter(|_| options.stage == Some(RejectStage::Sink)));
        way.ok_or_else(|| Stays::ChannelIsGone { theirs: theirs.clone(), own: own.clone() })
    }

    fn source_of(&self, line: &RejectLine, options: &Options) -> Result<usize, Stays> {
        let name_of = |source: &Source| source.batcher.settings.source.clone();
        let named = |name: &String| self.sources.iter().position(|source| name_of(source) == *name);
        if let Some(index) = line.source.as_ref().and_then(named).or(options.source.as_ref().and_then(named)) {
            return Ok(index);
        }
        let sources = self.sources.iter().map(name_of).collect::<Vec<_>>().join(", ");
        if let Some(name) = options.source.clone().or(line.source.clone()) {
            return Err(Stays::SourceIsGone { name, sources });
        }
        // An earlier release kept a source's rejects in one of that source's channels.
        let feeds = |source: &Source| {
            !source.is_channel && source.batcher.channels().any(|channel| Arc::ptr_eq(channel, &self.keeper.channel))
        };
        match (0..self.sources.len()).filter(|index| feeds(&self.sources[*index])).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            _ => Err(Stays::NoSource { sources }),
        }
    }

    fn batcher(&self, route: Route) -> Arc<Batcher> {
        let way = match route {
            Route::Source { index, .. } => return self.sources[index].batcher.clone(),
            Route::Channel { way, passes_topic: true } => self.ways[way].clone(),
            Route::Channel { way, passes_topic: false } => Way { outbox: None, ..self.ways[way].clone() },
        };
        let channel = way.inlet.channel.clone();
        let settings = batcher::Settings::direct(String::new(), &channel.name);
        Batcher::new(channel.env.clone(), settings, vec![way], Arc::default(), channel.own_account.clone())
    }

    /// Moves some events out of the reject file, in one transaction.
    async fn step(&mut self, window: &Window<'_>, route: Route, events: &[Chosen]) -> Result<(), Error> {
        let home = &self.keeper.channel;
        let transfer = Transfer::new(home);
        let entry = if let Route::Source { entry, .. } = route { entry } else { Entry::Selector };
        let parts = events.chunk_by(|one, next| one.received_ms == next.received_ms).map(|events| {
            let mut batch = BatchBuilder::default();
            for event in events {
                batch.push(&event.headers.iter().collect::<Vec<_>>(), &event.body);
            }
            Part {
                batch: batch.finish(),
                received_ms: events[0].received_ms,
                entry,
                origin: Some(Origin::Transfer(transfer)),
            }
        });
        let counted_in = events.iter().flat_map(|event| event.counted_in.clone()).collect();
        let only_for = events.first().and_then(|event| event.only_for.clone()).map(Arc::new);
        let retrying = Retrying { account: self.outcome.account.clone(), counted_in, only_for };
        let arrival = Arrival { retry: Some(retrying), ..Arrival::fetched() };
        let batcher = self.batcher(route);
        let records = batcher.put(parts.collect(), arrival).await?.publish();

        let lines = events.iter().map(|event| event.line.clone()).collect();
        let removed = window.remove(lines, Some(transfer)).await;
        self.removed_bytes += events.iter().map(|event| event.line.end - event.line.start).sum::<u64>();
        for record in records {
            self.outcome.note(&record);
            record.publish();
        }
        join_all(batcher.channels().map(|channel| channel.save())).await;
        transfer.forget(home);
        Ok(removed?)
    }
}
