//! Finds one field in a body that is meant to be JSON.
//!
//! It finds what [`JsonObject`] would, and mostly without a parse: values are passed over by their outline, and never
//! checked. So it also finds a field in a line that is cut short, or has a flaw that cannot be repaired.

use std::borrow::Cow;

use memchr::memmem::Finder;

use super::{JsonObject, confluent, json, text_of};

/// Objects within objects that a path may lead through.
const MAX_DEPTH: usize = 64;
/// Flaws in one object after which the next member has to be searched for.
const MAX_FLAWS: usize = 16;

/// Names joined by dots.
#[derive(Clone, Debug)]
pub struct FieldPath {
    text: String,
    /// A finder for each name on the path, with its quotes.
    names: Vec<Finder<'static>>,
}

impl PartialEq for FieldPath {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl FieldPath {
    pub fn new(text: &str) -> Self {
        let names = text.split('.').chain(text.contains('.').then_some(text));
        Self {
            text: text.to_owned(),
            names: names.map(|name| Finder::new(&format!("\"{name}\"")).into_owned()).collect(),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The text of a string, or any other value but null as it is written.
    pub fn find_in<'a>(&self, body: &'a [u8]) -> Option<Cow<'a, str>> {
        let body = confluent::unframed(body);
        // A byte-order mark or the prefix of a syslog line may come first.
        let object = &body[memchr::memchr(b'{', body)?..];
        let first = find(object, &self.text, 0);
        let is_only = first.is_some() && self.names.iter().all(|name| name.find_iter(object).nth(1).is_none());
        if !is_only && let Ok(parsed) = JsonObject::parse(object) {
            return Some(parsed.field(object, &self.text)?.into_owned().into());
        }
        match text_of(first?) {
            Cow::Borrowed(value) => json::value_text(value),
            Cow::Owned(value) => Some(json::value_text(&value)?.into_owned().into()),
        }
    }
}

/// The first value at exactly this path, as it is written.
fn find<'a>(object: &'a [u8], path: &str, depth: usize) -> Option<&'a [u8]> {
    let mut rest = object.strip_prefix(b"{").filter(|_| depth < MAX_DEPTH)?;
    let mut flaws = 0;
    loop {
        let mut member = rest;
        if let Some(name) = take_value(&mut rest).map(name_of)
            && let Some(after) = rest.trim_ascii_start().strip_prefix(b":")
        {
            member = after;
            rest = after;
            if let Some(value) = take_value(&mut rest) {
                let found = match path.strip_prefix(&*name) {
                    Some("") => Some(value),
                    Some(below) => below.strip_prefix('.').and_then(|below| find(value, below, depth + 1)),
                    None => None,
                };
                match rest.trim_ascii_start() {
                    _ if found.is_some() => return found,
                    [b',', next @ ..] => {
                        rest = next;
                        continue;
                    }
                    [] | [b'}'] => return None,
                    // A string may have run on into the next member. The members of an object must not be taken for ours.
                    _ if !value.starts_with(b"\"") => member = rest,
                    _ => {}
                }
            }
        }
        flaws += 1;
        rest = next_member(member).filter(|_| flaws <= MAX_FLAWS)?;
    }
}

fn next_member(text: &[u8]) -> Option<&[u8]> {
    static START: std::sync::LazyLock<regex::bytes::Regex> =
        std::sync::LazyLock::new(|| regex::bytes::Regex::new(r#"(?-u),\s*"[^"]*"\s*:"#).expect("a valid pattern"));
    Some(&text[START.find(text)?.start() + 1..])
}

/// `None` if the text ends inside a string or a number, which may then be cut short.
fn take_value<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let text = rest.trim_ascii_start();
    let len = match text.first()? {
        b'"' => string_len(text)?,
        b'{' | b'[' => nested_len(text),
        _ => text.iter().position(|byte| matches!(byte, b',' | b'}'))?,
    };
    *rest = &text[len..];
    Some(text[..len].trim_ascii_end())
}

/// A quote that is not followed by punctuation is one that its writer failed to escape.
fn string_len(text: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)? + 1;
        if text[at - 1] == b'\\' {
            at += 1;
        } else if text[at..].trim_ascii_start().first().is_none_or(|next| b",:}]".contains(next)) {
            return Some(at);
        }
    }
}

/// All of the text if it ends early, since the fields before that end are sound.
fn nested_len(text: &[u8]) -> usize {
    let mut at = 0;
    let mut depth = 0usize;
    while let Some(byte) = text.get(at) {
        match byte {
            b'"' => at += string_len(&text[at..]).unwrap_or(text.len() - at) - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return at + 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    text.len()
}

fn name_of(quoted: &[u8]) -> Cow<'_, str> {
    match quoted {
        [b'"', inner @ .., b'"'] if inner.contains(&b'\\') => json::unquoted(&text_of(quoted)).into_owned().into(),
        [b'"', inner @ .., b'"'] => text_of(inner),
        _ => text_of(quoted),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    fn json_field<'a>(body: &'a [u8], path: &str) -> Option<Cow<'a, str>> {
        FieldPath::new(path).find_in(body)
    }

    #[test]
    fn it_finds_what_a_parse_finds() {
        for (body, found) in [
            (r#"{"m":{"ts":1,"ts":2}}"#, Some("2")),
            (r#"{"m":{"ts":1,"TS":2}}"#, Some("1")),
            (r#"{"M":{"Ts":1,"TS":2}}"#, Some("2")),
            (r#"{"m":{"ts":1},"m":{}}"#, None),
            (r#"{"m":{"ts":null}}"#, None),
            (r#"{"n":NaN,"m":{"ts":1},"m":{"ts":2}}"#, Some("2")),
        ] {
            let parsed = JsonObject::parse(body.as_bytes()).unwrap();
            assert_eq!(parsed.field(body.as_bytes(), "m.ts").as_deref(), found, "{body}");
            assert_eq!(json_field(body.as_bytes(), "m.ts").as_deref(), found, "{body}");
        }
    }

    const SAMPLE: &[u8] = br#"{"x":{"ts":1},"s":"\"ts\":2","a":3,"a.b":{"c":4},"m":{"t":"5\/6"},"ts":7.5,"cut":[1,"#;

    #[test]
    fn a_json_field_is_found_by_its_path_alone() {
        for (path, found) in [
            ("ts", Some("7.5")),
            ("x.ts", Some("1")),
            ("a.b.c", Some("4")),
            ("m.t", Some("5/6")),
            ("t", None),
            ("a.z", None),
        ] {
            assert_eq!(json_field(SAMPLE, path).as_deref(), found, "{path}");
        }
        assert_eq!(json_field(br#"{"ts":17096"#, "ts"), None, "a number that is cut short is no time");
    }

    #[test]
    fn a_flaw_in_one_value_hides_no_other() {
        let flaws: [&[u8]; 12] = [
            b"0.001, 0.002",
            br#""say "hi", ok""#,
            b"1,",
            br#""a\x22b""#,
            b"\"\xff\t\"",
            b"NaN",
            b"-",
            b"",
            b"007",
            br#""say "hi" now""#,
            br#"{"k":["\q",-]}"#,
            br#""\ud800""#,
        ];
        for flaw in flaws {
            let line =
                [b"\xef\xbb\xbfweb: { \"a\" : ", flaw, b", \"m\":{\"b\":", flaw, b",\"ts\" : \"5\" }}\r"].concat();
            assert_eq!(json_field(&line, "m.ts").as_deref(), Some("5"), "{}", String::from_utf8_lossy(flaw));
        }
    }

    #[test]
    fn a_string_that_is_not_escaped_hides_no_later_field() {
        for line in [r#"{"body":"{"k":"v"}","ts":"5"}"#, r#"{"p":"C:\dir\","ts":"5"}"#] {
            assert_eq!(json_field(line.as_bytes(), "ts").as_deref(), Some("5"), "{line}");
        }
    }

    #[test]
    fn no_body_causes_a_panic() {
        for mut random in seeds(3000) {
            let body = mutate(&mut random, SAMPLE);
            assert!(json_field(&body, "m.t").is_none_or(|text| text.len() <= 3 * body.len()));
        }
    }
}
