//! Tells the files that a sink has written from those of other programs, by their names. No I/O.

use anyhow::Result;
use regex::Regex;

use crate::base::path::{join_path, split_path};
use crate::commit::merge::names::Name;
use crate::sink;

/// The names that a sink gives, which are also those that Flume gives with the same settings.
pub struct OwnNames<'a> {
    /// For all that stands before the counter, from the directory on.
    prefix: Regex,
    ending: &'a str,
}

impl<'a> OwnNames<'a> {
    /// Flume gives these by itself, so older files may have another of them than today's.
    const USUAL_ENDINGS: [&'static str; 10] =
        ["", ".gz", ".bz2", ".deflate", ".snappy", ".lz4", ".lzo", ".lzo_deflate", ".zst", ".parquet"];

    pub fn of(sink: &'a sink::Settings) -> Result<Self> {
        let prefix = Regex::new(&format!(r"(?s)^/*{}\.?$", sink.naming.prefix.pattern()))?;
        Ok(Self { prefix, ending: &sink.naming.ending })
    }

    /// `path` is below the directory.
    pub fn has(&self, path: &str) -> bool {
        let (folder, name) = split_path(path);
        let Some(Name { prefix, ending, .. }) = Name::parse(name) else { return false };
        let prefix = if folder.is_empty() { prefix.to_owned() } else { join_path(folder, prefix) };
        let has_prefix =
            name.contains(".merged-") || self.prefix.is_match(&prefix) || self.prefix.is_match(&format!("/{prefix}"));
        has_prefix && (ending == self.ending || Self::USUAL_ENDINGS.contains(&ending))
    }
}
