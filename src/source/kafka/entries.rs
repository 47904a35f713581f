//! The metadata of a commit: for each journal that has read the partition, the offset that it has reached.
//!
//! Each member carries the others' entries forward. So a collector can learn whether its last commit took effect, however
//! many have followed.

use std::fmt::Write;

use crate::journal::JournalId;
use crate::limits::COMMIT_METADATA;

const START: &str = "millpond";

/// The one that was committed last stands first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entries(Vec<Entry>);

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    journal: JournalId,
    offset: i64,
}

impl Entries {
    /// What Flume or an operator has committed has none.
    pub fn parse(metadata: &str) -> Self {
        let entry = |word: &str| {
            let (journal, offset) = word.split_once('=')?;
            Some(Entry { journal: JournalId(u32::from_str_radix(journal, 16).ok()?), offset: offset.parse().ok()? })
        };
        Self(metadata.strip_prefix(START).unwrap_or_default().split(' ').filter_map(entry).collect())
    }

    pub fn of(&self, journal: JournalId) -> Option<i64> {
        self.0.iter().find(|entry| entry.journal == journal).map(|entry| entry.offset)
    }

    /// Returns the metadata in which these journals have reached `offset`, and the journals that it has no room for.
    pub fn advance(&mut self, journals: &[JournalId], offset: i64) -> (String, Vec<JournalId>) {
        self.0.retain(|entry| !journals.contains(&entry.journal));
        self.0.splice(..0, journals.iter().map(|&journal| Entry { journal, offset }));
        let mut text = START.to_owned();
        let fitting = self.0.iter().take_while(|Entry { journal, offset }| {
            let before = text.len();
            let _ = write!(text, " {journal}={offset}");
            text.len() <= COMMIT_METADATA || {
                text.truncate(before);
                false
            }
        });
        let count = fitting.count();
        (text, self.0.drain(count..).map(|entry| entry.journal).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_carried_forward_until_the_stalest_has_no_room() {
        let mut entries = Entries::parse("0b3c9c5e-5f4b-4a0e-9d7a-2c1f6e8a9b10");
        assert_eq!(
            entries.advance(&[JournalId(1), JournalId(2)], 5),
            ("millpond 00000001=5 00000002=5".to_owned(), vec![])
        );
        let (text, _) = entries.advance(&[JournalId(2)], 9);
        assert_eq!([1, 2, 3].map(|id| Entries::parse(&text).of(JournalId(id))), [Some(5), Some(9), None]);
        let (text, dropped) =
            (3..).map(|id| entries.advance(&[JournalId(id)], 9)).find(|(_, gone)| !gone.is_empty()).unwrap();
        assert!(dropped == [JournalId(1)] && text.len() <= COMMIT_METADATA && Entries::parse(&text) == entries);
    }
}
