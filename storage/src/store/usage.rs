//! Where the bytes go.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::segments::{Loaded, segment_at};
use super::{Result, Session, Store};
use crate::backend::{PackId, StrandId};
use crate::codec::Sizes;
use crate::view::{Pace, Samples, Stats, Totals};

/// Stored bytes by what they hold, and the size of the same as JSONL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = StorageUsage)]
pub struct Usage {
    /// What models generated.
    pub text: u64,
    /// Estimated from a sample, since they are compressed together with the text.
    pub token_boundaries: u64,
    pub times: u64,
    /// Prompts, tool lists, tool results and the structure of the log.
    pub other_events: u64,
    /// Attachments and settings.
    pub shared: u64,
    pub jsonl: u64,
}

impl Usage {
    fn add(&mut self, sizes: Sizes) {
        self.text += sizes.text;
        self.token_boundaries += sizes.boundaries;
        self.times += sizes.times;
        self.other_events += sizes.other;
    }

    pub fn stored(&self) -> u64 {
        self.text + self.token_boundaries + self.times + self.other_events + self.shared
    }
}

/// Figures for a whole store. What a fork inherited counts once.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = StoreTotals)]
pub struct StoreStats {
    pub sessions: u64,
    /// Sessions left out of the figures.
    pub damaged_sessions: u64,
    #[serde(flatten)]
    pub totals: Totals,
    #[serde(flatten)]
    pub pace: Pace,
    pub storage: Usage,
    /// Indexes, free pages, the unused ends of pages, and the dead members of packs.
    pub database_overhead: u64,
    pub disk_bytes: u64,
    pub file_bytes: u64,
}

impl Session<'_> {
    /// The session's figures, and the size of the segments that it reads, shared or not.
    pub fn stats(&self) -> Result<(Stats, Usage)> {
        let (stats, jsonl) = self.whole_stats()?;
        let mut usage = Usage { jsonl, ..Usage::default() };
        let (mut seq, mut segments) = (0, Vec::new());
        while let Some((strand, seqs)) = self.part_at(seq)? {
            segments.push((strand, seq));
            seq =
                self.read(Some(seq), |txn| segment_at(txn, strand, seq))?.seqs().end.min(seqs.end);
        }
        let sizes_of = |&(strand, seq): &(StrandId, u64)| {
            let loaded =
                self.read(Some(seq), |txn| Loaded::at(txn, self.open_packs, strand, seq))?;
            loaded.sizes().map_err(|error| error.at(&self.info().id, Some(seq)))
        };
        let sizes = segments.par_iter().map(sizes_of).collect::<Result<Vec<_>>>()?;
        sizes.into_iter().for_each(|sizes| usage.add(sizes));
        for id in self.blob_ids(0)? {
            usage.shared += self.backend.read(|txn| txn.blob_len(id))?;
        }
        Ok((stats, usage))
    }
}

impl Store {
    pub fn stats(&self) -> Result<StoreStats> {
        let (mut stats, mut samples) = (StoreStats::default(), Samples::default());
        let ids = self.ids_starting_with("", usize::MAX)?;
        stats.damaged_sessions = self.for_each_tally(&ids, |session, tally| {
            stats.sessions += 1;
            stats.totals += &tally.totals;
            stats.storage.jsonl += session.header_line().len() as u64 + 1 + tally.jsonl;
            tally.calls().for_each(|timing| samples.add(timing));
        })?;
        stats.pace = samples.pace();
        let mut segments = Vec::new();
        self.backend.read(|txn| {
            txn.segments(&mut |strand, seq, place| {
                segments.push((place.map(|it| it.pack), strand, seq))
            })
        })?;
        segments.sort_unstable();
        // A segment that is damaged, or has just been deleted, counts as overhead.
        let sizes_of = |&(pack, strand, seq): &(Option<PackId>, StrandId, u64)| {
            if let Some(pack) = pack.and_then(|id| self.open_packs.get(id)) {
                return pack.sizes(strand, seq).ok();
            }
            self.backend
                .read(|txn| Loaded::at(txn, &self.open_packs, strand, seq))
                .ok()?
                .sizes()
                .ok()
        };
        let packs = segments.par_chunk_by(|a, b| a.0.is_some() && a.0 == b.0);
        let sizes: Vec<_> = packs.flat_map_iter(|pack| pack.iter().filter_map(sizes_of)).collect();
        sizes.into_iter().for_each(|sizes| stats.storage.add(sizes));
        stats.storage.shared = self.backend.read(|txn| txn.total_blob_len())?;
        let size = self.backend.size()?;
        (stats.disk_bytes, stats.file_bytes) = (size.on_disk, size.len);
        stats.database_overhead = size.on_disk.saturating_sub(stats.storage.stored());
        Ok(stats)
    }
}
