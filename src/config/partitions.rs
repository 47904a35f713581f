//! A sink's `partition.*` keys.

use super::file_options::{self, Clock};
use super::input::Context;
use super::section::Section;
use crate::partition::{Marking, Settings};
use crate::sink::{self, Late};
use crate::store::{Address, join_path};
use crate::template::{Directory, STATE_DIR};

/// A directory that must be in the sink's own store.
fn beside(section: &Section, key: &str, url: &str, store: &Address, context: &Context) -> Option<Directory> {
    let url = if url.starts_with('/') {
        format!("{}{url}", store.cluster.as_deref().unwrap_or("file://"))
    } else {
        url.to_owned()
    };
    let (cluster, directory) = file_options::directory(section, key, &url, context)?;
    let fault = match () {
        () if cluster != store.cluster => Err("it is not on the file system of hdfs.path"),
        () if cluster.is_some() && directory.to_string().contains(':') => Err("HDFS allows no colon in a path"),
        () => Ok(directory),
    };
    section.parsed(key, fault.map_err(str::to_owned), "Write a path that begins with `/`")
}

pub fn late(section: &Section, store: &Address, context: &Context) -> Late {
    let key = "partition.latePath";
    let divert = section.choice("partition.late", &[("keep", false), ("divert", true)]).unwrap_or(false);
    if !divert && section.get(key).is_some() {
        section.warn(
            key,
            "late events stay in their own partition, so this path is not used",
            "Set partition.late = divert",
        );
    }
    let url = divert.then(|| section.required(key, "/events/late/%Y%m%d")).flatten();
    Late {
        divert_to: url.and_then(|url| beside(section, key, url, store, context)),
        roll_interval: section.seconds("partition.lateRollInterval", 1, 600),
    }
}

pub fn read(section: &Section, sink: &sink::Settings, clock: Clock, context: &Context) -> Option<Settings> {
    let calendar = clock.calendar(&[&sink.directory.rest, &sink.naming.prefix]);
    let marking = marking(section, sink, clock, context);
    let (delay, quiet) = (section.seconds("partition.delay", 0, 300), section.seconds("partition.quiet", 0, 60));
    let max_delay = section.seconds("partition.maxDelay", 0, if marking.is_some() { 10_800 } else { 900 });
    let inside = |late: &Directory| format!("{late}/").starts_with(&format!("{}/", sink.directory));
    if sink.late.divert_to.as_ref().is_some_and(inside) {
        section.error(
            "partition.latePath",
            "it is hdfs.path or lies in it, so complete directories would still change",
            "Name another directory",
        );
    }
    if !section.flag("partition.enabled", true) {
        if marking.is_some() {
            section.warn(
                "partition.enabled",
                "no partition is ever complete, so there is no marker and no command",
                "Remove this line",
            );
        }
        return None;
    }
    Some(Settings {
        store: sink.store.clone(),
        directory: sink.directory.clone(),
        calendar: calendar?,
        local_time: sink.local_time,
        delay,
        quiet,
        max_delay,
        marking,
    })
}

fn marking(section: &Section, sink: &sink::Settings, clock: Clock, context: &Context) -> Option<Marking> {
    let (marker, command) = (section.get("partition.marker"), section.get("partition.command"));
    let command_timeout = section.seconds("partition.commandTimeout", 1, 300);
    let base = section.get("partition.stateDir").and_then(|url| {
        let directory = beside(section, "partition.stateDir", url, &sink.store, context)?;
        let fixed = if directory.rest.to_string().is_empty() {
            Ok(directory.fixed)
        } else {
            Err("it can have no escapes".to_owned())
        };
        section.parsed("partition.stateDir", fixed, "Name one directory, the same on all collectors")
    });
    let key = marker.map(|_| "partition.marker").or(command.map(|_| "partition.command"))?;
    if marker.is_some_and(|name| name.contains(['/', ':', '\0']) || matches!(name, "." | "..") || name.len() > 255) {
        section.error(key, "the marker is no plain file name", "Write a name such as _SUCCESS");
    }
    let Some(calendar) = clock.calendar(&[&sink.directory.rest]).filter(|_| sink.directory.rest.never_repeats()) else {
        section.warn(key, "a directory of hdfs.path is never complete, as its name comes up again, so there is no marker and no command", "Put the whole date in the path, with padded numbers, as in %Y%m%d/%H");
        return None;
    };
    // Each path has a folder of its own, as several may share a fixed prefix.
    let folder = format!("{:08x}", crc32fast::hash(sink.directory.to_string().as_bytes()));
    let state_dir = join_path(&base.unwrap_or_else(|| join_path(&sink.directory.fixed, STATE_DIR)), &folder);
    let command = command.unwrap_or_default().split_whitespace().map(str::to_owned).collect();
    Some(Marking { calendar, marker: marker.map(str::to_owned), command, command_timeout, state_dir })
}
