//! Splits a stream of bytes into lines or messages, as they arrive. No I/O.

/// What ends a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// A carriage return before it stays in the message.
    LineFeed,
    /// A line feed, a carriage return, or both.
    AnyLineEnd,
    /// A line feed, unless the stream begins with a length, as in RFC 6587's octet counting.
    Syslog,
}

/// A message, or a piece of one that is too long.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub bytes: &'a [u8],
    /// More of the same message follows.
    pub is_cut: bool,
}

pub struct Splitter {
    framing: Framing,
    limit: usize,
    /// The start of the next message.
    unfinished: Vec<u8>,
    /// So many bytes of `unfinished` are known to hold no line end.
    searched: usize,
    /// The last line has ended with a carriage return, so a line feed that follows belongs to it.
    skips_line_feed: bool,
    /// `None` until the first message has shown whether the sender counts octets.
    counts_octets: Option<bool>,
    /// What is left of a message whose length is known.
    octets_left: Option<usize>,
    is_inside_a_message: bool,
}

/// The length before a message.
enum Count {
    Found { digits: usize, octets: usize },
    Incomplete,
    Absent,
}

impl Count {
    fn at_start_of(bytes: &[u8]) -> Self {
        let digits = bytes.iter().take(10).take_while(|byte| byte.is_ascii_digit()).count();
        match &bytes[digits..] {
            _ if digits == 0 || digits > 9 || bytes[0] == b'0' => Self::Absent,
            [] | [b' '] => Self::Incomplete,
            [b' ', b'<', ..] => {
                let octets = bytes[..digits].iter().fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0'));
                Self::Found { digits, octets }
            }
            _ => Self::Absent,
        }
    }
}

/// The longest start of `bytes`, up to `limit`, that does not end inside a character of UTF-8.
pub fn cut_point(bytes: &[u8], limit: usize) -> usize {
    let begins_a_character = |index: &usize| bytes.get(*index).is_none_or(|byte| byte & 0xc0 != 0x80);
    (limit.saturating_sub(3).max(1)..=limit).rev().find(begins_a_character).unwrap_or(limit)
}

impl Splitter {
    /// No piece is longer than `limit`.
    pub fn new(framing: Framing, limit: usize) -> Self {
        Self {
            framing,
            limit,
            unfinished: Vec::new(),
            searched: 0,
            skips_line_feed: false,
            counts_octets: (framing != Framing::Syslog).then_some(false),
            octets_left: None,
            is_inside_a_message: false,
        }
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Shows `visit` each piece that these bytes complete.
    pub fn feed(&mut self, bytes: &[u8], mut visit: impl FnMut(Piece)) {
        let mut all = std::mem::take(&mut self.unfinished);
        all.extend_from_slice(bytes);
        let mut rest = &all[..];
        while let Some(piece) = self.next(&mut rest) {
            self.is_inside_a_message = piece.is_cut;
            self.searched = 0;
            visit(piece);
        }
        // A silent connection then holds no more memory than its unfinished message needs.
        self.unfinished = if rest.len() == all.len() { all } else { rest.to_vec() };
    }

    /// Takes what is unfinished as a message.
    pub fn finish(&mut self, mut visit: impl FnMut(Piece)) {
        let rest = std::mem::take(&mut self.unfinished);
        self.searched = 0;
        self.octets_left = self.octets_left.map(|left| left - rest.len());
        if !rest.is_empty() {
            visit(Piece { bytes: &rest, is_cut: false });
        }
    }

    fn next<'a>(&mut self, rest: &mut &'a [u8]) -> Option<Piece<'a>> {
        if !rest.is_empty() && std::mem::take(&mut self.skips_line_feed) {
            *rest = rest.strip_prefix(b"\n").unwrap_or(rest);
        }
        let may_be_counted =
            self.counts_octets != Some(false) && self.octets_left.is_none() && !self.is_inside_a_message;
        if may_be_counted && !rest.is_empty() {
            match Count::at_start_of(rest) {
                Count::Incomplete => return None,
                Count::Absent => _ = self.counts_octets.get_or_insert(false),
                Count::Found { digits, octets } => {
                    self.counts_octets = Some(true);
                    self.octets_left = Some(octets);
                    *rest = &rest[digits + 1..];
                }
            }
        }
        match self.octets_left {
            Some(octets) => self.next_counted(rest, octets),
            None => self.next_line(rest),
        }
    }

    fn next_counted<'a>(&mut self, rest: &mut &'a [u8], octets: usize) -> Option<Piece<'a>> {
        if octets > self.limit {
            let piece = self.cut(rest)?;
            self.octets_left = Some(octets - piece.bytes.len());
            return Some(piece);
        }
        let message = rest.split_off(..octets)?;
        self.octets_left = None;
        Some(Piece { bytes: message.strip_suffix(b"\n").unwrap_or(message), is_cut: false })
    }

    fn next_line<'a>(&mut self, rest: &mut &'a [u8]) -> Option<Piece<'a>> {
        let unsearched = &rest[self.searched..rest.len().min(self.limit + 1)];
        let found = match self.framing {
            Framing::AnyLineEnd => memchr::memchr2(b'\n', b'\r', unsearched),
            Framing::LineFeed | Framing::Syslog => memchr::memchr(b'\n', unsearched),
        };
        let Some(end) = found.map(|index| self.searched + index) else {
            self.searched += unsearched.len();
            return self.cut(rest);
        };
        self.skips_line_feed = rest[end] == b'\r';
        let line = &rest[..end];
        *rest = &rest[end + 1..];
        Some(Piece { bytes: line, is_cut: false })
    }

    /// `None` unless there are more bytes than a piece may have.
    fn cut<'a>(&self, rest: &mut &'a [u8]) -> Option<Piece<'a>> {
        let len = (rest.len() > self.limit).then(|| cut_point(rest, self.limit))?;
        Some(Piece { bytes: rest.split_off(..len)?, is_cut: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{mutate, seeds};

    /// A piece that is cut ends with `+`.
    fn split(framing: Framing, limit: usize, input: &[u8], step: usize) -> Vec<String> {
        let mut pieces = Vec::new();
        let mut visit = |piece: Piece| {
            assert!(piece.bytes.len() <= limit);
            pieces.push(format!("{}{}", String::from_utf8_lossy(piece.bytes), if piece.is_cut { "+" } else { "" }));
        };
        let mut splitter = Splitter::new(framing, limit);
        input.chunks(step).for_each(|chunk| splitter.feed(chunk, &mut visit));
        splitter.finish(&mut visit);
        pieces
    }

    #[test]
    fn each_framing_ends_messages_in_its_own_way() {
        assert_eq!(split(Framing::LineFeed, 10, b"a\r\n\nb", 1), ["a\r", "", "b"]);
        assert_eq!(split(Framing::AnyLineEnd, 10, b"a\r\n\nb\rc\n", 1), ["a", "", "b", "c"]);
        assert_eq!(split(Framing::Syslog, 10, b"6 <1>a\nb5 <1>c\n\n<1>d\n", 1), ["<1>a\nb", "<1>c", "", "<1>d"]);
        assert_eq!(split(Framing::Syslog, 10, b"<1>a\n4 <1>b\n", 3), ["<1>a", "4 <1>b"]);
        assert_eq!(split(Framing::Syslog, 10, b"12 <1>3456789ab4 <1>c", 2), ["<1>3456789+", "ab", "<1>c"]);
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        assert_eq!(
            split(Framing::LineFeed, 10, "0123456789\n012345678é1\n".as_bytes(), 4),
            ["0123456789", "012345678+", "é1"]
        );
    }

    #[test]
    fn the_pieces_do_not_depend_on_how_the_bytes_arrive() {
        let sample = "9 <1>a\nb é\n23 <13>1 - - 0123456789abc5 <1>c\r\n\r12 x\n0123456789012345678901234\n".as_bytes();
        for mut random in seeds(3000) {
            let input = mutate(&mut random, sample);
            let framing = random.choice([Framing::LineFeed, Framing::AnyLineEnd, Framing::Syslog]).unwrap();
            let limit = random.usize(10..30);
            let whole = split(framing, limit, &input, input.len().max(1));
            assert_eq!(split(framing, limit, &input, random.usize(1..8)), whole);
        }
    }
}
