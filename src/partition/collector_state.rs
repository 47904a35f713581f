//! What a collector says of itself for one path, and what follows from all of them for a period.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::journal::ledger::{Causes, Directory, Hold};
use crate::time::Period;

pub const VERSION: u32 = 1;

/// Stored as JSON; `docs/formats.md` describes it. Times are milliseconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CollectorState {
    pub version: u32,
    pub name: String,
    pub journal: String,
    pub due: Option<i64>,
    pub ready: Option<i64>,
    pub watermark: Option<i64>,
    pub obstacle: Option<String>,
    /// Set while later periods wait for records in Kafka.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_until: Option<i64>,
    pub unmarked: BTreeMap<String, StoredPeriod>,
    /// Random for each writing, in hexadecimal. Format 1 has neither this member nor those after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// Directories that show a local time up to this may be marked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marked_local: Option<i64>,
    /// A few of the senders that an overdue period waits for, and their number.
    #[serde(default)]
    pub awaited: Vec<String>,
    #[serde(default)]
    pub awaited_count: usize,
    /// `None` for a collector of format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by_directory: Option<ByDirectory>,
    /// It has not published for several rounds.
    #[serde(skip)]
    pub silent: bool,
    /// It has been silent for so long that another acts in its place.
    #[serde(skip)]
    pub absent: bool,
    #[serde(skip)]
    pub retired: bool,
    #[serde(skip)]
    pub file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ByDirectory {
    pub closed: Option<i64>,
    /// When it began to mark.
    pub since: Option<i64>,
    /// Of the collectors that are present, the one with the lowest acts. `None` while it is choosing one.
    pub ticket: Option<u64>,
    pub actions: Vec<String>,
    pub directories: BTreeMap<String, StoredDirectory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredDirectory {
    #[serde(flatten)]
    pub period: StoredPeriod,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wanted: StoredCauses,
    #[serde(default, skip_serializing_if = "is_default")]
    pub done: StoredCauses,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: Option<StoredHold>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked_manifest: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredCauses {
    completion: bool,
    late: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredHold {
    /// It is held, and this collector is why.
    Obstructed,
    Held,
    Released,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StoredDirectory {
    pub fn new(directory: &Directory, is_obstructed: bool) -> Self {
        let [wanted, done] = [&directory.wanted, &directory.done]
            .map(|causes| StoredCauses { completion: causes.completion, late: causes.late.clone() });
        let hold = directory.hold.map(|hold| match hold {
            Hold::Held if is_obstructed => StoredHold::Obstructed,
            Hold::Held => StoredHold::Held,
            Hold::Released => StoredHold::Released,
        });
        Self { period: directory.period.into(), wanted, done, hold, unchecked_manifest: directory.unchecked_manifest }
    }

    pub fn get(&self) -> Directory {
        let [wanted, done] = [&self.wanted, &self.done]
            .map(|causes| Causes { completion: causes.completion, late: causes.late.clone() });
        let hold = self.hold.map(|hold| if hold == StoredHold::Released { Hold::Released } else { Hold::Held });
        Directory { period: self.period.into(), wanted, done, hold, unchecked_manifest: self.unchecked_manifest }
    }
}

impl CollectorState {
    pub fn directories(&self) -> impl Iterator<Item = (&String, &StoredDirectory)> {
        self.by_directory.iter().flat_map(|own| &own.directories)
    }

    pub fn directory(&self, name: &str) -> Option<Directory> {
        Some(self.by_directory.as_ref()?.directories.get(name)?.get())
    }

    /// Periods that end by this are complete on it, but for their held directories.
    pub fn closed(&self) -> Option<i64> {
        self.by_directory.as_ref().map_or(self.watermark, |own| own.closed)
    }

    /// A held directory of the period that ends then.
    fn held_in(&self, end: i64) -> Option<(&String, StoredHold)> {
        let held =
            self.directories().filter_map(|(name, one)| Some((name, one.hold.filter(|_| one.period.end == end)?)));
        held.filter(|(_, hold)| *hold != StoredHold::Released).min_by_key(|(_, hold)| *hold != StoredHold::Obstructed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredPeriod {
    pub start: i64,
    pub end: i64,
}

impl From<Period> for StoredPeriod {
    fn from(Period { start, end }: Period) -> Self {
        Self { start, end }
    }
}

impl From<StoredPeriod> for Period {
    fn from(StoredPeriod { start, end }: StoredPeriod) -> Self {
        Self { start, end }
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Open,
    Waiting(String),
    Complete,
}

/// Those that are not ready for the period; or if all are, those that have not finished it.
pub fn holders(end: i64, all: &[CollectorState]) -> impl Iterator<Item = &CollectorState> {
    let behind =
        move || all.iter().filter(move |one| !one.retired && (one.closed() < Some(end) || one.held_in(end).is_some()));
    let unready = move |one: &CollectorState| one.silent || one.ready < Some(end);
    let all_ready = !behind().any(unready);
    behind().filter(move |one| all_ready || unready(one))
}

pub fn judge(end: i64, now_ms: i64, all: &[CollectorState]) -> Verdict {
    let reason = |one: &CollectorState| match (&one.name, &one.obstacle) {
        (name, _) if one.silent => format!("collector {name}, which is not running or cannot reach the store"),
        _ if one.due < Some(end) => "the clock (partition.delay)".to_owned(),
        _ if one.read_until.is_some_and(|time| time < end) => "the consumer group to catch up with Kafka".to_owned(),
        (name, _) if one.ready < Some(end) && one.awaited_count > 0 => {
            let more = one.awaited_count.saturating_sub(one.awaited.len());
            format!(
                "sender {}{}, at {name}",
                one.awaited.join(", "),
                if more > 0 { format!(" and {more} more") } else { String::new() }
            )
        }
        (name, _) if one.ready < Some(end) => format!("a sender that is behind, at {name}"),
        (name, obstacle) => match (one.held_in(end), obstacle) {
            (Some((directory, StoredHold::Obstructed)), _) => {
                format!("directory {directory}, which is held up at {name}")
            }
            (Some((directory, _)), _) => format!("directory {directory}, which is held up"),
            (None, Some(obstacle)) => format!("{obstacle}, at {name}"),
            (None, None) => format!("collector {name} to finish its files"),
        },
    };
    let mut reasons: Vec<_> = holders(end, all).map(reason).collect();
    reasons.sort();
    reasons.dedup();
    if reasons.is_empty() && all.iter().any(|one| one.closed() >= Some(end)) {
        Verdict::Complete
    } else if end > now_ms {
        Verdict::Open
    } else if reasons.is_empty() {
        Verdict::Waiting("a collector to start".to_owned())
    } else {
        Verdict::Waiting(reasons.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_names_what_it_waits_for() {
        let at = |name: &str, due, ready, watermark| CollectorState {
            name: name.into(),
            due: Some(due),
            ready: Some(ready),
            watermark: Some(watermark),
            ..CollectorState::default()
        };
        let waits = |text: &str| Verdict::Waiting(text.into());
        let both = [at("a", 40, 40, 10), at("b", 40, 20, 10)];
        assert_eq!(judge(10, 55, &both), Verdict::Complete);
        assert_eq!(judge(30, 55, &both), waits("a sender that is behind, at b"));
        assert_eq!(judge(50, 55, &both), waits("the clock (partition.delay)"));
        assert_eq!(judge(60, 55, &both), Verdict::Open);
        let parked = CollectorState { obstacle: Some("parked directory /d".into()), ..at("b", 40, 40, 10) };
        assert_eq!(judge(20, 55, &[at("a", 40, 40, 20), parked]), waits("parked directory /d, at b"));
        let dead = CollectorState { silent: true, ..at("b", 40, 40, 10) };
        assert_eq!(
            judge(20, 55, &[at("a", 40, 40, 20), dead.clone()]),
            waits("collector b, which is not running or cannot reach the store")
        );
        assert_eq!(judge(20, 55, &[at("a", 40, 40, 20), CollectorState { retired: true, ..dead }]), Verdict::Complete);
    }
}
