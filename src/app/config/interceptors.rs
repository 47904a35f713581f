//! Interceptors.

use std::io::Read;

use super::finding::{Finding, Severity};
use super::input::Context;
use super::section::{POSITIVE, Section, is};
use super::way_out;
use crate::base::event::FieldPath;
use crate::base::event::charset::Charset;
use crate::base::event::delimited::Dialect;
use crate::base::host;
use crate::base::limits::MIB;
use crate::intake::batcher::event_time::{EventTime, Field, OnFailure};
use crate::intake::batcher::interceptor::{Extraction, FieldCopy, Interceptor, OnInvalid, Value};
use crate::intake::script::Script;
use crate::java::regex::JavaRegex;
use crate::java::time::{Pattern, Spelling, Zone};

const REGEX_REMEDY: &str = "Use Java's syntax, and write `\\\\` for each backslash";
const PATTERN_REMEDY: &str = "Write a pattern such as yyyy-MM-dd'T'HH:mm:ss, with other letters in single quotes";

/// Reads a source's interceptors, and returns each with its name.
pub fn read(source: &Section, context: &Context) -> Vec<(String, Interceptor)> {
    let names = source.get("interceptors").unwrap_or_default().split_whitespace();
    let named = |name: &str| Some((name.to_owned(), read_one(&source.child("interceptors").child(name), context)?));
    names.filter_map(named).collect()
}

fn read_one(section: &Section, context: &Context) -> Option<Interceptor> {
    let kind = section.required("type", "timestamp")?;
    let named = |alias, class: &str| is(kind, alias, &format!("interceptor.{class}Interceptor$Builder"));
    let text = |key, default: &str| section.get(key).unwrap_or(default).to_owned();
    let set = |key, header, preserve, value| Interceptor::Set {
        header: text(key, header),
        value,
        preserve: section.flag("preserveExisting", preserve),
    };
    Some(if named("timestamp", "Timestamp") {
        set("headerName", "timestamp", false, Value::Now)
    } else if named("static", "Static") {
        set("key", "key", true, Value::Text(text("value", "value")))
    } else if is(kind, "uuid", "sink.solr.morphline.UUIDInterceptor$Builder") {
        set("headerName", "id", true, Value::Uuid { prefix: text("prefix", "") })
    } else if named("host", "Host") {
        let host =
            if section.flag("useIP", true) { host::ADDRESS.map(host::java_text) } else { host::CANONICAL_NAME.clone() };
        let interceptor = set("hostHeader", "host", false, Value::Text(host.clone().unwrap_or_default()));
        if host.is_none() {
            section.warn(
                "type",
                format!("this host's name, {}, does not resolve, so no header is set", *host::NAME),
                "Add it to /etc/hosts",
            );
        }
        host.map(|_| interceptor)?
    } else if named("remove_header", "RemoveHeader") {
        remove_header(section)?
    } else if named("regex_filter", "RegexFiltering") {
        let exclude = section.flag("excludeEvents", false);
        Interceptor::Filter { regex: regex(section, "regex", &text("regex", ".*"))?, exclude }
    } else if named("regex_extractor", "RegexExtractor") {
        extractor(section, context.zone.zone)?
    } else if named("search_replace", "SearchAndReplace") {
        let with = text("replaceString", "");
        let charset = section.parsed("charset", Charset::named(&text("charset", "UTF-8")), "Name one of those");
        let regex = capturing(section, "searchPattern", section.required("searchPattern", "^prefix")?)?;
        Interceptor::Replace {
            with: section.parsed("replaceString", regex.replacement(&with), "Refer to groups as $1 or ${name}")?,
            regex,
            charset: charset?,
        }
    } else if kind.eq_ignore_ascii_case("event_time") {
        Interceptor::EventTime(event_time(section, context.zone.zone)?)
    } else if kind.eq_ignore_ascii_case("json") {
        json(section)?
    } else if kind.eq_ignore_ascii_case("script") {
        Interceptor::Script(script(section, context)?)
    } else {
        way_out::interceptor(section, kind);
        return None;
    })
}

fn json(section: &Section) -> Option<Interceptor> {
    let copy = |text: &str| {
        let (header, path) = text.split_once('=').map_or((text, text), |(header, path)| (header.trim(), path.trim()));
        let is_sound = [header, path].iter().all(|word| !word.is_empty() && !word.contains('='));
        is_sound
            .then(|| FieldCopy { header: header.to_owned(), path: path.to_owned() })
            .ok_or(format!("`{text}` is no HEADER=FIELD"))
    };
    let copies = section.get("headers").unwrap_or_default().split(',').map(str::trim).filter(|text| !text.is_empty());
    let choices = [("reject", OnInvalid::Reject), ("drop", OnInvalid::Drop), ("keep", OnInvalid::Keep)];
    Some(Interceptor::Json {
        charset: named_charset(section, "charset"),
        on_invalid: section.choice("onInvalid", &choices).unwrap_or(OnInvalid::Reject),
        headers: section.parsed(
            "headers",
            copies.map(copy).collect(),
            "Write a list such as table=meta.kind, user=uid",
        )?,
    })
}

fn script(section: &Section, context: &Context) -> Option<Script> {
    let name = section.required("file", "clean.rhai")?;
    let path = context.working_dir.join(name);
    let mut bytes = Vec::new();
    let read = std::fs::File::open(&path).and_then(|file| file.take(MIB as u64 + 1).read_to_end(&mut bytes));
    let text = read.map_err(|error| error.to_string()).and_then(|len| match encoding_rs::UTF_8.decode(&bytes) {
        _ if len > MIB => Err("it is larger than 1 MiB".to_owned()),
        (_, _, true) => Err("it is not UTF-8".to_owned()),
        (text, ..) => Ok(text.replace("\r\n", "\n")),
    });
    let text = text.map_err(|why| format!("cannot read {}: {why}", path.display()));
    let text = section.parsed("file", text, "Correct the file or its path, which counts from the working directory")?;
    let compiled = Script::compile(name, &text, context.zone.zone).map_err(|error| Finding {
        severity: Severity::Error,
        file: name.to_owned(),
        line: error.line,
        text: error.line.and_then(|line| text.lines().nth(line - 1)).map(|line| line.chars().take(200).collect()),
        message: error.to_string(),
        remedy: "Correct the script. docs/reference/interceptors.md says what it can use".to_owned(),
    });
    compiled.map_err(|finding| section.add(finding)).ok()
}

fn regex(section: &Section, key: &str, pattern: &str) -> Option<JavaRegex> {
    section.parsed(key, JavaRegex::new(pattern), REGEX_REMEDY)
}

/// For a pattern of which it matters not only whether it matches, but also what.
fn capturing(section: &Section, key: &str, pattern: &str) -> Option<JavaRegex> {
    let regex = regex(section, key, pattern)?;
    if regex.captures_may_differ() {
        let message = "it repeats a group that can match nothing, has one in a negative look-around, or has \\G, so what it captures may differ from Flume's";
        section.warn(
            key,
            message,
            "Let the group match at least one character, as in (a+)* for (a*)*; in a look-around, write (?:...)",
        );
    }
    Some(regex)
}

fn date_pattern(section: &Section, key: &str, text: &str, remedy: &str) -> Option<Pattern> {
    let pattern = section.parsed(key, Pattern::parse(text), remedy)?;
    if let Some(slip) = pattern.slip() {
        section.warn(key, format!("`{text}` is almost surely not meant: {slip}"), PATTERN_REMEDY);
    }
    Some(pattern)
}

fn remove_header(section: &Section) -> Option<Interceptor> {
    let name = section.get("withName");
    let list = section.get("fromList").unwrap_or_default();
    let matching =
        section.get("matching").and_then(|pattern| regex(section, "matching", &format!(r"\A(?:{pattern})\z")));
    let separator = regex(section, "fromListSeparator", section.get("fromListSeparator").unwrap_or(r"\s*,\s*"))?;
    let lines = separator.replace_all(list, &separator.replacement("\n").ok()?, usize::MAX);
    let names =
        section.parsed("fromListSeparator", lines, REGEX_REMEDY)?.lines().chain(name).map(str::to_owned).collect();
    Some(Interceptor::Remove { names, matching })
}

fn extractor(section: &Section, zone: Zone) -> Option<Interceptor> {
    let header = |name| {
        let serializer = section.child("serializers").child(name);
        let header = serializer.required("name", "timestamp");
        let kind = serializer.get("type").unwrap_or("DEFAULT");
        let date = if kind == "org.apache.flume.interceptor.RegexExtractorInterceptorMillisSerializer" {
            Some(date_pattern(
                &serializer,
                "pattern",
                serializer.required("pattern", "yyyy-MM-dd HH:mm:ss")?,
                PATTERN_REMEDY,
            )?)
        } else if is(kind, "default", "interceptor.RegexExtractorInterceptorPassThroughSerializer") {
            None
        } else {
            serializer.accept_all();
            let remedy = "Write DEFAULT, or org.apache.flume.interceptor.RegexExtractorInterceptorMillisSerializer. The event_time interceptor reads more kinds of time";
            serializer.error("type", format!("`{kind}` is no built-in serializer, and Millpond runs no Java"), remedy);
            return None;
        };
        Some(Extraction { header: header?.to_owned(), date, zone })
    };
    let headers: Vec<_> =
        section.required("serializers", "s1").unwrap_or_default().split_whitespace().filter_map(header).collect();
    let regex = capturing(section, "regex", section.required("regex", r"^(\\w+)")?)?;
    if regex.group_count() < headers.len() {
        section.warn(
            "regex",
            format!("the pattern has {} groups for {} serializers", regex.group_count(), headers.len()),
            "Put each part to extract in parentheses",
        );
    }
    Some(Interceptor::Extract { regex, headers })
}

pub fn dialect(section: &Section, quote_key: &str, delimiter: String) -> Option<Dialect> {
    section.parsed(quote_key, Dialect::new(delimiter, section.get(quote_key)), "Write \" or none")
}

pub fn spelling(section: &Section, key: &str) -> Option<Spelling> {
    let text = section.get(key).unwrap_or("auto");
    let remedy = format!("{PATTERN_REMEDY}; or auto, days, seconds, millis, micros, nanos or iso8601");
    Spelling::named(text).or_else(|| date_pattern(section, key, text, &remedy).map(Spelling::Pattern))
}

/// Like Flume, the parser trims blanks and control characters from a value. So these have names.
pub fn named_delimiter(name: &str) -> Option<&'static str> {
    match &*name.to_ascii_lowercase() {
        "tab" => Some("\t"),
        "space" => Some(" "),
        "ctrl-a" => Some("\x01"),
        _ => None,
    }
}

pub fn named_charset(section: &Section, key: &str) -> Option<Charset> {
    section.parsed(key, Charset::named(section.get(key)?), "Name one of those")
}

pub fn named_zone(section: &Section, key: &str) -> Option<Zone> {
    let name = section.get(key)?;
    let zone = Zone::parse(name).ok_or(format!("`{name}` is no time zone"));
    section.parsed(key, zone, "Write a name such as Europe/Berlin, or an offset such as GMT+8")
}

fn event_time(section: &Section, zone: Zone) -> Option<EventTime> {
    let delimiter = section.get("delimiter").unwrap_or("tab");
    let delimiter = named_delimiter(delimiter).unwrap_or(delimiter);
    let group = section.number("group", 0..=1000).unwrap_or(1) as usize;
    let in_group = |pattern| {
        let regex = capturing(section, "regex", pattern)?;
        let field = if group <= regex.group_count() {
            Ok(Field::Group { regex, group })
        } else {
            Err(format!("the pattern has no group {group}"))
        };
        section.parsed("regex", field, "Put the time in parentheses")
    };
    let fields = [
        section.get("jsonField").map(|path| Some(Field::Json(FieldPath::new(path)))),
        section.get("column").map(|_| {
            Some(Field::Column {
                index: section.number("column", POSITIVE)? as usize - 1,
                dialect: dialect(section, "quote", delimiter.to_owned())?,
            })
        }),
        section.get("regex").map(in_group),
        section.get("header").map(|name| Some(Field::Header(name.to_owned()))),
    ];
    let spelling = spelling(section, "format");
    let zone = if section.get("timeZone").is_some() { named_zone(section, "timeZone") } else { Some(zone) };
    let [max_past_ms, max_future_ms] = [("maxPast", 3650 * 86_400), ("maxFuture", 86_400)]
        .map(|(key, default)| section.seconds(key, 1, default).as_millis() as i64);
    let choices = [("receipt", OnFailure::Receipt), ("reject", OnFailure::Reject), ("keep", OnFailure::Keep)];
    let on_failure = section.choice("onFailure", &choices).unwrap_or(OnFailure::Receipt);
    let Ok([field]) = <[_; 1]>::try_from(fields.into_iter().flatten().collect::<Vec<_>>()) else {
        section.error(
            "type",
            "event_time needs exactly one place to look",
            "Set one of jsonField, column, regex and header",
        );
        return None;
    };
    let charset = named_charset(section, "charset");
    Some(EventTime {
        field: field?,
        spelling: spelling?,
        charset,
        zone: zone?,
        max_past_ms,
        max_future_ms,
        on_failure,
        names_on_failure: section.get("onFailure").is_some(),
    })
}
