//! How small the file could be, and trimming it on closing.

use super::batches::for_each_batch;
use super::disk::PAGE_BYTES;
use super::engine::Engine;
use super::keys::TableId;
use crate::backend::Result;
use crate::stop::Stop;

/// Trimming reads every page, so a command would be slow to exit with a larger file.
const TRIM_UP_TO_BYTES: u64 = 64 << 20;
const SPARSE_BYTES_ALLOWED: u64 = 128 << 10;
/// The header, the list of tables and the allocator's state.
const FIXED_BYTES: u64 = 10 * PAGE_BYTES;
/// What a leaf holds besides keys and values, and the same for each row of it.
const LEAF_HEAD: u64 = 4;
const ROW_HEAD: u64 = 8;
/// A branch page holds a key, a page number and a checksum for each leaf.
const BRANCH_BYTES_PER_LEAF: u64 = 48;

/// The size of the file after a rewrite, which fills each leaf with rows until the next does not fit.
pub(super) fn size_if_rewritten(engine: &Engine, stop: &Stop) -> Result<u64> {
    let mut size = FIXED_BYTES;
    for table in TableId::ALL {
        let mut room = 0;
        for_each_batch(engine, table, |batch| {
            for (key, value) in batch {
                let row = (key.len() + value.len()) as u64 + ROW_HEAD;
                if row > room {
                    let leaf = (LEAF_HEAD + row).next_power_of_two().max(PAGE_BYTES);
                    size += leaf + BRANCH_BYTES_PER_LEAF;
                    room = leaf - LEAF_HEAD;
                }
                room -= row;
            }
            Ok(stop.check()?)
        })?;
    }
    Ok(size)
}

/// One write can double the length of a full file. The new half takes no disk, but a copy's would.
pub(super) fn trim(engine: &Engine) -> Result<()> {
    let size = engine.disk.size()?;
    let is_sparse = size.len > size.on_disk + SPARSE_BYTES_ALLOWED;
    if is_sparse && size.on_disk <= TRIM_UP_TO_BYTES && engine.fault.lock().is_none() {
        engine.shrink()
    } else {
        Ok(())
    }
}
