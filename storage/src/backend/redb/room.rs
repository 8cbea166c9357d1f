//! Keeping room for deletes, and finding room for other writes again once the disk is full.
//!
//! redb never overwrites a page in use, so even a delete needs new space. Other writes are
//! therefore taken only while a reserve is held, and a delete that fails is given the reserve.

use super::engine::Engine;
use crate::backend::{Result, Write};

/// Writes resume once this much fits: enough that a model is not called only to lose its answer.
const PROBE_BYTES: u64 = 512 << 10;

/// A delete copies a path in each table, and writes lists that grow with the size of the file.
fn reserve_bytes(engine: &Engine) -> Result<u64> {
    const MIB: u64 = 1 << 20;
    Ok(MIB * (1 + engine.disk.size()?.len / (512 * MIB)))
}

/// Keeps the reserve in step with the size of the file.
pub(super) fn hold_reserve(engine: &Engine) -> Result<()> {
    Ok(engine.disk.set_reserve(reserve_bytes(engine)?)?)
}

/// Takes the reserve, provided that there is space to spare beyond it.
pub(super) fn secure_reserve(engine: &Engine) -> Result<()> {
    let take = || {
        engine.disk.set_reserve(reserve_bytes(engine)? + PROBE_BYTES)?;
        hold_reserve(engine)
    };
    if take().is_ok() {
        return Ok(());
    }
    release_free_pages(engine);
    take()
}

/// Gives all the room that there is to a delete that has just failed.
pub(super) fn make_room_for_removal(engine: &Engine) -> Result<()> {
    engine.disk.set_reserve(0)?;
    release_free_pages(engine);
    engine.reopen_after(|disk| Ok(disk.lengthen()?))
}

/// Free pages inside the file are not enough: the file is sparse, and redb cannot tell a page that
/// has a disk block from a hole that needs one. Finding them reads the whole file, and readers
/// wait meanwhile.
fn release_free_pages(engine: &Engine) {
    if engine.take_may_have_free_pages()
        && let Err(error) = engine.reopen_after(|disk| disk.release_free_pages())
    {
        tracing::warn!(%error, "could not give free space back");
    }
}

/// Whether ordinary writes would fit again.
pub(super) fn probe(engine: &Engine) -> Result<()> {
    const NO_STRAND: u64 = u64::MAX;
    let filler = vec![1; PROBE_BYTES as usize];
    secure_reserve(engine)?;
    engine.disk.sync_directory()?;
    engine.commit(|tables| tables.put_scratch(NO_STRAND, 0, &filler))?;
    engine.commit(|tables| tables.clear_scratch(NO_STRAND))
}
