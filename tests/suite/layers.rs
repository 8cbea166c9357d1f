//! Imports point one way. The `mod` lines of `lib.rs` stand in groups, and a module may use only those
//! of earlier groups.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::support::in_repository;

fn source_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// The first name of each path that starts at the crate's root, in a module `depth` below it.
fn names_used(source: &str, depth: usize) -> Vec<String> {
    let comment = Regex::new(r"//[^\n]*").unwrap();
    let nested_list = Regex::new(r"(crate::\{[^{}]*)\{[^{}]*\}").unwrap();
    let mut source = comment.replace_all(source, "").into_owned();
    source = source.replace(&"super::".repeat(depth), "crate::");
    while nested_list.is_match(&source) {
        source = nested_list.replace_all(&source, "$1").into_owned();
    }
    let path = Regex::new(r"crate::(\{[^}]*\}|[A-Za-z_]+)").unwrap();
    let lists = path.captures_iter(&source).map(|found| found[1].replace(['{', '}'], ""));
    let first_name = |path: &str| path.trim().split("::").next().unwrap().to_owned();
    lists.flat_map(|list| list.split(',').map(first_name).collect::<Vec<_>>()).collect()
}

/// Each use of a module that is not in an earlier group.
fn wrong_way(source_dir: &Path) -> Vec<String> {
    let root = std::fs::read_to_string(source_dir.join("lib.rs")).unwrap();
    let declaration = Regex::new(r"(?m)^(?:pub )?mod ([a-z_]+);").unwrap();
    let mut layers = HashMap::new();
    for (layer, group) in root.split("\n\n").enumerate() {
        layers.extend(declaration.captures_iter(group).map(|found| (found[1].to_owned(), layer)));
    }
    assert!(layers.len() > 1, "{} declares no modules", source_dir.display());
    // A name that the root passes on belongs to the module that it comes from.
    let mut homes: HashMap<_, _> = layers.keys().map(|name| (name.clone(), name.clone())).collect();
    for found in Regex::new(r"(?m)^pub use ([a-z_]+)::([^;]*);").unwrap().captures_iter(&root) {
        let names = found[2].split([',', '{', '}']).map(str::trim).filter(|name| !name.is_empty());
        homes.extend(names.map(|name| (name.to_owned(), found[1].to_owned())));
    }
    let facade = Regex::new(r"(?m)^pub mod ([a-z_]+) \{").unwrap();
    let facades: Vec<_> = facade.captures_iter(&root).map(|found| found[1].to_owned()).collect();

    let mut faults = Vec::new();
    for (module, layer) in &layers {
        for file in source_files(&source_dir.join(module)) {
            let depth = file.strip_prefix(source_dir).unwrap().iter().count()
                - usize::from(file.ends_with("mod.rs"));
            let source = std::fs::read_to_string(&file).unwrap();
            let (source, tests) =
                source.split_once("#[cfg(test)]\nmod tests {").unwrap_or((&source, ""));
            for name in names_used(source, depth).into_iter().chain(names_used(tests, depth + 1)) {
                let is_wrong = match homes.get(&name) {
                    Some(home) => home != module && layers[home] >= *layer,
                    None => facades.contains(&name),
                };
                if is_wrong {
                    faults.push(format!("{} uses {name}", file.display()));
                }
            }
        }
    }
    faults
}

#[test]
fn each_module_uses_only_those_of_earlier_groups() {
    assert_eq!(wrong_way(&in_repository("src")), [""; 0]);
}

#[test]
fn the_same_holds_in_the_storage_crate() {
    let source_dir = in_repository("storage/src");
    // These tests put a whole store on a simulated disk, which only the backend can be given.
    let disk_tests = source_dir.join("backend/redb/tests");
    let mut faults = wrong_way(&source_dir);
    faults.retain(|fault| !Path::new(fault).starts_with(&disk_tests));
    assert_eq!(faults, [""; 0]);
}

#[test]
fn only_the_redb_backend_names_redb() {
    let backends = in_repository("storage/src/backend");
    let path_through_redb = Regex::new(r"[^a-z_.]redb(::|;| as )").unwrap();
    let mut faults = Vec::new();
    for file in ["src", "storage/src"].iter().flat_map(|dir| source_files(&in_repository(dir))) {
        if file.starts_with(backends.join("redb")) || !file.exists() {
            continue;
        }
        let mut source = std::fs::read_to_string(&file).unwrap();
        if file == backends.join("mod.rs") {
            // It declares the backend, and passes on what opens and migrates its files.
            source = source.replace("mod redb;", "").replace("use self::redb::{", "");
        }
        if path_through_redb.is_match(&source) {
            faults.push(file);
        }
    }
    assert!(faults.is_empty(), "{faults:?}");
}

#[test]
fn an_import_that_points_the_wrong_way_is_found_however_it_is_spelled() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    write("lib.rs", "mod low;\n\nmod high;\n\npub use high::Top;\n");
    write("high.rs", "use crate::low::Thing;");
    for (source, faults) in [
        ("// crate::high", 0),
        ("use crate::high::Top;", 1),
        ("use crate::{low::{A, B}, Top};", 1),
        ("use super::high::Top;", 1),
        ("fn f() { crate::high::g() }", 1),
    ] {
        write("low.rs", source);
        assert_eq!(wrong_way(dir.path()).len(), faults, "{source}");
    }
}
