//! What a file's name tells of the log that it may have come from. No I/O.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

const SEPARATORS: [char; 3] = ['.', '-', '_'];

pub fn name_of(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// The names of the files that this one may be a copy of. `app.log.1`, `app.log.bak` and `app-old.log` give `app.log`.
pub fn originals_of(name: &str) -> impl Iterator<Item = String> {
    // A date behind the extension is no part of it, so `app-2.log-20240305` is no copy of `app.log-20240305`.
    let is_dated = |end: &str| end[1..].contains(SEPARATORS) && end.ends_with(|char: char| char.is_ascii_digit());
    let extension = name.rfind('.').map(|dot| &name[dot..]).filter(|end| !is_dated(end)).unwrap_or_default();
    let starts = name.match_indices(SEPARATORS).map(|(index, _)| &name[..index]).filter(|start| !start.is_empty());
    starts
        .flat_map(move |start| [start.to_owned(), format!("{start}{extension}")])
        .filter(move |original| original != name)
}

/// The names of the files that an archive may have been made of, given its name before the compressing.
pub fn with_originals(name: &str) -> impl Iterator<Item = String> {
    originals_of(name).chain([name.to_owned()])
}

/// The names of the logs that a rotation would have given this name: by a number or a date at the end, or before the
/// extension. `app-2.log` may well be another program's log, so it gives none.
pub fn rotated_from(name: &str) -> impl Iterator<Item = String> {
    let is_numbering = |text: &str| {
        text.ends_with(|char: char| char.is_ascii_digit())
            && text.chars().all(|char| char.is_ascii_digit() || SEPARATORS.contains(&char) || "T:".contains(char))
    };
    let stem_len = name.rfind('.').unwrap_or(0);
    name.match_indices(SEPARATORS).filter(|(index, _)| *index > 0).filter_map(move |(index, _)| {
        if is_numbering(&name[index..]) {
            return Some(name[..index].to_owned());
        }
        let inserted = name.get(index..stem_len).filter(|text| is_numbering(text))?;
        let is_date = inserted.bytes().filter(u8::is_ascii_digit).count() >= 6;
        (is_date || inserted.starts_with('.')).then(|| format!("{}{}", &name[..index], &name[stem_len..]))
    })
}

pub fn is_of_a_rotation(name: &str) -> bool {
    rotated_from(name).next().is_some()
}

/// The name without the number that each rotation raises. `app.log.1` and `app.2.log` give `app.log`.
fn without_number(name: &str) -> Option<String> {
    let is_number = |text: &str| (1..=4).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
    let (start, extension) = name.rsplit_once('.').filter(|(start, _)| !start.is_empty())?;
    if is_number(extension) {
        return Some(start.to_owned());
    }
    let (stem, number) = start.rsplit_once('.')?;
    is_number(number).then(|| format!("{stem}.{extension}"))
}

/// The path that stands for a log and for its numbered rotations. A pattern such as `app.log.*` makes logs of those too.
pub fn series_of(log: &Path) -> PathBuf {
    without_number(&name_of(log)).map_or_else(|| log.to_owned(), |name| log.with_file_name(name))
}

/// What the paths of one log's rotations have in common, however they are numbered.
pub fn without_digits(path: &Path) -> PathBuf {
    path.with_file_name(name_of(path).replace(|char: char| char.is_ascii_digit(), ""))
}

/// The name that a file had before gzip compressed it.
pub fn before_gzip(name: &str) -> Option<&str> {
    name.strip_suffix(".gz")
}

/// `rsync` writes a file under a hidden name with six random characters, and then gives it this name.
pub fn after_rsync(name: &str) -> Option<&str> {
    let (target, random) = name.strip_prefix('.')?.rsplit_once('.')?;
    (random.len() == 6 && random.chars().all(|char| char.is_ascii_alphanumeric())).then_some(target)
}

pub fn is_of_an_archive(name: &str) -> bool {
    [".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"].iter().any(|ending| name.ends_with(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extension_may_have_a_separator_but_no_date() {
        assert!(originals_of("site.1.access_log").any(|log| log == "site.access_log"));
        assert!(originals_of("app-2.log-20240305").all(|log| log != "app.log-20240305"));
    }

    #[test]
    fn numbered_rotations_are_one_series_and_dated_logs_are_not() {
        for name in ["app.log", "app.log.1", "app.log.120", "app.2.log"] {
            assert_eq!(series_of(&Path::new("/logs").join(name)), Path::new("/logs/app.log"));
        }
        for name in ["app.log.20240305", "app-2.log", ".1", "1"] {
            assert_eq!(without_number(name), None, "{name}");
        }
    }

    #[test]
    fn only_numbers_and_dates_make_a_rotation() {
        let is_rotation = |name| rotated_from(name).any(|log| log == "app.log");
        for name in ["app.log.1", "app.log-20240305", "app.log.2024-03-05-07", "app.1.log", "app-2024-03-05-1.log"] {
            assert!(is_rotation(name) && originals_of(name).any(|log| log == "app.log"), "{name}");
        }
        for name in ["app.log", "app.log.bak", "app.log.1.gz", "app-2.log", "app.err.log", "app.log1", "apps.log.1"] {
            assert!(!is_rotation(name), "{name}");
        }
    }
}
