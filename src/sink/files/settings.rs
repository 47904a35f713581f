//! What the configuration says of a sink that writes files, and the paths that follow from it.

use std::time::Duration;

use super::naming::{Names, Naming, Numbering, opening_time};
use super::policy::Rolls;
use super::schema::SchemaSettings;
use super::tables::TableSettings;
use crate::base::limits::{LONGEST_WRITING_AHEAD, Sizes};
use crate::commit::{Login, merge};
use crate::format::Layout;
use crate::format::parquet::Input;
use crate::java::template::{self, BadPath, Directory, Moment};
use crate::java::time::Calendar;
use crate::journal::JournalId;
use crate::partition;
use crate::store::{Address, Safety};

/// A sink that writes files.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub store: Address,
    pub directory: Directory,
    pub naming: Naming,
    /// The calendar, if the directory or the prefix has a time escape.
    pub calendar: Option<Calendar>,
    /// The calendar of the directory alone, if each of its names stands for one period.
    pub directory_calendar: Option<Calendar>,
    pub local_time: bool,
    pub layout: Layout,
    pub schemas: Option<SchemaSettings>,
    /// The columns, if the files are Parquet.
    pub tables: Option<TableSettings>,
    pub rolls: Rolls,
    pub max_open_files: usize,
    /// Flume's `batchSize`. Only the batch counters in Flume's JSON use it.
    pub batch_size: u64,
    /// A recovered file is appended to, if its format allows.
    pub reopen: bool,
    pub partition: Option<partition::Settings>,
    pub late: Late,
    /// How its small files are merged, by the collectors or by `millpond merge`.
    pub merge: merge::Options,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Late {
    pub divert_to: Option<Directory>,
    pub roll_interval: Duration,
}

/// The place that an event goes to.
pub struct Destination {
    /// The expanded `hdfs.path`, which is where a marker goes.
    pub directory: String,
    /// The path of the event's file, up to the counter.
    pub stem: String,
}

impl Settings {
    /// The directory with its escapes, for people.
    pub fn path(&self) -> String {
        self.store.url(&self.directory.to_string())
    }

    /// When the sink's files are safe, as far as that is known before one is written.
    pub fn safety(&self) -> Safety {
        if self.layout.has_footer() || self.store.is_object_store() { Safety::AtClose } else { Safety::BySync }
    }

    /// How many bytes of a file that is safe only at its close can go to the store before that.
    pub fn piece_bytes(&self, sizes: Sizes) -> Option<usize> {
        if self.rolls.interval.is_none_or(|interval| interval > LONGEST_WRITING_AHEAD) {
            None
        } else if self.layout.has_footer() {
            Some(sizes.row_group)
        } else {
            self.store.is_object_store().then_some(sizes.part)
        }
    }

    /// As whom the sink writes, and where.
    pub fn login(&self) -> Login {
        let late = self.late.divert_to.as_ref().map(|late| &late.fixed);
        let state = self.marking().map(|marking| &marking.state_dir);
        let directories = [Some(&self.directory.fixed), late, state].into_iter().flatten().cloned().collect();
        Login { address: self.store.clone(), directories }
    }

    /// Whether its files have columns for the fields of a body, so that a tombstone has no place in them.
    pub fn skips_tombstones(&self) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.mapping.input != Input::Event)
    }

    pub fn marking(&self) -> Option<&partition::Marking> {
        self.partition.as_ref()?.marking.as_ref()
    }

    /// The names of a file opened now, with each header's name in place of its value.
    pub fn example(&self, now_ms: i64) -> Result<Names, BadPath> {
        let names: Vec<_> = self
            .directory
            .rest
            .headers()
            .chain(self.naming.prefix.headers())
            .map(|name| (name, format!("<{name}>")))
            .collect();
        let header = |wanted: &str| names.iter().find(|(name, _)| *name == wanted).map(|(_, text)| text.as_bytes());
        let stem = self.destination(now_ms, &header, false)?.stem;
        let (stem, counter) = match self.naming.numbering {
            Numbering::Clock => (stem, now_ms),
            Numbering::Series => (format!("{stem}{now_ms}-"), 1),
            Numbering::OpeningTime(zone) => (format!("{stem}{}-", opening_time(zone, now_ms)), 1),
        };
        Ok(self.naming.names(&stem, counter, JournalId(0x7f3a_9c01), false))
    }

    /// What a file must have been begun with for this sink to append to it. `None` if it appends to none.
    pub(super) fn description(&self) -> Option<String> {
        let format = self.layout.reopens_as().filter(|_| self.reopen && self.safety() == Safety::BySync)?;
        Some(format!("{format} {}/{} {}", self.path(), self.naming.prefix, self.naming.ending))
    }

    pub(super) fn destination<'a>(
        &self,
        ms: i64,
        header: &dyn Fn(&str) -> Option<&'a [u8]>,
        late: bool,
    ) -> Result<Destination, BadPath> {
        let moment = self.calendar.and_then(|calendar| calendar.rounded(ms)).map(|shown| Moment { ms, shown });
        let directory =
            self.late.divert_to.as_ref().filter(|_| late).unwrap_or(&self.directory).expand(moment, header)?;
        let dot = if self.naming.numbering == Numbering::Clock { "." } else { "" };
        let stem =
            template::stem(&directory, &(self.naming.prefix.expand(moment, header)? + dot), self.naming.overhead())?;
        if !self.store.takes_path(&stem, self.naming.overhead()) {
            let start = crate::base::event::excerpt(stem.as_bytes());
            let is_object_store = self.store.is_object_store();
            return Err(if is_object_store {
                BadPath::NoKey { start }
            } else {
                BadPath::TooLongForLocalDisk { start }
            });
        }
        Ok(Destination { directory, stem })
    }
}
