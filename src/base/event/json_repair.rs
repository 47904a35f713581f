//! Makes valid JSON of what real programs write instead, wherever that has only one meaning.
//!
//! nginx writes `\x22`, a bare `-` and `000`, Python writes `NaN`, and many write a raw tab or cut a text inside an emoji.
//! An escape such as `\d` is not repaired: its writer escapes nothing, so a `\n` beside it may be no newline either.

use std::fmt::Write;

use super::charset::utf8_perhaps_cut;

/// `None` if the text is no object or array, or has another flaw. The result has yet to be checked.
pub fn repair(body: &[u8]) -> Option<String> {
    let mut rest = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    if !matches!(rest.first()?, b'{' | b'[') {
        return None;
    }
    let mut out = String::with_capacity(body.len() + 32);
    while let Some((&first, after)) = rest.split_first() {
        if !is_punctuation(first) {
            rest = put_word(rest, &mut out)?;
            continue;
        }
        rest = after;
        let next = || after.trim_ascii_start().first();
        match first {
            b'"' | b'\'' => rest = put_string(after, first, &mut out)?,
            b',' if matches!(next(), Some(b'}' | b']')) => {}
            b':' if matches!(next(), Some(b',' | b'}')) => out.push_str(":null"),
            _ => out.push(first.into()),
        }
    }
    Some(out)
}

fn is_punctuation(byte: u8) -> bool {
    b"{}[]:,\"'".contains(&byte) || byte.is_ascii_whitespace()
}

/// A number, a constant, or a name without quotes. Returns what follows it.
fn put_word<'a>(text: &'a [u8], out: &mut String) -> Option<&'a [u8]> {
    let (word, rest) = text.split_at(text.iter().position(|byte| is_punctuation(*byte))?);
    let word = str::from_utf8(word).ok()?;
    let is_name =
        rest.trim_ascii_start().starts_with(b":") && word.chars().all(|own| own.is_alphanumeric() || own == '_');
    let has_leading_zero = word.len() > 1 && word.starts_with('0') && word.bytes().all(|byte| byte.is_ascii_digit());
    if is_name || has_leading_zero || matches!(word, "NaN" | "Infinity" | "-Infinity" | "-") {
        write!(out, "\"{word}\"").ok()?;
    } else {
        out.push_str(word);
    }
    Some(rest)
}

/// `text` begins behind the opening quote. Returns what follows the closing one.
fn put_string<'a>(mut text: &'a [u8], quote: u8, out: &mut String) -> Option<&'a [u8]> {
    out.push('"');
    loop {
        let (plain, rest) = text.split_at(memchr::memchr2(quote, b'\\', text)?);
        put_escaped(&utf8_perhaps_cut(plain)?, out);
        text = match rest {
            [b'\\', b'x', ..] => put_hex_bytes(rest, out)?,
            [b'\\', b'\'', after @ ..] => {
                out.push('\'');
                after
            }
            [b'\\', letter @ ..=0x7f, after @ ..] => {
                out.extend(['\\', char::from(*letter)]);
                after
            }
            [b'\\', ..] => return None,
            _ => {
                out.push('"');
                return Some(&rest[1..]);
            }
        };
    }
}

/// A run such as `\xE9\xA1\xB5` gives its UTF-8. Bytes that are none, as of a TLS handshake in an access log, stay spelled out.
fn put_hex_bytes<'a>(mut text: &'a [u8], out: &mut String) -> Option<&'a [u8]> {
    let mut bytes = Vec::new();
    while let Some(after) = text.strip_prefix(br"\x") {
        let (digits, rest) = after.split_at_checked(2)?;
        // No writer escapes a letter, so `C:\x64` is a path in which nothing is escaped.
        bytes.extend(hex::decode(digits).ok().filter(|byte| !byte[0].is_ascii_alphanumeric())?);
        text = rest;
    }
    for chunk in bytes.utf8_chunks() {
        put_escaped(chunk.valid(), out);
        chunk.invalid().iter().try_for_each(|byte| write!(out, r"\\x{byte:02X}")).ok()?;
    }
    Some(text)
}

/// The text as it stands between the quotes of a JSON string.
pub fn put_escaped(text: &str, out: &mut String) {
    if text.bytes().any(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        let quoted = serde_json::Value::from(text).to_string();
        out.push_str(&quoted[1..quoted.len() - 1]);
    } else {
        out.push_str(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    fn value(text: &str) -> Option<serde_json::Value> {
        serde_json::from_str(text).ok()
    }

    #[test]
    fn what_real_programs_write_is_read_as_they_meant_it() {
        let written_and_meant: [(&[u8], &str); 9] = [
            (br#""a\x22b\x5C \xE9\xA1\xB5""#, r#""a\"b\\ 页""#),
            (br#""\x16\x03\xFC""#, r#""\u0016\u0003\\xFC""#),
            (b"\"a\tb\nc\"", r#""a\tb\nc""#),
            (b"\"cut \xf0\x9f\"", r#""cut \ufffd""#),
            (b"[NaN, -Infinity, -, 009, 0, -1.5e3]", r#"["NaN", "-Infinity", "-", "009", 0, -1500.0]"#),
            (br#"{name: 'it\'s "so"'}"#, r#"{"name": "it's \"so\""}"#),
            (b"[1, 2, ]", "[1, 2]"),
            (b"", "null"),
            (br#""it's \u00e9""#, r#""it's é""#),
        ];
        for (written, meant) in written_and_meant {
            let repaired = repair(&[b"{\"a\":", written, b"}"].concat()).unwrap();
            assert_eq!(value(&repaired).unwrap(), value(&format!("{{\"a\":{meant}}}")).unwrap());
        }
    }

    #[test]
    fn nothing_with_two_meanings_is_guessed() {
        for written in [
            &br#""C:\dir\new""#[..],
            br#""C:\x64\new""#,
            b"\"caf\xe9\"",
            br#""say "hi" now""#,
            b"0.1, 0.2",
            b"word",
            b"1 2",
        ] {
            let repaired = repair(&[b"{\"a\":", written, b"}"].concat());
            assert_eq!(repaired.as_deref().and_then(value), None, "{}", String::from_utf8_lossy(written));
        }
    }

    #[test]
    fn valid_json_keeps_its_meaning_and_nothing_causes_a_panic() {
        let sample = r#"{"a": "it's \"é\" \\x41 \n", "l": [0, -1.5e3, true, null, {}], "m": {"k": ":,}"}}"#;
        for mut random in seeds(5000) {
            let body = mutate(&mut random, sample.as_bytes());
            let repaired = repair(&body);
            if let Some(meant) = str::from_utf8(&body).ok().and_then(value).filter(|meant| meant.is_object()) {
                assert_eq!(repaired.as_deref().and_then(value), Some(meant));
            }
        }
    }
}
