//! Bytes set aside to be read again. They stay in memory while they are few, and then move to a
//! file that has no name, so that no kill can leave a conversation behind.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use tempfile::SpooledTempFile;

const IN_MEMORY_BYTES: usize = 1 << 20;
/// A large export spends its time in system calls if they are much smaller.
const WRITE_BYTES: usize = 128 << 10;

/// Every write appends, whatever has been read in between.
pub(super) struct Spool {
    file: BufWriter<SpooledTempFile>,
    len: u64,
    is_at_end: bool,
}

impl Default for Spool {
    fn default() -> Self {
        let file = BufWriter::with_capacity(WRITE_BYTES, SpooledTempFile::new(IN_MEMORY_BYTES));
        Self { file, len: 0, is_at_end: true }
    }
}

impl Spool {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Adds all of `source`, and returns where it lies.
    pub fn append(&mut self, mut source: impl Read) -> io::Result<Range<u64>> {
        let start = self.len;
        io::copy(&mut source, self)?;
        Ok(start..self.len)
    }

    pub fn read(&mut self, bytes: Range<u64>) -> io::Result<impl Read + use<'_>> {
        self.is_at_end = false;
        self.file.seek(SeekFrom::Start(bytes.start))?;
        Ok(self.file.get_mut().take(bytes.end - bytes.start))
    }

    pub fn into_reader(mut self) -> io::Result<SpooledTempFile> {
        self.file.rewind()?;
        Ok(self.file.into_inner()?)
    }
}

/// A bare "no space left" would send the user to look at the wrong disk.
fn in_temporary_directory(error: io::Error) -> io::Error {
    let directory = std::env::temp_dir();
    io::Error::new(
        error.kind(),
        format!("cannot write in {} (TMPDIR): {error}", directory.display()),
    )
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_at_end {
            self.file.seek(SeekFrom::End(0))?;
            self.is_at_end = true;
        }
        let written = self.file.write(bytes).map_err(in_temporary_directory)?;
        self.len += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
