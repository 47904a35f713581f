//! Checks JSON, and splits it into its members or items as they are written. So no number loses a digit, and nothing
//! is decoded that nobody asks for.
//!
//! Interceptors, scripts and Parquet all read JSON through this file, so that they agree on what an event says.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use regex::{Captures, Regex};

pub use super::json_repair::put_escaped;

/// The most members of one object. The limit bounds the memory that a few bytes can claim.
const MAX_MEMBERS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    #[error("it ends early")]
    EndsEarly,
    #[error("it is malformed")]
    Malformed,
    #[error("it is another value")]
    OtherValue,
    #[error("it is not UTF-8")]
    NotUtf8,
    #[error("it nests more than 200 deep")]
    TooDeep,
    #[error("it has more than {MAX_MEMBERS} members")]
    TooWide,
    #[error("it has a number of more than 4,300 digits")]
    LongNumber,
}

impl Flaw {
    /// Whether the text may be valid JSON all the same.
    pub fn is_limit(self) -> bool {
        matches!(self, Self::TooDeep | Self::TooWide | Self::LongNumber)
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{flaw}, at byte {offset}")]
pub struct BadJson {
    pub flaw: Flaw,
    offset: usize,
}

impl From<JiterError> for BadJson {
    fn from(error: JiterError) -> Self {
        use JsonErrorType::*;
        let flaw = match error.error_type {
            JiterErrorType::WrongType { .. } => Flaw::OtherValue,
            JiterErrorType::JsonError(
                EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue,
            ) => Flaw::EndsEarly,
            JiterErrorType::JsonError(RecursionLimitExceeded) => Flaw::TooDeep,
            JiterErrorType::JsonError(NumberOutOfRange) => Flaw::LongNumber,
            JiterErrorType::JsonError(_) => Flaw::Malformed,
        };
        Self { flaw, offset: error.index }
    }
}

/// The text of a body, without a byte-order mark.
#[inline]
pub fn text(body: &[u8]) -> Result<&str, BadJson> {
    let text = str::from_utf8(body).map_err(|error| BadJson { flaw: Flaw::NotUtf8, offset: error.valid_up_to() })?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// For a body that has failed to be read, for the reason `why`: a text to try instead.
#[cold]
pub fn repaired(body: &[u8], why: BadJson) -> Result<String, BadJson> {
    let may_be_repaired = matches!(why.flaw, Flaw::Malformed | Flaw::NotUtf8);
    may_be_repaired.then(|| super::json_repair::repair(body)).flatten().ok_or(why)
}

/// Names match in any letter case. Of several that do, the exact spelling wins, and then the last.
pub fn is_same_name(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other)
        || !(one.is_ascii() && other.is_ascii()) && one.to_lowercase() == other.to_lowercase()
}

/// Shows the name, with its quotes, and the value of each member. `text` must be one object and nothing else.
#[inline]
pub fn members<'a, E: From<BadJson>>(
    text: &'a str,
    mut visit: impl FnMut(&'a str, &'a str) -> Result<(), E>,
) -> Result<(), E> {
    let readable = without_surrogates(text);
    let mut input = Jiter::new(readable.as_bytes());
    let mut count = 0;
    let mut next = input.next_object_bytes().map_err(BadJson::from)?;
    while let Some(name) = next {
        let start = name.as_ptr().addr() - readable.as_ptr().addr();
        let name = &text[start - 1..start + name.len() + 1];
        count += 1;
        if count > MAX_MEMBERS {
            return Err(BadJson { flaw: Flaw::TooWide, offset: start }.into());
        }
        let kind = input.peek().map_err(BadJson::from)?;
        visit(name, take_value(&mut input, kind, text)?)?;
        next = input.next_key_bytes().map_err(BadJson::from)?;
    }
    Ok(input.finish().map_err(BadJson::from)?)
}

/// Shows each item of a JSON array to `visit`.
pub fn items<'a, E: From<BadJson>>(text: &'a str, mut visit: impl FnMut(&'a str) -> Result<(), E>) -> Result<(), E> {
    let readable = without_surrogates(text);
    let mut input = Jiter::new(readable.as_bytes());
    let mut next = input.next_array().map_err(BadJson::from)?;
    while let Some(kind) = next {
        visit(take_value(&mut input, kind, text)?)?;
        next = input.array_step().map_err(BadJson::from)?;
    }
    Ok(input.finish().map_err(BadJson::from)?)
}

/// The one value that `text` holds, without the blanks around it.
pub fn value(text: &str) -> Result<&str, BadJson> {
    let readable = without_surrogates(text);
    let mut input = Jiter::new(readable.as_bytes());
    let kind = input.peek()?;
    let value = take_value(&mut input, kind, text)?;
    Ok(input.finish().map(|()| value)?)
}

/// The text of a valid string. Half a surrogate pair, as a logger leaves it when it cuts a text, becomes U+FFFD.
#[inline]
pub fn unquoted(string: &str) -> Cow<'_, str> {
    match memchr::memchr(b'\\', string.as_bytes()) {
        None => string[1..string.len() - 1].into(),
        Some(_) => serde_json::from_str(string)
            .or_else(|_| serde_json::from_str(&without_half_pairs(string)))
            .unwrap_or_else(|_| string[1..string.len() - 1].to_owned())
            .into(),
    }
}

/// Valid JSON, with U+FFFD for each half of a surrogate pair that stands alone. Strict readers refuse those.
pub fn without_half_pairs(json: &str) -> Cow<'_, str> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(?<half>\\ud[89a-f]..)").expect("a valid pattern")
    });
    let whole = |found: &Captures| if found.name("half").is_some() { "\u{fffd}" } else { &found[0] }.to_owned();
    if json.contains('\\') { ESCAPE.replace_all(json, whole) } else { json.into() }
}

/// The text of a string, or any other value but null as it is written.
#[inline]
pub fn value_text(value: &str) -> Option<Cow<'_, str>> {
    match value.as_bytes() {
        b"null" => None,
        [b'"', .., b'"'] => Some(unquoted(value)),
        _ => Some(value.into()),
    }
}

#[inline]
fn take_value<'a>(input: &mut Jiter, kind: Peek, text: &'a str) -> Result<&'a str, BadJson> {
    let start = input.current_index();
    input.known_skip(kind)?;
    Ok(&text[start..input.current_index()])
}

/// A logger that cuts a long text can leave half a surrogate pair, which the parser refuses. That must not cost the
/// other fields, so the parser gets a text with other digits in the same places.
#[inline]
fn without_surrogates(text: &str) -> Cow<'_, str> {
    let has_any = text.contains(r"\u") && (text.contains(r"\ud") || text.contains(r"\uD"));
    if has_any { text.replace(r"\ud", r"\u0").replace(r"\uD", r"\u0").into() } else { text.into() }
}

#[cfg(test)]
mod tests {
    use serde_json::value::RawValue;

    use super::*;
    use crate::testing::{mutate, seeds};

    #[test]
    fn it_takes_what_another_parser_takes_and_loses_no_byte() {
        let sample = r#" {"é\u0061" : "\ud83d\\ud \n", "m":{"k":-1.10e+3,"n":null},"l":[ 1, "\uD83D\uDE00", true ]} "#;
        for mut random in seeds(5000) {
            let body = mutate(&mut random, sample.as_bytes());
            let Ok(text) = str::from_utf8(&body) else { continue };
            let expected = serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get);
            assert_eq!(value(text).ok(), expected, "{text}");
            let mut parts = Vec::new();
            let split = members(text, |name, value| {
                parts.push(format!("{name}:{value}"));
                Ok::<_, BadJson>(())
            });
            let plain = |text: &str| text.split_ascii_whitespace().collect::<String>();
            assert_eq!(
                split.ok().map(|()| plain(&format!("{{{}}}", parts.join(",")))),
                expected.filter(|text| text.starts_with('{')).map(plain)
            );
        }
    }

    #[test]
    fn half_a_surrogate_pair_costs_only_itself() {
        assert_eq!(unquoted(r#""\uD83D\uDE00 \\ud83d \ud83d\n\ude00""#), "😀 \\ud83d \u{fffd}\n\u{fffd}");
    }

    #[test]
    fn a_flaw_is_named() {
        let deep = format!("{{\"a\":{}", "[".repeat(300));
        let wide = format!("{{{}", "\"\":1,".repeat(MAX_MEMBERS + 2));
        for (text, flaw) in [
            ("{\"a\":\"b", Flaw::EndsEarly),
            ("{\"a\":NaN}", Flaw::Malformed),
            ("[]", Flaw::OtherValue),
            (&deep, Flaw::TooDeep),
            (&wide, Flaw::TooWide),
        ] {
            assert_eq!(members(text, |_, _| Ok(())).map_err(|bad: BadJson| bad.flaw), Err(flaw), "{text:.20}");
        }
    }
}
