//! `millpond check`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;

use super::collectors::{self, CollectorCheck};
use super::connect::{self, Connection};
use super::launch::{Configuration, StrayWords};
use super::table::{self, TableCheck};
use super::topics::{self, TopicCheck};
use crate::app::config::{Agent, Finding, Output, Sink};
use crate::base::path::split_path;
use crate::java::flume_log::Survey;
use crate::journal::Kind;
use crate::sink;
use crate::store::RealStores;
use crate::tools::expired::Expired;
use crate::tools::output::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub configuration: Configuration,
    #[command(flatten)]
    pub stray: StrayWords,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Also log in, and try each store, Hive table, Kafka topic and collector. In a store, this writes and deletes hidden files
    #[arg(long)]
    pub connect: bool,
}

#[derive(Serialize)]
struct Verdict<'a> {
    ok: bool,
    agent: &'a str,
    findings: &'a [Finding],
    time_zone: String,
    hadoop: HadoopView<'a>,
    sources: Vec<SourceFlow<'a>>,
    channels: Vec<ChannelFlow<'a>>,
    connections: Vec<Connection<'a>>,
    tables: Vec<TableCheck>,
    kafka: Vec<TopicCheck>,
    collectors: Vec<CollectorCheck<'a>>,
    /// What `partition.keep` would remove now, for each path that has it.
    expired: Vec<Expired>,
    /// A warning for each channel in whose `dataDirs` Flume runs, or has left events.
    flume_backlogs: Vec<String>,
}

/// What is taken from Hadoop's XML.
#[derive(Serialize)]
struct HadoopView<'a> {
    files: &'a [std::path::PathBuf],
    default_fs: String,
    replication: u32,
    block_size: u64,
    umask: String,
    kms: Option<&'a str>,
}

#[derive(Serialize)]
struct SourceFlow<'a> {
    name: &'a str,
    address: String,
    udp: bool,
    /// What it reads, unless it listens.
    reads: Option<String>,
    tls: bool,
    deflate: bool,
    /// What it reads, and as which group.
    kafka: Option<String>,
    channels: &'a [String],
}

#[derive(Serialize)]
struct ChannelFlow<'a> {
    name: &'a str,
    r#type: &'a str,
    journal: String,
    /// The topic that the channel's sources write to, if it is a Kafka channel.
    kafka: Option<String>,
    /// Where the channel's rejects go, if they leave the machine.
    rejects: Option<String>,
    sinks: Vec<SinkFlow<'a>>,
}

#[derive(Serialize)]
struct SinkFlow<'a> {
    name: &'a str,
    example: Option<String>,
    example_in_use: Option<String>,
    behind: &'a [String],
    partitions: Option<PartitionFlow<'a>>,
}

/// What `check` prints about a sink's partitions: when a directory is complete, and what happens then.
#[derive(Serialize)]
struct PartitionFlow<'a> {
    delay_seconds: u64,
    quiet_seconds: u64,
    max_delay_seconds: u64,
    sender_header: Option<&'a str>,
    manifest: Option<&'a str>,
    marker: Option<&'a str>,
    table: Option<String>,
    command: Option<&'a str>,
    /// The size of a merged file, if small files are merged.
    merge_bytes: Option<u64>,
    keep_seconds: Option<u64>,
    /// How many directories of each period are marked even without events.
    expected_directories: usize,
    /// Where late events go, if not to their own directory.
    late_path: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(warning) = args.stray.warning(&args.configuration)? {
        writeln!(io::stderr(), "millpond: {}", crate::base::log::printable(&warning))?;
    }
    let (loaded, context) = args.configuration.load()?;
    let agent = &loaded.agent;
    let reject_paths =
        agent.rejects.iter().filter_map(|(channel, to)| Some((format!("{channel}.rejects"), to.path()?)));
    let reject_paths: Vec<_> = reject_paths.collect();
    let mut connections = Vec::new();
    let mut tables = Vec::new();
    let mut kafka = Vec::new();
    let mut collectors = Vec::new();
    let mut expired = Vec::new();
    if args.connect {
        let runtime = super::shared::runtime()?;
        let stores = RealStores::new(context.hadoop.clone());
        let sinks = agent.sinks.iter().filter_map(|sink| Some((sink, sink.files()?)));
        let services = crate::sink::Services::real(context.hadoop.clone());
        let compare = |(sink, files): (&Sink, _)| table::check(&sink.name, files, &context.hadoop, &services, runtime);
        tables = sinks.clone().flat_map(compare).collect();
        kafka = runtime.block_on(topics::check(agent));
        collectors = runtime.block_on(collectors::check(agent));
        let checks = sinks.clone().map(|(sink, files)| connect::check(&stores, &sink.name, files));
        connections = runtime.block_on(futures::future::join_all(checks)).into_iter().flatten().collect();
        let by_path: BTreeMap<_, _> = sinks.map(|(sink, files)| (files.path(), (sink, files))).collect();
        for (sink, files) in by_path.into_values() {
            if connections.iter().all(|connection| connection.sink != sink.name || connection.error.is_none()) {
                expired.extend(runtime.block_on(Expired::now(&stores, files)));
            }
        }
        for (name, path) in &reject_paths {
            connections.extend(runtime.block_on(connect::check_rejects(&stores, name, path)));
        }
    }
    let errors = loaded.errors()
        + connections.iter().filter(|connection| connection.error.is_some()).count()
        + expired.iter().filter(|one| one.error.is_some()).count()
        + kafka.iter().filter(|check| check.error.is_some()).count()
        + collectors.iter().filter(|check| check.error.is_some()).count()
        + tables.iter().map(|table| table.errors.len()).sum::<usize>();
    let verdict = Verdict {
        ok: errors == 0,
        agent: &agent.name,
        findings: &loaded.findings,
        time_zone: context.zone.to_string(),
        hadoop: HadoopView {
            files: &context.hadoop.files,
            default_fs: crate::base::secrets::hide_in_urls(&context.hadoop.default_fs()).into_owned(),
            replication: context.hadoop.replication,
            block_size: context.hadoop.block_size,
            umask: format!("{:03o}", context.hadoop.umask),
            kms: context.hadoop.kms(),
        },
        sources: sources(agent),
        channels: channels(agent),
        connections,
        tables,
        kafka,
        collectors,
        expired,
        flume_backlogs: flume_backlogs(agent),
    };
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&verdict)?)?;
    } else {
        verdict.findings.iter().try_for_each(|finding| writeln!(io::stdout(), "{finding}"))?;
        draw(&verdict)?;
        let outcome = if verdict.ok {
            format!("Millpond can run agent {}", agent.name)
        } else {
            "Millpond cannot run this yet".to_owned()
        };
        let warnings = loaded.findings.len() - loaded.errors() + verdict.flume_backlogs.len();
        say(format!("{outcome}: {errors} error(s), {warnings} warning(s)."))?;
    }
    Ok(if verdict.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn flume_backlogs(agent: &Agent) -> Vec<String> {
    let warning = |(channel, dirs)| match Survey::of(dirs) {
        Survey::Empty => None,
        survey => Some(format!("channel {channel}: {survey}")),
    };
    agent.flume_dirs.iter().filter_map(warning).collect()
}

fn sources(agent: &Agent) -> Vec<SourceFlow<'_>> {
    let flows = agent.sources.iter().map(|source| SourceFlow {
        name: &source.name,
        address: Vec::from_iter(source.settings.endpoints().iter().map(ToString::to_string)).join(" "),
        udp: source.settings.is_udp(),
        reads: source.settings.what_it_reads(),
        tls: source.settings.ports().is_some_and(|ports| ports.tls.is_some())
            || source.settings.kafka().is_some_and(|kafka| kafka.client.get("security.protocol").ends_with("SSL")),
        deflate: source.settings.rpc().is_some_and(|rpc| rpc.deflate),
        kafka: source.settings.kafka().map(ToString::to_string),
        channels: &source.batcher.channels,
    });
    flows.collect()
}

fn channels(agent: &Agent) -> Vec<ChannelFlow<'_>> {
    let now_ms = chrono::Utc::now().timestamp_millis();
    let sinks = |channel: &str| {
        let flows = agent.sinks.iter().filter(|sink| sink.channel == channel).map(|sink| {
            let (example_in_use, example) = match &sink.output {
                Output::Files(files) => files
                    .example(now_ms)
                    .ok()
                    .map(|names| (files.store.url(&names.in_use), files.store.url(&names.finished.path())))
                    .unzip(),
                Output::Avro(settings) => (None, Some(format!("the collector at {}", settings.destination))),
                Output::Kafka(destination) => (None, Some(destination.to_string())),
                Output::Discard { .. } => (None, None),
            };
            SinkFlow {
                name: &sink.name,
                example,
                example_in_use,
                behind: &sink.behind,
                partitions: sink.files().and_then(partitions),
            }
        });
        flows.collect()
    };
    let flows = agent.channels.iter().map(|channel| ChannelFlow {
        name: &channel.name,
        r#type: match channel.kind {
            _ if agent.is_kafka_channel(&channel.name) => "Kafka",
            Kind::File => "file",
            Kind::Memory => "memory",
        },
        journal: channel.dir.display().to_string(),
        kafka: agent.kafka_channels.get(&channel.name).map(ToString::to_string),
        rejects: agent.rejects.get(&channel.name).map(ToString::to_string),
        sinks: sinks(&channel.name),
    });
    flows.collect()
}

fn partitions(sink: &sink::Settings) -> Option<PartitionFlow<'_>> {
    let settings = sink.partition.as_ref()?;
    let marking = sink.marking();
    Some(PartitionFlow {
        delay_seconds: settings.delay.as_secs(),
        quiet_seconds: settings.quiet.as_secs(),
        max_delay_seconds: settings.max_delay.as_secs(),
        sender_header: marking.and_then(|marking| marking.sender_header.as_deref()),
        manifest: marking.and_then(|marking| marking.manifest.as_deref()),
        marker: marking.and_then(|marking| marking.marker.as_deref()),
        table: marking.and_then(|marking| Some(marking.table.as_ref()?.name.to_string())),
        command: marking.and_then(|marking| marking.command.first()).map(String::as_str),
        merge_bytes: marking.and_then(|marking| marking.merging).map(|options| options.size),
        keep_seconds: marking.and_then(|marking| marking.keep).map(|keep| keep.as_secs()),
        expected_directories: marking.map_or(0, |marking| marking.expected.len()),
        late_path: sink.late.divert_to.as_ref().map(|late| sink.store.url(&late.to_string())),
    })
}

impl PartitionFlow<'_> {
    fn lines(&self) -> Vec<String> {
        let size = self.merge_bytes.map(|bytes| HumanBytes(bytes).to_string());
        let senders =
            self.sender_header.map(|header| format!(" and for each sender in header {header}")).unwrap_or_default();
        let actions = [
            ("a merge into files of", size.as_deref()),
            ("manifest", self.manifest),
            ("marker", self.marker),
            ("table", self.table.as_deref()),
            ("command", self.command),
        ];
        let actions: Vec<_> =
            actions.into_iter().filter_map(|(what, name)| Some(format!("{what} {}", name?))).collect();
        let empty = if self.expected_directories > 0 {
            ". An empty period gets these too"
        } else {
            ". Only a directory with events gets these"
        };
        let mut lines = vec![
            format!(
                "a period is complete {} s after its end. It also waits for {} s of silence{senders}, but no longer than {} s after the end",
                self.delay_seconds, self.quiet_seconds, self.max_delay_seconds
            ),
            if actions.is_empty() {
                "then its files are finished, and there is no marker".to_owned()
            } else {
                format!("then come: {}{empty}", actions.join(", "))
            },
            self.late_path.as_ref().map_or("late events are added to the complete directory".to_owned(), |path| {
                format!("late events go to {path}")
            }),
        ];
        lines.extend(self.keep_seconds.map(|seconds| {
            let days = seconds as f64 / 86_400.0;
            format!("a directory is deleted {days:.1} days ({seconds} s) after the end of its period")
        }));
        lines
    }
}

fn draw(verdict: &Verdict) -> io::Result<()> {
    for channel in &verdict.channels {
        for source in verdict.sources.iter().filter(|source| source.channels.iter().any(|name| name == channel.name)) {
            say(format!(
                "source {} {}{}{}{}",
                source.name,
                source.reads.as_ref().map_or(format!("on {}", source.address), |what| format!("reads {what}")),
                if source.udp { ", UDP" } else { "" },
                if source.tls { ", TLS" } else { "" },
                if source.deflate { ", deflate" } else { "" }
            ))?;
        }
        say(format!("  -> {} channel {}, journal in {}", channel.r#type, channel.name, channel.journal))?;
        channel.kafka.iter().try_for_each(|topic| say(format!("     its sources write to {topic}")))?;
        channel.rejects.iter().try_for_each(|place| say(format!("     its rejects go to {place}")))?;
        for sink in &channel.sinks {
            let standby = if sink.behind.is_empty() {
                String::new()
            } else {
                format!(" (if {} fails)", sink.behind.join(" and "))
            };
            say(format!(
                "       -> sink {}{standby}: {}",
                sink.name,
                sink.example.as_deref().unwrap_or("keeps nothing")
            ))?;
            sink.example_in_use
                .iter()
                .filter(|path| Some(*path) != sink.example.as_ref())
                .try_for_each(|path| say(format!("          in use as {}", split_path(path).1)))?;
            sink.partitions
                .iter()
                .flat_map(PartitionFlow::lines)
                .try_for_each(|line| say(format!("          {line}")))?;
        }
        say("")?;
    }
    say(format!("The machine's time zone is {}.", verdict.time_zone))?;
    let files: Vec<_> = verdict.hadoop.files.iter().map(|file| file.display().to_string()).collect();
    say(if files.is_empty() {
        "No Hadoop configuration was found.".to_owned()
    } else {
        format!("The Hadoop configuration comes from {}.", files.join(", "))
    })?;
    verdict.flume_backlogs.iter().try_for_each(|backlog| say(format!("warning: {backlog}")))?;
    for TableCheck { sink, table, errors, warnings } in &verdict.tables {
        errors.iter().try_for_each(|error| say(format!("error: table {table} of sink {sink}: {error}")))?;
        warnings.iter().try_for_each(|warning| say(format!("warning: table {table} of sink {sink}: {warning}")))?;
        if errors.is_empty() && warnings.is_empty() {
            say(format!("table {table} has the keys, the location and the format of sink {sink}"))?;
        }
    }
    for TopicCheck { component, servers, found, error } in &verdict.kafka {
        say(match error {
            Some(error) => format!("error: {component}: {error}"),
            None if found.is_empty() => format!("{component} can log in at {servers}"),
            None => format!("{component} can log in at {servers}, and finds {}", found.join(", ")),
        })?;
    }
    verdict.collectors.iter().try_for_each(|check| say(check.to_string()))?;
    verdict.expired.iter().flat_map(Expired::lines).try_for_each(say)?;
    verdict.connections.iter().try_for_each(|Connection { sink, directory, error }| match error {
        Some(error) => say(format!("error: sink {sink} cannot write to {directory}: {error}")),
        None => say(format!("sink {sink} can write to {directory}")),
    })
}
