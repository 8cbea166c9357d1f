//! Finding the pages of a closed database that hold nothing.
//!
//! redb does not say which they are. But its integrity check verifies the checksum of every page
//! in use, so any page that the check does not read is free.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::disk::{PAGE_BYTES, builder};
use super::overlay::Overlay;
use super::panics::guarded;
use crate::backend::Result;

/// The byte ranges that are free. It reads all the rest, and fails if any of that is damaged.
pub(super) fn find(file: impl StorageBackend) -> Result<Vec<Range<u64>>> {
    let pages = file.len().map_err(std::io::Error::from)?.div_ceil(PAGE_BYTES);
    let was_read = Arc::new(Mutex::new(vec![false; pages as usize]));
    let watched = Overlay::new(Watched { file, was_read: was_read.clone() })?;
    guarded(|| {
        Ok(builder().set_check_integrity_on_open(true).create_with_backend(watched)?.close()?)
    })?;

    let (mut free, mut start) = (Vec::new(), 0);
    for run in was_read.lock().chunk_by(|a, b| a == b) {
        let end = start + run.len() as u64 * PAGE_BYTES;
        if !run[0] {
            free.push(start..end);
        }
        start = end;
    }
    Ok(free)
}

/// A file that notes which of its pages are read. The overlay above it takes every write.
#[derive(Debug)]
struct Watched<B> {
    file: B,
    was_read: Arc<Mutex<Vec<bool>>>,
}

impl<B: StorageBackend> StorageBackend for Watched<B> {
    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)?;
        let end = offset + out.len() as u64;
        let pages = (offset / PAGE_BYTES) as usize..end.div_ceil(PAGE_BYTES) as usize;
        self.was_read.lock()[pages].fill(true);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }

    fn set_len(&self, _: u64) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Err(BackendError::Unsupported)
    }
}
