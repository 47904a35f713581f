//! `millpond retire`.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::launch::Configuration;
use super::partitions::{open, paths};
use crate::app::config::Agent;
use crate::base::log::shell_word;
use crate::format::Serializer;
use crate::java::time;
use crate::partition::{self, CollectorState, Settings};
use crate::sink;
use crate::store::{RealStores, Stores};
use crate::tools::files::published;
use crate::tools::output::say;

#[derive(clap::Args)]
pub struct Args {
    /// The collector or the sender, as `millpond partitions` names it. For a collector, its journal's id works too
    #[arg(value_name = "NAME")]
    who: String,
    #[command(flatten)]
    configuration: Configuration,
    /// Retire a collector although it was running a moment ago
    #[arg(long)]
    force: bool,
    /// Retire a collector although it has read Kafka. The records in its journal are then missing from marked directories
    #[arg(long)]
    accept_loss: bool,
}

/// A collector as a member of one path.
struct Member<'a> {
    settings: &'a Settings,
    state: CollectorState,
}

pub fn run(args: &Args) -> Result<()> {
    let (agent, stores) = open(&args.configuration)?;
    super::shared::runtime()?.block_on(async {
        let mut members = Vec::new();
        for settings in paths(&agent).into_values() {
            let states = published(&stores, settings).await?.into_iter().filter(|state| !state.retired);
            members.extend(states.map(|state| Member { settings, state }));
        }
        let is_named = |member: &Member| member.state.name == args.who || member.state.journal == args.who;
        if members.iter().any(is_named) {
            members.retain(is_named);
            retire_collector(&agent, &stores, members, args).await
        } else {
            retire_sender(&stores, &members, &args.who).await
        }
    })
}

async fn retire_collector(agent: &Agent, stores: &RealStores, mut members: Vec<Member<'_>>, args: &Args) -> Result<()> {
    // A machine that lost its disk comes back under the same name, with another journal.
    members.retain(|member| member.state.silent || args.force);
    ensure!(
        !members.is_empty(),
        "{} seems to be running. Use `millpond drain` there; or if it has only just died, add --force",
        args.who
    );
    let mut of_kafka = members.iter().filter(|member| has_read_kafka(agent, member)).peekable();
    let would_lose_records = of_kafka.peek().is_some();
    for member in of_kafka {
        say(loss(member))?;
    }
    ensure!(
        !would_lose_records || args.accept_loss,
        "nothing is retired. If its disk is still there, start the collector again. Otherwise add --accept-loss"
    );
    for Member { settings, state } in members {
        partition::retire(&stores.get(&settings.store), &state.file).await?;
        say(format!("{} (journal {}) is retired from {}", state.name, state.journal, settings.path()))?;
        let sinks = agent.sinks.iter().filter_map(|sink| sink.files());
        let with_open_files = sinks.filter(|sink| sink.path() == settings.path() && !sink.store.is_object_store());
        let commands: BTreeSet<_> = with_open_files.map(|sink| recover_command(sink, &state.journal)).collect();
        for command in commands {
            say(format!("To finish the files that it left open: {command}"))?;
        }
    }
    Ok(())
}

/// The state of an earlier release does not say, so there this configuration stands in for the collector's own.
fn has_read_kafka(agent: &Agent, Member { settings, state }: &Member) -> bool {
    if state.is_current() {
        return state.reads_kafka;
    }
    let mut sinks = agent.sinks.iter().filter(|sink| sink.partition().is_some_and(|own| own.path() == settings.path()));
    let kafka_sources = || agent.sources.iter().filter(|source| source.settings.kafka().is_some());
    sinks.any(|sink| kafka_sources().any(|source| agent.fills_journal(source, &sink.channel)))
}

/// Which periods will lack the records that the group has moved past and no file has, and how to get those back.
fn loss(Member { settings, state }: &Member) -> String {
    let calendar = settings.marking.as_ref().map_or(settings.calendar, |marking| marking.calendar);
    let first_incomplete = state.watermark.or(state.by_directory.since).and_then(|time| calendar.period(time));
    let from = first_incomplete.map_or("START".to_owned(), |period| time::show(period.start));
    let last_heard = calendar.period(state.published_ms).map_or(state.published_ms, |period| period.end);
    let to = time::show(last_heard);
    format!(
        "{} has read Kafka, and no other collector reads the records in its journal again. The periods of {} from {from} \
         to {to} will lack them, and so will earlier ones for which it held late records. To get them back, run \
         `millpond replay --from {from} --to {to}` once they are complete",
        state.name,
        settings.path(),
    )
}

/// The `recover` command for a retired collector's files, quoted for a shell.
fn recover_command(sink: &sink::Settings, journal: &str) -> String {
    let sink::Naming { in_use_prefix, in_use_suffix, .. } = &sink.naming;
    let mut command = format!("millpond recover --apply --journal {}", shell_word(journal));
    if !in_use_prefix.is_empty() {
        command += &format!(" --in-use-prefix={}", shell_word(in_use_prefix));
    }
    if in_use_suffix != ".tmp" {
        command += &format!(" --in-use-suffix={}", shell_word(in_use_suffix));
    }
    if matches!(sink.layout.serializer, Serializer::Text { newline: false, .. }) {
        command += " --no-cut";
    }
    for directory in [&sink.directory].into_iter().chain(&sink.late.divert_to) {
        command += &format!(" {}", shell_word(&sink.store.url(&directory.fixed)));
    }
    command
}

async fn retire_sender(stores: &RealStores, members: &[Member<'_>], name: &str) -> Result<()> {
    let mut retired_from = BTreeSet::new();
    for Member { settings, state } in members {
        let Some(marking) = &settings.marking else { continue };
        let store = stores.get(&settings.store);
        let senders = partition::read_senders(&store, &partition::senders_file(&state.file)).await?;
        if senders.contains_key(name) && retired_from.insert(settings.path()) {
            partition::retire_sender(&store, &marking.state_dir, name, chrono::Utc::now().timestamp_millis()).await?;
            say(format!(
                "sender {name} is retired from {}. No period waits for it until it is heard again, and manifests name it \
                 as silent",
                settings.path()
            ))?;
        }
    }
    if retired_from.is_empty() {
        let collectors = BTreeSet::from_iter(members.iter().map(|member| member.state.name.as_str()));
        let known = if collectors.is_empty() { "none".to_owned() } else { Vec::from_iter(collectors).join(", ") };
        bail!(
            "no collector of that name takes part in markers, and none knows such a sender. `millpond partitions` names \
             the senders that are awaited. The collectors are: {known}"
        );
    }
    Ok(())
}
