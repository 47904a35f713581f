//! The ledger as format 3 stores it: a change of format 2, and then what that format did not have.

use std::collections::BTreeMap;
use std::ops::Range;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::entries::{Origin, Pending};
use super::section::SectionKey;
use super::state::{Content, Unsaved};
use super::{Transfer, v2};

#[derive(Serialize, Deserialize)]
pub struct Change {
    common: v2::Change,
    /// `None` removes a value.
    sections: BTreeMap<SectionKey, Option<String>>,
    /// All transfers that are pending, and not only those that have changed.
    pending_transfers: Vec<PendingTransfer>,
    /// The whole set, and not only what has changed.
    rejected_at_intake: RoaringTreemap,
}

#[derive(Serialize, Deserialize)]
struct PendingTransfer {
    numbers: Range<u64>,
    home: u32,
    token: u64,
}

impl Change {
    pub fn from_nothing(content: &Content) -> Self {
        let sections = v2::changes(content.sections.values.keys().cloned().collect(), &content.sections.values);
        Self::with(content, v2::Change::from_nothing(content), sections)
    }

    pub fn new(content: &Content, mut unsaved: Unsaved) -> Self {
        let sections = v2::changes(std::mem::take(&mut unsaved.sections), &content.sections.values);
        Self::with(content, v2::Change::new(content, unsaved), sections)
    }

    fn with(content: &Content, common: v2::Change, sections: BTreeMap<SectionKey, Option<String>>) -> Self {
        let transfers = content.pending.values().filter_map(|pending| match pending.origin {
            Origin::Transfer(Transfer { home, token }) => {
                Some(PendingTransfer { numbers: pending.numbers.clone(), home, token })
            }
            Origin::Source(_) => None,
        });
        let rejected_at_intake = content.rejected_at_intake.clone();
        Self { common, sections, pending_transfers: transfers.collect(), rejected_at_intake }
    }

    pub fn apply(self, content: &mut Content) {
        self.common.apply(content);
        v2::apply_each(self.sections, &mut content.sections.values);
        for PendingTransfer { numbers, home, token } in self.pending_transfers {
            content
                .pending
                .insert(numbers.start, Pending { numbers, origin: Origin::Transfer(Transfer { home, token }) });
        }
        content.rejected_at_intake = self.rejected_at_intake;
    }
}
