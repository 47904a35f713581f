//! What the configuration says of a TAILDIR source.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::base::event::BatchBuilder;
use crate::java::regex::JavaRegex;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// There is at least one. A file belongs to the first group that has it.
    pub groups: Vec<Group>,
    pub position_file: PathBuf,
    pub position_interval: Duration,
    /// Whether the files that exist when a group is first followed are read only from their end.
    pub skips_to_end: bool,
    /// A file that has not changed for this long is closed, and its unfinished last line is taken.
    pub idle_timeout: Duration,
    /// The name of the header that has the file's path.
    pub file_header: Option<String>,
    pub has_offset_header: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub directory: PathBuf,
    /// The pattern as it is configured.
    pub pattern: String,
    /// It matches only whole names.
    pub names: JavaRegex,
    pub headers: Vec<(String, String)>,
}

impl std::fmt::Display for Group {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}", self.directory.join(&self.pattern).display())
    }
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let groups: Vec<_> = self.groups.iter().map(Group::to_string).collect();
        write!(out, "the files {}", groups.join(", "))
    }
}

/// Makes the events of one file.
pub struct EventMaker<'a> {
    headers: Vec<(&'a str, String)>,
    has_offset_header: bool,
}

impl Settings {
    /// The index of the first group that has this path.
    pub fn group_of(&self, path: &Path) -> Option<usize> {
        let directory = path.parent()?;
        let name = path.file_name()?.to_string_lossy();
        self.groups.iter().position(|group| group.directory == directory && group.names.is_match(&name) == Ok(true))
    }

    pub(super) fn event_maker(&self, group: usize, path: &str) -> EventMaker<'_> {
        let of_group = self.groups[group].headers.iter().filter(|(name, _)| Some(name) != self.file_header.as_ref());
        let mut headers: Vec<_> = of_group.map(|(name, value)| (name.as_str(), value.clone())).collect();
        headers.extend(self.file_header.as_deref().map(|name| (name, path.to_owned())));
        headers.extend(self.has_offset_header.then(|| ("byteoffset", String::new())));
        EventMaker { headers, has_offset_header: self.has_offset_header }
    }

    /// Adds the event for a line of a file of the first group.
    pub fn sample(&self, line: &[u8], offset: u64, batch: &mut BatchBuilder) {
        self.event_maker(0, &self.groups[0].to_string()).add(line, offset, batch);
    }
}

impl EventMaker<'_> {
    /// `offset` is where the line begins in its file.
    #[inline]
    pub fn add(&mut self, line: &[u8], offset: u64, batch: &mut BatchBuilder) {
        if let Some((_, value)) = self.headers.last_mut().filter(|_| self.has_offset_header) {
            value.clear();
            value.push_str(itoa::Buffer::new().format(offset));
        }
        batch.push(&self.headers, line);
    }
}
