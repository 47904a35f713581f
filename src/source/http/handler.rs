//! From a request to its events, as Flume's two handlers do it. No I/O.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::base::event::json::{self, BadJson};
use crate::base::event::{Batch, BatchBuilder, excerpt};
use crate::net::rpc::call::MAX_EVENTS;

const MAX_HEADERS: usize = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Handler {
    /// The request is an array of events.
    Json,
    /// The request is one event, and the parameters of its URL are the headers.
    Blob { mandatory: Vec<String> },
}

/// No message quotes the request's body, as it goes into the log.
#[derive(Debug, thiserror::Error)]
pub enum BadRequest {
    #[error(
        r#"it is no JSON of the form [{{"headers": {{"name": "value"}}, "body": "text"}}], from line {line}, column {column} on"#
    )]
    NoEvents { line: usize, column: usize },
    #[error("the body or a header of its event {0} is no text. Write an object or an array as a JSON string")]
    NoText(usize),
    #[error(
        "its event {0} has members other than headers and body, which would be lost. Put the whole record into body, as a JSON string"
    )]
    OtherMembers(usize),
    #[error("its event {0} has more than {MAX_HEADERS} headers. Put such data into the body")]
    TooManyHeaders(usize),
    #[error("it has more than a million events. Send smaller requests")]
    TooManyEvents,
    #[error("its charset is {0}. Send UTF-8, UTF-16 or UTF-32")]
    Charset(String),
    #[error("it is not valid {0:?}. Name its charset in Content-Type")]
    Undecodable(Encoding),
    #[error("it lacks the parameter {0}, which handler.mandatoryParameters names")]
    Parameter(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Utf8,
    Utf16,
    Utf32,
}

/// The members of an event, as they are written.
#[derive(Default)]
struct JsonEvent<'a> {
    headers: Option<&'a str>,
    body: Option<&'a str>,
    has_other_members: bool,
}

impl Handler {
    pub fn events(&self, query: &str, content_type: &str, body: &[u8]) -> Result<Batch, BadRequest> {
        match self {
            Self::Json => json_events(body, Encoding::of(content_type)?),
            Self::Blob { mandatory } => {
                let headers = parameters(query);
                if let Some(name) = mandatory.iter().find(|name| !headers.contains_key(*name)) {
                    return Err(BadRequest::Parameter(name.clone()));
                }
                let mut batch = BatchBuilder::default();
                batch.push(&Vec::from_iter(headers), body);
                Ok(batch.finish())
            }
        }
    }

    /// The events of a request that has this body, and no parameters.
    pub fn sample(&self, body: &[u8]) -> Result<Batch, BadRequest> {
        match self {
            Self::Json => self.events("", "", body),
            Self::Blob { .. } => Self::Blob { mandatory: Vec::new() }.events("", "", body),
        }
    }
}

/// Of two parameters with one name, the first counts.
fn parameters(query: &str) -> BTreeMap<String, String> {
    let decode =
        |text: &str| percent_encoding::percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let pairs =
        query.rsplit('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut parameters = BTreeMap::new();
    for (name, value) in pairs {
        parameters.insert(decode(name), decode(value));
    }
    parameters
}

fn json_events(body: &[u8], encoding: Encoding) -> Result<Batch, BadRequest> {
    let text = encoding.decode(body).ok_or(BadRequest::Undecodable(encoding))?;
    let misfit = |error: serde_json::Error| BadRequest::NoEvents { line: error.line(), column: error.column() };
    let text = text.trim_start_matches('\u{feff}');
    // Counting the items takes no memory, and listing them does.
    if serde_json::from_str::<Vec<IgnoredAny>>(text).map_err(misfit)?.len() > MAX_EVENTS as usize {
        return Err(BadRequest::TooManyEvents);
    }
    let items: Vec<&RawValue> = serde_json::from_str(text).map_err(misfit)?;
    let mut batch = BatchBuilder::default();
    for (item, number) in items.into_iter().zip(1..) {
        let event = JsonEvent::read(item.get()).map_err(|_| BadRequest::NoText(number))?;
        // Flume would store an empty event for a record that is sent without the wrapping.
        if event.body.is_none() && event.has_other_members {
            return Err(BadRequest::OtherMembers(number));
        }
        let headers = headers_of(event.headers.filter(|value| *value != "null").unwrap_or("{}"), number)?;
        let body = as_text(event.body.unwrap_or("null"), number)?.unwrap_or_default();
        batch.push(&Vec::from_iter(headers), &encoding.encode(&body));
    }
    Ok(batch.finish())
}

impl<'a> JsonEvent<'a> {
    fn read(object: &'a str) -> Result<Self, BadJson> {
        let mut event = Self::default();
        json::members::<BadJson>(object, |name, value| {
            match &*json::unquoted(name) {
                "headers" => event.headers = Some(value),
                "body" => event.body = Some(value),
                _ => event.has_other_members = true,
            }
            Ok(())
        })?;
        Ok(event)
    }
}

/// `number` is that of the event, for messages.
fn headers_of(object: &str, number: usize) -> Result<BTreeMap<String, String>, BadRequest> {
    let mut members = Vec::new();
    let read = json::members::<BadJson>(object, |name, value| {
        members.extend((members.len() <= MAX_HEADERS).then_some([name, value]));
        Ok(())
    });
    if members.len() > MAX_HEADERS {
        return Err(BadRequest::TooManyHeaders(number));
    }
    read.map_err(|_| BadRequest::NoText(number))?;
    let mut headers = BTreeMap::new();
    for [name, value] in members {
        headers.extend(as_text(value, number)?.map(|text| (json::unquoted(name).into_owned(), text.into_owned())));
    }
    Ok(headers)
}

/// A number, `true` and `false` are text as they are written. `None` for null.
fn as_text(value: &str, number: usize) -> Result<Option<Cow<'_, str>>, BadRequest> {
    if value.starts_with(['{', '[']) { Err(BadRequest::NoText(number)) } else { Ok(json::value_text(value)) }
}

impl Encoding {
    fn of(content_type: &str) -> Result<Self, BadRequest> {
        let lower = content_type.to_ascii_lowercase();
        let named = lower.split(';').find_map(|part| part.trim().strip_prefix("charset="));
        match named.map(|name| name.trim_matches('"')) {
            None | Some("utf-8" | "utf8") => Ok(Self::Utf8),
            Some("utf-16") => Ok(Self::Utf16),
            Some("utf-32") => Ok(Self::Utf32),
            Some(other) => Err(BadRequest::Charset(excerpt(other.as_bytes()))),
        }
    }

    /// Without a byte order mark, the high byte comes first, as in Java.
    fn decode(self, bytes: &[u8]) -> Option<Cow<'_, str>> {
        match self {
            Self::Utf8 => str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Self::Utf16 => match encoding_rs::UTF_16BE.decode(bytes) {
                (text, _, false) => Some(text),
                _ => None,
            },
            Self::Utf32 => {
                let number = if bytes.starts_with(&[0xff, 0xfe]) { u32::from_le_bytes } else { u32::from_be_bytes };
                let (units, []) = bytes.as_chunks() else { return None };
                units.iter().map(|unit| char::from_u32(number(*unit))).collect()
            }
        }
    }

    /// A body keeps the charset of its request. Java writes a byte order mark for UTF-16 only.
    fn encode(self, text: &str) -> Cow<'_, [u8]> {
        match self {
            _ if text.is_empty() => Cow::Borrowed(&[]),
            Self::Utf8 => text.as_bytes().into(),
            Self::Utf16 => [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_be_bytes).collect(),
            Self::Utf32 => text.chars().flat_map(|char| u32::from(char).to_be_bytes()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    #[test]
    fn a_record_without_the_wrapping_is_refused_and_not_stored_empty() {
        let error = |body: &str| Handler::Json.events("", "", body.as_bytes()).unwrap_err().to_string();
        assert!(error(r#"[{"body":"a"},{"user":"secret"}]"#).contains("event 2 has members other than"));
        assert!(error(r#"[{"body":{"a":1}}]"#).contains("event 1 is no text"));
        assert!(error(&format!("[{}0]", "0,".repeat(MAX_EVENTS as usize))).contains("more than a million events"));
        let headers = r#""a":1,"#.repeat(MAX_HEADERS);
        assert!(error(&format!(r#"[{{"headers":{{{headers}"b":2}}}}]"#)).contains("more than 10000 headers"));
        assert!(error(r#"{"body":"a"}"#).contains("no JSON of the form"));
    }

    #[test]
    fn any_request_gives_whole_events_or_an_error() {
        let sample = r#"[{"headers":{"a":"é","n":1.50,"z":null},"body":"x\ud83d\ude00"},{"body":7},{}]"#.as_bytes();
        assert_eq!(Handler::Json.events("", "", sample).unwrap().count, 3);
        for mut random in seeds(3000) {
            let charset = random.choice(["", "a; charset=UTF-16", "a;charset=\"utf-32\""]).unwrap();
            if let Ok(batch) = Handler::Json.events("", charset, &mutate(&mut random, sample)) {
                assert_eq!(batch.events().count(), batch.count as usize);
            }
        }
    }
}
