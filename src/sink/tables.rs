//! The columns of a sink's Parquet files: from the configuration, a file or the metastore, and read again as they change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::schema::{self, Lookup, Unusable};
use crate::avro::Schema;
use crate::env::Env;
use crate::event::excerpt;
use crate::format::parquet::{BadColumns, Columns, Mapping, Table};
use crate::limits::{ROUTE_CACHE_LIFE, TABLES};
use crate::metastore;
use crate::store::Address;
use crate::template::{BadPath, Template};

/// It keeps these names apart from directories and from Avro's schemas, in the parking and in `status`.
const NAME_START: &str = "the columns of ";

#[derive(Clone, Debug, PartialEq)]
pub struct TableSettings {
    pub columns: ColumnSource,
    pub mapping: Mapping,
    pub refresh: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnSource {
    Given(Columns),
    /// `default_cluster` is that of an `hdfs:///` URL.
    Url {
        url: Template,
        default_cluster: Option<String>,
    },
    Metastore {
        table: Template,
        metastore: metastore::Settings,
    },
    /// Those of each body's own Avro schema.
    Body,
}

impl ColumnSource {
    fn template(&self) -> Option<&Template> {
        match self {
            Self::Url { url: template, .. } | Self::Metastore { table: template, .. } => Some(template),
            Self::Given(_) | Self::Body => None,
        }
    }

    pub fn headers(&self) -> impl Iterator<Item = &str> {
        self.template().into_iter().flat_map(Template::headers)
    }
}

/// Why events are rejected. Waiting would not help, as their own headers have chosen the schema.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NoTable {
    #[error("header {name} is {value}, and only letters, digits, _, - and single dots can choose a schema")]
    Header { name: String, value: String },
    #[error("there is no schema {0}. Create it, and run `millpond rejects --retry`")]
    Missing(String),
    #[error("the body's Avro schema gives no columns: {0}")]
    Body(BadColumns),
    #[error("{0}")]
    Escape(Arc<BadPath>),
}

/// It may pass, or the operator can mend it. So the events wait.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    Fetch(#[from] schema::FetchError),
    #[error("{0}. Check parquet.schemaURL")]
    Unusable(Unusable),
    #[error(transparent)]
    Metastore(#[from] metastore::Error),
    #[error("{0}. Correct the schema")]
    Columns(#[from] BadColumns),
}

pub type Verdict = Result<Arc<Table>, NoTable>;
pub type Fetched = Result<Verdict, FetchError>;

#[derive(Default)]
pub struct Tables {
    given: Option<Arc<Table>>,
    by_name: BTreeMap<String, Known>,
}

struct Known {
    verdict: Verdict,
    used: Instant,
    /// `None` while it is being read again.
    read: Option<Instant>,
    /// Why the last reading failed. The columns from before it stay in use.
    error: Option<String>,
}

impl Tables {
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn find<'a>(
        &mut self,
        settings: &TableSettings,
        header: &dyn Fn(&str) -> Option<&'a [u8]>,
        body: Option<&Schema>,
    ) -> Lookup<Verdict> {
        let table = |columns| Arc::new(Table::new(columns, &settings.mapping));
        let template = match &settings.columns {
            ColumnSource::Given(columns) => {
                return Lookup::Known(Ok(self.given.get_or_insert_with(|| table(columns.clone())).clone()));
            }
            ColumnSource::Body => {
                let columns = body.map_or(Err(BadColumns::NoRecord), Columns::of_avro);
                return Lookup::Known(columns.map(table).map_err(NoTable::Body));
            }
            ColumnSource::Url { url: template, .. } | ColumnSource::Metastore { table: template, .. } => template,
        };
        let name = match expand(template, header) {
            Ok(place) => format!("{NAME_START}{place}"),
            Err(why) => return Lookup::Known(Err(why)),
        };
        let Some(known) = self.by_name.get_mut(&name) else { return Lookup::Fetch(name) };
        known.used = Instant::now();
        Lookup::Known(known.verdict.clone())
    }

    /// Returns the table that this replaces, if the columns have changed.
    pub fn fetched(&mut self, name: &str, verdict: Verdict, now: Instant) -> Option<Arc<Table>> {
        if let Some(Known { verdict: Ok(old), read, error, .. }) = self.by_name.get_mut(name) {
            (*read, *error) = (Some(now), verdict.as_ref().err().map(NoTable::to_string));
            let new = verdict.ok().filter(|new| new.columns() != old.columns())?;
            return Some(std::mem::replace(old, new));
        }
        if self.by_name.len() >= TABLES {
            let least_wanted = self.by_name.iter().min_by_key(|(_, known)| (known.verdict.is_ok(), known.used));
            least_wanted.map(|(name, _)| name.clone()).and_then(|name| self.by_name.remove(&name));
        }
        self.by_name.insert(name.to_owned(), Known { verdict, used: now, read: Some(now), error: None });
        None
    }

    pub fn refresh_failed(&mut self, name: &str, error: String, now: Instant) {
        if let Some(known) = self.by_name.get_mut(name) {
            (known.read, known.error) = (Some(now), Some(error));
        }
    }

    /// The one to read again now. It must end in [`Self::fetched`] or [`Self::refresh_failed`].
    pub fn due(&mut self, refresh: Duration, now: Instant) -> Option<String> {
        let is_due = |known: &Known| known.read.is_some_and(|read| now >= read + refresh);
        // Each route is looked up anew within one life of the cache, so these have no events any more.
        let is_unused = |known: &Known| now >= known.used + 2 * ROUTE_CACHE_LIFE;
        self.by_name.retain(|_, known| !(is_due(known) && (known.verdict.is_err() || is_unused(known))));
        let (name, oldest) = self.by_name.iter_mut().min_by_key(|(_, known)| known.read)?;
        is_due(oldest).then(|| {
            oldest.read = None;
            name.clone()
        })
    }

    /// The first few that cannot be read again, each with its error.
    pub fn stale(&self) -> Vec<String> {
        let stale = self.by_name.iter().filter_map(|(name, known)| Some(format!("{name}: {}", known.error.as_ref()?)));
        stale.take(5).collect()
    }
}

/// A sender must not be able to name a file elsewhere.
fn expand<'a>(template: &Template, header: &dyn Fn(&str) -> Option<&'a [u8]>) -> Result<String, NoTable> {
    for name in template.headers() {
        let value = header(name).unwrap_or_default();
        let is_word =
            |word: &str| !word.is_empty() && word.chars().all(|own| own.is_alphanumeric() || "_-".contains(own));
        if value.len() > 255 || !std::str::from_utf8(value).is_ok_and(|text| text.split('.').all(is_word)) {
            return Err(NoTable::Header { name: name.to_owned(), value: excerpt(value) });
        }
    }
    template.expand(None, header).map_err(|why| NoTable::Escape(why.into()))
}

/// `name` comes from [`Tables`].
pub async fn fetch(env: &Env, store: &Address, settings: &TableSettings, name: &str) -> Fetched {
    let (place, is_chosen_by_event) =
        (name.trim_start_matches(NAME_START), settings.columns.headers().next().is_some());
    let missing = || Ok(Err(NoTable::Missing(crate::log::without_logins(place).into_owned())));
    let columns = match &settings.columns {
        ColumnSource::Url { default_cluster, .. } => {
            match schema::read(env, store, default_cluster.as_deref(), place).await? {
                Err(Unusable::Missing | Unusable::Status(reqwest::StatusCode::NOT_FOUND)) if is_chosen_by_event => {
                    return missing();
                }
                text => Columns::of_file(&text.map_err(FetchError::Unusable)?)?,
            }
        }
        ColumnSource::Metastore { metastore, .. } => {
            match env.machine.columns(metastore.clone(), place.to_owned()).await {
                Err(metastore::Error::NoTable(_)) if is_chosen_by_event => return missing(),
                words => Columns::parse(&words?)?,
            }
        }
        ColumnSource::Given(_) | ColumnSource::Body => return missing(),
    };
    Ok(Ok(Arc::new(Table::new(columns, &settings.mapping))))
}
