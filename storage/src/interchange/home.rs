//! The layout of an upstream home, and export into one.

use std::fmt::Write as _;
use std::fs::DirBuilder;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use walkdir::WalkDir;

use super::attachments::{Kind, path_in_home};
use super::export::{ExportError, Plain, Zstd, write_log};
use crate::Store;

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

    /// Writes a session and its attachments, and returns the path of the log.
    pub fn add(&self, store: &Store, id: &str) -> Result<PathBuf, ExportError> {
        let session = store.session(id)?;
        let header = session.header()?;
        let dir = self
            .path
            .join("sessions")
            .join(project_folder(header.cwd.as_deref()))
            .join(session_folder(id));
        if let Some(existing) = logs_under(&dir).next() {
            return Err(ExportError::WouldOverwrite(existing));
        }
        let path = dir.join(log_name(header.version) + if self.compressed { ".zstd" } else { "" });
        let mut file = draft_in(&self.path)?;
        let named = match BufWriter::new(&mut file) {
            out if self.compressed => write_log(&session, &mut Zstd::new(out)?)?,
            out => write_log(&session, &mut Plain(out))?,
        };
        for (id, kind) in named.0 {
            let Some(content) = store.attachment(id)? else { continue };
            let paths = match kind {
                Kind::Image { .. } => vec![path_in_home(&self.path, "objects", id)],
                Kind::File { name } => vec![
                    path_in_home(&self.path, "file-objects", id),
                    path_in_home(&self.path, "files", id).join(name),
                ],
            };
            for path in paths.iter().filter(|path| !path.exists()) {
                let mut file = draft_in(&self.path)?;
                file.write_all(&content)?;
                put_in_place(file, path)?;
            }
        }
        put_in_place(file, &path)?;
        Ok(path)
    }
}

fn create_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn draft_in(home: &Path) -> io::Result<NamedTempFile> {
    create_private(home)?;
    NamedTempFile::new_in(home)
}

fn put_in_place(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    path.parent().map_or(Ok(()), create_private)?;
    file.persist_noclobber(path).map(drop).map_err(|error| error.error)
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
