//! The spool directory: which files wait in it, and what is done to one that is complete. The functions block.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::settings::{Completion, Order, Settings};
use crate::base::disk::{create_dirs, sync_parent};
use crate::java::regex::JavaRegex;
use crate::source::interface::{Problem, ProblemKind};
use crate::source::tail::RealFiles;
use crate::source::tail::files::{Files, Stat};

#[derive(Clone)]
pub struct Candidate {
    pub path: PathBuf,
    pub stat: Stat,
}

#[derive(Default)]
pub struct Listing {
    /// The next one is last.
    pub candidates: Vec<Candidate>,
    pub problems: Vec<Problem>,
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(suffix);
    name.into()
}

fn marker_of(settings: &Settings, path: &Path) -> PathBuf {
    with_suffix(&settings.tracker_dir.join(path.strip_prefix(&settings.directory).unwrap_or(path)), &settings.suffix)
}

pub fn list(settings: &Settings) -> Listing {
    let mut listing = Listing::default();
    let matches = |pattern: &JavaRegex, name: &str| pattern.is_match(name) == Ok(true);
    let mut directories = vec![settings.directory.clone()];
    while let Some(directory) = directories.pop() {
        let entries = RealFiles.list(&directory).unwrap_or_else(|error| {
            let text = format!("cannot list {}: {error}. Create it, or let this user read it", directory.display());
            listing.problems.push(Problem::new(ProblemKind::DirectoryFails, text));
            Vec::new()
        });
        for entry in entries {
            let name = entry.path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with('.') || settings.ignore.as_ref().is_some_and(|ignore| matches(ignore, &name)) {
                continue;
            } else if entry.is_directory {
                directories.extend((settings.is_recursive && entry.path != settings.tracker_dir).then_some(entry.path));
            } else if !name.ends_with(&settings.suffix)
                && settings.include.as_ref().is_none_or(|include| matches(include, &name))
            {
                listing.add(settings, entry.path);
            }
        }
    }
    let by_age = |one: &Candidate, other: &Candidate| match settings.order {
        Order::Oldest | Order::Any => other.stat.modified_ms.cmp(&one.stat.modified_ms),
        Order::Youngest => one.stat.modified_ms.cmp(&other.stat.modified_ms),
    };
    listing.candidates.sort_by(|one, other| by_age(one, other).then_with(|| other.path.cmp(&one.path)));
    listing
}

impl Listing {
    fn add(&mut self, settings: &Settings, path: PathBuf) {
        let marker = (settings.completion == Completion::Track)
            .then(|| RealFiles.stat(&marker_of(settings, &path)).ok())
            .flatten();
        let why = match (RealFiles.stat(&path), marker) {
            (Ok(stat), _) if !stat.is_regular => return,
            (Ok(stat), None) => return self.candidates.push(Candidate { path, stat }),
            (Ok(stat), Some(marker)) if stat.modified_ms <= marker.modified_ms => return,
            (Ok(_), Some(_)) => {
                let marker = marker_of(settings, &path);
                format!(
                    "has changed since a file of its name was completed. To take all of it, delete {}",
                    marker.display()
                )
            }
            (Err(_), _) if !path.is_symlink() && !path.exists() && path.try_exists().is_ok() => return,
            (Err(error), _) => format!("cannot be opened: {error}"),
        };
        self.problems.push(Problem::new(ProblemKind::FileSetAside, format!("{} {why}", path.display())));
    }
}

/// Returns once the file will not be listed again, also after a power loss.
pub fn complete(settings: &Settings, path: &Path) -> io::Result<()> {
    match settings.completion {
        Completion::Delete => fs::remove_file(path)?,
        Completion::Rename => {
            // An earlier file of the same name must not be overwritten.
            let numbered = (1..).map(|number| with_suffix(path, &format!(".{number}{}", settings.suffix)));
            let mut names = std::iter::once(with_suffix(path, &settings.suffix)).chain(numbered);
            fs::rename(path, names.find(|name| name.symlink_metadata().is_err()).expect("the names never end"))?;
        }
        Completion::Track => {
            let marker = marker_of(settings, path);
            marker.parent().map_or(Ok(()), |parent| create_dirs(parent, 0o777))?;
            // The marker is never older than its file, even if that is dated ahead.
            let created = File::create(&marker)?;
            created.set_modified(fs::metadata(path)?.modified()?.max(created.metadata()?.modified()?))?;
            created.sync_all()?;
            return sync_parent(&marker);
        }
    }
    sync_parent(path)
}
