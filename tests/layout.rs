//! The imports of the source tree: none runs upward, and no files import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;

/// From the bottom up, as in `docs/maintainers/architecture.md`.
const LAYERS: [&str; 14] = [
    "base",
    "java",
    "net",
    "store",
    "format",
    "table",
    "journal",
    "commit",
    "partition",
    "sink",
    "intake",
    "source",
    "tools",
    "app",
];

/// The path of a module or of an item, from the crate's root.
type Name = Vec<String>;

/// The code of each module, without comments and tests.
fn read_modules(dir: &Path, module: &Name, all: &mut BTreeMap<Name, String>) {
    for entry in std::fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let is_test = ["sim", "testing", "tests", "contract"].contains(&stem.as_str());
        if is_test || ["lib", "main"].contains(&stem.as_str()) {
            continue;
        }
        let mut name = module.clone();
        if stem != "mod" {
            name.push(stem);
        }
        if path.is_dir() {
            read_modules(&path, &name, all);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
            all.insert(name, lines.collect::<Vec<_>>().join("\n"));
        }
    }
}

fn modules() -> BTreeMap<Name, String> {
    let mut all = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Name::new(), &mut all);
    all
}

/// What the `use` lines that begin with `keyword` name, as far as it is in this crate.
fn imports(all: &BTreeMap<Name, String>, module: &Name, keyword: &str) -> Vec<Name> {
    let line = Regex::new(&format!(r"(?m)^{keyword} ([\w:]+)(?:\{{([^}}]*)\}})?")).unwrap();
    let mut names = Vec::new();
    for found in line.captures_iter(&all[module]) {
        for leaf in found.get(2).map_or("", |list| list.as_str()).split(',') {
            let mut name = module.clone();
            let path = format!("{}{}", &found[1], leaf.split_whitespace().next().unwrap_or_default());
            for part in path.split("::").filter(|part| !part.is_empty() && *part != "self") {
                match part {
                    "crate" => name.clear(),
                    "super" => _ = name.pop(),
                    _ => name.push(part.to_owned()),
                }
            }
            let is_own =
                path.starts_with("crate::") || path.starts_with("super::") || all.contains_key(&name[..=module.len()]);
            if is_own {
                names.push(name);
            }
        }
    }
    names
}

/// The module that defines an item, behind any re-exports. `None` for a whole module.
fn home(all: &BTreeMap<Name, String>, item: &Name) -> Option<Name> {
    let module = item[..item.len() - 1].to_vec();
    if all.contains_key(item) || !all.contains_key(&module) {
        return None;
    }
    let exports = imports(all, &module, r"pub(?:\(super\))? use");
    match exports.iter().find(|export| export.last() == item.last()) {
        Some(export) => home(all, export),
        None => Some(module),
    }
}

#[test]
fn no_import_runs_upward() {
    let mention = Regex::new(r"crate::(\w+)").unwrap();
    let height = |layer: &str| LAYERS.iter().position(|known| *known == layer);
    for (module, code) in modules() {
        let own = height(&module[0]).unwrap_or_else(|| panic!("{module:?} is in no layer"));
        for found in mention.captures_iter(&code) {
            assert!(height(&found[1]) <= Some(own), "{} imports from {}", module.join("::"), &found[1]);
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let all = modules();
    let mut needs = BTreeMap::<&Name, BTreeSet<Name>>::new();
    for module in all.keys() {
        let homes = imports(&all, module, "use").into_iter().filter_map(|item| home(&all, &item));
        needs.insert(module, homes.filter(|home| home != module).collect());
    }
    assert!(needs.values().flatten().count() > all.len(), "the imports are not understood");

    // Whatever is not part of a circle can be taken away, from the bottom or from the top.
    while let Some(free) = needs.iter().find_map(|(module, own)| {
        let needs_none = own.iter().all(|other| !needs.contains_key(other));
        (needs_none || needs.values().all(|others| !others.contains(*module))).then_some(*module)
    }) {
        needs.remove(free);
    }
    assert_eq!(needs.keys().map(|module| module.join("::")).collect::<Vec<_>>(), [""; 0]);
}
