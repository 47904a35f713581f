//! A body that is a valid JSON object, and where its members are. So several interceptors need only one parse.

use std::borrow::Cow;
use std::ops::Range;

use super::json::{self, BadJson};
use super::json_field::text_of;

/// Its methods take the text that it was parsed from.
pub struct JsonObject(Vec<Member>);

struct Member {
    /// With its quotes.
    name: Range<usize>,
    value: Range<usize>,
}

impl JsonObject {
    pub fn parse(body: &[u8]) -> Result<Self, BadJson> {
        let span = |part: &str| {
            let offset = part.as_ptr().addr() - body.as_ptr().addr();
            offset..offset + part.len()
        };
        let mut members = Vec::with_capacity(16);
        json::members(json::text(body)?, |name, value| {
            members.push(Member { name: span(name), value: span(value) });
            Ok(())
        })
        .map(|()| Self(members))
    }

    /// The text of a string, or any other value but null as it is written. `path` is names joined by dots. Of two members
    /// with one name, the last counts.
    pub fn field<'a>(&self, body: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
        self.0.iter().rev().find_map(|member| {
            let (quoted, value) = (&body[member.name.clone()], &body[member.value.clone()]);
            let below = match &quoted[1..quoted.len() - 1] {
                // The first letter rules most members out.
                [first, ..] if *first != b'\\' && Some(first) != path.as_bytes().first() => None,
                name if name.contains(&b'\\') => path.strip_prefix(&*text_of(quoted)),
                name => path.get(name.len()..).filter(|_| path.as_bytes().starts_with(name)),
            };
            match below? {
                "" => (value != b"null").then(|| text_of(value)),
                below => below.strip_prefix('.').and_then(|below| Self::parse(value).ok()?.field(value, below)),
            }
        })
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
