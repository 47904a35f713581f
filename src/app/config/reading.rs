//! The keys of the sources that read on their own machine: TAILDIR, `spooldir` and `exec`.

use std::path::Path;
use std::time::Duration;

use super::input::Context;
use super::listening::charset;
use super::section::{POSITIVE, Section};
use crate::base::event::charset::Charset;
use crate::base::limits::{LONGEST_LINE, MIB};
use crate::source::spool::{self, BadBytes, Completion, Deserializer, InputCharset, LineOptions, Order};
use crate::source::{exec, tail};

const WHOLE_FILE: &str = "org.apache.flume.sink.solr.morphline.BlobDeserializer$Builder";

/// The name of a header that one key turns on and another names.
fn header(section: &Section, key: &str, default: &str) -> Option<String> {
    let name = section.get(&format!("{key}Key")).unwrap_or(default);
    section.flag(key, false).then(|| name.to_owned())
}

fn warn_unless_directory(section: &Section, key: &str, directory: &Path) {
    if !directory.is_dir() {
        let message =
            format!("{} is no directory that this user can see, so the source waits for it", directory.display());
        section.warn(key, message, "Create it, or correct the path. No part of it can be a pattern");
    }
}

pub fn taildir(section: &Section, context: &Context) -> Option<tail::Settings> {
    section.accept("batchSize maxBatchCount cachePatternMatching backoffSleepIncrement maxBackoffSleep");
    section.required("filegroups", "f1");
    let groups: Vec<_> = section.list("filegroups").into_iter().map(|name| group(section, name, context)).collect();
    let usual_position_file = || context.home.join(".flume/taildir_position.json");
    let settings = tail::Settings {
        position_file: section
            .get("positionFile")
            .map_or_else(usual_position_file, |path| context.working_dir.join(path)),
        position_interval: section.millis("writePosInterval", 3000),
        skips_to_end: section.flag("skipToEnd", false),
        idle_timeout: section.millis("idleTimeout", 120_000),
        file_header: header(section, "fileHeader", "file"),
        has_offset_header: section.flag("byteOffsetHeader", false),
        groups: groups.into_iter().collect::<Option<_>>()?,
    };
    (!settings.groups.is_empty()).then_some(settings)
}

fn group(section: &Section, name: &str, context: &Context) -> Option<tail::Group> {
    let of_headers = section.child("headers").child(name);
    let headers = of_headers
        .keys()
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), of_headers.get(key)?.to_owned())))
        .collect();
    let key = format!("filegroups.{name}");
    let path = section.required(&key, "/var/log/app/.*log")?;
    let (directory, pattern) = path.rfind('/').map_or(("", path), |slash| path.split_at(slash + 1));
    if pattern.is_empty() || pattern.starts_with('*') {
        let message = "the last part of the path must be a regular expression for whole file names";
        section.error(&key, message, format!("Write {directory}.{}", if pattern.is_empty() { "*" } else { pattern }));
        return None;
    } else if pattern
        .match_indices('*')
        .any(|(star, _)| pattern[..star].ends_with(|char: char| char.is_alphanumeric() || "-_".contains(char)))
        && !pattern.contains('\\')
    {
        let message = "this is a regular expression, in which `*` repeats the character before it";
        section.warn(&key, message, "For any text, write `.*`");
    }
    let directory: std::path::PathBuf = context.working_dir.join(directory).components().collect();
    warn_unless_directory(section, &key, &directory);
    Some(tail::Group { directory, pattern: pattern.to_owned(), names: section.whole_pattern(&key, pattern)?, headers })
}

pub fn spooldir(section: &Section, context: &Context) -> Option<spool::Settings> {
    section.accept("batchSize maxBackoff bufferMaxLines");
    let pattern = |key| section.whole_pattern(key, section.get(key)?);
    let deletes = section.choice("deletePolicy", &[("never", false), ("immediate", true)]).unwrap_or(false);
    let tracking =
        section.choice("trackingPolicy", &[("rename", Completion::Rename), ("tracker_dir", Completion::Track)]);
    let order = section
        .choice("consumeOrder", &[("oldest", Order::Oldest), ("youngest", Order::Youngest), ("random", Order::Any)]);
    let directory = section.required("spoolDir", "/var/spool/events").map(|path| context.working_dir.join(path));
    let deserializer = deserializer(section);
    let settings = spool::Settings {
        include: pattern("includePattern"),
        ignore: pattern("ignorePattern"),
        is_recursive: section.flag("recursiveDirectorySearch", false),
        suffix: section.get("fileSuffix").unwrap_or(".COMPLETED").to_owned(),
        completion: if deletes { Completion::Delete } else { tracking.unwrap_or(Completion::Rename) },
        order: order.unwrap_or(Order::Oldest),
        poll_delay: section.millis("pollDelay", 500).max(Duration::from_millis(10)),
        file_header: header(section, "fileHeader", "file"),
        name_header: header(section, "basenameHeader", "basename"),
        tracker_dir: directory.clone().unwrap_or_default().join(section.get("trackerDir").unwrap_or(".flumespool")),
        directory: directory?.components().collect(),
        deserializer: deserializer?,
    };
    warn_unless_directory(section, "spoolDir", &settings.directory);
    Some(settings)
}

fn deserializer(section: &Section) -> Option<Deserializer> {
    let bad_bytes = section.choice(
        "decodeErrorPolicy",
        &[("FAIL", BadBytes::Fail), ("REPLACE", BadBytes::Replace), ("IGNORE", BadBytes::Ignore)],
    );
    let input = match section.get("inputCharset").map(str::to_uppercase).as_deref() {
        Some("UTF-16" | "UTF-16BE") => InputCharset::Utf16(encoding_rs::UTF_16BE),
        Some("UTF-16LE") => InputCharset::Utf16(encoding_rs::UTF_16LE),
        _ => InputCharset::Other(charset(section, "inputCharset").unwrap_or(Charset::UTF_8)),
    };
    let kind = section.get("deserializer").unwrap_or("LINE");
    let is = |alias: &str, class: &str| super::section::is(kind, alias, &format!("serialization.{class}$Builder"));
    if is("LINE", "LineDeserializer") {
        let [old, new] = ["bufferMaxLineLength", "deserializer.maxLineLength"].map(|key| section.number(key, POSITIVE));
        Some(Deserializer::Lines(LineOptions {
            input,
            bad_bytes: bad_bytes.unwrap_or(BadBytes::Fail),
            max_length: old.or(new).unwrap_or(2048).min(LONGEST_LINE as i64) as usize,
            output: charset(section, "deserializer.outputCharset").unwrap_or(Charset::UTF_8),
        }))
    } else if is("AVRO", "AvroEventDeserializer") {
        let has_literal_schema = section.choice("deserializer.schemaType", &[("HASH", false), ("LITERAL", true)]);
        Some(Deserializer::Avro { has_literal_schema: has_literal_schema.unwrap_or(false) })
    } else if kind == WHOLE_FILE {
        let max_bytes = section.number("deserializer.maxBlobLength", POSITIVE).unwrap_or(100_000_000);
        Some(Deserializer::WholeFile { max_bytes: max_bytes.min(1024 * MIB as i64) as u64 })
    } else {
        section.child("deserializer").accept_all();
        let message = format!("`{kind}` is no built-in deserializer, and Millpond runs no Java");
        section.error("deserializer", message, format!("Write LINE, AVRO or {WHOLE_FILE}"));
        None
    }
}

pub fn exec(section: &Section) -> Option<exec::Settings> {
    // Lines are put as soon as they come, and their bytes stay as they are.
    section.accept("batchSize batchTimeout");
    charset(section, "charset");
    let throttle = section.millis("restartThrottle", 10_000).max(Duration::from_millis(100));
    let restart_after = section.flag("restart", false).then_some(throttle);
    let logs_errors = section.flag("logStdErr", false);
    let shell = section.get("shell");
    let command = section.required("command", "journalctl --follow")?;
    let words: Vec<_> = match shell {
        Some(shell) => shell.split_whitespace().chain([command]).collect(),
        None => command.split_whitespace().collect(),
    };
    if shell.is_none()
        && words.iter().any(|word| ["|", ">", "2>&1", "&&", ";"].contains(word) || word.contains(['*', '`', '\'', '"']))
    {
        let message = "without a shell, the command is split at blanks, and pipes, quotes and wildcards mean nothing";
        section.warn("command", message, format!("Set {}.shell = /bin/sh -c", section.prefix));
    }
    if let Some(lines) = as_taildir(&section.prefix, command) {
        let message = "`tail` repeats lines at each start, and misses those that are written while it is stopped";
        section.warn(
            "command",
            message,
            format!("These lines take each line once, in place of type and command:\n{lines}"),
        );
    }
    (!words.is_empty()).then(|| exec::Settings {
        words: words.into_iter().map(str::to_owned).collect(),
        restart_after,
        logs_errors,
    })
}

/// The keys of a TAILDIR source that follows the same files, if the command is only a `tail` that follows.
fn as_taildir(prefix: &str, command: &str) -> Option<String> {
    let mut words = command.split_whitespace();
    words.next().filter(|program| Path::new(program).ends_with("tail"))?;
    let words: Vec<_> = words.collect();
    let follows = |word: &&str| {
        word.starts_with("--follow") || !word.starts_with("--") && word.starts_with('-') && word.contains(['f', 'F'])
    };
    let is_file = |word: &&&str| !word.starts_with('-') && word.trim_start_matches('+').parse::<f64>().is_err();
    let files: Vec<_> = words.iter().filter(is_file).collect();
    if !words.iter().any(follows) || files.is_empty() || command.contains(['|', ';', '&', '`', '$', '>']) {
        return None;
    }
    let names: Vec<_> = (1..=files.len()).map(|number| format!("f{number}")).collect();
    let mut lines = vec!["type = TAILDIR".to_owned(), format!("filegroups = {}", names.join(" "))];
    for (name, file) in names.iter().zip(files) {
        let file = file.trim_matches(['\'', '"']);
        let (directory, glob) = file.split_at(file.rfind('/').map_or(0, |slash| slash + 1));
        let pattern = glob.replace('.', "[.]").replace('+', "[+]").replace('*', ".*").replace('?', ".");
        lines.push(format!("filegroups.{name} = {directory}{pattern}"));
    }
    if !words.iter().any(|word| word.contains('+')) {
        lines.push("skipToEnd = true".to_owned());
    }
    Some(lines.iter().map(|line| format!("  {prefix}.{line}")).collect::<Vec<_>>().join("\n"))
}
