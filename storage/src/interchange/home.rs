//! The layout of an upstream home, and export into one.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::attachments::{Kind, path_in_home};
use super::export::LineWriter;
use super::{Draft, ExportError, Parcel, ledger};
use crate::Store;

/// The file beside a log that holds its labels and settings. Neither upstream nor an import takes a file
/// of this name for a log.
pub(super) const EXTRAS_NAME: &str = "extras.ndjson";

/// Where the extras of a log would be. Only a log with upstream's name has its folder to itself.
pub(super) fn extras_beside(log: &Path) -> Option<PathBuf> {
    generation(log).map(|_| log.with_file_name(EXTRAS_NAME))
}

/// The name of an uncompressed log of this format.
pub fn log_name(version: u8) -> String {
    match version {
        0 => "session.jsonl".to_owned(),
        _ => format!("session.v{version}.jsonl"),
    }
}

/// The format that a file's name declares, if it is named as upstream names logs.
pub(super) fn generation(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    match name
        .strip_suffix(".zstd")
        .unwrap_or(name)
        .strip_prefix("session.")?
        .strip_suffix("jsonl")?
    {
        "" => Some(0),
        version => version
            .strip_prefix('v')?
            .strip_suffix('.')
            .filter(|n| !n.starts_with('0'))?
            .parse()
            .ok(),
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b"._-".contains(&byte) => {
                escaped.push(byte.into())
            }
            _ => write!(escaped, "~{unit:04X}").expect("a string takes any text"),
        }
    }
    escaped
}

fn session_folder(id: &str) -> String {
    match id {
        "." | ".." => id.replace('.', "~002E"),
        _ => escape(id),
    }
}

fn project_folder(cwd: Option<&str>) -> String {
    let Some(cwd) = cwd else { return "_no-cwd".to_owned() };
    let is_separator = |c: &char| matches!(c, '/' | '\\' | ':');
    let mut characters: Vec<char> = cwd.chars().collect();
    characters.dedup_by(|a, b| is_separator(a) && is_separator(b));
    let dashed: String =
        characters.iter().map(|c| if is_separator(c) { '-' } else { *c }).collect();
    match escape(&dashed).trim_start_matches('-') {
        "" => "--root--".to_owned(),
        name => format!("--{name:.251}--"),
    }
}

fn logs_under(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let files =
        WalkDir::new(dir).max_depth(3).into_iter().flatten().map(walkdir::DirEntry::into_path);
    files.filter(|path| generation(path).is_some())
}

/// An upstream home that sessions are written into.
pub struct Home {
    path: PathBuf,
    compressed: bool,
}

impl Home {
    /// Upstream refuses a home that mixes encodings, so new logs take that of the ones there.
    pub fn new(path: &Path) -> Self {
        let existing = logs_under(&path.join("sessions")).next();
        let compressed =
            existing.is_none_or(|log| log.extension().is_some_and(|end| end == "zstd"));
        Self { path: path.to_owned(), compressed }
    }

    /// Writes a stored session, and returns the path of its log.
    pub fn add(&self, store: &Store, id: &str) -> Result<PathBuf, ExportError> {
        self.write(Parcel::read(store, id)?)
    }

    /// The log comes last, so that a session is never there without what belongs to it.
    pub fn write(&self, mut parcel: Parcel) -> Result<PathBuf, ExportError> {
        let dir = self
            .path
            .join("sessions")
            .join(project_folder(parcel.header.cwd.as_deref()))
            .join(session_folder(parcel.id()));
        if let Some(existing) = logs_under(&dir).next() {
            return Err(ExportError::WouldOverwrite(existing));
        }
        let (mut log, mut name) = (self.draft()?, log_name(parcel.header.version));
        if self.compressed {
            name += ".zstd";
            LineWriter::compressed(&mut log)?.write_log(&mut parcel)?;
        } else {
            LineWriter::plain(&mut log).write_log(&mut parcel)?;
        }
        self.write_attachments(&mut parcel)?;
        create_private(&dir)?;
        self.write_extras(&parcel.extras, &dir.join(EXTRAS_NAME))?;
        let path = dir.join(name);
        log.create(&path)?;
        Ok(path)
    }

    /// Keeps the lines that the home has already, which may be another store's.
    pub fn write_ledger(&self, lines: &str) -> io::Result<()> {
        let (path, mut file) = (self.path.join(ledger::FILE_NAME), self.draft()?);
        let earlier = if path.exists() { std::fs::read_to_string(&path)? } else { String::new() };
        let all: BTreeSet<_> = earlier.lines().chain(lines.lines()).collect();
        file.write_all(
            all.into_iter().flat_map(|line| [line, "\n"]).collect::<String>().as_bytes(),
        )?;
        file.replace(&path)
    }

    fn write_attachments(&self, parcel: &mut Parcel) -> io::Result<()> {
        for attachment in &parcel.attachments {
            let on_shelf = |shelf| path_in_home(&self.path, shelf, attachment.id);
            let paths = match &attachment.kind {
                Kind::Image { .. } => vec![on_shelf("objects")],
                Kind::File { name } => vec![on_shelf("file-objects"), on_shelf("files").join(name)],
            };
            for path in paths.iter().filter(|path| !path.exists()) {
                let mut file = self.draft()?;
                io::copy(&mut parcel.spool.read(attachment.bytes.clone())?, &mut file)?;
                path.parent().map_or(Ok(()), create_private)?;
                file.create(path)?;
            }
        }
        Ok(())
    }

    fn write_extras(&self, extras: &str, path: &Path) -> io::Result<()> {
        // The folder has no log, so any extras in it are left from another one.
        if path.exists() {
            std::fs::remove_file(path)?;
        }
        if !extras.is_empty() {
            let mut file = self.draft()?;
            file.write_all(extras.as_bytes())?;
            file.create(path)?;
        }
        Ok(())
    }

    fn draft(&self) -> io::Result<Draft> {
        create_private(&self.path)?;
        Draft::new_in(&self.path)
    }
}

fn create_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_are_named_as_upstream_names_them() {
        assert_eq!(project_folder(Some("/srv/my app")), "--srv-my~0020app--");
        assert_eq!(project_folder(Some(r"D:\书\x")), "--D-~4E66-x--");
        assert_eq!(project_folder(Some("/")), "--root--");
        assert_eq!(project_folder(Some(&"a".repeat(300))).len(), 255);
        assert_eq!(project_folder(None), "_no-cwd");
        assert_eq!(session_folder(".."), "~002E~002E");
        assert_eq!(session_folder("../~😀"), "..~002F~007E~D83D~DE00");
    }

    #[test]
    fn a_name_gives_its_generation() {
        let names = [
            "session.jsonl",
            "session.v12.jsonl.zstd",
            "session.v0.jsonl",
            "session.v04.jsonl",
            "a.jsonl",
        ];
        assert_eq!(
            names.map(|name| generation(Path::new(name))),
            [Some(0), Some(12), None, None, None]
        );
    }
}
