//! The columns of a sink's Parquet files: from the configuration, a file or the metastore, and read again as they change.

mod additions;
mod fetch;
mod history;
mod plan;
mod settings;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use tokio::time::Instant;

pub use fetch::{FetchError, Fetched, NoTable, fetch, is_name_of_columns};
pub use history::History;
pub use plan::{Finding, FindingKind};
pub use settings::{ColumnSource, TableSettings};

use super::schema::Lookup;
use crate::base::avro::Schema;
use crate::base::event::{Event, text_of};
use crate::base::limits::{ROUTE_CACHE_LIFE, TABLES};
use crate::base::secrets::hide_in_urls;
use crate::format::Shape;
use crate::format::parquet::{BadColumns, Columns, Scalar, Table};
use crate::table::metastore::{Addition, Description};
use additions::Additions;
use fetch::Definition;
use plan::{Facts, Plan};

/// How many findings of each kind `status` shows.
const SHOWN: usize = 5;

pub type Verdict = Result<Arc<Table>, NoTable>;

pub struct Tables {
    planner: Planner,
    /// The one table of a sink whose columns are in the configuration, and that has no metastore.
    given: Option<Arc<Table>>,
    by_name: BTreeMap<String, Result<Known, Rejecting>>,
}

/// Makes the tables, and keeps what follows from that.
struct Planner {
    settings: TableSettings,
    history: History,
    /// The findings, by the files that they are about.
    findings: BTreeMap<String, Found>,
    /// The tables that no file has been begun with. Until then, their columns may change freely.
    unwritten: Vec<Unwritten>,
}

struct Found {
    findings: Vec<Finding>,
    /// Set if they are about the schema of some bodies, and so end with those.
    until: Option<Instant>,
}

struct Unwritten {
    table: Weak<Table>,
    files: String,
}

struct Known {
    /// `None` if they come from the configuration, or from each body.
    columns: Option<Columns>,
    hive: Option<Description>,
    /// `None` before the first event, and if each body has its own columns.
    in_use: Option<InUse>,
    additions: Additions,
    used: Instant,
    /// `None` while it is being read again.
    read: Option<Instant>,
    /// Why the last reading failed. The columns from before it stay in use.
    error: Option<String>,
}

struct InUse {
    table: Arc<Table>,
    files: String,
}

struct Rejecting {
    why: NoTable,
    read: Instant,
}

impl Planner {
    fn make(&mut self, files: &str, wanted: Columns, hive: Option<&Description>) -> Arc<Table> {
        let remembered = || self.history.version(&self.settings.hive.as_ref()?.metastore);
        let facts = Facts {
            files,
            wanted,
            written: self.history.columns(files),
            metastore_version: hive.map(|hive| hive.major_version).or_else(remembered),
            hive: hive.and_then(|hive| hive.table.as_ref()),
        };
        let Plan { table, findings } = plan::plan(&self.settings, facts);
        let table = Arc::new(table);
        let is_of_body = self.settings.columns == ColumnSource::Body;
        if is_of_body {
            // Its events fit it for sure, and the next schema may come before its first file.
            self.history.file_begins(files, table.columns());
        } else {
            self.unwritten.retain(|earlier| earlier.table.strong_count() > 0);
            self.unwritten.push(Unwritten { table: Arc::downgrade(&table), files: files.to_owned() });
        }
        let now = Instant::now();
        if !findings.is_empty() {
            self.findings.retain(|_, found| found.holds_at(now));
            // Each route is looked up anew within one life of the cache.
            let until = is_of_body.then(|| now + 2 * ROUTE_CACHE_LIFE);
            if self.findings.len() < TABLES || self.findings.contains_key(files) {
                self.findings.insert(files.to_owned(), Found { findings, until });
            }
        } else if !is_of_body {
            // Bodies of the old schema say nothing of those with the new one.
            self.findings.remove(files);
        }
        table
    }

    /// The name of the files that are read together with those of an event.
    fn files_of<'a>(&self, header: &dyn Fn(&str) -> Option<&'a [u8]>) -> String {
        let value = |name: &String| format!(" with {name}={:.255}", text_of(header(name).unwrap_or_default()));
        self.settings.path.clone() + self.settings.table_headers.iter().map(value).collect::<String>().as_str()
    }

    fn given(&self) -> Option<&Columns> {
        if let ColumnSource::Given(columns) = &self.settings.columns { Some(columns) } else { None }
    }

    fn needs_version(&self, columns: Option<&Columns>) -> bool {
        let has_timestamps = columns.or(self.given()).is_none_or(|own| own.has(&|scalar| scalar == Scalar::Timestamp));
        let is_remembered =
            self.settings.hive.as_ref().is_some_and(|hive| self.history.version(&hive.metastore).is_some());
        self.settings.timestamps.is_none() && has_timestamps && !is_remembered
    }
}

impl Tables {
    pub fn new(settings: TableSettings, history: History) -> Self {
        let planner = Planner { settings, history, findings: BTreeMap::new(), unwritten: Vec::new() };
        Self { planner, given: None, by_name: BTreeMap::new() }
    }

    /// Whether nothing has to be read again.
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn find<'a>(&mut self, header: &dyn Fn(&str) -> Option<&'a [u8]>, body: Option<&Schema>) -> Lookup<Verdict> {
        let planner = &mut self.planner;
        let mut known = match fetch::name_for(&planner.settings, header) {
            Err(why) => return Lookup::Known(Err(why)),
            Ok(None) => None,
            Ok(Some(name)) => match self.by_name.get_mut(&name) {
                None => return Lookup::Fetch(name),
                Some(Err(rejecting)) => return Lookup::Known(Err(rejecting.why.clone())),
                Some(Ok(known)) => Some(known),
            },
        };
        if let Some(known) = &mut known {
            known.used = Instant::now();
        }
        let in_use = known.as_ref().and_then(|known| Some(&known.in_use.as_ref()?.table));
        if let Some(table) = in_use.or(self.given.as_ref()) {
            return Lookup::Known(Ok(table.clone()));
        }
        let files = planner.files_of(header);
        let hive = known.as_ref().and_then(|known| known.hive.as_ref());
        let Some(columns) = known.as_ref().and_then(|known| known.columns.as_ref()).or(planner.given()).cloned() else {
            let columns = body.map_or(Err(BadColumns::NoRecord), Columns::of_avro);
            let columns = columns.and_then(|own| planner.settings.mapping.check_rest(&own).map(|()| own));
            let columns = columns.map_err(NoTable::Body);
            return Lookup::Known(columns.map(|columns| planner.make(&files, columns, hive)));
        };
        let table = planner.make(&files, columns, hive);
        match known {
            Some(known) => known.in_use = Some(InUse { table: table.clone(), files }),
            None => self.given = Some(table.clone()),
        }
        Lookup::Known(Ok(table))
    }

    /// From now on, the table's columns can change only in safe ways.
    pub fn file_begins(&mut self, table: &Arc<Table>) {
        let Planner { unwritten, history, .. } = &mut self.planner;
        if let Some(index) = unwritten.iter().position(|own| own.table.as_ptr() == Arc::as_ptr(table)) {
            history.file_begins(&unwritten.swap_remove(index).files, table.columns());
        }
    }

    /// The name to fetch before the event is written, if it has fields for which the metastore should get columns.
    pub fn wants_columns(&mut self, shape: &Shape, event: Event, now: Instant) -> Option<&str> {
        let limit = self.planner.settings.most_columns?;
        let table = shape.table.as_ref()?;
        let missing = Some(table.missing_columns(event, shape.avro.as_deref())).filter(|all| !all.is_empty())?;
        let mut all = self.by_name.iter_mut().filter_map(|(name, known)| Some((name, known.as_mut().ok()?)));
        let (name, known) =
            all.find(|(_, known)| known.in_use.as_ref().is_some_and(|own| Arc::ptr_eq(&own.table, table)))?;
        let layout = known.hive.as_ref()?.table.as_ref()?;
        known.additions.want(&missing, table.columns(), layout, limit, now).then_some(name)
    }

    /// The columns that the next [`fetch`] of this name should add to the table.
    pub fn addition(&mut self, name: &str, now: Instant) -> Option<Addition> {
        self.by_name.get_mut(name)?.as_mut().ok()?.additions.next(self.planner.settings.most_columns?, now)
    }

    /// Returns the table that this replaces, if the files change.
    pub fn fetched(&mut self, name: &str, fetched: Fetched, now: Instant) -> Result<Option<Arc<Table>>, FetchError> {
        let result = fetched.and_then(|verdict| match verdict {
            Ok(definition) => self.define(name, definition, now),
            Err(why) => {
                match self.by_name.get_mut(name) {
                    Some(Ok(known)) => known.read_has_failed(why.to_string(), now),
                    _ => self.insert(name, Err(Rejecting { why, read: now })),
                }
                Ok(None)
            }
        });
        if let (Err(error), Some(Ok(known))) = (&result, self.by_name.get_mut(name)) {
            known.read_has_failed(error.to_string(), now);
        }
        result
    }

    fn define(&mut self, name: &str, definition: Definition, now: Instant) -> Result<Option<Arc<Table>>, FetchError> {
        let Definition { columns, hive, refused_addition } = definition;
        let hive = match (hive, &self.planner.settings.hive) {
            (Some(Ok(description)), Some(table)) => {
                self.planner.history.version_is(&table.metastore, description.major_version);
                Some(description)
            }
            (Some(Err(error)), _) if self.planner.needs_version(columns.as_ref()) => {
                return Err(FetchError::NoVersion(error));
            }
            _ => None,
        };
        let Some(Ok(known)) = self.by_name.get_mut(name) else {
            let additions = Additions::default();
            self.insert(
                name,
                Ok(Known { columns, hive, in_use: None, additions, used: now, read: Some(now), error: None }),
            );
            return Ok(None);
        };
        known.read = Some(now);
        known.error = None;
        known.additions.answered(refused_addition, now);
        let hive = hive.or_else(|| known.hive.clone());
        if known.columns == columns && known.hive == hive {
            return Ok(None);
        }
        known.columns = columns;
        known.hive = hive;
        let wanted = known.columns.as_ref().or(self.planner.given()).cloned();
        let (Some(in_use), Some(wanted)) = (&mut known.in_use, wanted) else { return Ok(None) };
        let new = self.planner.make(&in_use.files, wanted, known.hive.as_ref());
        Ok((!new.writes_as(&in_use.table)).then(|| std::mem::replace(&mut in_use.table, new)))
    }

    fn insert(&mut self, name: &str, entry: Result<Known, Rejecting>) {
        if self.by_name.len() >= TABLES {
            let least_wanted = self.by_name.iter().min_by_key(|(_, known)| known.as_ref().ok().map(|known| known.used));
            if let Some(name) = least_wanted.map(|(name, _)| name.clone()) {
                self.by_name.remove(&name);
            }
        }
        self.by_name.insert(name.to_owned(), entry);
    }

    /// The name of the table whose columns must be read again now. That reading must end in [`Self::fetched`].
    pub fn begin_due_refresh(&mut self, now: Instant) -> Option<String> {
        let refresh = self.planner.settings.refresh;
        let is_due = |read: Option<Instant>| read.is_some_and(|read| now >= read + refresh);
        self.by_name.retain(|_, entry| match entry {
            // Each route is looked up anew within one life of the cache, so these have no events any more.
            Ok(known) if is_due(known.read) && now >= known.used + 2 * ROUTE_CACHE_LIFE => {
                // Nothing would show that they are repaired. The next event finds them again.
                if let Some(in_use) = &known.in_use {
                    self.planner.findings.remove(&in_use.files);
                }
                false
            }
            Ok(_) => true,
            Err(rejecting) => !is_due(Some(rejecting.read)),
        });
        let all = self.by_name.iter_mut().filter_map(|(name, known)| Some((name, known.as_mut().ok()?)));
        let (name, oldest) = all.min_by_key(|(_, known)| known.read)?;
        if !is_due(oldest.read) {
            return None;
        }
        oldest.read = None;
        Some(name.clone())
    }

    fn known(&self) -> impl Iterator<Item = (&String, &Known)> {
        self.by_name.iter().filter_map(|(name, known)| Some((name, known.as_ref().ok()?)))
    }

    /// The first few that cannot be read again, each with its error.
    pub fn stale(&self) -> Vec<String> {
        self.known()
            .filter_map(|(name, known)| Some(format!("{}: {}", hide_in_urls(name), known.error.as_ref()?)))
            .take(SHOWN)
            .collect()
    }

    /// The first few of each kind.
    pub fn findings(&self) -> Vec<Finding> {
        let not_added = self.known().filter_map(|(name, known)| {
            let text = format!("{name} do not follow new fields: {}", known.additions.obstacle()?);
            Some(Finding { kind: FindingKind::NotAdded, text })
        });
        let mut findings: Vec<_> = not_added.take(SHOWN).collect();
        let current = self.planner.findings.values().filter(|found| found.holds_at(Instant::now()));
        for finding in current.flat_map(|found| &found.findings) {
            if findings.iter().filter(|shown| shown.kind == finding.kind).count() < SHOWN {
                findings.push(finding.clone());
            }
        }
        findings
    }
}

impl Found {
    fn holds_at(&self, now: Instant) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

impl Known {
    fn read_has_failed(&mut self, error: String, now: Instant) {
        self.read = Some(now);
        self.error = Some(error);
    }
}
