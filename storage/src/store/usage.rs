//! Where the bytes go.

use std::collections::HashMap;

use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::segments::Loaded;
use super::{Result, Session, Store, StoreError, strands};
use crate::backend::Part;
use crate::codec::Streams;
use crate::log::EventType;
use crate::view::{Entry, Event, Reader, Stats, Totals};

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
    /// Returns where the segment ends.
    fn add_segment(&mut self, loaded: Loaded<'_>) -> Result<u64> {
        let (end, sizes) = (loaded.seqs.end, loaded.sizes()?);
        self.text += sizes.text;
        self.token_boundaries += sizes.boundaries;
        self.times += sizes.times;
        self.other_events += sizes.other;
        Ok(end)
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
    pub storage: Usage,
    /// Indexes, free pages, the unused ends of pages, and the dead members of packs.
    pub database_overhead: u64,
    pub disk_bytes: u64,
    pub file_bytes: u64,
}

/// The size as JSONL of the events up to the end of each part, which all its branches share.
type InheritedBytes = Mutex<HashMap<Part, u64>>;

/// A session, read once.
struct Measured {
    stats: Stats,
    jsonl: u64,
}

impl Session<'_> {
    /// The session's figures, and the size of the segments that it reads, shared or not.
    pub fn stats(&self) -> Result<(Stats, Usage)> {
        let Measured { stats, jsonl } = self.measure(0)?;
        let mut usage = Usage { jsonl, ..Usage::default() };
        let mut seq = 0;
        while let Some((strand, seqs)) = self.part_at(seq)? {
            let loaded = self.backend.read(|txn| Loaded::at(txn, self.open_packs, strand, seq));
            let end = loaded.and_then(|loaded| usage.add_segment(loaded));
            seq = end.map_err(|error| error.at(&self.info().id, Some(seq)))?.min(seqs.end);
        }
        for id in self.blob_ids(0)? {
            usage.shared += self.backend.read(|txn| txn.blob_len(id))?;
        }
        Ok((stats, usage))
    }

    /// Its own totals, and the size of all its JSONL.
    fn measure_own(&self, known: &InheritedBytes) -> Result<(Totals, u64)> {
        let start = if self.was_forked_between_steps()? { self.strand_start() } else { 0 };
        let Measured { stats, jsonl } = self.measure(start)?;
        let inherited = self.jsonl_of(self.stored.base.filter(|_| start > 0), known)?;
        Ok((stats.own.unwrap_or(stats.totals), inherited + jsonl))
    }

    /// Then its own figures do not depend on what it inherited.
    fn was_forked_between_steps(&self) -> Result<bool> {
        let after_marker = self.strand_start() + 1;
        if !self.stored.opens_idle || after_marker >= self.info().events {
            return Ok(self.stored.opens_idle);
        }
        let mut cursor = self.cursor(Streams::Omit);
        let row = cursor.row(after_marker)?;
        let closers = [EventType::ToolCall, EventType::ToolResult, EventType::StepEnd];
        Ok(!closers.into_iter().any(|closer| row.is(closer)))
    }

    /// The size of the events up to the end of `base`, reading only the parts that are not `known`.
    fn jsonl_of(&self, mut base: Option<Part>, known: &InheritedBytes) -> Result<u64> {
        let (mut unknown, mut bytes) = (Vec::new(), 0);
        while let Some(part) = base {
            if let Some(known) = known.lock().get(&part) {
                bytes = *known;
                break;
            }
            base = self.read(None, |txn| strands::inherited(txn, part))?.base;
            unknown.push((part, base.map_or(0, |earlier| earlier.end)));
        }
        for (part, mut seq) in unknown.into_iter().rev() {
            let mut cursor = self.cursor_of(part, seq);
            while seq < part.end {
                let line = cursor.line(seq)?;
                (seq, bytes) = (line.seqs.end, bytes + line.text.len() as u64 + 1);
            }
            known.lock().insert(part, bytes);
        }
        Ok(bytes)
    }

    fn measure(&self, mut seq: u64) -> Result<Measured> {
        let (mut cursor, mut reader) =
            (self.cursor(Streams::Include), Reader::new(Streams::Include));
        let mut jsonl = self.header_line().len() as u64 + 1;
        // Older formats give the length of what was inherited, and newer ones mark its end.
        let seed_length = self.header()?.seed_length.unwrap_or(0);
        let mut stats = Stats::default();
        let mut count = |entry: Entry| {
            stats.push(&entry);
            if entry.seq < seed_length
                || matches!(entry.event, Event::EndSeed(end) if end.inherited)
            {
                stats.inherited = Some(stats.totals.clone());
            }
        };
        while seq < self.info().events {
            let row = cursor.row(seq)?;
            reader.push(&row, &mut count);
            (seq, jsonl) = (row.end(), jsonl + row.line.len() as u64 + 1);
        }
        reader.flush(count);
        stats.own = stats.inherited.as_ref().map(|inherited| stats.totals.less(inherited));
        Ok(Measured { stats, jsonl })
    }
}

impl Store {
    /// Reads every session.
    pub fn stats(&self) -> Result<StoreStats> {
        let ids = self.ids_in_stored_order()?;
        let known = InheritedBytes::default();
        let measure = |id: &String| self.session(id)?.measure_own(&known);
        let mut stats = StoreStats::default();
        for outcome in ids.par_iter().map(measure).collect::<Vec<_>>() {
            match outcome {
                Ok((totals, jsonl)) => {
                    stats.sessions += 1;
                    stats.totals += &totals;
                    stats.storage.jsonl += jsonl;
                }
                Err(StoreError::Damaged { .. }) => stats.damaged_sessions += 1,
                Err(StoreError::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let mut segments = Vec::new();
        self.backend.read(|txn| {
            txn.segments(&mut |strand, seq, place| {
                segments.push((place.map(|it| it.pack), strand, seq))
            })
        })?;
        segments.sort_unstable();
        for (_pack, strand, seq) in segments {
            // A segment that is damaged, or has just been deleted, counts as overhead.
            let loaded = self.backend.read(|txn| Loaded::at(txn, &self.open_packs, strand, seq));
            loaded.and_then(|loaded| stats.storage.add_segment(loaded)).ok();
        }
        stats.storage.shared = self.backend.read(|txn| txn.total_blob_len())?;
        let size = self.backend.size()?;
        (stats.disk_bytes, stats.file_bytes) = (size.on_disk, size.len);
        stats.database_overhead = size.on_disk.saturating_sub(stats.storage.stored());
        Ok(stats)
    }
}
