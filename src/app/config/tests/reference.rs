//! The reference of the manual has each key that is read, and no other.

use std::collections::BTreeSet;

use regex::Regex;

use super::super::section::Table;
use super::super::{Context, properties, read_agent};
use crate::support::{files_in, repository};
use crate::testing::context;

/// The key as the reference spells it, without the names of its agent, component and interceptor.
fn short(key: &str) -> String {
    static START: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        let owner = r"(AGENT\.(\w+\.[^.]+\.)?)?(interceptors\.[^.]+\.)?";
        Regex::new(&format!(r"^{owner}((rejects\.)?kafka\.(consumer|producer)\.)?")).unwrap()
    });
    START.replace(key, "").into_owned()
}

/// A component asks for some keys only under certain settings. The fixture has each component with those settings.
fn keys_of_the_code() -> BTreeSet<String> {
    let file = super::file("fixture", std::fs::read(repository("tests/fixtures/every-component.conf")).unwrap());
    let entries = properties::parse(&file, &mut Vec::new());
    let table = Table::new(entries.into_iter().map(|entry| (entry.key.clone(), entry)).collect());
    read_agent(&table.section("AGENT"), &Context { has_kafka: true, ..context() }, 0);
    table.asked().iter().map(|key| short(key)).collect()
}

/// They stand in the first column of each table of keys, and in the paragraphs that begin with "Keys that".
fn keys_of_the_reference() -> BTreeSet<String> {
    let mut places = String::new();
    for page in files_in(&repository("docs/reference")) {
        for paragraph in std::fs::read_to_string(page).unwrap().split("\n\n") {
            if paragraph.starts_with("| Key |") {
                places.extend(paragraph.lines().filter_map(|row| row.split('|').nth(1)));
            } else if paragraph.starts_with("Keys that ") {
                places += paragraph;
            }
        }
    }
    places.split('`').skip(1).step_by(2).map(short).collect()
}

#[test]
fn the_reference_has_each_key_and_no_other() {
    let in_code = keys_of_the_code();
    let in_reference = keys_of_the_reference();
    let undescribed = &in_code - &in_reference;
    let unknown = &in_reference - &in_code;
    assert!(
        undescribed.is_empty() && unknown.is_empty(),
        "the reference lacks {undescribed:?}\nno component of the fixture reads {unknown:?}"
    );
}
