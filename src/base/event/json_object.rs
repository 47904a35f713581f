//! A body that is a JSON object, and where its members are. So several interceptors need only one parse.

use std::borrow::Cow;
use std::ops::Range;

use super::json::{self, BadJson};

/// A JSON object as places in an event's body. Its methods take the body that it was parsed from.
pub struct JsonObject {
    /// It stands in for a body that is not valid as it is.
    repaired: Option<String>,
    members: Vec<Member>,
}

struct Member {
    /// Where the member's name is, with its quotes.
    name: Range<usize>,
    value: Range<usize>,
}

impl JsonObject {
    pub fn parse(body: &[u8]) -> Result<Self, BadJson> {
        let why = match json::text(body).and_then(|text| members(text, body)) {
            Ok(members) => return Ok(Self { repaired: None, members }),
            Err(why) => why,
        };
        let repaired = json::repaired(body, why)?;
        Ok(Self { members: members(&repaired, repaired.as_bytes()).map_err(|_| why)?, repaired: Some(repaired) })
    }

    /// The text of a string, or any other value but null as it is written. `path` is names joined by dots, each of which is
    /// matched as for a Parquet column.
    pub fn field<'a>(&'a self, body: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
        find(&self.members, self.repaired.as_ref().map_or(body, String::as_bytes), path)
    }
}

/// Their places count from the start of `body`, of which `text` is a part.
fn members(text: &str, body: &[u8]) -> Result<Vec<Member>, BadJson> {
    let span = |part: &str| {
        let offset = part.as_ptr().addr() - body.as_ptr().addr();
        offset..offset + part.len()
    };
    let mut members = Vec::with_capacity(16);
    json::members::<BadJson>(text, |name, value| {
        members.push(Member { name: span(name), value: span(value) });
        Ok(())
    })?;
    Ok(members)
}

/// A name may have dots of its own.
fn find<'a>(all: &[Member], body: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
    if let Some(value) = value_of(all, body, path) {
        return json::value_text(value);
    }
    path.rmatch_indices('.').find_map(|(dot, _)| {
        let object = value_of(all, body, &path[..dot])?;
        find(&members(object, body).ok()?, body, &path[dot + 1..])
    })
}

/// The last member of exactly this name, or else the last in another letter case.
fn value_of<'a>(all: &[Member], body: &'a [u8], name: &str) -> Option<&'a str> {
    let text = |span: &Range<usize>| str::from_utf8(&body[span.clone()]).ok();
    let name_of = |member: &Member| text(&member.name).map(json::unquoted).unwrap_or_default();
    let is_exact = |member: &&Member| {
        let written = &body[member.name.start + 1..member.name.end - 1];
        let may_have_escapes = written.len() > name.len() && written.contains(&b'\\');
        written == name.as_bytes() || may_have_escapes && name_of(member) == name
    };
    let is_alike = |member: &&Member| json::is_same_name(&name_of(member), name);
    text(&all.iter().rfind(is_exact).or_else(|| all.iter().rfind(is_alike))?.value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    const SAMPLE: &[u8] =
        "\u{feff}{\"\\u0061\": \"é\\n\", \"m\":{\"k\":0,\"k\":1.10,\"K\":2,\"n\":null,\"S\":\"null\"},\"l\":[1, 2]}\r"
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
        for body in ["", "1", "[]", "{\"a\":1", "{\"a\":what}", "{} {}", "x {}"] {
            assert!(JsonObject::parse(body.as_bytes()).is_err(), "{body}");
        }
        let flawed = br#"{"n":NaN,"m":{"k":"\x22"}}"#;
        assert_eq!(JsonObject::parse(flawed).unwrap().field(flawed, "m.k").unwrap(), "\"");
        for mut random in seeds(3000) {
            let body = mutate(&mut random, SAMPLE);
            let Ok(object) = JsonObject::parse(&body) else { continue };
            assert!(object.field(&body, "m.k").is_none_or(|text| text.len() <= 6 * body.len()));
        }
    }
}
