//! Finds the files to import under the paths that a user names.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;
use zip::write::SimpleFileOptions;

use super::home::{extras_beside, generation};
use super::lineage::parents_first;
use super::lines::{Container, Lines, sniff};
use super::{EarlierParent, Outcome, attachments, ledger};
use crate::backend::is_store_file;
use crate::log::Header;

#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// The upstream home that it lies in, which holds its attachments.
    pub home: Option<PathBuf>,
    /// The parent that its first log names.
    parent_id: Option<String>,
    /// The file that starts with that parent, if it is among those found.
    parent_path: Option<PathBuf>,
}

impl Source {
    /// Whether it is a store's own file, which only [`super::rescue_store`] reads.
    pub fn is_store(&self) -> bool {
        is_store_file(&self.path)
    }

    /// The input to import. A log that has extras beside it comes in one archive with them, which
    /// a server can be sent as well.
    pub fn open(&self) -> io::Result<File> {
        let Some(extras) = extras_beside(&self.path).filter(|extras| extras.exists()) else {
            return File::open(&self.path);
        };
        let mut zip = zip::ZipWriter::new(tempfile::tempfile()?);
        let options =
            SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        for path in [&self.path, &extras] {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            zip.start_file(name, options.large_file(true))?;
            io::copy(&mut File::open(path)?, &mut zip)?;
        }
        let mut archive = zip.finish()?;
        archive.rewind()?;
        Ok(archive)
    }
}

/// The logs imported so far whose ids mean other sessions in the store, for the sake of their
/// children in later files.
#[derive(Default)]
pub struct Conflicts(HashMap<String, Vec<(PathBuf, EarlierParent)>>);

impl Conflicts {
    pub fn record(&mut self, source: &Source, parent: EarlierParent) {
        self.0.entry(parent.id.clone()).or_default().push((source.path.clone(), parent));
    }

    /// The parent of the source's first log, if that is one of them.
    pub fn parent_of(&self, source: &Source) -> Option<&EarlierParent> {
        let namesakes = self.0.get(source.parent_id.as_ref()?)?;
        let is_its_file = |path| source.parent_path.as_ref().is_none_or(|own| own == path);
        namesakes.iter().rev().find(|(path, _)| is_its_file(path)).map(|(_, parent)| parent)
    }
}

/// A file, and the header that it starts with if that can be read ahead of the import.
struct Found {
    path: PathBuf,
    header: Option<Header>,
}

impl Found {
    fn new(path: PathBuf) -> Self {
        // A pipe can be read only once.
        let header = if path.is_file() { peek(&path).and_then(|start| start.header) } else { None };
        Self { path, header }
    }

    fn created_at(&self) -> Option<i64> {
        self.header.as_ref().map(|header| header.created_at)
    }

    fn parent_id(&self) -> Option<&String> {
        self.header.as_ref()?.parent.as_ref()
    }
}

/// The files to import, parents before their forks, and the paths that could not be searched.
pub fn discover(paths: &[PathBuf]) -> (Vec<Source>, Vec<Outcome>) {
    let (mut files, mut failures) = (Vec::new(), Vec::new());
    for path in paths {
        if path.is_dir() {
            let logs = find_logs(path, &mut failures);
            if logs.is_empty() {
                let cause = "there are no session logs in this directory";
                failures.push(Outcome::failed(&path.display().to_string(), None, cause));
            }
            files.extend(oldest_first(logs));
        } else {
            files.push(Found::new(path.clone()));
        }
    }
    (parents_before_forks(&files), failures)
}

/// Some of the files that [`find_logs`] gave, in the order in which to import them.
pub fn in_order(logs: Vec<PathBuf>) -> Vec<Source> {
    parents_before_forks(&oldest_first(logs))
}

fn oldest_first(paths: Vec<PathBuf>) -> Vec<Found> {
    let mut files: Vec<_> = paths.into_par_iter().map(Found::new).collect();
    files.sort_by_key(Found::created_at);
    files
}

fn parents_before_forks(files: &[Found]) -> Vec<Source> {
    let parents = find_parents(files);
    let sources = files.iter().zip(&parents).map(|(file, parent)| Source {
        path: file.path.clone(),
        home: home_of(&file.path),
        parent_id: file.parent_id().cloned(),
        parent_path: parent.map(|parent| files[parent].path.clone()),
    });
    parents_first(sources.collect(), &parents)
}

/// The logs under a directory. It opens only the files whose names do not tell.
pub fn find_logs(dir: &Path, failures: &mut Vec<Outcome>) -> Vec<PathBuf> {
    let (name, mut paths) = (dir.display().to_string(), Vec::new());
    let walk = WalkDir::new(dir).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_searched) {
        match entry {
            Ok(entry) if entry.file_type().is_file() => paths.push(entry.into_path()),
            Ok(_) => {}
            Err(error) => failures.push(Outcome::failed(&name, None, error)),
        }
    }
    let mut paths = newest_generations(paths, |path| path);
    let is_its_store = |path: &Path| path.parent() == Some(dir) && is_store_file(path);
    // Upstream makes a new generation under such a name, and may never finish it.
    paths.retain(|path| path.extension().is_none_or(|extension| extension != "tmp"));
    paths.retain(|path| is_named_like_a_log(path) || is_its_store(path) || peek(path).is_some());
    paths
}

/// The position of each file's parent. Of several files with the parent's id, it is the nearest in
/// the directory tree, and then the last one made before the child.
fn find_parents(files: &[Found]) -> Vec<Option<usize>> {
    let mut by_id: HashMap<&String, Vec<usize>> = HashMap::new();
    for (position, file) in files.iter().enumerate() {
        if let Some(header) = &file.header {
            by_id.entry(&header.id).or_default().push(position);
        }
    }
    let parent_of = |child: &Found| {
        by_id.get(child.parent_id()?)?.iter().copied().max_by_key(|&position| {
            let parent = &files[position];
            let shared = parent.path.iter().zip(&child.path).take_while(|(a, b)| a == b).count();
            (shared, parent.created_at() <= child.created_at(), parent.created_at())
        })
    };
    files.iter().map(parent_of).collect()
}

/// In an upstream home, logs lie under `sessions`; the rest holds credentials and attached files.
fn is_searched(entry: &walkdir::DirEntry) -> bool {
    let in_home = || entry.path().parent().is_some_and(is_home);
    entry.depth() == 0
        || ["sessions", ledger::FILE_NAME].iter().any(|name| entry.file_name() == *name)
        || !in_home()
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
    let has_extension = path.extension().is_some_and(|extension| {
        ["jsonl", "zstd", "zst", "zip"].iter().any(|known| extension == *known)
    });
    !is_metadata && (has_extension || path.ends_with(ledger::FILE_NAME))
}

/// The start of a file that holds logs.
struct Start {
    /// The first log's header, unless that is damaged.
    header: Option<Header>,
}

/// `None` unless the file starts as a log or an archive of logs does.
fn peek(path: &Path) -> Option<Start> {
    let (container, _) = sniff(File::open(path).ok()?).ok()?;
    if container != Container::Zip {
        return peek_log(File::open(path).ok()?);
    }
    let mut archive = zip::ZipArchive::new(File::open(path).ok()?).ok()?;
    let is_log = |name: &str| generation(Path::new(name)).is_some();
    let first = archive.file_names().position(|name| name.is_ok_and(|name| is_log(&name)))?;
    archive.by_index(first).ok().and_then(peek_log).or(Some(Start { header: None }))
}

fn peek_log(input: impl Read) -> Option<Start> {
    const PEEKED_BYTES: u64 = 256 << 10;
    let (container, input) = sniff(input.take(PEEKED_BYTES)).ok()?;
    let mut lines = Lines::new(container, input).ok()?;
    let (text, envelope) = lines.next().ok()??.parse().ok()?;
    envelope.is_bare("session").then(|| Start { header: Header::parse_incoming(text).ok() })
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
