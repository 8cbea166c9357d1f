//! Finds the files to import under the paths that a user names.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use super::home::generation;
use super::lines::{Container, Lines, sniff};
use super::{Outcome, attachments};
use crate::log::Header;

#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// The upstream home that it lies in, which holds its attachments.
    pub home: Option<PathBuf>,
}

/// The files to import, parents before their forks, and the paths that could not be searched.
pub fn discover(paths: &[PathBuf]) -> (Vec<Source>, Vec<Outcome>) {
    let (mut files, mut failures) = (Vec::new(), Vec::new());
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let name = path.display().to_string();
        let mut found = Vec::new();
        for entry in WalkDir::new(path)
            .follow_links(true)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_searched)
        {
            match entry {
                Ok(entry) if entry.file_type().is_file() => found.push(entry.into_path()),
                Ok(_) => {}
                Err(error) => failures.push(Outcome::failed(&name, None, error)),
            }
        }
        let mut found = newest_generations(found, |path| path);
        found.retain(|path| is_named_like_a_log(path) || peek(path).is_some());
        if found.is_empty() {
            failures.push(Outcome::failed(
                &name,
                None,
                "there are no session logs in this directory",
            ));
        }
        // A fork can share what the store already holds of its parent.
        let mut dated: Vec<_> =
            found.into_par_iter().map(|path| (peek(&path).flatten(), path)).collect();
        dated.sort_by_key(|(created_at, _)| *created_at);
        files.extend(dated.into_iter().map(|(_, path)| path));
    }
    let source = |path: PathBuf| Source { home: home_of(&path), path };
    (files.into_iter().map(source).collect(), failures)
}

/// In an upstream home, logs lie under `sessions`; the rest holds credentials and attached files.
fn is_searched(entry: &walkdir::DirEntry) -> bool {
    let in_home = || entry.path().parent().is_some_and(is_home);
    entry.depth() == 0 || entry.file_name() == "sessions" || !in_home()
}

fn is_home(dir: &Path) -> bool {
    let is_project =
        |name: &str| name == "_no-cwd" || (name.starts_with("--") && name.ends_with("--"));
    let projects = dir.join("sessions").read_dir().into_iter().flatten().flatten();
    projects.take(16).any(|project| project.file_name().to_str().is_some_and(is_project))
}

fn home_of(log: &Path) -> Option<PathBuf> {
    let log = log.canonicalize().ok()?;
    let home = log.ancestors().nth(4)?;
    home.join(attachments::HOME_FOLDER).is_dir().then(|| home.to_owned())
}

/// Such a file is reported if it cannot be read. Any other is imported only if it is a log.
pub(super) fn is_named_like_a_log(path: &Path) -> bool {
    // Archives made on macOS hold a `._name` of metadata beside each file.
    let is_metadata =
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
    !is_metadata
        && path.extension().is_some_and(|extension| {
            ["jsonl", "zstd", "zst", "zip"].iter().any(|known| extension == *known)
        })
}

/// `Some` if the file starts as an archive or a log does, with the log's creation time.
fn peek(path: &Path) -> Option<Option<i64>> {
    const HEADER_BYTES: u64 = 256 << 10;
    let (container, input) =
        sniff(std::io::Read::take(File::open(path).ok()?, HEADER_BYTES)).ok()?;
    if container == Container::Zip {
        let archive = zip::ZipArchive::new(File::open(path).ok()?).ok()?;
        let is_log = |name: &str| generation(Path::new(name)).is_some();
        return archive.file_names().flatten().any(|name| is_log(&name)).then_some(None);
    }
    let mut lines = Lines::new(container, input).ok()?;
    let (text, envelope) = lines.next().ok()??.parse().ok()?;
    envelope.is_bare("session").then(|| Header::parse(text).ok().map(|header| header.created_at))
}

/// A migration leaves the old log beside the new one; only the highest format is the session.
pub(super) fn newest_generations<T>(mut files: Vec<T>, path: impl Fn(&T) -> &Path) -> Vec<T> {
    let key = |file: &T| Some((path(file).parent()?.to_owned(), generation(path(file))?));
    let mut newest = HashMap::new();
    for (dir, version) in files.iter().filter_map(key) {
        let highest = newest.entry(dir).or_insert(version);
        *highest = version.max(*highest);
    }
    files.retain(|file| key(file).is_none_or(|(dir, version)| newest[&dir] == version));
    files
}
