//! What the configuration says of a `spooldir` source.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::deserializer::Deserializer;
use crate::base::event::BatchBuilder;
use crate::java::regex::JavaRegex;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub directory: PathBuf,
    /// These two match only whole names.
    pub include: Option<JavaRegex>,
    pub ignore: Option<JavaRegex>,
    pub is_recursive: bool,
    pub suffix: String,
    pub completion: Completion,
    pub tracker_dir: PathBuf,
    pub order: Order,
    pub poll_delay: Duration,
    /// The names of the headers that have the file's path, and its name.
    pub file_header: Option<String>,
    pub name_header: Option<String>,
    pub deserializer: Deserializer,
}

/// What is done to a file once the journal has all of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Completion {
    Rename,
    Delete,
    /// The file stays, and the tracker directory gets an empty file with its name and the suffix.
    Track,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Oldest,
    Youngest,
    Any,
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the finished files in {}", self.directory.display())
    }
}

impl Settings {
    pub(super) fn headers_for(&self, path: &Path) -> Vec<(String, String)> {
        let values = [path.as_os_str(), path.file_name().unwrap_or_default()];
        let all = [&self.file_header, &self.name_header].into_iter().zip(values);
        all.filter_map(|(name, value)| Some((name.clone()?, value.to_string_lossy().into_owned()))).collect()
    }

    /// Adds the events for a line of a file in the directory.
    pub fn sample(&self, line: &[u8], batch: &mut BatchBuilder) {
        let headers = self.headers_for(&self.directory.join("sample"));
        match &self.deserializer {
            Deserializer::Lines(options) => _ = options.add_line(&String::from_utf8_lossy(line), &headers, batch),
            Deserializer::Avro { .. } | Deserializer::WholeFile { .. } => batch.push(&headers, line),
        }
    }
}
