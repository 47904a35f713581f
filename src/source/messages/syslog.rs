//! Reads syslog messages of RFC 3164 and RFC 5424 into Flume's headers and body. No I/O.
//!
//! Flume has two parsers, which differ in what they accept and in the names of two headers. Each is a [`Dialect`] here.

use std::borrow::Cow;
use std::collections::BTreeMap;

use chrono::{Datelike, NaiveDate};

use crate::base::event::charset::Charset;
use crate::base::event::text_of;
use crate::java::regex::{JavaRegex, Replacement};
use crate::java::time::{Spelling, Zone};
use crate::source::splitting::Piece;

pub type Headers<'a> = Vec<(&'a [u8], Cow<'a, [u8]>)>;

const STATUS: &[u8] = b"flume.syslog.status";
const MONTHS: [&[u8; 3]; 12] =
    [b"Jan", b"Feb", b"Mar", b"Apr", b"May", b"Jun", b"Jul", b"Aug", b"Sep", b"Oct", b"Nov", b"Dec"];
/// A time without a year lies at most this far in the future, and otherwise in the past.
const MONTH_MS: i64 = 31 * 86_400_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Syslog {
    pub dialect: Dialect,
    pub kept: KeptFields,
    /// The zone of a time that names none.
    pub zone: Zone,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Dialect {
    /// That of `syslogtcp` and `syslogudp`.
    Single {
        custom: Option<CustomFormat>,
    },
    Multiport {
        charset: Charset,
        port_charsets: BTreeMap<u16, Charset>,
    },
}

/// The fields that stay in the body.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KeptFields {
    /// The body is the whole message, as it has come.
    pub all: bool,
    pub priority: bool,
    pub version: bool,
    pub timestamp: bool,
    pub hostname: bool,
}

/// The keys `format.*`.
#[derive(Clone, Debug, PartialEq)]
pub struct CustomFormat {
    /// Its groups are priority, version, time, host and body.
    pub regex: JavaRegex,
    pub rewrite_time: Option<Rewrite>,
    pub time: Option<Spelling>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rewrite {
    pub search: JavaRegex,
    pub replacement: Replacement,
}

/// The parts of a message. A part that the message lacks is empty.
#[derive(Default)]
struct Fields<'a> {
    priority: &'a [u8],
    version: &'a [u8],
    time: &'a [u8],
    time_ms: Option<i64>,
    host: &'a [u8],
    text: &'a [u8],
}

struct Priority<'a> {
    digits: &'a [u8],
    value: u32,
    /// What follows it in the message.
    rest: &'a [u8],
}

impl Syslog {
    /// Adds the message's headers, and returns its body.
    pub(super) fn read<'a>(
        &self,
        piece: Piece<'a>,
        port: u16,
        now_ms: i64,
        headers: &mut Headers<'a>,
    ) -> Cow<'a, [u8]> {
        let message = piece.bytes;
        let body = match &self.dialect {
            Dialect::Single { custom } => self.read_single(message, custom.as_ref(), now_ms, headers),
            Dialect::Multiport { charset, port_charsets } => {
                self.read_multiport(message, *port_charsets.get(&port).unwrap_or(charset), now_ms, headers)
            }
        };
        match body {
            None => headers.push((STATUS, b"Invalid".into())),
            Some(_) if piece.is_cut => headers.push((STATUS, b"Incomplete".into())),
            Some(_) => {}
        }
        body.unwrap_or(message.into())
    }

    /// `None` if the message is invalid.
    fn read_single<'a>(
        &self,
        message: &'a [u8],
        custom: Option<&CustomFormat>,
        now_ms: i64,
        headers: &mut Headers<'a>,
    ) -> Option<Cow<'a, [u8]>> {
        let priority = Priority::at_start_of(message, 3);
        add_facility_and_severity(priority.as_ref().map_or(0, |priority| priority.value), headers);
        let priority = priority?;
        let text = custom.map(|_| text_of(message)).unwrap_or_default();
        let fields = custom.and_then(|custom| custom.fields(&text, self.zone, now_ms));
        let Some(fields) = fields.or_else(|| self.standard_fields(&priority, now_ms)) else {
            return Some(message.into());
        };
        fields.add_to(headers, b"priority", b"version");
        let body = self.kept.body(&fields);
        Some(if self.kept.all || body.is_empty() { message.into() } else { body.into() })
    }

    /// A digit after the priority is the version, unless it begins the year.
    fn standard_fields<'a>(&self, priority: &Priority<'a>, now_ms: i64) -> Option<Fields<'a>> {
        let read = |version: &'a [u8], rest: &'a [u8]| {
            let rest = after_blank(rest).unwrap_or(rest);
            let (time, rest) = rest.split_at(time_len(rest)?);
            let rest = after_blank(rest)?;
            let is_of_host = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_.@-".contains(byte);
            let (host, rest) = rest.split_at(rest.iter().take_while(is_of_host).count());
            let host = match host {
                [b'-'] if !time[0].is_ascii_uppercase() => &[][..],
                [] | [b'.' | b'@' | b'-', ..] => return None,
                host => host,
            };
            let text = after_blank(rest)?;
            Some(Fields { priority: priority.digits, version, time, time_ms: self.time_ms(time, now_ms), host, text })
        };
        let with_version = priority.rest.split_at_checked(1).filter(|(version, _)| version[0].is_ascii_digit());
        with_version.and_then(|(version, rest)| read(version, rest)).or_else(|| read(&[], priority.rest))
    }

    /// `None` if the message is invalid.
    fn read_multiport<'a>(
        &self,
        message: &'a [u8],
        charset: Charset,
        now_ms: i64,
        headers: &mut Headers<'a>,
    ) -> Option<Cow<'a, [u8]>> {
        str::from_utf8(&charset.to_utf8(message)?).ok()?;
        let priority = Priority::at_start_of(message, 5)?;
        let (version, rest) = priority.rest.strip_prefix(b"1 ").map_or((&[][..], priority.rest), |rest| (b"1", rest));
        let time_len = if rest.first()?.is_ascii_uppercase() { 15 } else { memchr::memchr(b' ', rest)? };
        let (time, rest) = rest.split_at_checked(time_len)?;
        let time_ms = match time {
            b"-" => Some(now_ms),
            [b'A'..=b'Z', ..] => self.time_ms(time, now_ms),
            _ => Some(self.time_ms(time, now_ms)?),
        };
        let rest = rest.get(1..)?;
        let (host, text) = rest.split_at(memchr::memchr(b' ', rest)?);
        let fields = Fields { priority: priority.digits, version, time, time_ms, host, text: &text[1..] };

        add_facility_and_severity(priority.value, headers);
        let host = charset.to_utf8(host)?;
        Fields { host: &host, ..fields }.add_to(headers, b"Priority", b"Version");
        Some(if self.kept.all || fields.text.is_empty() { message.into() } else { self.kept.body(&fields).into() })
    }

    fn time_ms(&self, time: &[u8], now_ms: i64) -> Option<i64> {
        if time.first()?.is_ascii_uppercase() {
            return self.time_without_year(time, now_ms);
        }
        let text = str::from_utf8(time).ok().filter(|text| text.contains('T'))?;
        Some(Spelling::Iso.read(text, self.zone, now_ms).ok()?.ms())
    }

    /// Reads a time such as `Mar  5 07:08:09`.
    fn time_without_year(&self, time: &[u8], now_ms: i64) -> Option<i64> {
        let month = MONTHS.iter().position(|name| time.starts_with(*name))? as u32 + 1;
        let mut numbers =
            str::from_utf8(&time[3..]).ok()?.trim_start().split([' ', '\t', ':']).map(|text| text.parse().ok());
        let [day, hour, minute, second] = std::array::from_fn(|_| numbers.next().flatten());
        let in_year = |year: i32| {
            let instants =
                self.zone.instants(NaiveDate::from_ymd_opt(year, month, day?)?.and_hms_opt(hour?, minute?, second?)?);
            // One hour comes twice when daylight saving ends.
            [instants.first, instants.last].into_iter().min_by_key(|ms| ms.abs_diff(now_ms))
        };
        let last_year = self.zone.at(now_ms + MONTH_MS)?.year();
        [last_year, last_year - 1].into_iter().filter_map(in_year).find(|ms| *ms <= now_ms + MONTH_MS)
    }
}

impl<'a> Priority<'a> {
    fn at_start_of(message: &'a [u8], most_digits: usize) -> Option<Self> {
        let rest = message.strip_prefix(b"<")?;
        let (digits, rest) =
            rest.split_at(rest.iter().take(most_digits).take_while(|byte| byte.is_ascii_digit()).count());
        Some(Self { digits, value: str::from_utf8(digits).ok()?.parse().ok()?, rest: rest.strip_prefix(b">")? })
    }
}

fn add_facility_and_severity(priority: u32, headers: &mut Headers) {
    headers.push((b"Facility", (priority / 8).to_string().into_bytes().into()));
    headers.push((b"Severity", (priority % 8).to_string().into_bytes().into()));
}

fn after_blank(bytes: &[u8]) -> Option<&[u8]> {
    bytes.split_first().filter(|(first, _)| first.is_ascii_whitespace()).map(|(_, rest)| rest)
}

/// Returns what follows the shape, in which `9` is any digit, `A` any capital and `a` any small letter.
fn after_shape<'a>(bytes: &'a [u8], shape: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = bytes.split_at_checked(shape.len())?;
    let fits = |(byte, wanted): (&u8, &u8)| match wanted {
        b'9' => byte.is_ascii_digit(),
        b'A' => byte.is_ascii_uppercase(),
        b'a' => byte.is_ascii_lowercase(),
        _ => byte == wanted,
    };
    start.iter().zip(shape).all(fits).then_some(rest)
}

/// The length of the time that the bytes begin with. A dash stands for a missing time.
fn time_len(bytes: &[u8]) -> Option<usize> {
    let after_any = |bytes, shapes: &[&[u8]]| shapes.iter().find_map(|shape| after_shape(bytes, shape));
    let rest = if let Some(mut rest) = after_shape(bytes, b"9999-99-99T99:99:99") {
        if let Some(fraction) = after_shape(rest, b".9") {
            rest = &fraction[fraction.iter().take(8).take_while(|byte| byte.is_ascii_digit()).count()..];
        }
        after_any(rest, &[b"Z", b"+99:99", b"-99:99"]).unwrap_or(rest)
    } else {
        after_any(bytes, &[b"-", b"Aaa 99 99:99:99", b"Aaa  9 99:99:99", b"Aaa 9 99:99:99", b"Aaa  99 99:99:99"])?
    };
    Some(bytes.len() - rest.len())
}

impl CustomFormat {
    fn fields<'a>(&self, message: &'a str, zone: Zone, now_ms: i64) -> Option<Fields<'a>> {
        let groups = self.regex.groups(message).ok().filter(|groups| !groups.is_empty())?;
        let [priority, version, time, host, text] =
            std::array::from_fn(|index| groups.get(index + 1).copied().flatten());
        let time_ms = time.and_then(|time| {
            let rewritten = match &self.rewrite_time {
                Some(Rewrite { search, replacement }) => search.replace_all(time, replacement, 1024).ok()?,
                None => time.to_owned(),
            };
            Some(self.time.as_ref()?.read(&rewritten, zone, now_ms).ok()?.ms())
        });
        let bytes = |group: Option<&'a str>| group.unwrap_or_default().as_bytes();
        Some(Fields {
            priority: bytes(priority),
            version: bytes(version),
            time: bytes(time),
            time_ms,
            host: bytes(host),
            text: bytes(text),
        })
    }
}

impl Fields<'_> {
    fn add_to(&self, headers: &mut Headers, priority_name: &'static [u8], version_name: &'static [u8]) {
        let timestamp = self.time_ms.map(|ms| ms.to_string()).unwrap_or_default();
        let all: [(&[u8], &[u8]); 4] = [
            (priority_name, self.priority),
            (version_name, self.version),
            (b"timestamp", timestamp.as_bytes()),
            (b"host", self.host),
        ];
        headers.extend(
            all.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name, value.to_vec().into())),
        );
    }
}

impl KeptFields {
    fn body(self, fields: &Fields) -> Vec<u8> {
        let mut body = Vec::new();
        if self.priority {
            body.extend([b"<", fields.priority, b">"].concat());
        }
        let keeps_version = self.version && !fields.version.is_empty();
        for (is_kept, field) in
            [(keeps_version, fields.version), (self.timestamp, fields.time), (self.hostname, fields.host)]
        {
            if is_kept {
                body.extend_from_slice(if field.is_empty() { b"-" } else { field });
                body.push(b' ');
            }
        }
        body.extend_from_slice(fields.text);
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ms, mutate, seeds};

    fn dialects() -> [Dialect; 2] {
        [
            Dialect::Single { custom: None },
            Dialect::Multiport { charset: Charset::UTF_8, port_charsets: BTreeMap::new() },
        ]
    }

    fn read(dialect: Dialect, message: &[u8]) -> (BTreeMap<String, String>, Vec<u8>) {
        let syslog = Syslog { dialect, kept: KeptFields::default(), zone: Zone::parse("Europe/Berlin").unwrap() };
        let mut headers = Headers::new();
        let body = syslog.read(Piece { bytes: message, is_cut: false }, 514, ms("2024-01-05T00:00:00Z"), &mut headers);
        (headers.iter().map(|(name, value)| (text_of(name).into(), text_of(value).into())).collect(), body.into())
    }

    #[test]
    fn times_keep_their_zone_and_get_the_nearest_year() {
        for (time, meant) in [
            ("1 2024-03-05T07:08:09.5-03:00", "2024-03-05T10:08:09.500Z"),
            ("2024-03-05T07:08:09.123456Z", "2024-03-05T07:08:09.123Z"),
            ("Jan  5 07:08:09", "2024-01-05T06:08:09Z"),
            ("Dec 31 23:00:00", "2023-12-31T22:00:00Z"),
            ("Jul 01 12:00:00", "2023-07-01T10:00:00Z"),
        ] {
            for dialect in dialects() {
                let (headers, body) = read(dialect, format!("<34>{time} web-1 su: é\r").as_bytes());
                assert_eq!(headers["timestamp"], ms(meant).to_string(), "{time}");
                assert_eq!([&headers["host"], &headers["Facility"], &headers["Severity"]], ["web-1", "4", "2"]);
                assert_eq!(body, "su: é\r".as_bytes());
            }
        }
    }

    #[test]
    fn a_date_that_does_not_exist_gives_no_timestamp() {
        for dialect in dialects() {
            assert!(!read(dialect, b"<34>Feb 30 07:08:09 web su").0.contains_key("timestamp"));
        }
    }

    #[test]
    fn the_body_of_any_message_is_its_end() {
        let samples = [
            &b"<165>1 2003-10-11T22:14:15.003+02:00 host app - ID47 [x y=\"z\"] hi"[..],
            b"<34>Oct  1 22:14:15 h su: x",
        ];
        for mut random in seeds(5000) {
            let sample = samples[random.usize(..2)];
            let message = mutate(&mut random, sample);
            for dialect in dialects() {
                assert!(message.ends_with(&read(dialect, &message).1));
            }
        }
    }
}
