//! Making the file as small as it can be.

use std::path::PathBuf;

use rayon::prelude::*;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};

use super::engine::Engine;
use super::tables::READERS;
use super::{Commit, Result, Store, StoreError, seal};
use crate::codec::Effort;

/// Rewriting holds up writers for as long as it takes to copy the file, so unasked it is done only
/// for small ones. A large file reuses its free pages, which are a small part of it.
const RECLAIM_UP_TO_BYTES: u64 = 64 << 20;
const WASTE_ALLOWED_BYTES: u64 = 128 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Compaction {
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub segments_rewritten: u64,
    /// Where the old file was kept, if some of its pages could not be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damaged_file: Option<PathBuf>,
}

impl Store {
    /// Seals everything at `effort`, then moves it to a new file that holds nothing deleted.
    /// Reads go on throughout, writes wait only for the move, and a kill at any point loses nothing.
    /// It also mends a damaged file, by leaving out the pages that cannot be read.
    pub fn compact(&self, effort: Effort) -> Result<Compaction> {
        let engine = &*self.engine;
        let rewrite = || engine.submit_alone(Engine::rewrite_what_is_readable).wait();
        let bytes_before = engine.disk.size()?.on_disk;
        let mut damaged_file = None;
        let segments_rewritten = match self.seal_everything(effort) {
            Err(StoreError::FileDamaged(_)) => {
                damaged_file = rewrite()?;
                self.seal_everything(effort)?
            }
            sealed => sealed?,
        };
        let damaged_file = rewrite()?.or(damaged_file);
        if let Some(path) = &damaged_file {
            tracing::warn!(path = %path.display(), "left out damaged pages, and kept the old file");
        }
        let bytes_after = engine.disk.size()?.on_disk;
        Ok(Compaction { bytes_before, bytes_after, segments_rewritten, damaged_file })
    }

    /// Also drops the replaced settings that 0.1 kept. Returns the number of segments written.
    fn seal_everything(&self, effort: Effort) -> Result<u64> {
        let engine = &*self.engine;
        engine.submit_removal(|tables| tables.release_replaced_settings()).wait()?;
        let mut logs = engine.read(|txn| {
            txn.open_table(READERS)?
                .iter()?
                .map(|entry| Ok(entry?.0.value().0))
                .collect::<Result<Vec<_>>>()
        })?;
        logs.dedup();
        let mut segments_rewritten = 0;
        for logs in logs.chunks(256) {
            let plans =
                logs.iter().map(|&log| seal::plan(engine, log, 0)).collect::<Result<Vec<_>>>()?;
            let groups: Vec<_> =
                plans.iter().flatten().filter(|group| !group.is_sealed_at(effort)).collect();
            segments_rewritten += groups.len() as u64;
            let commits: Vec<_> =
                groups.par_iter().map(|group| group.seal(engine, effort)).collect::<Result<_>>()?;
            commits.into_iter().try_for_each(Commit::wait)?;
        }
        Ok(segments_rewritten)
    }

    /// Gives free pages back if the store is small and has many. An open store does this by itself
    /// when idle; a short-lived process calls it before it exits.
    pub fn reclaim(&self) -> Result<()> {
        reclaim(&self.engine)
    }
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
