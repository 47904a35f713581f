//! Typed access to a component's keys. It notes which keys were asked for, so that the rest can be reported.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::finding::{Finding, Severity};
use super::properties::Entry;
use crate::java::hadoop::UrlKeys;
use crate::java::regex::JavaRegex;

/// Longer times are as good as for ever, and would overflow a clock.
const MAX_SECONDS: i64 = 100 * 365 * 86_400;
pub const KINDS: [&str; 5] = ["sources", "channels", "sinks", "sinkgroups", "configfilters"];
pub const ANY: RangeInclusive<i64> = i64::MIN..=i64::MAX;
pub const POSITIVE: RangeInclusive<i64> = 1..=i64::MAX;

pub struct Table {
    entries: BTreeMap<String, Entry>,
    asked: RefCell<BTreeSet<String>>,
    findings: RefCell<Vec<Finding>>,
}

#[derive(Clone)]
pub struct Section<'a> {
    table: &'a Table,
    /// The start that all keys of the section share, without the final dot.
    pub prefix: String,
}

impl Table {
    pub fn new(entries: BTreeMap<String, Entry>) -> Self {
        Self { entries, asked: RefCell::default(), findings: RefCell::default() }
    }

    pub fn section(&self, prefix: &str) -> Section<'_> {
        Section { table: self, prefix: prefix.to_owned() }
    }

    fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a Entry)> + use<'a> {
        let prefix = format!("{prefix}.");
        self.entries.range(prefix.clone()..).map_while(move |(key, entry)| Some((key.strip_prefix(&prefix)?, entry)))
    }

    #[cfg(test)]
    pub fn asked(&self) -> BTreeSet<String> {
        self.asked.borrow().clone()
    }

    /// Returns all findings, and adds one for each key that no reader has asked for.
    pub fn finish(self, agent: &str) -> Vec<Finding> {
        let asked = self.asked.take();
        let mut findings = self.findings.take();
        let mut unlisted = BTreeSet::new();
        let mut unasked: Vec<_> = self.entries.values().filter(|entry| !asked.contains(&entry.key)).collect();
        unasked.sort_by_key(|entry| entry.line);
        for entry in unasked {
            let parts: Vec<_> = entry.key.splitn(4, '.').collect();
            let (message, remedy) = match parts[..] {
                [_, kind, name, key] if KINDS.contains(&kind) => {
                    let component = format!("{agent}.{kind}.{name}.");
                    let known = asked.range(component.clone()..).map_while(|known| known.strip_prefix(&component));
                    if !self.section(agent).list(kind).contains(&name) {
                        if !unlisted.insert(component.clone()) {
                            continue;
                        }
                        (
                            format!("{name} is not listed in {agent}.{kind}, so its settings are ignored"),
                            "List it, or correct the name".to_owned(),
                        )
                    } else {
                        let remedy = meant(key, known)
                            .map_or("Remove it; the pages in docs/reference list the keys".to_owned(), |key| {
                                format!("Did you mean {component}{key}?")
                            });
                        (format!("{key} is not a key that {name} uses, so it has no effect"), remedy)
                    }
                }
                _ => {
                    let repaired = KINDS
                        .iter()
                        .filter(|_| parts.len() > 1)
                        .map(|kind| [&[agent, kind], &parts[2..]].concat().join("."));
                    let meant =
                        asked.iter().cloned().chain(repaired).filter(|known| *known != entry.key).filter(|known| {
                            strsim::osa_distance(&known.to_lowercase(), &entry.key.to_lowercase()) <= 2
                        });
                    let remedy = meant
                        .min_by_key(|known| strsim::osa_distance(known, &entry.key))
                        .map(|known| format!("Did you mean {known}?"));
                    (
                        format!("{} fits no pattern, and is ignored", entry.key),
                        remedy.unwrap_or(format!(
                            "Keys have the form {agent}.sources|channels|sinks|sinkgroups.NAME.KEY"
                        )),
                    )
                }
            };
            findings.push(entry.finding(Severity::Warning, message, remedy));
        }
        findings
    }
}

/// The known key that differs least: in spelling, or in where it is put.
fn meant<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |key: &str| key.to_lowercase().replace(['-', '_'], "");
    let bare = |key: &str| {
        plain(
            ["hdfs.", "sink.", "serializer.", "partition."]
                .iter()
                .fold(key, |key, start| key.strip_prefix(start).unwrap_or(key)),
        )
    };
    let distance = |other: &str| {
        (strsim::osa_distance(&plain(key), &plain(other)) * 2)
            .min(strsim::osa_distance(&bare(key), &bare(other)) * 2 + 1)
    };
    known
        .map(|other| (distance(other), other))
        .filter(|(distance, _)| distance / 2 <= (bare(key).len() / 4).clamp(1, 3))
        .min()
        .map(|(_, other)| other)
}

impl<'a> Section<'a> {
    pub fn name(&self) -> &str {
        self.prefix.rsplit('.').next().unwrap_or_default()
    }

    pub fn child(&self, name: &str) -> Self {
        Self { table: self.table, prefix: self.key(name) }
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        let key = self.key(key);
        let value = self.table.entries.get(&key).map(|entry| entry.value.as_str());
        self.table.asked.borrow_mut().insert(key);
        value
    }

    /// Keys that Flume knows, and that mean nothing here.
    pub fn accept(&self, keys: &str) {
        for key in keys.split_whitespace() {
            self.get(key);
        }
    }

    /// Every key below this section.
    pub fn keys(&self) -> Vec<&'a str> {
        self.table.under(&self.prefix).map(|(key, _)| key).collect()
    }

    /// The keys that the S3 URLs below this section had. All URLs of one bucket must have the same.
    pub fn url_keys(&self) -> Vec<UrlKeys> {
        let mut all = Vec::<UrlKeys>::new();
        for (key, entry) in self.table.under(&self.prefix) {
            for keys in &entry.url_keys {
                match all.iter().find(|known| known.bucket == keys.bucket) {
                    None => all.push(keys.clone()),
                    Some(known) if known == keys => {}
                    Some(_) => {
                        let message = format!("another URL of this sink has other keys for the bucket {}", keys.bucket);
                        self.error(key, message, "Leave the keys in hdfs.path only");
                    }
                }
            }
        }
        all
    }

    /// The keys of this section that no reader has asked for so far.
    pub fn unasked(&self) -> Vec<&'a str> {
        self.keys().into_iter().filter(|key| !self.table.asked.borrow().contains(&self.key(key))).collect()
    }

    /// Counts all keys as known. This is for a component that has been reported as a whole.
    pub fn accept_all(&self) {
        for key in self.keys() {
            self.get(key);
        }
    }

    pub fn required(&self, key: &str, example: &str) -> Option<&'a str> {
        self.get(key).or_else(|| {
            self.error(
                key,
                format!("{} is missing", self.key(key)),
                format!("Add a line such as `{} = {example}`", self.key(key)),
            );
            None
        })
    }

    /// Split at blanks, without repeats.
    pub fn list(&self, key: &str) -> Vec<&'a str> {
        let mut seen = BTreeSet::new();
        self.get(key).unwrap_or_default().split_whitespace().filter(|name| seen.insert(*name)).collect()
    }

    /// The listed components that have a section.
    pub fn components(&self, kind: &str) -> Vec<Self> {
        let mut sections = Vec::new();
        for name in self.list(kind) {
            let section = self.child(kind).child(name);
            if name.contains('.') || section.keys().is_empty() {
                let remedy = if name.contains(',') {
                    "Separate names by blanks, not commas"
                } else {
                    "Configure it under exactly that name, which can have no dot, or take it off the list"
                };
                self.error(kind, format!("`{name}` is listed but has no settings"), remedy);
            } else {
                sections.push(section);
            }
        }
        sections
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        let Some(text) = self.get(key) else { return default };
        if !["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            self.warn(key, format!("{key} is `{text}`, which counts as false"), "Write true or false");
        }
        text.eq_ignore_ascii_case("true")
    }

    fn checked_number(&self, key: &str, range: RangeInclusive<i64>, severity: Severity) -> Option<i64> {
        let text = self.get(key)?;
        let number = text.parse().ok().filter(|number| range.contains(number));
        if number.is_none() {
            let bounds = match range.into_inner() {
                (i64::MIN, i64::MAX) => String::new(),
                (least, i64::MAX) => format!(" of at least {least}"),
                (least, most) => format!(" from {least} to {most}"),
            };
            let effect = if severity == Severity::Warning { ", so its default applies" } else { "" };
            self.report(
                severity,
                key,
                format!("{key} cannot be `{text}`{effect}"),
                format!("Write a whole number{bounds}, with no unit"),
            );
        }
        number
    }

    pub fn number(&self, key: &str, range: RangeInclusive<i64>) -> Option<i64> {
        self.checked_number(key, range, Severity::Error)
    }

    /// Reads a number for which Flume falls back to the default if it is wrong.
    pub fn lenient_number(&self, key: &str, range: RangeInclusive<i64>) -> Option<i64> {
        self.checked_number(key, range, Severity::Warning)
    }

    pub fn seconds(&self, key: &str, least: i64, default: i64) -> Duration {
        to_seconds(self.number(key, least..=i64::MAX).unwrap_or(default))
    }

    pub fn millis(&self, key: &str, default: i64) -> Duration {
        Duration::from_millis(self.number(key, 0..=i64::MAX).unwrap_or(default).min(MAX_SECONDS * 1000) as u64)
    }

    /// A Java pattern that must match a whole text. `pattern` is the key's value, or a part of it.
    pub fn whole_pattern(&self, key: &str, pattern: &str) -> Option<JavaRegex> {
        let whole = JavaRegex::new(pattern).and_then(|_| JavaRegex::new(&format!(r"\A(?:{pattern})\z")));
        self.parsed(key, whole, "Write a Java regular expression")
    }

    /// Reads a key that must be one of the choices, in any letter case.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.get(key)?;
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
        if found.is_none() {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            self.error(key, format!("{key} cannot be `{text}`"), format!("Write one of: {}", words.join(", ")));
        }
        found
    }

    /// The result of a parser, whose error is reported at the key.
    pub fn parsed<T>(&self, key: &str, result: Result<T, impl std::fmt::Display>, remedy: &str) -> Option<T> {
        result.map_err(|why| self.error(key, format!("{key}: {why}"), remedy)).ok()
    }

    pub fn error(&self, key: &str, message: impl Into<String>, remedy: impl Into<String>) {
        self.report(Severity::Error, key, message.into(), remedy.into());
    }

    pub fn warn(&self, key: &str, message: impl Into<String>, remedy: impl Into<String>) {
        self.report(Severity::Warning, key, message.into(), remedy.into());
    }

    /// Reports a fault that is in another file than the configuration.
    pub fn add(&self, finding: Finding) {
        self.table.findings.borrow_mut().push(finding);
    }

    /// At the key; or if it is absent, at the nearest thing that is there.
    fn report(&self, severity: Severity, key: &str, message: String, remedy: String) {
        let entries = &self.table.entries;
        let full = self.key(key);
        let sections = full.rmatch_indices('.').map(|(end, _)| &full[..end]);
        let near = |section: &str| {
            entries
                .get(&format!("{section}.type"))
                .or_else(|| self.table.under(section).map(|(_, entry)| entry).min_by_key(|entry| entry.line))
        };
        self.table.findings.borrow_mut().push(
            match entries.get(&full).or_else(|| sections.into_iter().find_map(near)) {
                Some(entry) => entry.finding(severity, message, remedy),
                None => Finding { severity, file: self.prefix.clone(), line: None, text: None, message, remedy },
            },
        );
    }
}

pub fn to_seconds(seconds: i64) -> Duration {
    Duration::from_secs(seconds.clamp(0, MAX_SECONDS) as u64)
}

/// Whether a type is the alias, in any case, or the class.
pub fn is(kind: &str, alias: &str, class: &str) -> bool {
    kind.eq_ignore_ascii_case(alias) || kind.strip_prefix("org.apache.flume.") == Some(class)
}
