//! JSON for scripts. Unlike Rhai's own, it is strict, and no number loses a digit.

use std::collections::BTreeMap;

use rhai::{Array, Dynamic, Map};
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Fallible, budget, stop};
use crate::event::JsonObject;

const MAX_DEPTH: usize = 64;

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

pub fn parse(text: &str) -> Fallible<Dynamic> {
    let whole = serde_json::from_str::<&RawValue>(text.trim_start_matches('\u{feff}'));
    whole.and_then(|whole| value(whole.get(), 0)).map_err(|why| match budget::check_memory() {
        Ok(()) => format!("it is no JSON: {why}").into(),
        Err(exceeded) => stop(exceeded),
    })
}

/// `text` is valid, and has no blanks around it.
fn value(text: &str, depth: usize) -> serde_json::Result<Dynamic> {
    budget::check_memory().map_err(Error::custom)?;
    Ok(match text.as_bytes().first() {
        Some(b'{' | b'[') if depth == MAX_DEPTH => {
            return Err(Error::custom(format!("it nests more than {MAX_DEPTH} deep")));
        }
        Some(b'{') => {
            let mut map = Map::new();
            for (name, member) in JsonObject::parse(text.as_bytes())?.members(text) {
                map.insert((*string(name)?).into(), value(member, depth + 1)?);
            }
            map.into()
        }
        Some(b'[') => serde_json::Deserializer::from_str(text).deserialize_seq(Items { depth })?.into(),
        Some(b'"') => (*string(text)?).into(),
        Some(b't' | b'f') => (text == "true").into(),
        Some(b'n') => Dynamic::UNIT,
        _ => number(text),
    })
}

fn string(quoted: &str) -> serde_json::Result<std::borrow::Cow<'_, str>> {
    Ok(if quoted.contains('\\') {
        serde_json::from_str::<String>(quoted)?.into()
    } else {
        quoted[1..quoted.len() - 1].into()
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

struct Items {
    depth: usize,
}

impl<'a> Visitor<'a> for Items {
    type Value = Array;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Array, A::Error> {
        let mut array = Array::new();
        while let Some(item) = items.next_element::<&RawValue>()? {
            array.push(value(item.get(), self.depth + 1).map_err(Error::custom)?);
        }
        Ok(array)
    }
}

pub fn print(value: &Dynamic) -> Fallible<String> {
    print_with(&Printed { value, depth: 0 })
}

pub fn print_map(map: &Map) -> Fallible<String> {
    print_with(&members(map, 0))
}

fn print_with(value: &impl serde::Serialize) -> Fallible<String> {
    Ok(serde_json::to_string(value).map_err(|why| format!("it cannot be JSON: {why}"))?)
}

struct Printed<'a> {
    value: &'a Dynamic,
    depth: usize,
}

fn members(map: &Map, depth: usize) -> BTreeMap<&str, Printed<'_>> {
    map.iter().map(|(name, value)| (name.as_str(), Printed { value, depth: depth + 1 })).collect()
}

impl serde::Serialize for Printed<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        use serde::ser::Error;
        let Self { value, depth } = *self;
        if depth > MAX_DEPTH {
            Err(Error::custom(format!("it nests more than {MAX_DEPTH} deep")))
        } else if let Ok(map) = value.as_map_ref() {
            members(&map, depth).serialize(out)
        } else if let Ok(array) = value.as_array_ref() {
            out.collect_seq(array.iter().map(|value| Printed { value, depth: depth + 1 }))
        } else if let Some(text) = exact_text(value) {
            RawValue::from_string(text).map_err(Error::custom)?.serialize(out)
        } else {
            value.serialize(out)
        }
    }
}
