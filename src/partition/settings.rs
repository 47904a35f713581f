//! What the configuration says of the periods of one path.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::max_rejects::MaxRejects;
use crate::base::limits::TAKEOVER;
use crate::commit::merge;
use crate::java::template::{Directory, Template};
use crate::java::time::Calendar;
use crate::store::Address;
use crate::table::metastore;

/// A time before any period.
pub const NEVER: i64 = i64::MIN;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub store: Address,
    pub directory: Directory,
    /// The calendar of the path and the file prefix together.
    pub calendar: Calendar,
    pub local_time: bool,
    pub delay: Duration,
    pub quiet: Duration,
    pub max_delay: Duration,
    pub marking: Option<Marking>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Marking {
    /// The calendar of the path alone, which decides the periods of markers.
    pub calendar: Calendar,
    pub manifest: Option<String>,
    pub marker: Option<String>,
    pub table: Option<Table>,
    /// Program and arguments; empty if there is none.
    pub command: Vec<String>,
    pub command_timeout: Duration,
    pub commands_at_once: usize,
    pub state_dir: String,
    pub sender_header: Option<String>,
    pub max_rejects: MaxRejects,
    pub diverts_late_events: bool,
    /// The header values of each directory that is marked even without events.
    pub expected: Vec<BTreeMap<String, String>>,
    /// Set if the small files of a directory are merged before its marker.
    pub merging: Option<merge::Options>,
    /// How long after its end a period is removed.
    pub keep: Option<Duration>,
    /// Set in a replay, which skips the events of all other times.
    pub only_times: Option<Range<i64>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub metastore: metastore::Settings,
    /// Database and table, with headers of the path.
    pub name: Template,
    pub files: metastore::StoredAs,
}

impl Marking {
    /// The name of the file by which a directory shows that it is marked.
    pub fn marker_or_manifest(&self) -> Option<&String> {
        self.marker.as_ref().or(self.manifest.as_ref())
    }

    /// The actions, in their order. A command is not spelled out, as its words may hold a secret, or differ by machine.
    pub fn actions(&self) -> Vec<String> {
        let table = self.table.as_ref().map(|table| table.name.to_string());
        let named = [("manifest", &self.manifest), ("marker", &self.marker), ("table", &table)]
            .into_iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)));
        named.chain(self.command.first().map(|_| "command".to_owned())).collect()
    }
}

impl Settings {
    pub fn path(&self) -> String {
        self.store.url(&self.directory.to_string())
    }

    /// A collector that has not published for this long is shown as silent.
    pub fn silence(&self) -> Duration {
        4 * self.round() + Duration::from_secs(2)
    }

    /// How long a collector may be silent before another acts in its place.
    pub fn takeover(&self) -> Duration {
        self.silence().max(TAKEOVER)
    }

    /// The time between two looks at the other collectors.
    pub fn round(&self) -> Duration {
        (self.quiet / 3).clamp(Duration::from_millis(300), Duration::from_secs(60))
    }
}
