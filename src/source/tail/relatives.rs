//! The files that may be copies of a log, judged by their names. They are in its directory, or directly below.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::files::{FileId, Files};
use super::names::{self, name_of};

/// The relatives of several logs. Each directory is listed once for all of them, as thousands may be rotated together.
pub struct Relatives(HashMap<PathBuf, BTreeMap<PathBuf, FileId>>);

impl Relatives {
    pub fn find(files: &dyn Files, logs: impl Iterator<Item = PathBuf>) -> Self {
        let mut by_log: HashMap<_, _> = logs.map(|log| (log, BTreeMap::new())).collect();
        let directories = BTreeSet::from_iter(by_log.keys().filter_map(|log| Some(log.parent()?.to_owned())));
        for directory in directories {
            for path in paths_in_and_below(files, &directory) {
                for log in logs_named_by(&path, &directory) {
                    if let Some(relatives) = by_log.get_mut(&log)
                        && let Some(stat) = files.stat(&path).ok().filter(|stat| stat.is_regular)
                    {
                        relatives.insert(path.clone(), stat.id);
                    }
                }
            }
        }
        Self(by_log)
    }

    /// `log` must be one of those that were searched for.
    pub fn of(&self, log: &Path) -> &BTreeMap<PathBuf, FileId> {
        &self.0[log]
    }
}

fn paths_in_and_below(files: &dyn Files, directory: &Path) -> Vec<PathBuf> {
    let entries = files.list(directory).unwrap_or_default();
    let directories = entries.iter().filter(|entry| entry.is_directory);
    let below: Vec<_> = directories.flat_map(|entry| files.list(&entry.path).unwrap_or_default()).collect();
    entries.into_iter().chain(below).map(|entry| entry.path).collect()
}

/// The logs in `directory` that the file at `path` is named after.
fn logs_named_by(path: &Path, directory: &Path) -> BTreeSet<PathBuf> {
    let name = name_of(path);
    let plain = names::before_gzip(&name).unwrap_or(&name);
    names::with_originals(plain).map(|name| directory.join(name)).filter(|log| log != path).collect()
}
