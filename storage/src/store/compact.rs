//! Making the store as small as it can be.

use std::path::PathBuf;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::packing::Purpose;
use super::upkeep::Upkeep;
use super::{Commit, Result, Store, StoreError};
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
    /// Packs everything at `effort`, then moves it to a new file that holds nothing deleted. Reads
    /// and writes go on throughout, and a kill at any point loses nothing. It also mends a damaged
    /// file, by leaving out the pages that cannot be read.
    pub fn compact(&self, effort: Effort) -> Result<Compaction> {
        let mut upkeep = self.upkeep.lock();
        let bytes_before = self.backend.size()?.on_disk;
        let mut damaged_file = None;
        let segments_rewritten = match self.compact_sound_file(&mut upkeep, effort) {
            Err(StoreError::FileDamaged(_)) => {
                damaged_file = self.backend.mend_file()?;
                if let Some(path) = &damaged_file {
                    tracing::warn!(path = %path.display(), "left out damaged pages, and kept the old file");
                }
                self.compact_sound_file(&mut upkeep, effort).map_err(|error| match error {
                    // Its own advice would be to compact.
                    StoreError::FileDamaged(cause) => StoreError::damaged(format!(
                        "{cause}; delete the sessions that `dsh verify` names, and compact again"
                    )),
                    other => other,
                })?
            }
            outcome => outcome?,
        };
        let bytes_after = self.backend.size()?.on_disk;
        Ok(Compaction { bytes_before, bytes_after, segments_rewritten, damaged_file })
    }

    fn compact_sound_file(&self, upkeep: &mut Upkeep, effort: Effort) -> Result<u64> {
        self.backend.mend_indexes()?;
        let too_large_to_pack = self.seal_everything(effort)?;
        Ok(too_large_to_pack + self.erase(upkeep, Purpose::Compaction(effort))?)
    }

    /// Joins each strand's segments into as few as can be. Those that no pack will take are sealed
    /// at `effort`, and counted.
    fn seal_everything(&self, effort: Effort) -> Result<u64> {
        let mut strands = Vec::new();
        self.backend.read(|txn| txn.strands(&mut |id, _| strands.push(id)))?;
        let mut count = 0;
        for strands in strands.chunks(256) {
            let mut work = Vec::new();
            for &strand in strands {
                for group in self.plan_groups(strand, 0)? {
                    let effort = if group.fits_a_pack() { Effort::Quick } else { effort };
                    if !group.is_sealed_at(effort) {
                        count += u64::from(!group.fits_a_pack());
                        work.push((group, effort));
                    }
                }
            }
            let commits = work.par_iter().map(|(group, effort)| self.seal_group(group, *effort));
            commits.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(Commit::wait)?;
            self.refresh_tallies(strands);
        }
        Ok(count)
    }
}
