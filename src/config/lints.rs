//! What is wrong only in view of several components.

use super::agent::{Agent, Sink, Source};
use super::section::Section;
use crate::batcher::event_time::OnFailure;
use crate::batcher::interceptor::Interceptor;
use crate::sink;
use crate::store::is_hidden;

pub fn check(root: &Section, agent: &Agent) {
    for (index, source) in agent.sources.iter().enumerate() {
        let (own, any) = (source.settings.endpoint(), |bind: &str| ["0.0.0.0", "::"].contains(&bind));
        let clash = |other: &&Source| {
            let other = other.settings.endpoint();
            other.port == own.port && own.port != 0 && (other.host == own.host || any(&own.host) || any(&other.host))
        };
        check_interceptors(&root.child("sources").child(&source.name), &source.batcher.interceptors);
        if let Some(other) = agent.sources[..index].iter().find(clash) {
            root.child("sources").child(&source.name).error(
                "port",
                format!("source {} has this port too", other.name),
                "Give each source its own",
            );
        }
    }
    for (index, channel) in agent.channels.iter().enumerate() {
        let section = root.child("channels").child(&channel.name);
        if let Some(other) = agent.channels[..index].iter().find(|other| other.dir == channel.dir) {
            section.error(
                "dataDirs",
                format!("channel {} has its journal in {} too", other.name, channel.dir.display()),
                "Give each file channel its own dataDirs",
            );
        }
        if !root.list("sinks").iter().any(|sink| root.child("sinks").child(sink).get("channel") == Some(&channel.name))
        {
            section.warn(
                "type",
                format!("no sink takes from channel {}, so whatever enters it stays", channel.name),
                "Add a sink, or remove the channel",
            );
        }
    }
    for (index, sink) in agent.sinks.iter().enumerate() {
        let section = root.child("sinks").child(&sink.name);
        if let Some(files) = sink.files() {
            check_times(&section, sink, files, agent);
            check_visibility(&section, files);
            check_shared_path(&section, sink, &agent.sinks[..index]);
        }
    }
}

fn check_interceptors(source: &Section, interceptors: &[Interceptor]) {
    let named = source.list("interceptors").into_iter().zip(interceptors);
    for (name, one) in named.skip_while(|(_, one)| !matches!(one, Interceptor::EventTime(_))).skip(1) {
        let section = source.child("interceptors").child(name);
        match one {
            Interceptor::EventTime(time) if time.on_failure != OnFailure::Keep => section.warn(
                "type",
                "where this finds no time, it overwrites or rejects the one that an earlier event_time has read",
                format!("Set {}.onFailure = keep", section.prefix),
            ),
            Interceptor::Set { preserve: false, .. } | Interceptor::Extract { .. } if one.sets("timestamp") => section
                .warn(
                    "type",
                    "this overwrites the time that event_time has read",
                    "Remove this interceptor, or put it first: event_time falls back to the time of receipt by itself",
                ),
            _ => {}
        }
    }
}

fn check_times(section: &Section, sink: &Sink, files: &sink::Settings, agent: &Agent) {
    for source in agent
        .sources
        .iter()
        .filter(|source| files.calendar.is_some() && source.batcher.channels.contains(&sink.channel))
    {
        let (name, interceptors) = (&source.name, &source.batcher.interceptors);
        if files.local_time && interceptors.iter().any(|one| matches!(one, Interceptor::EventTime(_))) {
            let message = format!(
                "the sink files events by their time of receipt, which undoes the event_time interceptor of source {name}"
            );
            section.warn("hdfs.useLocalTimeStamp", message, "Remove this line");
        } else if !files.local_time && !interceptors.iter().any(|one| one.sets("timestamp")) {
            let message = format!(
                "the path has a time escape, and source {name} sets no timestamp header. Events that come without one go to the reject file"
            );
            section.warn("hdfs.path", message, "If the senders set it, all is well. If not, add an event_time or timestamp interceptor, or set hdfs.useLocalTimeStamp = true");
        }
    }
}

fn check_visibility(section: &Section, files: &sink::Settings) {
    let start = format!("{}{}", files.naming.in_use_prefix, files.naming.prefix);
    if files.store.cluster.is_some() && !files.store.is_object_store() && !is_hidden(&start) {
        section.warn(
            "hdfs.path",
            "Hive and Spark see files that are in use, and a job fails when one is renamed under it",
            "Set hdfs.inUsePrefix = _",
        );
    }
}

fn check_shared_path(section: &Section, sink: &Sink, earlier: &[Sink]) {
    let path = |sink: &Sink| sink.files().map(sink::Settings::path);
    let waits = |sink| Sink::partition(sink).map(|own| (own.delay, own.quiet, own.max_delay, &own.marking));
    let marks = |sink: &Sink| sink.partition().is_some_and(|own| own.marking.is_some());
    if let Some(other) = earlier.iter().find(|other| path(other) == path(sink) && waits(other) != waits(sink)) {
        let (message, remedy) = (
            format!("sink {} has the same path and other partition settings", other.name),
            "Give both the same partition.* keys",
        );
        if marks(sink) || marks(other) {
            section.error("hdfs.path", message + ", so a marker could come early", remedy);
        } else if other.channel == sink.channel {
            section.warn("hdfs.path", message, remedy);
        }
    }
}
