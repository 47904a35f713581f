//! The manual names what the code has, and nothing else. `src/app/config/tests/reference.rs` does this for the keys.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::collector::Collector;
use crate::support::{files_in, repository};

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(repository("").join(path)).unwrap()).into_owned()
}

/// The first group of each match.
fn find_all(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn first_cells(text: &str) -> String {
    Vec::from_iter(find_all(r"(?m)^\| ([^|]*) \|", text)).join("\n")
}

#[track_caller]
fn assert_same(what: &str, in_code: &BTreeSet<String>, in_manual: &BTreeSet<String>) {
    let undescribed: Vec<_> = in_code.difference(in_manual).collect();
    let unknown: Vec<_> = in_manual.difference(in_code).collect();
    assert!(undescribed.is_empty(), "the manual lacks {what}: {undescribed:?}");
    assert!(unknown.is_empty(), "the code lacks {what}: {unknown:?}");
}

fn pages() -> Vec<PathBuf> {
    let mut pages = files_in(&repository("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(repository));
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages
}

#[test]
fn the_reference_has_each_command_with_its_options() {
    let collector = Collector::new();
    let page = read("docs/reference/commands.md");
    let mut commands = find_all(r"(?m)^  ([a-z]+)  ", &collector.run("--help"));
    commands.remove("help");
    assert_same("commands", &commands, &find_all(r"(?m)^## `([a-z]+)`", &page));

    let listed = |section: &str| find_all(r"(?:`| )(--[\w-]+|-D)", &first_cells(section));
    let shared = listed(page.split("\n## `").next().unwrap());
    let mut used = BTreeSet::new();
    for section in page.split("\n## `").skip(1) {
        let command = section.split('`').next().unwrap();
        let mut options = find_all(r"(?m)^ {2,6}(?:-\w, )?(--[\w-]+|-D)", &collector.run(&format!("{command} --help")));
        options.remove("--help");
        used.extend(options.intersection(&shared).cloned());
        assert_same(&format!("options of {command}"), &(&options - &shared), &listed(section));
    }
    assert_same("shared options", &used, &shared);
}

#[test]
fn the_reference_has_each_metric() {
    let mut in_code = BTreeSet::new();
    let mut prefix = String::new();
    let calls = Regex::new(r#"\.(of|gauge|counter|add)\(\s*"(\w*)""#).unwrap();
    for call in calls.captures_iter(&read("src/app/monitor/metrics.rs")) {
        match &call[1] {
            "of" => prefix = call[2].to_owned(),
            "counter" => _ = in_code.insert(format!("millpond_{prefix}{}_total", &call[2])),
            _ => _ = in_code.insert(format!("millpond_{prefix}{}", &call[2])),
        }
    }
    assert_same("metrics", &in_code, &find_all(r"(?m)^\| `(millpond_\w+)`", &read("docs/reference/metrics.md")));
}

#[test]
fn the_reference_has_each_fault() {
    let in_code = find_all(r#""([A-Z][A-Z ]+)""#, &read("src/app/monitor/faults.rs"));
    assert_same("faults", &in_code, &find_all(r"`([A-Z][A-Z ]+)`", &first_cells(&read("docs/reference/faults.md"))));
}

#[test]
fn each_command_line_in_the_manual_has_only_known_options() {
    let collector = Collector::new();
    let mut lines = BTreeSet::new();
    for page in pages() {
        let text = read(page).replace("\\\n", "");
        lines.extend(find_all(r"(?m)(?:^|`|\$ |\| |-u millpond )millpond ([a-z][^`\n#|]*)", &text));
    }
    assert!(lines.len() > 50);
    for line in lines.iter().filter(|line| !line.starts_with("help")) {
        let help = collector.run(&format!("{} --help", line.split_whitespace().next().unwrap()));
        let options = r" (--[\w-]+|-\w)";
        let unknown = &find_all(options, line) - &find_all(options, &help);
        assert!(unknown.is_empty(), "millpond {line}: {unknown:?}");
    }
}

#[test]
fn each_link_leads_to_a_page_and_a_heading() {
    let anchor = |heading: &String| {
        let kept = heading.chars().filter(|char| char.is_alphanumeric() || " -_".contains(*char));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for page in pages() {
        for link in find_all(r"\]\(([^):]+)\)", &read(&page)) {
            let (file, wanted) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || find_all(r"(?m)^#+ (.*)", &read(&target)).iter().any(|one| anchor(one) == wanted);
            if !target.exists() || !wanted.is_empty() && !has_heading() {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    for file in ["src", "docker", "examples", "benches"].into_iter().flat_map(|dir| files_in(&repository(dir))) {
        let missing =
            find_all(r"(docs/[\w/-]+\.md)", &read(&file)).into_iter().filter(|page| !repository(page).exists());
        broken.extend(missing.map(|page| format!("{}: {page}", file.display())));
    }
    assert_eq!(broken, [""; 0]);
}
