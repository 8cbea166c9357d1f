//! Noticing that the database at a path is no longer the one that we opened. Writes to a removed
//! file succeed, and vanish with the process.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// Enough to hold redb's header, which changes with every commit.
type Head = [u8; 512];

pub(super) struct Identity {
    /// Held open, so that no other file can be given its inode number.
    file: File,
    /// As we last left it. `cp` over the file keeps the inode, and shows only here.
    head: Head,
}

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { head: read_head(&file)?, file })
    }

    pub fn note_own_write(&mut self) -> io::Result<()> {
        self.head = read_head(&self.file)?;
        Ok(())
    }

    pub fn is_still_at(&self, path: &Path) -> io::Result<bool> {
        Ok(is_at(&self.file, path)? && read_head(&self.file)? == self.head)
    }
}

/// Whether `path` still leads to this open file or directory.
pub(super) fn is_at(open: &File, path: &Path) -> io::Result<bool> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let ours = open.metadata()?;
    match fs::metadata(path) {
        Ok(found) => Ok((found.dev(), found.ino()) == (ours.dev(), ours.ino())),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The head of a file that has been cut short ends in zeros.
fn read_head(file: &File) -> io::Result<Head> {
    let mut head = [0; _];
    file.read_at(&mut head, 0)?;
    Ok(head)
}
