//! Sealing: rewriting runs of plain segments as compressed ones, one atomic commit each.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::segments::{Found, Loaded, NewSegment, copy_rows, segment_at};
use super::{Commit, Result, Store, StoreError};
use crate::backend::StrandId;
use crate::codec::{Effort, Encoder, PackBuilder};

/// A strand is sealed once it has been quiet this long, or has this much waiting.
const QUIET: Duration = Duration::from_secs(2);
/// The same for a session in mid-turn, which is about to grow anyway.
const QUIET_WHILE_ACTIVE: Duration = Duration::from_secs(60);
const WAITING_BYTES: usize = 512 << 10;
/// Segments are gathered up to this size. It is above what an import aims for, so that a short
/// last segment can join the one before.
const GROUP_BYTES: u64 = 1280 << 10;
/// An earlier segment is taken in again if it is this small, or not much larger than what is new.
/// Each byte is then recompressed a bounded number of times, however slow the conversation.
const SMALL_BYTES: u64 = 128 << 10;
const GROWTH: u64 = 4;

/// What awaits the background thread.
#[derive(Default)]
pub(super) struct Backlog {
    /// For each strand, when it will count as quiet and how much is unsealed.
    strands: HashMap<StrandId, (Instant, usize)>,
}

impl Backlog {
    pub fn add(&mut self, strand: StrandId, bytes: usize, is_active: bool) {
        if bytes > 0 {
            let waiting = self.strands.get(&strand).map_or(0, |(_, waiting)| *waiting);
            let quiet = if is_active { QUIET_WHILE_ACTIVE } else { QUIET };
            self.strands.insert(strand, (Instant::now() + quiet, waiting + bytes));
        }
    }

    pub fn add_overdue(&mut self, strand: StrandId) {
        self.add(strand, WAITING_BYTES, false);
    }

    fn take_due(&mut self) -> Vec<StrandId> {
        let due = |_: &StrandId, (quiet_at, bytes): &mut (Instant, usize)| {
            *quiet_at <= Instant::now() || *bytes >= WAITING_BYTES
        };
        self.strands.extract_if(due).map(|(strand, _)| strand).collect()
    }
}

/// Consecutive segments that are to become one.
pub(super) struct Group {
    strand: StrandId,
    seqs: Range<u64>,
    plain_len: u64,
    /// The effort of its segment, while it has only one. A packed one counts as quickly sealed.
    alone: Option<Effort>,
}

impl Group {
    pub fn fits_a_pack(&self) -> bool {
        self.plain_len <= PackBuilder::LARGEST_MEMBER_BYTES
    }

    pub fn is_sealed_at(&self, effort: Effort) -> bool {
        self.alone == Some(effort)
    }
}

impl Store {
    /// Seals a session's new events now, rather than when it has gone quiet.
    pub fn seal(&self, id: &str) -> Result<()> {
        self.seal_tail(self.session(id)?.stored.strand)?.into_iter().try_for_each(Commit::wait)
    }

    pub(super) fn seal_what_is_due(&self) {
        // Nothing could be saved, and compressing it again and again would waste a core.
        if self.fault().is_some() {
            return;
        }
        let due = self.backlog.lock().take_due();
        // In batches, which share a sync without holding many segments in memory.
        for strands in due.chunks(64).take_while(|_| self.closing.check().is_ok()) {
            let commits: Vec<_> = strands.iter().map(|&strand| self.seal_tail(strand)).collect();
            for (&strand, commits) in strands.iter().zip(commits) {
                match commits.and_then(|commits| commits.into_iter().try_for_each(Commit::wait)) {
                    Err(StoreError::Unavailable(_)) => self.backlog.lock().add(strand, 1, false),
                    Err(error) => tracing::warn!(%error, "could not seal a strand"),
                    Ok(()) => {}
                }
            }
            self.refresh_tallies(strands);
        }
    }

    fn seal_tail(&self, strand: StrandId) -> Result<Vec<Commit<()>>> {
        let first = self.backend.read(|txn| txn.first_unsealed(strand))?;
        let mut groups = first.map_or(Ok(Vec::new()), |first| self.plan_groups(strand, first))?;
        if let Some(group) = groups.first_mut() {
            self.backend.read(|txn| {
                while let Some(Ok(earlier)) =
                    group.seqs.start.checked_sub(1).map(|seq| segment_at(txn, strand, seq))
                    && earlier.plain_len() <= SMALL_BYTES.max(GROWTH * group.plain_len)
                    && earlier.plain_len() + group.plain_len <= GROUP_BYTES
                {
                    group.seqs.start = earlier.seqs().start;
                    group.plain_len += earlier.plain_len();
                }
                Ok(())
            })?;
        }
        groups.iter().map(|group| self.seal_group(group, Effort::Quick)).collect()
    }

    /// Groups a strand's segments from seq `from` on. Damaged ones are passed over.
    pub(super) fn plan_groups(&self, strand: StrandId, mut from: u64) -> Result<Vec<Group>> {
        let mut groups: Vec<Group> = Vec::new();
        loop {
            let next = self.backend.read(|txn| {
                let start = txn.next_segment_start(strand, from)?;
                Ok(start.map(|start| (start, segment_at(txn, strand, start))))
            })?;
            let found = match next {
                None => return Ok(groups),
                Some((_, Ok(found))) => found,
                Some((start, Err(StoreError::Damaged { .. }))) => {
                    from = start.saturating_add(1);
                    continue;
                }
                Some((_, Err(error))) => return Err(error),
            };
            let (seqs, plain_len) = (found.seqs(), found.plain_len());
            from = seqs.end;
            match groups.last_mut() {
                Some(group)
                    if group.seqs.end == seqs.start
                        && group.plain_len + plain_len <= GROUP_BYTES =>
                {
                    (group.seqs.end, group.alone) = (from, None);
                    group.plain_len += plain_len;
                }
                _ => {
                    let effort = match found {
                        Found::Loose(segment) => segment.effort(),
                        Found::Packed { .. } => Effort::Quick,
                    };
                    groups.push(Group { strand, alone: Some(effort), seqs, plain_len });
                }
            }
        }
    }

    /// Compresses on this thread, and has the backend swap the result in. Events never change, so
    /// the swap is right whenever the strand still has segment boundaries at both ends.
    pub(super) fn seal_group(&self, group: &Group, effort: Effort) -> Result<Commit<()>> {
        let (strand, Range { start, end }) = (group.strand, group.seqs.clone());
        let (mut encoder, mut seq) = (Encoder::default(), start);
        while seq < end {
            let loaded = self.backend.read(|txn| Loaded::at(txn, &self.open_packs, strand, seq));
            match loaded {
                Ok(loaded) if loaded.seqs.start == seq => {
                    seq = loaded.seqs.end;
                    copy_rows(&loaded.into_rows()?, end, &mut encoder)?;
                }
                // Deleted or resealed since it was planned, or else damaged, which `verify` reports.
                Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(Commit::ready(Ok(()))),
                Err(error) => return Err(error),
            }
        }
        let sealed = NewSegment::from(encoder.finish(effort)?);
        Ok(self.backend.submit(Box::new(move |txn| {
            txn.lock_strand(strand)?;
            let starts_there = txn.next_segment_start(strand, start)? == Some(start);
            let ends_there =
                segment_at(txn, strand, end - 1).is_ok_and(|last| last.seqs().end == end);
            if !starts_there || !ends_there {
                return Ok(());
            }
            txn.remove_segments(strand, start..=end - 1)?;
            txn.add_segment(strand, &sealed)?;
            if txn.first_unsealed(strand)?.is_some_and(|first| (start..end).contains(&first)) {
                let next = txn.next_segment_start(strand, end)?;
                txn.set_first_unsealed(strand, next)?;
            }
            Ok(())
        })))
    }
}
