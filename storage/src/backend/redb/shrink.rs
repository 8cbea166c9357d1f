//! Giving free pages back without being asked.

use std::time::Duration;

use super::engine::Engine;
use crate::backend::Result;

/// Rewriting holds up writers for as long as it takes to copy the file, so unasked it is done only
/// for small ones. A large file reuses its free pages, which are a small part of it.
const RECLAIM_UP_TO_BYTES: u64 = 64 << 20;
const WASTE_ALLOWED_BYTES: u64 = 128 << 10;
const IDLE_AFTER: Duration = Duration::from_secs(2);

pub(super) fn reclaim_if_idle(engine: &Engine) -> Result<()> {
    let is_idle = engine.last_commit.lock().take_if(|last| last.elapsed() >= IDLE_AFTER).is_some();
    if is_idle { reclaim(engine) } else { Ok(()) }
}

pub(super) fn reclaim(engine: &Engine) -> Result<()> {
    let rewrite_if_wasteful = |engine: &Engine| {
        let on_disk = engine.disk.size()?.on_disk;
        if on_disk > RECLAIM_UP_TO_BYTES || engine.fault.lock().is_some() {
            return Ok(());
        }
        let stats = engine.inspect(|txn| Ok(txn.stats()?))?;
        let needed = stats.stored_bytes() + stats.metadata_bytes();
        if on_disk > needed + needed / 4 + WASTE_ALLOWED_BYTES { engine.rewrite() } else { Ok(()) }
    };
    engine.submit_alone(rewrite_if_wasteful).wait()
}

/// One write can double the length of a full file. The new half takes no disk, but a copy's would.
pub(super) fn trim(engine: &Engine) -> Result<()> {
    let size = engine.disk.size()?;
    let is_sparse = size.len > size.on_disk + WASTE_ALLOWED_BYTES;
    if is_sparse && size.on_disk <= RECLAIM_UP_TO_BYTES && engine.fault.lock().is_none() {
        engine.shrink()
    } else {
        Ok(())
    }
}
