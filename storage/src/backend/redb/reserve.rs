//! Disk space set aside so that a delete can be saved on a disk that the store has filled.
//!
//! It is a file with no name: it is no part of the data directory's size or of a backup, and it
//! goes when the process does.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

#[derive(Default)]
pub(super) struct Reserve {
    file: Option<File>,
    bytes: u64,
}

impl Reserve {
    /// Holds `bytes` of the disk under `dir`, or fails and holds as much as before.
    pub fn resize(&mut self, dir: &Path, bytes: u64) -> io::Result<()> {
        let bytes = bytes.min(file_size_limit().unwrap_or(u64::MAX));
        if bytes == self.bytes {
            return Ok(());
        }
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile_in(dir)?),
        };
        if bytes < self.bytes {
            file.set_len(bytes)?;
        } else if let Err(error) = allocate(file, self.bytes, bytes) {
            file.set_len(self.bytes)?;
            return Err(error);
        }
        self.bytes = bytes;
        Ok(())
    }
}

fn allocate(file: &File, from: u64, to: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), from, to - from) {
        Err(rustix::io::Errno::OPNOTSUPP) => {
            file.write_all_at(&vec![0; (to - from) as usize], from)
        }
        outcome => Ok(outcome?),
    }
}

/// The length beyond which this process may not make a file, as set by `ulimit -f`.
pub(super) fn file_size_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current
}
