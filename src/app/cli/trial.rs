//! `millpond try`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::value::RawValue;

use super::control::name_and_value;
use super::input::{each_line, each_reject, open};
use super::launch::Configuration;
use super::shared::show_headers;
use crate::app::config::{Agent, Output, Sink, Source};
use crate::base::event::{BatchBuilder, Event, JsonEvent};
use crate::intake::batcher::{Intercepted, Interception, Part};
use crate::java::time::Spelling;
use crate::sink::{Placement, Preview, Services};
use crate::tools::output::{say, say_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    configuration: Configuration,
    /// A file with one event on each line [default: standard input]
    #[arg(value_name = "SAMPLES")]
    samples: Option<PathBuf>,
    /// Read the events of a reject file
    #[arg(long, value_name = "FILE", conflicts_with = "samples")]
    rejects: Option<PathBuf>,
    /// The source that gets the events, if the agent has several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Add a header to each event, or override it
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// The time of receipt, such as 2024-03-05T07:08:09Z, so that a test always gives the same result
    #[arg(long, value_name = "TIME")]
    now: Option<String>,
    /// Print one line of JSON for each line
    #[arg(long)]
    json: bool,
}

/// What becomes of one line.
#[derive(Serialize)]
struct Report {
    line: u64,
    /// Why an interceptor rejects it.
    rejected: Option<String>,
    /// Why `event_time` has found no time in it, if it is kept all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    no_time: Option<String>,
    /// What the event has become. The list is empty if the event is dropped or rejected.
    events: Vec<EventReport>,
}

/// An event after the interceptors.
#[derive(Serialize)]
struct EventReport {
    #[serde(flatten)]
    event: JsonEvent,
    channels: Vec<ChannelReport>,
}

#[derive(Serialize)]
struct ChannelReport {
    channel: String,
    optional: bool,
    /// What becomes of the event, if this is a Kafka channel.
    #[serde(flatten)]
    fate: Option<Fate>,
    /// The event goes to one of them.
    sinks: Vec<SinkReport>,
}

#[derive(Serialize)]
struct SinkReport {
    sink: String,
    #[serde(flatten)]
    fate: Fate,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Fate {
    File {
        path: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        row: Option<Box<RawValue>>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        dropped_fields: Vec<String>,
    },
    Topic {
        topic: String,
    },
    Collector {
        collector: String,
    },
    Rejected {
        rejected: String,
    },
    Parked {
        parked: String,
    },
    Discarded {},
}

struct Trial<'a> {
    agent: &'a Agent,
    source: &'a Source,
    services: Services,
    now_ms: i64,
    next_channel: AtomicUsize,
    /// The preview of each sink that writes files, by the sink's name.
    previews: BTreeMap<&'a str, Preview>,
}

fn choose<'a>(agent: &'a Agent, name: Option<&str>) -> Result<&'a Source> {
    let mut sources: Vec<_> =
        agent.sources.iter().filter(|source| name.is_none_or(|name| source.name == name)).collect();
    if sources.iter().any(|source| !source.is_channel) {
        sources.retain(|source| !source.is_channel);
    }
    let names: Vec<_> = agent.sources.iter().map(|source| &*source.name).collect();
    let only = sources.pop().filter(|_| sources.is_empty());
    only.with_context(|| format!("choose a source with --source. The agent has: {}", names.join(", ")))
}

pub fn run(args: &Args) -> Result<()> {
    let (agent, context) = args.configuration.runnable()?;
    // The log shows what scripts print.
    crate::base::log::start(Default::default(), tracing::level_filters::LevelFilter::INFO);
    let services = Services::real(context.hadoop);
    let runtime = super::shared::runtime()?;
    let clock_ms = chrono::Utc::now().timestamp_millis();
    let now = args
        .now
        .as_ref()
        .map_or(Some(clock_ms), |text| Some(Spelling::Auto.read(text, context.zone.zone, clock_ms).ok()?.ms()));
    let mut trial = Trial {
        agent: &agent,
        source: choose(&agent, args.source.as_deref())?,
        now_ms: now.context("--now is no time. Write one such as 2024-03-05T07:08:09Z")?,
        services,
        next_channel: AtomicUsize::new(0),
        previews: BTreeMap::new(),
    };
    let source = trial.source;
    let now_ms = trial.now_ms;
    let mut show = |line: u64, mut event: JsonEvent| {
        event.headers.extend(args.header.clone());
        let report = runtime.block_on(trial.follow(line, &event))?;
        if args.json { Ok(say_json(&report)?) } else { print(&report, source.batcher.drops_unmatched) }
    };
    if let Some(path) = &args.rejects {
        return each_reject(path, open(path)?, show);
    }
    let mut number = 0;
    let mut offset = 0;
    let visit = |line: &[u8], _| {
        number += 1;
        let sample = source.settings.sample(line, offset, now_ms);
        offset += if source.settings.kafka().is_some() { 1 } else { line.len() as u64 + 1 };
        let batch = sample.with_context(|| format!("the source would refuse line {number}"))?;
        batch.events().try_for_each(|event| show(number, event.into()))
    };
    match &args.samples {
        Some(path) => each_line(open(path)?, visit),
        None => {
            if io::stdin().is_terminal() {
                writeln!(io::stderr(), "Type one event on each line, and end with Ctrl-D.")?;
            }
            each_line(io::stdin().lock(), visit)
        }
    }
}

impl<'a> Trial<'a> {
    async fn follow(&mut self, line: u64, event: &JsonEvent) -> Result<Report> {
        let settings = &self.source.batcher;
        let mut batch = BatchBuilder::default();
        batch.push(&event.headers.iter().collect::<Vec<_>>(), &event.body()?);
        let mut interception = Interception::new(vec![Part::new(batch.finish(), self.now_ms)], settings, false);
        interception.run(settings, None);
        let mut outcome = interception.finish();
        let Intercepted { kept, rejected, .. } = outcome.parts.remove(0);
        let bad_time = outcome.tally.last_bad_time.filter(|_| outcome.tally.has_kept_a_bad_time);
        let mut events = Vec::new();
        for event in kept.batch.events() {
            let mut alone = BatchBuilder::default();
            let mut channels = Vec::new();
            alone.copy(event);
            for share in settings.selector.divide(alone.finish(), settings.channels.len(), &self.next_channel).shares {
                channels
                    .push(self.enter(&settings.channels[share.target.channel], !share.target.required, event).await?);
            }
            events.push(EventReport { event: event.into(), channels });
        }
        let rejected = rejected.rejection(0).map(|rejection| rejection.reason.clone());
        Ok(Report { line, rejected, no_time: bad_time.map(|why| why.to_string()), events })
    }

    async fn enter(&mut self, channel: &str, optional: bool, event: Event<'_>) -> Result<ChannelReport> {
        let topic = self.agent.kafka_channels.get(channel).filter(|_| !self.source.is_channel);
        let fate = topic.map(|topic| produced(topic, event));
        let mut sinks = Vec::new();
        let mut read_back = BatchBuilder::default();
        match topic {
            Some(topic) if !topic.flume_format => {
                read_back.push(&Vec::from_iter(event.header(b"key").map(|key| ("key", key))), event.body)
            }
            _ => read_back.copy(event),
        }
        for event in read_back.finish().events().filter(|_| !matches!(fate, Some(Fate::Rejected { .. }))) {
            for sink in self.agent.sinks.iter().filter(|sink| sink.channel == channel) {
                sinks.push(SinkReport { sink: sink.name.clone(), fate: self.fate(sink, event).await? });
            }
        }
        Ok(ChannelReport { channel: channel.to_owned(), optional, fate, sinks })
    }

    async fn fate(&mut self, sink: &'a Sink, event: Event<'_>) -> Result<Fate> {
        let preview = match &sink.output {
            Output::Files(settings) => self.previews.entry(&sink.name).or_insert_with(|| Preview::new(settings)),
            Output::Avro(settings) => return Ok(Fate::Collector { collector: settings.destination.to_string() }),
            Output::Kafka(destination) => return Ok(produced(destination, event)),
            Output::Discard { .. } => return Ok(Fate::Discarded {}),
        };
        Ok(match preview.place(&self.services, event, self.now_ms).await? {
            Placement::File { path, row, dropped_fields } => {
                Fate::File { path, row: row.map(RawValue::from_string).transpose()?, dropped_fields }
            }
            Placement::Tombstone => Fate::Discarded {},
            Placement::Rejected(rejected) => Fate::Rejected { rejected },
            Placement::Parked(why) => Fate::Parked { parked: crate::base::secrets::hide_in_urls(&why).into_owned() },
        })
    }
}

fn produced(destination: &crate::net::kafka::Destination, event: Event) -> Fate {
    let topic = destination.message(event).map(|message| message.topic);
    topic.map_or_else(|why| Fate::Rejected { rejected: why.to_string() }, |topic| Fate::Topic { topic })
}

fn print(Report { line, rejected, no_time, events }: &Report, drops_unmatched: bool) -> Result<()> {
    if let Some(why) = no_time {
        say(format!("line {line} gets no time of its own: {why}"))?;
    }
    match rejected {
        Some(why) => say(format!("line {line} is rejected: {why}"))?,
        None if events.is_empty() => say(format!("line {line} is dropped"))?,
        None => {}
    }
    for EventReport { event, channels } in events {
        say(format!("line {line}: {} {}", show_headers(&event.headers), String::from_utf8_lossy(&event.body()?)))?;
        if channels.is_empty() {
            say(format!(
                "  it matches no channel, and is {}",
                if drops_unmatched { "dropped" } else { "kept as a reject" }
            ))?;
        }
        for ChannelReport { channel, optional, fate, sinks } in channels {
            let channel = format!("  channel {channel}{}", if *optional { " (optional)" } else { "" });
            match fate {
                Some(fate) => print_fate(&channel, fate)?,
                None if sinks.is_empty() => say(format!("{channel} has no sink, so it waits there"))?,
                None => {}
            }
            sinks
                .iter()
                .try_for_each(|SinkReport { sink, fate }| print_fate(&format!("{channel}, sink {sink}"), fate))?;
        }
    }
    Ok(())
}

fn print_fate(who: &str, fate: &Fate) -> io::Result<()> {
    match fate {
        Fate::File { path, row, dropped_fields } => {
            say(format!("{who}: {path}"))?;
            row.iter().try_for_each(|row| say(format!("    row {row}")))?;
            if dropped_fields.is_empty() {
                Ok(())
            } else {
                say(format!("    no column for {}", dropped_fields.join(", ")))
            }
        }
        Fate::Collector { collector } => say(format!("{who}: the collector at {collector}")),
        Fate::Topic { topic } => say(format!("{who}: topic {topic}")),
        Fate::Rejected { rejected } => say(format!("{who} rejects it: {rejected}")),
        Fate::Parked { parked } => say(format!("{who} parks it: {parked}")),
        Fate::Discarded {} => say(format!("{who} discards it")),
    }
}
