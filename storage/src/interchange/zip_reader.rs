//! An archive being imported. Entry names only ever label reports and pick entries; they never
//! become paths.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use zip::ZipArchive;

use super::attachments::read_matching;
use super::home::extras_beside;
use super::left_out;
use super::lines::too_large;
use super::sources::{is_named_like_a_log, newest_generations};
use crate::{ContentId, limits};

/// Clones share the index, and each can have an entry open.
#[derive(Clone)]
pub(super) struct ZipReader {
    archive: ZipArchive<SharedFile>,
    attachments: Rc<HashMap<ContentId, usize>>,
}

pub(super) struct LogEntry {
    pub index: usize,
    pub name: String,
}

impl ZipReader {
    /// Opens an archive, and finds the logs in it.
    pub fn open(input: impl Read) -> io::Result<(Self, Vec<LogEntry>)> {
        // The index is at the end, and the input may be a pipe.
        let mut file = tempfile::tempfile()?;
        let len = io::copy(&mut input.take(limits::DECOMPRESSED_BYTES), &mut file)?;
        let mut archive = ZipArchive::new(SharedFile { file: Rc::new(file), len, position: 0 })?;

        let (mut logs, mut attachments, mut size) = (Vec::new(), HashMap::new(), 0u64);
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index)?;
            let name = entry.name()?.into_owned();
            size = size.saturating_add(entry.size());
            match attachment_named(&name) {
                _ if entry.is_dir() => {}
                Some(id) => drop(attachments.insert(id, index)),
                None if is_named_like_a_log(Path::new(&name)) => {
                    logs.push(LogEntry { index, name })
                }
                None => {}
            }
        }
        if size > limits::DECOMPRESSED_BYTES {
            return Err(io::Error::other(too_large()));
        }
        if logs.is_empty() {
            return Err(io::Error::other("it holds no session log"));
        }
        let logs = newest_generations(logs, |log| Path::new(&log.name));
        Ok((Self { archive, attachments: Rc::new(attachments) }, logs))
    }

    pub fn entry(&mut self, index: usize) -> io::Result<impl Read + use<'_>> {
        Ok(self.archive.by_index(index)?)
    }

    pub fn attachment(&mut self, id: ContentId) -> Option<Vec<u8>> {
        let index = *self.attachments.get(&id)?;
        read_matching(self.entry(index).ok()?, id)
    }

    /// The entry with the lines that would follow this log in a bundle.
    pub fn extras_of(&self, log: &LogEntry) -> Option<usize> {
        self.archive.index_for_name(extras_beside(Path::new(&log.name))?.to_str()?)
    }

    /// The entry that names the sessions which the export left out.
    pub fn left_out(&self) -> Option<usize> {
        self.archive.index_for_name(left_out::ZIP_ENTRY)
    }
}

/// The hash in the name of an archive's attachment, in an export's layout or a home's.
fn attachment_named(name: &str) -> Option<ContentId> {
    let mut parts = name.split(['/', ':', '_', '.']);
    parts.find(|part| ["media", "files", "objects", "file-objects"].contains(part))?;
    parts.find_map(ContentId::from_hex)
}

/// A file with no name cannot be opened twice, so each reader keeps a position of its own.
#[derive(Clone)]
struct SharedFile {
    file: Rc<File>,
    len: u64,
    position: u64,
}

impl Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for SharedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
