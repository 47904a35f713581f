//! A source's bookmark, as a record and the ledger store it.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::section::{Section, Sections};

pub(in crate::journal) const BOOKMARKS: Section<Stored<Box<RawValue>>> = Section::new("bookmarks");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bookmark {
    /// The name of the source, a blank, and a key that the source has chosen.
    pub(in crate::journal) key: String,
    /// Each bookmark of a source has a higher version than the ones before it.
    pub(in crate::journal) version: u64,
    pub(in crate::journal) value: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::journal) struct Stored<T> {
    version: u64,
    pub value: T,
}

impl Bookmark {
    pub(in crate::journal) fn all_in(sections: &Sections, start: &str) -> Vec<Self> {
        let bookmark = |key: &str| {
            let Stored { version, value } = BOOKMARKS.get(sections, key)?;
            Some(Self { key: key.to_owned(), version, value })
        };
        BOOKMARKS.keys(sections).filter(|key| key.starts_with(start)).filter_map(bookmark).collect()
    }

    pub(in crate::journal) fn store(&self, sections: &mut Sections) {
        BOOKMARKS.set(sections, &self.key, &Stored { version: self.version, value: self.value.clone() });
    }

    pub(in crate::journal) fn store_if_newer(&self, sections: &mut Sections) {
        if BOOKMARKS.get(sections, &self.key).is_none_or(|stored| stored.version < self.version) {
            self.store(sections);
        }
    }
}
