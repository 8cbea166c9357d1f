//! Making the store as small as it can be.

use std::path::PathBuf;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Commit, Result, Store, StoreError, seal};
use crate::codec::Effort;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Compaction {
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub segments_rewritten: u64,
    /// Where the old file was kept, if some of its pages could not be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, nullable = false)]
    pub damaged_file: Option<PathBuf>,
}

impl Store {
    /// Seals everything at `effort`, then moves it to a new file that holds nothing deleted.
    /// Reads go on throughout, writes wait only for the move, and a kill at any point loses nothing.
    /// It also mends a damaged file, by leaving out the pages that cannot be read.
    pub fn compact(&self, effort: Effort) -> Result<Compaction> {
        let backend = &*self.backend;
        let bytes_before = backend.size()?.on_disk;
        let mut damaged_file = None;
        let segments_rewritten = match self.seal_everything(effort) {
            Err(StoreError::FileDamaged(_)) => {
                damaged_file = backend.rewrite()?;
                self.seal_everything(effort)?
            }
            sealed => sealed?,
        };
        let damaged_file = backend.rewrite()?.or(damaged_file);
        if let Some(path) = &damaged_file {
            tracing::warn!(path = %path.display(), "left out damaged pages, and kept the old file");
        }
        let bytes_after = backend.size()?.on_disk;
        Ok(Compaction { bytes_before, bytes_after, segments_rewritten, damaged_file })
    }

    /// Returns the number of segments written.
    fn seal_everything(&self, effort: Effort) -> Result<u64> {
        let backend = &*self.backend;
        let mut strands = Vec::new();
        backend.read(|txn| txn.strands(&mut |id, _| strands.push(id)))?;
        let mut segments_rewritten = 0;
        for strands in strands.chunks(256) {
            let plans = strands
                .iter()
                .map(|&strand| seal::plan(backend, strand, 0))
                .collect::<Result<Vec<_>>>()?;
            let groups: Vec<_> =
                plans.iter().flatten().filter(|group| !group.is_sealed_at(effort)).collect();
            segments_rewritten += groups.len() as u64;
            let commits: Vec<_> = groups
                .par_iter()
                .map(|group| group.seal(backend, effort))
                .collect::<Result<_>>()?;
            commits.into_iter().try_for_each(Commit::wait)?;
        }
        Ok(segments_rewritten)
    }

    /// Gives free pages back if the store is small and has many. An open store does this by itself
    /// when idle; a short-lived process calls it before it exits.
    pub fn reclaim(&self) -> Result<()> {
        self.backend.reclaim()
    }
}
