//! A view of a database file that keeps every write in memory.
//!
//! redb must write to a file to recover it after a kill, and only a write shows whether the file
//! can take one. Over this backend it does both, and the file stays as it is.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use parking_lot::RwLock;
use redb::{BackendError, StorageBackend};

const BLOCK: usize = 4096;

#[derive(Debug)]
pub(super) struct Overlay<B> {
    file: B,
    changes: RwLock<Changes>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// The least that `len` has been. Beyond it, whatever has not been written is zero.
    file_len: u64,
    /// Each block that has been written to, under its offset.
    blocks: BTreeMap<u64, Vec<u8>>,
}

impl<B: StorageBackend> Overlay<B> {
    pub fn new(file: B) -> io::Result<Self> {
        let len = file.len()?;
        let changes = Changes { len, file_len: len, blocks: BTreeMap::new() };
        Ok(Self { file, changes: RwLock::new(changes) })
    }

    fn read_file(&self, file_len: u64, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let available = file_len.saturating_sub(offset).min(out.len() as u64);
        let (present, absent) = out.split_at_mut(available as usize);
        absent.fill(0);
        if present.is_empty() { Ok(()) } else { self.file.read(offset, present) }
    }
}

/// The part of a read or a write that lies within one block.
struct Span {
    block: u64,
    in_block: Range<usize>,
    in_buffer: Range<usize>,
}

fn spans(offset: u64, len: usize) -> impl Iterator<Item = Span> {
    let end = offset + len as u64;
    (offset - offset % BLOCK as u64..end).step_by(BLOCK).map(move |block| {
        let (from, to) = (offset.max(block), end.min(block + BLOCK as u64));
        Span {
            block,
            in_block: (from - block) as usize..(to - block) as usize,
            in_buffer: (from - offset) as usize..(to - offset) as usize,
        }
    })
}

impl<B: StorageBackend> StorageBackend for Overlay<B> {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.read().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes.read();
        if offset.saturating_add(out.len() as u64) > changes.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        self.read_file(changes.file_len, offset, out)?;
        for span in spans(offset, out.len()) {
            if let Some(block) = changes.blocks.get(&span.block) {
                out[span.in_buffer].copy_from_slice(&block[span.in_block]);
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut changes = self.changes.write();
        for span in spans(offset, data.len()) {
            let mut block = vec![0; BLOCK];
            match changes.blocks.get(&span.block) {
                Some(written) => block.copy_from_slice(written),
                None => self.read_file(changes.file_len, span.block, &mut block)?,
            }
            block[span.in_block].copy_from_slice(&data[span.in_buffer]);
            changes.blocks.insert(span.block, block);
        }
        Ok(())
    }

    /// redb's lengths are whole pages, so no block is ever cut in two.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut changes = self.changes.write();
        changes.len = len;
        changes.file_len = changes.file_len.min(len);
        changes.blocks.retain(|&offset, _| offset < len);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }
}
