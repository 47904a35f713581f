//! What scripts can call besides Rhai's standard library. `docs/reference/interceptors.md` lists it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::RwLock;
use rhai::{Array, Blob, Dynamic, Engine, ImmutableString, Map};

use super::budget::{Exceeded, check_memory, check_text_of, check_text_of_all};
use super::errors::Fallible;
use super::json::{self, Exact};
use super::stop;
use crate::base::event::{excerpt, text_of};
use crate::base::limits::SCRIPT_VALUE;
use crate::java::regex::{JavaRegex, ReplaceError};
use crate::java::time::{Pattern, Spelling, Zone};

/// How many patterns one script keeps compiled.
const PATTERNS: usize = 256;

thread_local! {
    /// When the event of the run on this thread was received.
    pub static NOW_MS: Cell<i64> = const { Cell::new(0) };
}

pub fn register(engine: &mut Engine, zone: Zone) {
    register_json(engine);
    register_regexes(engine);
    register_times(engine, zone);
    register_bytes(engine);
    replace_unbounded(engine);
    bound_blobs(engine);
    bound_texts_of_collections(engine);
}

fn register_json(engine: &mut Engine) {
    engine
        .register_fn("parse_json", |text: &str| json::parse(text.as_bytes()))
        .register_fn("parse_json", |bytes: Blob| json::parse(&bytes))
        .register_fn("is_json", |text: &str| json::is_valid(text.as_bytes()))
        .register_fn("is_json", |bytes: Blob| json::is_valid(&bytes))
        .register_fn("to_json", |value: Dynamic| json::print(&value))
        .register_fn("to_json", |map: &mut Map| json::print_map(map))
        .register_type_with_name::<Exact>("number")
        .register_fn("to_string", |exact: &mut Exact| exact.0.clone())
        .register_fn("to_float", |exact: &mut Exact| exact.0.parse().unwrap_or(f64::NAN));
    engine.register_fn("==", |_: Exact, (): ()| false).register_fn("!=", |_: Exact, (): ()| true);
    engine.register_fn("==", |(): (), _: Exact| false).register_fn("!=", |(): (), _: Exact| true);
    // Rhai would call any other comparison with a type of ours false.
    for operator in ["==", "!=", "<", "<=", ">", ">="] {
        let refuse = || Fallible::<bool>::Err("the number is too long to compare. Use to_string or to_float".into());
        engine
            .register_fn(operator, move |_: Exact, _: Dynamic| refuse())
            .register_fn(operator, move |_: Dynamic, _: Exact| refuse());
    }
}

#[derive(Clone, Default)]
struct Patterns(Arc<RwLock<BTreeMap<String, JavaRegex>>>);

impl Patterns {
    fn get(&self, pattern: &str) -> Fallible<JavaRegex> {
        if let Some(known) = self.0.read().get(pattern) {
            return Ok(known.clone());
        }
        let regex =
            JavaRegex::new(pattern).map_err(|why| format!("{} is no pattern: {why}", excerpt(pattern.as_bytes())))?;
        let mut known = self.0.write();
        if known.len() >= PATTERNS {
            known.clear();
        }
        Ok(known.entry(pattern.to_owned()).or_insert(regex).clone())
    }
}

fn register_regexes(engine: &mut Engine) {
    let patterns = Patterns::default();
    let [for_matches, for_captures] = [patterns.clone(), patterns.clone()];
    engine
        .register_fn("matches", move |text: &str, pattern: &str| for_matches.get(pattern)?.is_match(text).map_err(stop))
        .register_fn("captures", move |text: &str, pattern: &str| {
            let groups = for_captures.get(pattern)?.groups(text).map_err(stop)?;
            collect(groups.into_iter().map(|group| group.map_or(Dynamic::UNIT, Into::into)))
        })
        .register_fn("replace_all", move |text: &str, pattern: &str, with: &str| {
            let regex = patterns.get(pattern)?;
            let with = regex.replacement(with).map_err(|why| format!("the replacement is of no use: {why}"))?;
            regex.replace_all(text, &with, SCRIPT_VALUE).map_err(|why| match why {
                ReplaceError::TooLong(_) => stop(Exceeded::Value),
                ReplaceError::GaveUp(why) => stop(why),
            })
        });
}

fn register_times(engine: &mut Engine, zone: Zone) {
    fn named(zone: &str) -> Fallible<Zone> {
        Ok(Zone::parse(zone).ok_or_else(|| format!("{} is no time zone", excerpt(zone.as_bytes())))?)
    }
    fn compiled(pattern: &str) -> Fallible<Pattern> {
        Ok(Pattern::parse(pattern).map_err(|why| format!("the date pattern is of no use: {why}"))?)
    }
    fn parse(time: &Dynamic, spelling: &Spelling, zone: Zone) -> Fallible<i64> {
        check_text_of(time).map_err(stop)?;
        let text = json::plain_text(time);
        let time = spelling.read(&text, zone, NOW_MS.get());
        Ok(time.map_err(|why| format!("{} {why}", excerpt(text.as_bytes())))?.ms())
    }
    fn spelled(format: &str) -> Fallible<Spelling> {
        Spelling::named(format).map_or_else(|| compiled(format).map(Spelling::Pattern), Ok)
    }
    fn format(ms: i64, pattern: &str, zone: Zone) -> Fallible<String> {
        Ok(compiled(pattern)?.write(zone.at(ms).ok_or("the time is out of range")?))
    }
    engine
        .register_fn("now", || NOW_MS.get())
        .register_fn("parse_time", move |time: Dynamic| parse(&time, &Spelling::Auto, zone))
        .register_fn("parse_time", move |time: Dynamic, pattern: &str| parse(&time, &spelled(pattern)?, zone))
        .register_fn("parse_time", |time: Dynamic, pattern: &str, zone: &str| {
            parse(&time, &spelled(pattern)?, named(zone)?)
        })
        .register_fn("format_time", move |ms: i64, pattern: &str| format(ms, pattern, zone))
        .register_fn("format_time", |ms: i64, pattern: &str, zone: &str| format(ms, pattern, named(zone)?));
}

fn register_bytes(engine: &mut Engine) {
    let mut both = |name: &str, function: fn(&[u8]) -> Dynamic| {
        engine
            .register_fn(name, move |text: &str| function(text.as_bytes()))
            .register_fn(name, move |blob: &mut Blob| function(blob));
    };
    both("md5", |bytes| hex::encode(<md5::Md5 as md5::Digest>::digest(bytes)).into());
    both("sha1", |bytes| hex::encode(<sha1::Sha1 as sha1::Digest>::digest(bytes)).into());
    both("sha256", |bytes| hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes)).into());
    both("crc32", |bytes| i64::from(crc32fast::hash(bytes)).into());
    both("to_base64", |bytes| BASE64_STANDARD.encode(bytes).into());
    both("as_string", |bytes| text_of(bytes).into_owned().into());
    engine.register_fn("from_base64", |text: &str| -> Fallible<Blob> {
        Ok(BASE64_STANDARD.decode(text.trim()).map_err(|why| format!("it is no Base64: {why}"))?)
    });
}

fn collect(items: impl Iterator<Item = Dynamic>) -> Fallible<Array> {
    items.map(|item| check_memory().map(|()| item).map_err(stop)).collect()
}

/// Rhai's own versions of these would take any length that a script names.
fn bound_blobs(engine: &mut Engine) {
    fn pad(blob: &mut Blob, len: i64, value: i64) -> Fallible<()> {
        let len = usize::try_from(len).unwrap_or(0).max(blob.len());
        if len > SCRIPT_VALUE {
            return Err(stop(Exceeded::Value));
        }
        blob.resize(len, value as u8);
        Ok(())
    }
    fn filled(len: i64, value: i64) -> Fallible<Blob> {
        let mut blob = Blob::new();
        pad(&mut blob, len, value).map(|()| blob)
    }
    engine.register_fn("pad", pad).register_fn("blob", filled).register_fn("blob", |len: i64| filled(len, 0));
}

/// Replaces the functions that turn an array or a map into text, as Rhai's own know no limit. The check of the outermost
/// value's size covers the values that are nested in it.
fn bound_texts_of_collections(engine: &mut Engine) {
    fn text(value: &Dynamic) -> String {
        if let Ok(items) = value.as_array_ref() {
            format!("[{}]", items.iter().map(text).collect::<Vec<_>>().join(", "))
        } else if let Ok(members) = value.as_map_ref() {
            let members: Vec<_> = members.iter().map(|(name, member)| format!("{name:?}: {}", text(member))).collect();
            format!("#{{{}}}", members.join(", "))
        } else if value.is_string() || value.is_char() || value.is_unit() {
            format!("{value:?}")
        } else {
            json::plain_text(value)
        }
    }
    // If this returned an error, Rhai would format the value itself, without a limit. So it returns the error's message
    // as the text, and `stop` ends the script at its next step.
    fn bounded(size: Result<(), Exceeded>, value: impl FnOnce() -> Dynamic) -> String {
        size.map_or_else(|why| stop(why).to_string(), |()| text(&value()))
    }
    for name in ["to_string", "to_debug", "print", "debug"] {
        engine.register_fn(name, |items: &mut Array| bounded(check_text_of_all(&*items), || items.clone().into()));
        engine.register_fn(name, |members: &mut Map| {
            bounded(check_text_of_all(members.values()), || members.clone().into())
        });
    }
}

/// Rhai's own versions of these can run for ever, or check a limit only when their result is whole, which may be far too
/// late. Rhai's `replace` and `trim` also return nothing, so `x = x.trim()` would erase `x`. Ours return the text.
fn replace_unbounded(engine: &mut Engine) {
    fn replace(text: &mut ImmutableString, old: &str, new: &str) -> Fallible<ImmutableString> {
        if text.matches(old).count().saturating_mul(new.len()) > SCRIPT_VALUE {
            return Err(stop(Exceeded::Value));
        }
        *text = str::replace(text, old, new).into();
        Ok(text.clone())
    }
    fn pad_text(text: &mut ImmutableString, len: i64, padding: &str) -> Fallible<()> {
        let missing = usize::try_from(len).unwrap_or(0).saturating_sub(text.chars().count());
        if missing > SCRIPT_VALUE {
            return Err(stop(Exceeded::Value));
        }
        text.make_mut().extend(padding.chars().cycle().take(missing));
        Ok(())
    }
    fn split(text: &str, at: &str, most: i64) -> Fallible<Array> {
        collect(text.splitn(most.max(1) as usize, at).map(Into::into))
    }
    fn split_rev(text: &str, at: &str, most: i64) -> Fallible<Array> {
        collect(text.rsplitn(most.max(1) as usize, at).map(Into::into))
    }
    for (name, split) in [("split", split as fn(&str, &str, i64) -> _), ("split_rev", split_rev)] {
        engine
            .register_fn(name, split)
            .register_fn(name, move |text: &str, at: &str| split(text, at, i64::MAX))
            .register_fn(name, move |text: &str, at: char| split(text, &at.to_string(), i64::MAX))
            .register_fn(name, move |text: &str, at: char, most: i64| split(text, &at.to_string(), most));
    }
    fn pad_array(array: &mut Array, len: i64, item: Dynamic) -> Fallible<()> {
        let missing = usize::try_from(len).unwrap_or(0).saturating_sub(array.len());
        collect(std::iter::repeat_n(item, missing)).map(|items| array.extend(items))
    }
    let no_sleep = || Fallible::<()>::Err(stop("a script cannot sleep"));
    engine
        .register_fn("sleep", move |_: i64| no_sleep())
        .register_fn("sleep", move |_: f64| no_sleep())
        .register_fn("pad", pad_array)
        .register_fn("pad", pad_text)
        .register_fn("trim", |text: &mut ImmutableString| {
            *text = str::trim(text).into();
            text.clone()
        })
        .register_fn("replace", |text: &mut ImmutableString, old: &str, new: char| replace(text, old, &new.to_string()))
        .register_fn("replace", |text: &mut ImmutableString, old: char, new: char| {
            replace(text, &old.to_string(), &new.to_string())
        })
        .register_fn("replace", replace)
        .register_fn("replace", |text: &mut ImmutableString, old: char, new: &str| replace(text, &old.to_string(), new))
        .register_fn("to_chars", |text: &str| collect(text.chars().map(Dynamic::from_char)))
        .register_fn("split", |text: &str| collect(text.split_whitespace().map(Into::into)));
}
