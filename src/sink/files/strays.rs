//! The fields that no column of a sink's Parquet files holds whole. They go to the rest column, or without one are dropped.

use std::collections::BTreeMap;

use crate::base::limits::STRAY_FIELDS;

/// The name under which all fields past the limit are counted.
const OTHERS: &str = "(others)";

/// How often each has come.
#[derive(Default)]
pub struct StrayFields(pub BTreeMap<String, u64>);

impl StrayFields {
    pub fn count(&mut self, sink: &str, field: &str) {
        if let Some(count) = self.0.get_mut(field) {
            *count += 1;
        } else if self.0.len() >= STRAY_FIELDS && field != OTHERS {
            self.count(sink, OTHERS);
        } else {
            tracing::info!(
                sink,
                field,
                "a field has no column, or was rounded or cut. `millpond status` says what becomes of it"
            );
            self.0.insert(field.to_owned(), 1);
        }
    }
}
