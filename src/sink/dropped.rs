//! The fields that a sink has left out of Parquet files, because no column takes them.

use std::collections::BTreeMap;

use crate::limits::DROPPED_FIELDS;

/// It stands for all names past the limit.
const OTHERS: &str = "(others)";

/// How often each has been dropped.
#[derive(Default)]
pub struct DroppedFields(pub BTreeMap<String, u64>);

impl DroppedFields {
    pub fn count(&mut self, sink: &str, field: &str) {
        if let Some(count) = self.0.get_mut(field) {
            *count += 1;
        } else if self.0.len() >= DROPPED_FIELDS && field != OTHERS {
            self.count(sink, OTHERS);
        } else {
            tracing::warn!(sink, field, "a field has no column, and is dropped. Add one, or set parquet.restColumn");
            self.0.insert(field.to_owned(), 1);
        }
    }
}
