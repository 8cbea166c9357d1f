//! Sealing: rewriting runs of plain segments as compressed ones, one atomic commit each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::segments::{NewSegment, copy_rows, segment_at};
use super::{Commit, Result, Store, StoreError};
use crate::backend::{Backend, StrandId};
use crate::codec::{Effort, Encoder};

const TICK: Duration = Duration::from_millis(500);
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

/// The background thread.
pub(super) fn run(backend: &dyn Backend, backlog: &Mutex<Backlog>, stop: &Receiver<()>) {
    // On Linux this lowers one thread's priority, so that tokens come first on a busy machine.
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
    let stopped = |wait| stop.recv_timeout(wait) != Err(RecvTimeoutError::Timeout);
    let report = |strand, outcome: Result<()>| match outcome {
        Err(StoreError::Unavailable(_)) => backlog.lock().add(strand, 1, false),
        Err(error) => tracing::warn!(%error, "could not seal a strand"),
        Ok(()) => {}
    };
    while !stopped(TICK) {
        // Nothing could be saved, and compressing it again and again would waste a core.
        if backend.fault().is_some() {
            continue;
        }
        let due = backlog.lock().take_due();
        // In batches, which share a sync without holding many segments in memory.
        for strands in due.chunks(64) {
            let commits: Vec<_> =
                strands.iter().map(|&strand| (strand, seal_tail(backend, strand))).collect();
            for (strand, commit) in commits {
                report(
                    strand,
                    commit.and_then(|commits| commits.into_iter().try_for_each(Commit::wait)),
                );
            }
            if stopped(Duration::ZERO) {
                return;
            }
        }
        let idle = backlog.lock().strands.is_empty();
        if idle && let Err(error) = backend.reclaim_if_idle() {
            tracing::warn!(%error, "could not give free space back");
        }
    }
}

impl Store {
    /// Seals a session's new events now, rather than when it has gone quiet.
    pub fn seal(&self, id: &str) -> Result<()> {
        seal_tail(&*self.backend, self.session(id)?.stored.strand)?
            .into_iter()
            .try_for_each(Commit::wait)
    }
}

/// Consecutive segments that are to become one.
pub(super) struct Group {
    strand: StrandId,
    seqs: Range<u64>,
    plain_len: u64,
    /// The effort of its segment, while it has only one.
    alone: Option<Effort>,
}

fn seal_tail(backend: &dyn Backend, strand: StrandId) -> Result<Vec<Commit<()>>> {
    let first = backend.read(|txn| txn.first_unsealed(strand))?;
    let mut groups = first.map_or(Ok(Vec::new()), |first| plan(backend, strand, first))?;
    if let Some(group) = groups.first_mut() {
        backend.read(|txn| {
            while let Some(Ok(earlier)) =
                group.seqs.start.checked_sub(1).map(|seq| segment_at(txn, strand, seq))
                && earlier.plain_len() <= SMALL_BYTES.max(GROWTH * group.plain_len)
                && earlier.plain_len() + group.plain_len <= GROUP_BYTES
            {
                group.seqs.start = earlier.seqs.start;
                group.plain_len += earlier.plain_len();
            }
            Ok(())
        })?;
    }
    groups.iter().map(|group| group.seal(backend, Effort::Quick)).collect()
}

/// Groups a strand's segments from seq `from` on. Damaged ones are passed over.
pub(super) fn plan(backend: &dyn Backend, strand: StrandId, mut from: u64) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    loop {
        let next = backend.read(|txn| {
            Ok(txn
                .next_segment_start(strand, from)?
                .map(|start| (start, segment_at(txn, strand, start))))
        })?;
        let segment = match next {
            None => return Ok(groups),
            Some((_, Ok(segment))) => segment,
            Some((start, Err(StoreError::Damaged { .. }))) => {
                from = start.saturating_add(1);
                continue;
            }
            Some((_, Err(error))) => return Err(error),
        };
        from = segment.seqs.end;
        let plain_len = segment.plain_len();
        match groups.last_mut() {
            Some(group)
                if group.seqs.end == segment.seqs.start
                    && group.plain_len + plain_len <= GROUP_BYTES =>
            {
                (group.seqs.end, group.alone) = (from, None);
                group.plain_len += plain_len;
            }
            _ => groups.push(Group {
                strand,
                alone: Some(segment.effort()),
                seqs: segment.seqs,
                plain_len,
            }),
        }
    }
}

impl Group {
    pub fn is_sealed_at(&self, effort: Effort) -> bool {
        self.alone == Some(effort)
    }

    /// Compresses on this thread, and has the backend swap the result in. Events never change, so
    /// the swap is right whenever the strand still has segment boundaries at both ends.
    pub fn seal(&self, backend: &dyn Backend, effort: Effort) -> Result<Commit<()>> {
        let (strand, Range { start, end }) = (self.strand, self.seqs.clone());
        let (mut encoder, mut seq) = (Encoder::default(), start);
        while seq < end {
            match backend.read(|txn| segment_at(txn, strand, seq)) {
                Ok(segment) if segment.seqs.start == seq => {
                    seq = segment.seqs.end;
                    copy_rows(&segment.into_rows()?, end, &mut encoder)?;
                }
                // Deleted or resealed since it was planned, or else damaged, which `verify` reports.
                Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(Commit::ready(Ok(()))),
                Err(error) => return Err(error),
            }
        }
        let sealed = NewSegment::from(encoder.finish(effort)?);
        Ok(backend.submit(Box::new(move |txn| {
            txn.lock_strand(strand)?;
            let starts_there = txn.next_segment_start(strand, start)? == Some(start);
            let ends_there =
                segment_at(txn, strand, end - 1).is_ok_and(|last| last.seqs.end == end);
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
