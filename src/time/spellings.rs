//! The ways in which programs spell a time when nobody has given them a pattern.

use std::sync::LazyLock;

use chrono::{DateTime, Datelike};

use super::{Pattern, Zone};

/// Each may be followed by a zone, and its seconds by a fraction.
const ISO_8601: [&str; 5] =
    ["yyyy-MM-dd'T'HH:mm:ss", "yyyy-MM-dd HH:mm:ss", "yyyyMMdd'T'HHmmss", "yyyy-MM-dd'T'HH:mm", "yyyy-MM-dd HH:mm"];
/// `05/03/2024 15:08:09` is not among them, since it is in March for some and in May for others.
const LOGGERS: [&str; 11] = [
    // Go's log, and nginx's error log.
    "yyyy/MM/dd HH:mm:ss",
    // Java's Date, Go's UnixDate, and Python's ctime.
    "EEE MMM d HH:mm:ss z yyyy",
    "EEE MMM d HH:mm:ss yyyy",
    // Java's own logging and Gson, before and since Java 9.
    "MMM d, yyyy h:mm:ss a",
    "MMM d, yyyy, h:mm:ss a",
    // Log4j's DATE, and Tomcat.
    "d MMM yyyy HH:mm:ss",
    "d-MMM-yyyy HH:mm:ss",
    // .NET in the United States.
    "M/d/yyyy h:mm:ss a",
    // HTTP and mail, JavaScript, and access logs.
    "EEE, d MMM yyyy HH:mm:ss",
    "EEE MMM d yyyy HH:mm:ss",
    "d/MMM/yyyy:HH:mm:ss",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Spelling {
    /// ISO 8601, a logger's default, or a number whose size tells its unit.
    Auto,
    Seconds,
    Millis,
    Micros,
    Nanos,
    Iso,
    Pattern(Pattern),
}

impl Spelling {
    /// `zone` is for a text that names none. A pattern without a year takes the one nearest to `now_ms`.
    pub fn read(&self, text: &str, zone: Zone, now_ms: i64) -> Option<i64> {
        match self {
            Self::Seconds => to_millis(nanos(text, 1_000_000_000)?),
            Self::Millis => to_millis(nanos(text, 1_000_000)?),
            Self::Micros => to_millis(nanos(text, 1000)?),
            Self::Nanos => to_millis(nanos(text, 1)?),
            Self::Iso => to_millis(iso(text, zone)?),
            Self::Auto => to_millis(auto(text, zone)?),
            Self::Pattern(pattern) => read_pattern(pattern, text, zone, now_ms),
        }
    }
}

/// [`Spelling::Auto`], in microseconds.
pub fn read_micros(text: &str, zone: Zone) -> Option<i64> {
    auto(text, zone)?.div_euclid(1000).try_into().ok()
}

/// This and the spellings that it tries give nanoseconds.
fn auto(text: &str, zone: Zone) -> Option<i128> {
    static OTHERS: LazyLock<Vec<Pattern>> = LazyLock::new(|| patterns(&LOGGERS));
    by_size(text)
        .or_else(|| iso(text, zone))
        .or_else(|| dot_net_date(text))
        .or_else(|| read_loosely(&OTHERS, text, zone))
}

fn iso(text: &str, zone: Zone) -> Option<i128> {
    static ISO: LazyLock<Vec<Pattern>> = LazyLock::new(|| patterns(&ISO_8601));
    match DateTime::parse_from_rfc3339(text) {
        Ok(time) => Some(i128::from(time.timestamp_micros()) * 1000),
        Err(_) => read_loosely(&ISO, text, zone),
    }
}

fn patterns(texts: &[&str]) -> Vec<Pattern> {
    texts.iter().map(|text| Pattern::parse(text).expect("a valid pattern")).collect()
}

/// Each bound is in the year 5138 for the larger unit, and in 1973 for the smaller.
fn by_size(text: &str) -> Option<i128> {
    let unit = match nanos(text, 1)?.unsigned_abs() {
        ..100_000_000_000 => 1_000_000_000,
        100_000_000_000..100_000_000_000_000 => 1_000_000,
        100_000_000_000_000..100_000_000_000_000_000 => 1000,
        _ => 1,
    };
    nanos(text, unit)
}

/// A number of units, each of so many nanoseconds.
fn nanos(text: &str, unit: i64) -> Option<i128> {
    match text.parse::<i64>() {
        Ok(whole) => Some(i128::from(whole) * i128::from(unit)),
        // A float is exact to a fraction of a microsecond here, and the nudge keeps 1.001 s from becoming 1000.999 ms.
        Err(_) => text
            .parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())
            .map(|number| (number * unit as f64 + 500.0) as i128),
    }
}

fn to_millis(nanos: i128) -> Option<i64> {
    nanos.div_euclid(1_000_000).try_into().ok()
}

/// `/Date(1709622489123+0800)/`. The number is in UTC, whatever the offset says.
fn dot_net_date(text: &str) -> Option<i128> {
    let inner = text.trim_matches(['/', '\\']).strip_prefix("Date(")?.strip_suffix(')')?;
    nanos(&inner[..inner.rfind(['+', '-']).filter(|sign| *sign > 0).unwrap_or(inner.len())], 1_000_000)
}

fn read_loosely(patterns: &[Pattern], text: &str, zone: Zone) -> Option<i128> {
    // Access logs put the time in brackets.
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    patterns.iter().find_map(|pattern| {
        let mut scanned = pattern.scan(text, true)?;
        // Go gives both an offset and an abbreviation.
        for _ in 0..2 {
            scanned.rest = scanned.rest.trim_start();
            if !is_remark(scanned.rest)
                && !scanned.rest.starts_with(|first: char| first == ':' || first.is_ascii_digit())
            {
                scanned.take_zone()?;
            }
        }
        scanned.rest = scanned.rest.trim_start();
        if let Some(name) = scanned.rest.strip_prefix(['[', '(']).filter(|_| !scanned.has_zone()) {
            scanned.rest = name;
            scanned.take_zone()?;
            scanned.rest = scanned.rest.strip_prefix([']', ')'])?;
        }
        let ms = is_remark(scanned.rest).then(|| scanned.instant(zone))??;
        Some(i128::from(ms) * 1_000_000 + i128::from(scanned.nanos_past_the_millisecond()))
    })
}

/// What follows the zone and adds nothing: Java's `[Asia/Shanghai]`, JavaScript's `(CST)`, Go's monotonic clock.
fn is_remark(rest: &str) -> bool {
    rest.is_empty() || rest.starts_with(['[', '(']) && rest.ends_with([']', ')']) || rest.starts_with("m=")
}

fn read_pattern(pattern: &Pattern, text: &str, zone: Zone, now_ms: i64) -> Option<i64> {
    // Syslog pads the day with a blank.
    let ms = pattern.read_locally(text, zone).or_else(|| pattern.read_locally(&text.replace("  ", " "), zone))?;
    if pattern.has_year() {
        return Some(ms);
    }
    let (local, year) = (zone.at(ms)?.naive_local(), zone.at(now_ms)?.year());
    let candidates = (year - 1..=year + 1).filter_map(|year| Some(zone.instants(local.with_year(year)?).first));
    candidates.min_by_key(|ms| ms.abs_diff(now_ms))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: i64 = 1_709_622_489_000;

    fn read(spelling: &Spelling, text: &str) -> Option<i64> {
        spelling.read(text, Zone::parse("Asia/Shanghai").unwrap(), AT)
    }

    #[test]
    fn auto_reads_what_loggers_write() {
        let whole_seconds = [
            "1709622489",
            "2024-03-05T07:08:09Z",
            "2024-03-05 07:08:09Z",
            "2024-03-05 07:08:09 UTC",
            "2024-03-05 07:08:09 (UTC)",
            "2024-03-05T09:08:09 UTC+2",
            "2024-03-05 04:08:09 -0300 -03",
            "2024/03/05 15:08:09",
            "2024/3/5 15:08:09",
            "Tue Mar 05 15:08:09 CST 2024",
            "Tue Mar 05 08:08:09 GMT+01:00 2024",
            "Tue Mar  5 15:08:09 2024",
            "Mar 5, 2024 3:08:09 PM",
            "Mar 5, 2024, 3:08:09\u{202f}PM",
            "3/5/2024 3:08:09 PM",
            "3/5/2024 2:08:09 AM -05:00",
            "Tue, 05 Mar 2024 07:08:09 GMT",
            "Tue Mar 05 2024 08:08:09 GMT+0100 (Central European Standard Time)",
            "[05/Mar/2024:02:08:09 -0500]",
        ];
        let with_fraction = [
            "1709622489123",
            "1709622489.123",
            "1.709622489123E9",
            "1709622489123999",
            "1709622489123999999",
            "2024-03-05 15:08:09,123",
            "2024-03-05 16:08:09.123456+09:00",
            "2024-03-05T08:08:09.123+01:00[Europe/Berlin]",
            "2024-03-05T07:08:09.123Z[UTC]",
            "2024-03-05 07:08:09.123456789 +0000 UTC",
            "2024-03-05 01:08:09.123456789 -0600 CST m=+0.000012345",
            "2024-03-05T15:08:09.1234567",
            "2024-03-05 08:08:09.123 +01:00",
            "05 Mar 2024 15:08:09,123",
            "05-Mar-2024 15:08:09.123",
            "/Date(1709622489123)/",
            "\\/Date(1709622489123+0800)\\/",
        ];
        whole_seconds.iter().for_each(|text| assert_eq!(read(&Spelling::Auto, text), Some(AT), "{text}"));
        with_fraction.iter().for_each(|text| assert_eq!(read(&Spelling::Auto, text), Some(AT + 123), "{text}"));
        for text in [
            "yesterday",
            "05/03/2024 15:08:09",
            "24-03-05 15:08:09",
            "2024-03-05 15:08:09 BST",
            "2024-03-05 15:08:61",
            "2024-03-05 03:08:09 PM",
            "",
        ] {
            assert_eq!(read(&Spelling::Auto, text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_in_each_named_spelling() {
        let pattern = |text| Spelling::Pattern(Pattern::parse(text).unwrap());
        for (spelling, text, ms) in [
            (Spelling::Seconds, "1709622489.001", Some(AT + 1)),
            (Spelling::Seconds, "NaN", None),
            (Spelling::Millis, "5", Some(5)),
            (Spelling::Micros, "5000", Some(5)),
            (Spelling::Nanos, "1709622489123456789", Some(AT + 123)),
            (Spelling::Iso, "2024-03-05 15:08:09,123", Some(AT + 123)),
            (Spelling::Iso, "2024-03-05T08:08:09+0100", Some(AT)),
            (Spelling::Iso, "20240305T070809Z", Some(AT)),
            (Spelling::Iso, "2024-03-05T15:08", Some(AT - 9000)),
            (pattern("dd/MMM/yyyy:HH:mm:ss Z"), "05/Mar/2024:02:08:09 -0500", Some(AT)),
            (pattern("MMM d HH:mm:ss"), "Mar  5 15:08:09", Some(AT)),
        ] {
            assert_eq!(read(&spelling, text), ms, "{text}");
        }
    }
}
