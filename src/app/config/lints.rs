//! What is wrong only in view of several components.

use super::agent::{Agent, Output, Sink, Source};
use super::kafka;
use super::section::Section;
use crate::base::path::is_hidden;
use crate::intake::batcher::event_time::OnFailure;
use crate::intake::batcher::interceptor::Interceptor;
use crate::intake::rejects;
use crate::net::listen::Endpoint;
use crate::sink;
use crate::source::Settings;
use crate::source::kafka::Topics;
use crate::source::spool::Completion;

pub fn check(root: &Section, agent: &Agent) {
    for (index, source) in agent.sources.iter().enumerate() {
        let section = section_of(root, source);
        check_interceptors(&section, &source.batcher.interceptors);
        check_port(&section, source, &agent.sources[..index]);
        check_files(&section, source, &agent.sources[..index]);
        check_topics(&section, source, &agent.sources[..index], &agent.sinks);
    }
    check_kerberos(root, agent);
    for (index, channel) in agent.channels.iter().enumerate() {
        let section = root.child("channels").child(&channel.name);
        if let Some(other) = agent.channels[..index].iter().find(|other| other.dir == channel.dir) {
            section.error(
                "dataDirs",
                format!("channel {} has its journal in {} too", other.name, channel.dir.display()),
                "Give each file channel its own dataDirs",
            );
        }
        if section.get("type") != Some(kafka::CHANNEL)
            && !root
                .list("sinks")
                .iter()
                .any(|sink| root.child("sinks").child(sink).get("channel") == Some(&channel.name))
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

fn section_of<'a>(root: &Section<'a>, source: &Source) -> Section<'a> {
    if source.is_channel {
        root.child("channels").child(&source.batcher.channels[0])
    } else {
        root.child("sources").child(&source.name)
    }
}

fn check_port(section: &Section, source: &Source, earlier: &[Source]) {
    let any = |bind: &str| ["0.0.0.0", "::"].contains(&bind);
    let is_own = |other: &Endpoint| {
        let same_port = source.settings.endpoints().iter().filter(|own| own.port == other.port && own.port != 0);
        same_port.into_iter().any(|own| other.host == own.host || any(&own.host) || any(&other.host))
    };
    let clashes = |other: &&Source| {
        other.settings.is_udp() == source.settings.is_udp() && other.settings.endpoints().iter().any(is_own)
    };
    if let Some(other) = earlier.iter().find(clashes) {
        section.error("port", format!("source {} has this port too", other.name), "Give each source its own");
    }
}

fn check_files(section: &Section, source: &Source, earlier: &[Source]) {
    for other in earlier {
        match (&source.settings, &other.settings) {
            (Settings::Tail(own), Settings::Tail(theirs)) if own.position_file == theirs.position_file => {
                let message = format!("source {} writes {} too", other.name, own.position_file.display());
                section.warn("positionFile", message, "Give each its own, or Flume could not take over from either");
            }
            (Settings::Spool(own), Settings::Spool(theirs))
                if (&own.directory, &own.include, &own.ignore)
                    == (&theirs.directory, &theirs.include, &theirs.ignore)
                    && (own.completion != Completion::Track || own.tracker_dir == theirs.tracker_dir) =>
            {
                let message = format!("source {} takes the same files, so each would get only some", other.name);
                section.error("spoolDir", message, "Keep one source, and give it the channels of both");
            }
            _ => {}
        }
    }
}

fn check_topics(section: &Section, source: &Source, earlier: &[Source], sinks: &[Sink]) {
    let Some(own) = source.settings.kafka() else { return };
    let channels = &source.batcher.channels;
    let lists_some =
        |one: &Topics, other: &Topics| matches!(one, Topics::List(names) if names.iter().any(|name| other.has(name)));
    // A journal tells its pending records apart only by group and topic.
    let clashes = |other: &&Source| {
        let kafka = other.settings.kafka().filter(|kafka| kafka.group() == own.group());
        kafka.is_some_and(|kafka| {
            kafka.topics == own.topics
                || lists_some(&kafka.topics, &own.topics)
                || lists_some(&own.topics, &kafka.topics)
        }) && other.batcher.channels.iter().any(|name| channels.contains(name))
            && !source.is_channel
    };
    if let Some(other) = earlier.iter().find(clashes) {
        let remedy = "Keep one of the two, which reads all partitions at once. For different clusters, give each source its own channel or group";
        section.error(
            "type",
            format!("source {} reads the same topic in the same group into the same channel", other.name),
            remedy,
        );
    }
    for sink in sinks.iter().filter(|sink| channels.contains(&sink.channel)) {
        if let Output::Kafka(to) = &sink.output
            && own.tells_position
            && own.topic_header.is_some()
            && to.topic_header == own.topic_header
            && to.client.servers() == own.client.servers()
            && !own.topic_header.iter().any(|name| source.batcher.interceptors.iter().any(|one| one.sets(name)))
        {
            let message = format!(
                "sink {} follows the topic header, and so writes each event back to the topic that it came from",
                sink.name
            );
            section.warn("type", message, "Set setTopicHeader = false here, or allowTopicOverride = false there");
        }
    }
}

/// Kafka's client keeps its ticket in the cache of the whole process.
fn check_kerberos(root: &Section, agent: &Agent) {
    let read = agent.sources.iter().filter_map(|source| Some(&source.settings.kafka()?.client));
    let sent =
        agent.sinks.iter().filter_map(|sink| if let Output::Kafka(to) = &sink.output { Some(&**to) } else { None });
    let rejected = agent.rejects.values().filter_map(rejects::Destination::topic);
    let clients = read.chain(sent.chain(agent.kafka_channels.values()).chain(rejected).map(|to| &to.client));
    let mut principals = clients.map(|client| client.get("sasl.kerberos.principal")).filter(|name| !name.is_empty());
    let Some(first) = principals.next() else { return };
    if let Some(other) = principals.find(|name| *name != first) {
        root.error(
            "channels",
            format!("Kafka is used as {first} and as {other}, and one process can be only one"),
            "Use one principal, or run two collectors",
        );
    }
    for sink in agent.sinks.iter().filter(|sink| {
        sink.files().is_some_and(|files| files.store.cluster.is_some() && !files.store.is_object_store())
    }) {
        let section = root.child("sinks").child(&sink.name);
        if section.get("hdfs.kerberosKeytab").is_none() {
            let message =
                format!("Kafka's login fills the ticket cache, so on a secured HDFS this sink acts as {first}");
            section.warn(
                "hdfs.path",
                message,
                "If that is not meant, set hdfs.kerberosPrincipal and hdfs.kerberosKeytab",
            );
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
            Interceptor::Set { preserve: false, .. } | Interceptor::Extract { .. } | Interceptor::Json { .. }
                if one.sets("timestamp") =>
            {
                section.warn(
                    "type",
                    "this overwrites the time that event_time has read",
                    "Remove this interceptor, or put it first: event_time falls back to the time of receipt by itself",
                )
            }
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
        let name = &source.name;
        let interceptors = &source.batcher.interceptors;
        if files.local_time && interceptors.iter().any(|one| matches!(one, Interceptor::EventTime(_))) {
            let message = format!(
                "the sink files events by their time of receipt, which undoes the event_time interceptor of source {name}"
            );
            section.warn("hdfs.useLocalTimeStamp", message, "Remove this line");
        } else if let Some(kafka) = source.settings.kafka() {
            if !files.local_time && !kafka.tells_position && !kafka.flume_format {
                let message = "the path has a time escape, and with parseAsFlumeEvent = false a Kafka channel gives no timestamp header. Every event goes to the reject file";
                section.warn(
                    "hdfs.path",
                    message,
                    "Read the topic with a Kafka source, which sets it; or set hdfs.useLocalTimeStamp = true",
                );
            }
        } else if files.local_time
            || source.settings.sets_timestamp()
            || interceptors.iter().any(|one| one.sets("timestamp"))
        {
            continue;
        } else if !matches!(source.settings, Settings::Avro(_) | Settings::Http(_)) {
            let message = format!(
                "the path has a time escape, and source {name} sets no timestamp header. Every event goes to the reject file"
            );
            section.warn(
                "hdfs.path",
                message,
                "Add an event_time or timestamp interceptor, or set hdfs.useLocalTimeStamp = true",
            );
        } else {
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
        let message = format!("sink {} has the same path and other partition settings", other.name);
        let remedy = "Give both the same partition.* keys";
        if marks(sink) || marks(other) {
            section.error("hdfs.path", message + ", so a marker could come early", remedy);
        } else if other.channel == sink.channel {
            section.warn("hdfs.path", message, remedy);
        }
    }
}
