//! A sink's `partition.*` keys.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::file_options::{self, Clock};
use super::input::Context;
use super::metastore;
use super::section::{Section, to_seconds};
use crate::base::limits::{EXPECTED_DIRECTORIES, KIB, LARGEST_FILE, MERGE_SIZE};
use crate::base::path::{is_hidden, join_path};
use crate::commit::merge;
use crate::format::{Codec, Layout, Serializer};
use crate::java::template::{Directory, STATE_DIR};
use crate::partition::{Marking, MaxRejects, Settings};
use crate::sink::{self, Late, Rolls};
use crate::store::Address;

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
        () if cluster.is_some() && directory.to_string().contains(':') => Err("Hadoop allows no colon in a path"),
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

pub fn merge_options(section: &Section, layout: &Layout, rolls: &Rolls) -> merge::Options {
    let size = section.get("partition.mergeSize").and_then(|text| {
        let size = parse_size(text).filter(|size| (KIB as u64..=LARGEST_FILE).contains(size));
        let remedy = "Write a size from 1KiB to 32GiB, such as 256MiB, or a number of bytes";
        section.parsed("partition.mergeSize", size.ok_or(format!("`{text}` is no such size")), remedy)
    });
    // With one event to a file, only the end of the file shows where the event ends.
    let joins_open_ends =
        matches!(layout.serializer, Serializer::Text { newline: false, .. }) && rolls.count != Some(1);
    merge::Options { size: size.unwrap_or(MERGE_SIZE), joins_open_ends }
}

/// As in Hadoop, each unit is 1,024 times the one before.
fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim().to_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// There is no `m`, as it could mean months, and minutes would delete nearly everything.
fn keep(section: &Section) -> Option<Duration> {
    const DAY: i64 = 86_400;
    let key = "partition.keep";
    let text = section.get(key)?;
    let (number, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.trim().to_lowercase().as_str() {
        "" | "s" => Some(1),
        "h" => Some(3600),
        "d" | "day" | "days" => Some(DAY),
        _ => None,
    };
    let seconds = number.parse::<i64>().ok().zip(factor).map(|(number, factor)| number.saturating_mul(factor));
    let remedy = "Write days, as in 90d, hours, as in 36h, or seconds. Without this key, nothing is deleted";
    let seconds = section.parsed(
        key,
        seconds.filter(|seconds| *seconds > 0).ok_or(format!("`{text}` is no such time")),
        remedy,
    )?;
    if unit.is_empty() && seconds < DAY {
        let message = format!("a directory is deleted {seconds} seconds after the end of its period");
        section.warn(key, message, format!("Write {seconds}d if you mean days, or {seconds}s if this is right"));
    }
    Some(to_seconds(seconds))
}

pub fn read(section: &Section, sink: &sink::Settings, clock: Clock, context: &Context) -> Option<Settings> {
    let calendar = clock.calendar(&[&sink.directory.rest, &sink.naming.prefix]);
    let marking = marking(section, sink, context);
    let delay = section.seconds("partition.delay", 0, 300);
    let quiet = section.seconds("partition.quiet", 0, 60);
    let max_delay = section.seconds("partition.maxDelay", 0, if marking.is_some() { 10_800 } else { 900 });
    if marking.as_ref().and_then(|marking| marking.keep).is_some_and(|keep| keep <= delay) {
        let message =
            format!("periods would expire before they are complete, as partition.delay is {} s", delay.as_secs());
        section.error("partition.keep", message, "Raise it. For days, write a value such as 90d");
    }
    let is_enabled = section.flag("partition.enabled", true);
    if marking.is_none() || !is_enabled {
        let merges = section.flag("partition.merge", false).then_some("partition.merge");
        for key in merges.into_iter().chain(section.get("partition.keep").map(|_| "partition.keep")) {
            let remedy = "Set partition.marker = _SUCCESS, and have the whole date in hdfs.path";
            section.error(key, format!("{key} needs a marker or a manifest, and this sink writes none"), remedy);
        }
    } else if marking.as_ref().is_some_and(|own| own.merging.is_some() && own.marker_or_manifest().is_none()) {
        let message = "without a marker or a manifest, a merge cannot tell whether queries already read a directory";
        section.error("partition.merge", message, "Set partition.marker = _SUCCESS");
    }
    let inside = |late: &Directory| format!("{late}/").starts_with(&format!("{}/", sink.directory));
    if sink.late.divert_to.as_ref().is_some_and(inside) {
        section.error(
            "partition.latePath",
            "it is hdfs.path or lies in it, so complete directories would still change",
            "Name another directory",
        );
    }
    if !is_enabled {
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

fn marking(section: &Section, sink: &sink::Settings, context: &Context) -> Option<Marking> {
    let marker = section.get("partition.marker");
    let command = section.get("partition.command");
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
    let manifest = section.get("partition.manifest");
    let table = metastore::read(section, sink, context);
    let sender_header = section.get("partition.senderHeader");
    let expected = expected(section, sink);
    let max_rejects = section.get("partition.maxRejects").and_then(|text| {
        let parsed = MaxRejects::parse(text).ok_or_else(|| "it is no count and no share".to_owned());
        section.parsed(
            "partition.maxRejects",
            parsed,
            "Write a number of events, such as 1000, or a share, such as 0.5%",
        )
    });
    let commands_at_once = section.number("partition.commandsAtOnce", 1..=64).unwrap_or(1) as usize;
    let actions = ["partition.marker", "partition.manifest", "partition.table", "partition.command"];
    let Some(key) = actions.into_iter().find(|key| section.get(key).is_some()) else {
        let expects =
            section.child("partition.expect").keys().into_iter().map(|header| format!("partition.expect.{header}"));
        let others = ["partition.senderHeader", "partition.maxRejects"].map(str::to_owned);
        for key in others.into_iter().filter(|key| section.get(key).is_some()).chain(expects) {
            section.warn(
                &key,
                "nothing is done for a complete directory, so this has no effect",
                "Set partition.marker = _SUCCESS",
            );
        }
        return None;
    };
    check_name(section, "partition.marker", "_SUCCESS");
    check_name(section, "partition.manifest", "_manifest.json");
    if manifest.is_some() && manifest == marker {
        section.error(
            "partition.manifest",
            "the manifest has the name of the marker",
            "Give it its own, or remove partition.marker",
        );
    }
    check_command(section, context);
    check_readers(section, sink);
    let Some(calendar) = sink.directory_calendar else {
        section.warn(key, "a directory of hdfs.path is never complete, as its name comes up again, so there is no marker and no command", "Put the whole date in the path, with padded numbers, as in %Y%m%d/%H");
        return None;
    };
    // Each path has a folder of its own, as several may share a fixed prefix.
    let folder = format!("{:08x}", crc32fast::hash(sink.directory.to_string().as_bytes()));
    let state_dir = join_path(&base.unwrap_or_else(|| join_path(&sink.directory.fixed, STATE_DIR)), &folder);
    let command = command.unwrap_or_default().split_whitespace().map(str::to_owned).collect();
    Some(Marking {
        calendar,
        manifest: manifest.map(str::to_owned),
        marker: marker.map(str::to_owned),
        table,
        command,
        command_timeout,
        commands_at_once,
        state_dir,
        sender_header: sender_header.map(str::to_owned),
        max_rejects: max_rejects.unwrap_or_default(),
        diverts_late_events: sink.late.divert_to.is_some(),
        expected,
        merging: section.flag("partition.merge", false).then_some(sink.merge),
        keep: keep(section),
        only_times: None,
    })
}

fn check_name(section: &Section, key: &str, example: &str) {
    let Some(name) = section.get(key) else { return };
    if name.is_empty() || name.contains(['/', ':', '\0']) || matches!(name, "." | "..") || name.len() > 255 {
        section.error(key, format!("{key} is no plain file name"), format!("Write a name such as {example}"));
    } else if !is_hidden(name) {
        section.warn(
            key,
            format!("Hive and Spark would read {name} as data"),
            format!("Begin it with _ or a dot, as in {example}"),
        );
    }
}

fn check_command(section: &Section, context: &Context) {
    let Some(program) = section.get("partition.command").and_then(|command| command.split_whitespace().next()) else {
        return;
    };
    let search = context.variables.get("PATH").filter(|_| !program.contains('/'));
    let dirs =
        search.map_or_else(|| vec![context.working_dir.clone()], |search| std::env::split_paths(search).collect());
    if !dirs.iter().any(|dir| {
        dir.join(program).metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    }) {
        section.warn(
            "partition.command",
            format!("there is no program {program} that can be run"),
            "Give its whole path, and make it executable. No shell reads this line",
        );
    }
}

/// What would make a complete partition read wrongly.
fn check_readers(section: &Section, sink: &sink::Settings) {
    let naming = &sink.naming;
    // On HDFS, every sink gets this warning already.
    if sink.store.cluster.is_none()
        && section.get("partition.table").is_some()
        && !is_hidden(&format!("{}{}", naming.in_use_prefix, naming.prefix))
    {
        section.warn(
            "partition.table",
            "Hive and Spark would read files that are in use as data",
            "Set hdfs.inUsePrefix = _",
        );
    }
    let extension = sink
        .layout
        .codec
        .filter(|_| !matches!(sink.layout.serializer, Serializer::Sequence { .. }))
        .map(Codec::extension);
    if let Some(extension) = extension.filter(|extension| !naming.ending.ends_with(extension)) {
        section.warn(
            "hdfs.fileSuffix",
            "Hive and Spark tell the codec by the end of the name, and would read these files as plain text",
            format!("End the suffix with {extension}, or remove it"),
        );
    }
}

/// Every combination of the values that `partition.expect` gives the headers of the path.
fn expected(section: &Section, sink: &sink::Settings) -> Vec<BTreeMap<String, String>> {
    let (expect, headers): (_, std::collections::BTreeSet<_>) =
        (section.child("partition.expect"), sink.directory.rest.headers().collect());
    for stray in expect.keys().into_iter().filter(|key| !headers.contains(key)) {
        expect.accept(stray);
        expect.error(stray, format!("hdfs.path has no %{{{stray}}}"), "Name a header of the path");
    }
    let mut combinations = vec![BTreeMap::new()];
    for header in headers {
        let values: Vec<_> =
            expect.get(header).unwrap_or_default().split([',', ' ', '\t']).filter(|value| !value.is_empty()).collect();
        let gives_a_path = |value: &&str| {
            !value.contains([':', '\0']) && value.split('/').all(|name| name != ".." && name.len() <= 255)
        };
        if let Some(value) = values.iter().find(|value| !gives_a_path(value)) {
            expect.error(
                header,
                format!("`{value}` cannot be part of a path"),
                "List the values that events have, with commas between",
            );
        }
        if values.is_empty() && !expect.keys().is_empty() {
            expect.error(
                header,
                format!("the values of %{{{header}}} are not given, so no directory can be named"),
                format!("List them in partition.expect.{header}"),
            );
        }
        if combinations.len() * values.len() > EXPECTED_DIRECTORIES {
            expect.error(
                header,
                format!("more than {EXPECTED_DIRECTORIES} directories are expected in each period"),
                "List fewer values",
            );
            return Vec::new();
        }
        let with = |known: &BTreeMap<String, String>, value: &str| {
            known.clone().into_iter().chain([(header.to_owned(), value.to_owned())]).collect()
        };
        combinations = combinations.iter().flat_map(|known| values.iter().map(|value| with(known, value))).collect();
    }
    combinations
}
