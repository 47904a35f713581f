//! Flume's interceptors, and `event_time`, `json` and `script`.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::event_time::{BadTime, EventTime, Field, OnFailure};
use crate::base::event::charset::Charset;
use crate::base::event::json::Flaw;
use crate::base::event::{Draft, JsonObject, KEY, TIMESTAMP, TooManyHeaders, confluent, excerpt, text_of};
use crate::intake::script::{self, Script};
use crate::java::regex::{GaveUp, JavaRegex, ReplaceError, Replacement};
use crate::java::time::{Pattern, Zone};

#[derive(Clone, Debug, PartialEq)]
pub enum Interceptor {
    /// `timestamp`, `host`, `static` and UUID.
    Set {
        header: String,
        value: Value,
        preserve: bool,
    },
    Remove {
        names: Vec<String>,
        matching: Option<JavaRegex>,
    },
    Filter {
        regex: JavaRegex,
        exclude: bool,
    },
    /// A header for each group, in order.
    Extract {
        regex: JavaRegex,
        headers: Vec<Extraction>,
    },
    Replace {
        regex: JavaRegex,
        with: Replacement,
        charset: Charset,
    },
    EventTime(EventTime),
    Json {
        headers: Vec<FieldCopy>,
        on_invalid: OnInvalid,
        /// The charset of the body. `None` means UTF-8.
        charset: Option<Charset>,
    },
    Script(Script),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FieldCopy {
    pub header: String,
    /// Names joined by dots.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnInvalid {
    Reject,
    Drop,
    Keep,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Extraction {
    pub header: String,
    /// Set if the group is a date, which the header gives in milliseconds.
    pub date: Option<Pattern>,
    pub zone: Zone,
}

/// Why an event goes to the reject file instead of its channels.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    TooManyHeaders(#[from] TooManyHeaders),
    #[error(transparent)]
    GaveUp(#[from] GaveUp),
    #[error(transparent)]
    Replace(#[from] ReplaceError),
    #[error("{sample} does not fit the date pattern for header {header}")]
    Date { sample: String, header: String },
    #[error("event_time: {0}")]
    Time(BadTime),
    #[error("json: the body is not a JSON object: {0}")]
    Json(Flaw),
    #[error("json: the body is not UTF-8. Name its encoding in the key charset")]
    Charset,
    #[error(transparent)]
    Script(#[from] script::Failure),
    #[error("script interceptors emit more than {} events for it", crate::base::limits::EMITTED_EVENTS)]
    TooManyEvents,
    #[error("the interceptors made its batch too large. Retry it as it is, and lower the sender's batch-size")]
    BatchTooLarge,
    #[error(
        "the interceptors did not reach it within the {0:.1?} for its batch. Retry it as it is, and lower the sender's batch-size"
    )]
    BatchTooSlow(std::time::Duration),
    #[error("json: the body is past a limit: {0}")]
    JsonLimit(Flaw),
}

/// What the interceptors have found out about one event so far.
#[derive(Default)]
pub struct Notes<'a> {
    /// `None` before the first `event_time`.
    pub time: Option<Result<(), BadTime>>,
    /// The parsed JSON of the body as it is now, once an interceptor has needed it.
    json: Option<Result<JsonObject, Flaw>>,
    /// The events that the last interceptor has emitted.
    pub emitted: Vec<Draft<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Text(String),
    Now,
    Uuid { prefix: String },
}

/// What is the same for all events of a batch.
pub struct Context<'a> {
    pub received_ms: i64,
    pub stamp: &'a str,

    pub max_bytes: usize,
}

impl Interceptor {
    /// Whether a batch may take long enough to hold up other senders.
    pub fn may_be_slow(&self) -> bool {
        match self {
            Self::Filter { regex, .. } | Self::Extract { regex, .. } | Self::Replace { regex, .. } => {
                regex.may_backtrack()
            }
            Self::Remove { matching, .. } => matching.as_ref().is_some_and(JavaRegex::may_backtrack),
            Self::EventTime(time) => {
                matches!(&time.field, Field::Group { regex, .. } if regex.may_backtrack())
            }
            Self::Script(_) => true,
            Self::Set { .. } | Self::Json { .. } => false,
        }
    }

    pub fn sets(&self, name: &str) -> bool {
        match self {
            Self::Set { header, .. } => header == name,
            Self::Extract { headers, .. } => headers.iter().any(|one| one.header == name),
            Self::EventTime(_) => name == "timestamp",
            Self::Json { headers, .. } => headers.iter().any(|one| one.header == name),
            Self::Script(script) => script.mentions(name),
            _ => false,
        }
    }

    /// Whether it may give another value to a header that an event has.
    pub fn may_replace(&self, name: &str) -> bool {
        self.sets(name) && !matches!(self, Self::Set { preserve: true, .. })
    }

    /// Runs the interceptor on one event. False drops the event, and an error sends it to the reject file.
    pub fn apply<'a>(
        &'a self,
        draft: &mut Draft<'a>,
        context: &Context<'a>,
        notes: &mut Notes<'a>,
    ) -> Result<bool, Failure> {
        match self {
            Self::Set { header, preserve: true, .. } if draft.get(header.as_bytes()).is_some() => {}
            Self::Set { header, value, .. } => draft.set(
                header.as_bytes(),
                match value {
                    Value::Text(text) => Cow::Borrowed(text.as_bytes()),
                    Value::Now => Cow::Borrowed(context.stamp.as_bytes()),
                    Value::Uuid { prefix } => Cow::Owned(format!("{prefix}{}", uuid::Uuid::new_v4()).into_bytes()),
                },
            ),
            Self::Remove { names, matching } => {
                for header in std::mem::take(&mut draft.headers) {
                    let name = String::from_utf8_lossy(&header.0);
                    if !names.iter().any(|listed| *listed == name)
                        && !matching.as_ref().map_or(Ok(false), |regex| regex.is_match(&name))?
                    {
                        draft.headers.push(header);
                    }
                }
            }
            Self::Filter { regex, exclude } => return Ok(regex.is_match(&text_of(&draft.body))? != *exclude),
            Self::Extract { regex, headers } => {
                let body = std::mem::take(&mut draft.body);
                let text = text_of(&body);
                for (group, Extraction { header, date, zone }) in regex.groups(&text)?.into_iter().skip(1).zip(headers)
                {
                    let Some(group) = group else { continue };
                    let value = match date {
                        Some(pattern) => pattern.read(group, *zone).map(|ms| ms.to_string()),
                        None => Some(group.to_owned()),
                    };
                    let misfit = || Failure::Date { sample: excerpt(group.as_bytes()), header: header.clone() };
                    draft.set(header.as_bytes(), value.ok_or_else(misfit)?.into_bytes());
                }
                draft.body = body;
            }
            Self::Replace { regex, with, charset } => {
                draft.body =
                    charset.encode(regex.replace_all(&charset.decode(&draft.body), with, context.max_bytes)?).into();
                notes.json = None;
            }
            Self::EventTime(_) | Self::Json { .. } if draft.body.is_empty() && draft.get(KEY).is_some() => {
                // A tombstone has no body to read, and that is no fault. A sink of text needs a time for it all the same.
                if matches!(self, Self::EventTime(_)) && draft.get(TIMESTAMP).is_none() {
                    draft.set(TIMESTAMP, context.stamp.as_bytes());
                }
            }
            Self::EventTime(time) => {
                let json = notes.json.as_ref().and_then(|json| json.as_ref().ok());
                let outcome = time.apply(draft, json, context.received_ms)?;
                // A line of one kind is no fault of the interceptor that serves another kind.
                if time.on_failure == OnFailure::Keep && notes.time == Some(Ok(())) {
                    return Ok(true);
                }
                notes.time = Some(outcome.clone());
                match (outcome, time.on_failure) {
                    (Err(_), OnFailure::Receipt) => draft.set(TIMESTAMP, context.stamp.as_bytes()),
                    (Err(why), OnFailure::Reject) => return Err(Failure::Time(why)),
                    (Ok(()), _) | (_, OnFailure::Keep) => {}
                }
            }
            Self::Json { headers, on_invalid, charset } => {
                let body = confluent::unframed(&draft.body);
                let parse = |body| JsonObject::parse(body).map_err(|bad| bad.flaw);
                let decoded = charset.map(|charset| charset.decode(body));
                let values = match &decoded {
                    Some(text) => parse(text.as_bytes()).map(|json| fields(&json, text.as_bytes(), headers)),
                    None => match notes.json.get_or_insert_with(|| parse(body)) {
                        Ok(json) => Ok(fields(json, body, headers)),
                        Err(Flaw::NotUtf8) if body.trim_ascii_start().starts_with(b"{") => {
                            fields_in_other_encoding(body, headers, *on_invalid)?.ok_or(Flaw::NotUtf8)
                        }
                        Err(flaw) => Err(*flaw),
                    },
                };
                match (values, on_invalid) {
                    (Ok(values), _) => {
                        for (copy, value) in headers.iter().zip(values) {
                            if let Some(value) = value {
                                draft.set(copy.header.as_bytes(), value.into_bytes());
                            }
                        }
                    }
                    // JSON past a limit may well be valid, so `onInvalid` does not apply.
                    (Err(flaw), _) if flaw.is_limit() => return Err(Failure::JsonLimit(flaw)),
                    (Err(flaw), OnInvalid::Reject) => return Err(Failure::Json(flaw)),
                    (Err(_), _) => return Ok(*on_invalid == OnInvalid::Keep),
                }
            }
            Self::Script(script) => {
                let decision = script.run(draft, context.received_ms)?;
                notes.json = None;
                notes.emitted = decision.emitted;
                return Ok(!decision.is_dropped);
            }
        }
        Ok(true)
    }
}

type Fields = SmallVec<[Option<String>; 4]>;

fn fields(json: &JsonObject, body: &[u8], copies: &[FieldCopy]) -> Fields {
    copies.iter().map(|copy| json.field(body, &copy.path).map(Cow::into_owned)).collect()
}

/// A body in GBK or Latin-1 is JSON all the same, and stays as it is. A header must not get what cannot be decoded, and a
/// body that is whole in its own encoding must not be dropped.
#[cold]
fn fields_in_other_encoding(
    body: &[u8],
    copies: &[FieldCopy],
    on_invalid: OnInvalid,
) -> Result<Option<Fields>, Failure> {
    let text = text_of(body);
    let Ok(json) = JsonObject::parse(text.as_bytes()) else {
        let may_be_whole = body.trim_ascii_end().ends_with(b"}");
        return if may_be_whole && on_invalid != OnInvalid::Keep { Err(Failure::Charset) } else { Ok(None) };
    };
    let values = fields(&json, text.as_bytes(), copies);
    if values.iter().flatten().any(|value| !value.is_ascii()) {
        return Err(Failure::Charset);
    }
    Ok(Some(values))
}
