//! A body that is a valid JSON object, and where its members are. So several interceptors need only one parse.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::json_field::text_of;

/// Its methods take the text that it was parsed from.
pub struct JsonObject(Vec<Member>);

struct Member {
    /// With its quotes.
    name: Range<usize>,
    value: Range<usize>,
}

impl JsonObject {
    pub fn parse(body: &[u8]) -> serde_json::Result<Self> {
        let text = str::from_utf8(body).map_err(serde::de::Error::custom)?;
        let mut input = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let object = input.deserialize_map(Members { start: body.as_ptr().addr() })?;
        input.end().map(|()| object)
    }

    /// Names and values as they are written.
    pub fn members<'a>(&self, text: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().map(move |member| (&text[member.name.clone()], &text[member.value.clone()]))
    }

    /// The text of a string, or any other value but null as it is written. `path` is names joined by dots. Of two members
    /// with one name, the last counts.
    pub fn field<'a>(&self, body: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
        self.0.iter().rev().find_map(|member| {
            let (name, value) = (&body[member.name.clone()], &body[member.value.clone()]);
            // The first letter rules most members out, without decoding their names.
            if !matches!(name[1], b'"' | b'\\') && Some(&name[1]) != path.as_bytes().first() {
                return None;
            }
            let name = text_of(name);
            match path.strip_prefix(&*name)? {
                "" => (value != b"null").then(|| text_of(value)),
                below => below.strip_prefix('.').and_then(|below| Self::parse(value).ok()?.field(value, below)),
            }
        })
    }
}

struct Members {
    /// The address of the body.
    start: usize,
}

impl<'a> Visitor<'a> for Members {
    type Value = JsonObject;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut input: A) -> Result<JsonObject, A::Error> {
        let span = |part: &RawValue| {
            let offset = part.get().as_ptr().addr() - self.start;
            offset..offset + part.get().len()
        };
        let mut members = Vec::with_capacity(16);
        while let Some((name, value)) = input.next_entry()? {
            members.push(Member { name: span(name), value: span(value) });
        }
        Ok(JsonObject(members))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    const SAMPLE: &[u8] =
        "\u{feff}{\"\\u0061\": \"é\\n\", \"m\":{\"k\":0,\"k\":1.10,\"n\":null,\"s\":\"null\"},\"l\":[1, 2]}\r"
            .as_bytes();

    #[test]
    fn a_field_is_its_text_and_a_null_is_none() {
        let object = JsonObject::parse(SAMPLE).unwrap();
        let found = ["a", "m.k", "m.n", "m.s", "l", "k"].map(|path| object.field(SAMPLE, path));
        assert_eq!(
            found,
            [Some("é\n"), Some("1.10"), None, Some("null"), Some("[1, 2]"), None].map(|text| text.map(Cow::from))
        );
    }

    #[test]
    fn only_one_whole_object_is_valid() {
        for body in ["", "1", "[]", "{\"a\":1", "{\"a\":NaN}", "{} {}", "x {}"] {
            assert!(JsonObject::parse(body.as_bytes()).is_err(), "{body}");
        }
        for mut random in seeds(3000) {
            let body = mutate(&mut random, SAMPLE);
            let found = JsonObject::parse(&body).ok().and_then(|object| object.field(&body, "m.k"));
            assert!(found.is_none_or(|text| text.len() <= body.len()));
        }
    }
}
