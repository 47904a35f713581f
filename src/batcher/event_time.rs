//! Takes the `timestamp` header from the event itself.

use crate::event::{Draft, JsonObject, TIMESTAMP, excerpt, json_field, text_of};
use crate::java_regex::{GaveUp, JavaRegex};
use crate::time::{self, Spelling, Zone};

#[derive(Clone, Debug, PartialEq)]
pub struct EventTime {
    pub field: Field,
    pub spelling: Spelling,
    /// For times that name none.
    pub zone: Zone,
    pub max_past_ms: i64,
    pub max_future_ms: i64,
    pub on_failure: OnFailure,
}

/// Where in an event its time stands.
#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    /// Names joined by dots.
    Json(String),
    Column {
        index: usize,
        delimiter: String,
    },
    Group {
        regex: JavaRegex,
        group: usize,
    },
    Header(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnFailure {
    /// The header gets the time of receipt.
    Receipt,
    Reject,
    /// The header stays as it is, for another interceptor to set.
    Keep,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BadTime {
    #[error("it holds no time at the configured place: {sample}")]
    Absent { sample: String },
    #[error("{sample} does not fit the format")]
    Unreadable { sample: String },
    #[error("its time, {}, is beyond maxPast or maxFuture", time::show(*.ms))]
    Distant { ms: i64 },
}

impl EventTime {
    /// Sets the header if the event has a time that can be believed, and otherwise changes nothing. `json` is the body, if
    /// it has been parsed.
    pub fn apply(
        &self,
        draft: &mut Draft,
        json: Option<&JsonObject>,
        now_ms: i64,
    ) -> Result<Result<(), BadTime>, GaveUp> {
        let read = |text: &str| {
            self.spelling
                .read(text.trim(), self.zone, now_ms)
                .ok_or_else(|| BadTime::Unreadable { sample: excerpt(text.as_bytes()) })
        };
        let found =
            self.with_text(draft, json, read)?.unwrap_or_else(|| Err(BadTime::Absent { sample: excerpt(&draft.body) }));
        Ok(found.and_then(|ms| {
            if !(now_ms.saturating_sub(self.max_past_ms)..=now_ms.saturating_add(self.max_future_ms)).contains(&ms) {
                return Err(BadTime::Distant { ms });
            }
            draft.set(TIMESTAMP, itoa::Buffer::new().format(ms).as_bytes().to_vec());
            Ok(())
        }))
    }

    fn with_text<T>(
        &self,
        draft: &Draft,
        json: Option<&JsonObject>,
        read: impl FnOnce(&str) -> T,
    ) -> Result<Option<T>, GaveUp> {
        Ok(match &self.field {
            Field::Json(path) => json
                .map_or_else(|| json_field(&draft.body, path), |json| json.field(&draft.body, path))
                .map(|text| read(&text)),
            Field::Header(name) => draft.get(name.as_bytes()).map(|value| read(&text_of(value))),
            Field::Column { index, delimiter } => text_of(&draft.body)
                .split(delimiter.as_str())
                .nth(*index)
                .map(|text| read(text.trim().trim_matches('"'))),
            Field::Group { regex, group } => {
                regex.groups(&text_of(&draft.body))?.get(*group).copied().flatten().map(read)
            }
        })
    }
}
