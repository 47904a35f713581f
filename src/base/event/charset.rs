//! From bytes to text, in an encoding that the configuration names.

use std::borrow::Cow;

use encoding_rs::Encoding;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Charset {
    /// Latin-1 has a variant of its own, as `encoding_rs` takes that name to mean Windows-1252.
    Latin1,
    Other(&'static Encoding),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "Millpond does not have this charset. There are UTF-8, ISO-8859-1, GBK, Shift_JIS and others that ASCII is part of"
)]
pub struct UnknownCharset;

impl Charset {
    pub const UTF_8: Self = Self::Other(encoding_rs::UTF_8);

    pub fn named(name: &str) -> Result<Self, UnknownCharset> {
        if ["iso-8859-1", "iso8859-1", "iso8859_1", "iso_8859_1", "latin1"].contains(&&*name.to_ascii_lowercase()) {
            return Ok(Self::Latin1);
        }
        let encoding = Encoding::for_label(name.as_bytes()).filter(|encoding| encoding.output_encoding() == *encoding);
        encoding.map(Self::Other).ok_or(UnknownCharset)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Latin1 => "ISO-8859-1",
            Self::Other(encoding) => encoding.name(),
        }
    }

    /// Decodes as Java does, with U+FFFD for what is malformed.
    pub fn decode(self, bytes: &[u8]) -> Cow<'_, str> {
        match self {
            Self::Latin1 => encoding_rs::mem::decode_latin1(bytes),
            Self::Other(encoding) => encoding.decode_without_bom_handling(bytes).0,
        }
    }

    /// `None` if the bytes are malformed. UTF-8 is left for its reader to check.
    #[inline]
    pub fn to_utf8(self, bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
        let text = match self {
            _ if self == Self::UTF_8 => return Some(bytes.into()),
            Self::Latin1 => encoding_rs::mem::decode_latin1(bytes),
            Self::Other(encoding) => encoding.decode_without_bom_handling_and_without_replacement(bytes)?,
        };
        Some(match text {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        })
    }

    /// Java writes `?` for what the charset lacks.
    pub fn encode(self, text: String) -> Vec<u8> {
        match self {
            Self::Latin1 => text.chars().map(|char| u8::try_from(char).unwrap_or(b'?')).collect(),
            _ if self == Self::UTF_8 => text.into_bytes(),
            Self::Other(encoding) => match encoding.encode(&text) {
                (bytes, _, false) => bytes.into_owned(),
                _ => {
                    let is_lacking = |char: char| encoding.encode(char.encode_utf8(&mut [0; 4])).2;
                    encoding.encode(&text.replace(is_lacking, "?")).0.into_owned()
                }
            },
        }
    }
}

/// UTF-8 whose writer may have cut it inside its last character, which becomes U+FFFD.
///
/// `None` for any other flaw, and where the flaw may as well be a letter of another encoding, as in Latin-1's `café`.
#[inline]
pub fn utf8_perhaps_cut(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let error = match str::from_utf8(bytes) {
        Ok(text) => return Some(text.into()),
        Err(error) => error,
    };
    let (whole, after) = bytes.split_at(error.valid_up_to());
    let (cut, ending) = after.split_at(error.error_len().unwrap_or(after.len()));
    let is_surely_utf8 = matches!(cut, [0xf0, _, ..]) || matches!(cut, [0xc2..=0xf4, ..]) && !whole.is_ascii();
    let is_last = ["", "...", "…"].iter().any(|dots| dots.as_bytes() == ending);
    (is_surely_utf8 && is_last).then(|| String::from_utf8_lossy(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cut_is_repaired_and_no_other_encoding_is_taken_for_one() {
        assert_eq!(utf8_perhaps_cut(b"ok \xf0\x9f").unwrap(), "ok \u{fffd}");
        assert_eq!(utf8_perhaps_cut(b"\xe9\xa1\xb5\xe9...").unwrap(), "页\u{fffd}...");
        for other in [&b"caf\xe9"[..], b"\xd2\xb3\xc3\xe6", b"\xf0\x9f and more", b"\xff"] {
            assert_eq!(utf8_perhaps_cut(other), None, "{other:?}");
        }
    }
}
