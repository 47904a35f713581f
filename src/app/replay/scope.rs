//! Which paths, sources and times a replay covers, or why it is refused. No I/O.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use crate::app::config::{Agent, Sink, Source};
use crate::app::pipeline::feeds_of;
use crate::intake::batcher::interceptor::{Interceptor, Value};
use crate::java::time::{self, Calendar};
use crate::partition::counts::Feed;
use crate::sink;
use crate::store::Stores;
use crate::tools::marked_path::MarkedPath;

pub struct Options<'a> {
    pub from: &'a str,
    pub to: &'a str,
    pub margin_ms: i64,
    pub sink: Option<&'a str>,
    pub accepts_loss: bool,
    pub applies: bool,
}

pub struct Scope<'a> {
    pub agent: &'a Agent,
    pub paths: Vec<MarkedPath<'a>>,
    /// The sources that feed the paths. All read Kafka.
    pub sources: Vec<&'a Source>,
    pub times: Range<i64>,
}

impl<'a> Scope<'a> {
    pub fn of(agent: &'a Agent, stores: &dyn Stores, options: &Options, now_ms: i64) -> Result<Self> {
        let feeders =
            |channel: &'a str| agent.sources.iter().filter(move |source| agent.fills_journal(source, channel));
        let is_chosen = |sink: &&'a Sink| match options.sink {
            Some(name) => sink.name == name,
            None => feeders(&sink.channel).any(|source| source.settings.kafka().is_some()),
        };
        let mut paths = Vec::<MarkedPath>::new();
        for sink in agent.sinks.iter().filter(is_chosen).filter_map(Sink::files) {
            if paths.iter().all(|known| known.sink.path() != sink.path()) {
                paths.extend(MarkedPath::of(sink, stores));
            }
        }
        let first = paths
            .first()
            .context("no such sink has a marker, a manifest, a table or a command, and reads from Kafka")?;
        let from = parse_time(options.from, first.marking.calendar).context("--from")?;
        let times = from..parse_time(options.to, first.marking.calendar).context("--to")?;
        ensure!(!times.is_empty(), "--to must be later than --from");
        ensure!(times.end <= now_ms, "--to is in the future, and only past periods can be replayed");
        let mut scope = Self { agent, paths, sources: Vec::new(), times };
        for path in &scope.paths {
            check_path(path, &scope.times, now_ms)?;
        }
        for sink in agent.sinks.iter().filter(|sink| scope.path_of(sink).is_some()).collect::<Vec<_>>() {
            let path = sink.files().map(sink::Settings::path);
            let takes_a_part =
                |other: &&Sink| other.channel == sink.channel && other.files().map(sink::Settings::path) != path;
            if let Some(other) = agent.sinks.iter().find(takes_a_part) {
                bail!(
                    "sinks {} and {} share channel {}, so a replay cannot tell which events each has had",
                    sink.name,
                    other.name,
                    sink.channel
                );
            }
            for source in feeders(&sink.channel) {
                check_source(agent, source, &sink.name)?;
                if !scope.sources.contains(&source) {
                    scope.sources.push(source);
                }
            }
        }
        ensure!(!scope.sources.is_empty(), "no source feeds that sink");
        Ok(scope)
    }

    pub fn reads(&self, feed: &Feed) -> bool {
        let mut topics = self.sources.iter().filter_map(|source| Some(&source.settings.kafka()?.topics));
        match feed {
            Feed::Senders => false,
            Feed::Topic(name) => topics.any(|topics| topics.has(name)),
            Feed::Pattern(_) => self.sources.iter().any(|source| feeds_of(&source.settings).contains(feed)),
        }
    }

    pub fn replays_channel(&self, name: &str) -> bool {
        self.agent.sinks.iter().any(|sink| sink.channel == name && self.path_of(sink).is_some())
    }

    pub fn path_of(&self, sink: &Sink) -> Option<&MarkedPath<'a>> {
        self.paths.iter().find(|path| sink.files().is_some_and(|files| files.path() == path.sink.path()))
    }
}

fn check_path(marked: &MarkedPath, times: &Range<i64>, now_ms: i64) -> Result<()> {
    let MarkedPath { sink, marking, .. } = marked;
    let path = sink.path();
    for (option, ms) in [("--from", times.start), ("--to", times.end)] {
        let period = marking.calendar.period(ms).with_context(|| format!("{option} is out of range"))?;
        let [start, end] = [period.start, period.end].map(time::show);
        ensure!(period.start == ms, "{option} lies inside a period of {path}. Write {start} or {end}");
    }
    ensure!(!sink.local_time, "{path} has hdfs.useLocalTimeStamp, so Kafka does not tell where its events belong");
    ensure!(
        !marking.diverts_late_events,
        "{path} has partition.late = divert, so its late events would then be both there and in partition.latePath"
    );
    let first_end = marking.calendar.period(times.start).map_or(times.end, |period| period.end);
    let has_expired = marking.keep.is_some_and(|keep| first_end <= now_ms - keep.as_millis() as i64);
    ensure!(!has_expired, "the first period has expired, by partition.keep. Choose a later --from, or raise that key");
    Ok(())
}

fn check_source(agent: &Agent, source: &Source, sink: &str) -> Result<()> {
    let name = &source.name;
    ensure!(
        source.settings.kafka().is_some(),
        "source {name} also feeds sink {sink}, and Kafka does not have its events. A replay would lose them"
    );
    let writes_to_topic = |channel: &String| !agent.fills_journal(source, channel);
    ensure!(
        !source.batcher.channels.iter().any(writes_to_topic),
        "source {name} also writes to a Kafka channel, which a replay must not"
    );
    let last_setter = source.batcher.interceptors.iter().rfind(|one| one.may_replace("timestamp"));
    ensure!(
        !matches!(last_setter, Some(Interceptor::Set { value: Value::Now, .. })),
        "source {name} has a timestamp interceptor without preserveExisting, so Kafka does not tell where its events belong"
    );
    Ok(())
}

fn parse_time(text: &str, calendar: Calendar) -> Result<i64> {
    let text = text.trim().replacen(' ', "T", 1);
    let with_offset =
        DateTime::parse_from_rfc3339(&text).or_else(|_| DateTime::parse_from_str(&text, "%Y-%m-%dT%H:%M%#z"));
    if let Ok(time) = with_offset {
        return Ok(time.timestamp_millis());
    }
    let local = NaiveDateTime::parse_from_str(&text, "%Y-%m-%dT%H:%M:%S%.f")
        .or_else(|_| NaiveDateTime::parse_from_str(&text, "%Y-%m-%dT%H:%M"))
        .or_else(|_| NaiveDate::parse_from_str(&text, "%Y-%m-%d").map(|day| day.and_time(NaiveTime::MIN)));
    let local = local
        .ok()
        .with_context(|| format!("`{text}` is no time. Write one such as 2024-03-05T07:00:00Z or 2024-03-05"))?;
    // An hour that is repeated is one period, which begins at the first of the two.
    Ok(calendar.zone.instants(local).first)
}
