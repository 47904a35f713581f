//! JSON for scripts. Unlike Rhai's own, it is read as everywhere else in Millpond, and no number loses a digit.

use rhai::{Array, Dynamic, Map};
use serde_json::value::RawValue;

use super::budget::{self, Exceeded};
use super::errors::Fallible;
use super::stop;
use crate::base::event::confluent;
use crate::base::event::json::{self, BadJson};

/// The deepest nesting, which is also the limit of the JSON reader.
const MAX_DEPTH: usize = 200;

/// A number that neither an integer nor a float can hold, as it was written.
#[derive(Clone)]
pub struct Exact(pub String);

/// Rhai would give only the name of the type for an [`Exact`].
pub fn plain_text(value: &Dynamic) -> String {
    exact_text(value).unwrap_or_else(|| value.to_string())
}

fn exact_text(value: &Dynamic) -> Option<String> {
    value.read_lock::<Exact>().map(|exact| exact.0.clone())
}

#[derive(Debug, thiserror::Error)]
enum Unreadable {
    #[error(transparent)]
    Syntax(#[from] BadJson),
    #[error("it nests more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error(transparent)]
    Exceeded(#[from] Exceeded),
}

pub fn parse(body: &[u8]) -> Fallible<Dynamic> {
    let whole = |text: &str| value(if text.starts_with(['{', '[']) { text } else { json::value(text)? }, 0);
    read(body, whole)?.map_err(|why| format!("it is not valid JSON: {why}").into())
}

/// Whether the body is JSON. The check builds no value, so it needs no memory.
pub fn is_valid(body: &[u8]) -> Fallible<bool> {
    Ok(read(body, |text| Ok(json::value(text).map(drop)?))?.is_ok())
}

/// The inner error says that the body is no JSON. A limit says nothing about that, and ends the run.
fn read<T>(body: &[u8], whole: impl Fn(&str) -> Result<T, Unreadable>) -> Fallible<Result<T, BadJson>> {
    let body = confluent::unframed(body);
    let result = match json::text(body).map_err(Unreadable::from).and_then(&whole) {
        Err(Unreadable::Syntax(why)) => {
            json::repaired(body, why).map_err(Unreadable::from).and_then(|text| whole(&text))
        }
        result => result,
    };
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Unreadable::Syntax(why)) if !why.flaw.is_limit() => Ok(Err(why)),
        Err(Unreadable::Exceeded(exceeded)) => Err(stop(exceeded)),
        Err(limit) => Err(stop(format!("the JSON is past a limit: {limit}"))),
    }
}

/// `text` begins with its value. An object or an array is checked here, and any other value has been.
fn value(text: &str, depth: usize) -> Result<Dynamic, Unreadable> {
    budget::check_memory()?;
    Ok(match text.as_bytes().first() {
        Some(b'{' | b'[') if depth == MAX_DEPTH => return Err(Unreadable::TooDeep),
        Some(b'{') => {
            let mut map = Map::new();
            json::members::<Unreadable>(text, |name, member| {
                map.insert((*json::unquoted(name)).into(), value(member, depth + 1)?);
                Ok(())
            })?;
            Dynamic::from_map(map)
        }
        Some(b'[') => {
            let mut array = Array::new();
            json::items(text, |item| value(item, depth + 1).map(|item| array.push(item)))?;
            Dynamic::from_array(array)
        }
        Some(b'"') => (*json::unquoted(text)).into(),
        Some(b't' | b'f') => (text == "true").into(),
        Some(b'n') => Dynamic::UNIT,
        _ => number(text),
    })
}

fn number(text: &str) -> Dynamic {
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or(text);
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    let keeps_digits = |float: &f64| {
        text.contains(['.', 'e', 'E']) && float.is_finite() && digits(&format!("{float:e}")) == digits(text)
    };
    let float = || text.parse().ok().filter(keeps_digits).map(Dynamic::from_float);
    text.parse().ok().map(Dynamic::from_int).or_else(float).unwrap_or_else(|| Dynamic::from(Exact(text.to_owned())))
}

pub fn print(value: &Dynamic) -> Fallible<String> {
    budget::check_text_of(value).map_err(stop)?;
    print_with(&Printed { value, depth: 0 })
}

pub fn print_map(map: &Map) -> Fallible<String> {
    budget::check_text_of_all(map.values()).map_err(stop)?;
    print_with(&Members { map, depth: 0 })
}

fn print_with(value: &impl serde::Serialize) -> Fallible<String> {
    Ok(serde_json::to_string(value).map_err(|why| format!("it cannot be JSON: {why}"))?)
}

struct Printed<'a> {
    value: &'a Dynamic,
    depth: usize,
}

struct Members<'a> {
    map: &'a Map,
    depth: usize,
}

impl serde::Serialize for Members<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.map.iter().map(|(name, value)| (name.as_str(), Printed { value, depth: self.depth + 1 })))
    }
}

impl serde::Serialize for Printed<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        use serde::ser::Error;
        let Self { value, depth } = *self;
        if depth > MAX_DEPTH {
            Err(Error::custom(stop(format!("a value nests more than {MAX_DEPTH} deep"))))
        } else if let Ok(map) = value.as_map_ref() {
            Members { map: &map, depth }.serialize(out)
        } else if let Ok(array) = value.as_array_ref() {
            out.collect_seq(array.iter().map(|value| Printed { value, depth: depth + 1 }))
        } else if let Some(text) = exact_text(value) {
            RawValue::from_string(text).map_err(Error::custom)?.serialize(out)
        } else {
            value.serialize(out)
        }
    }
}
