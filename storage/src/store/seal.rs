//! Sealing: rewriting runs of records as compressed segments, one atomic commit each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use redb::ReadableTable;

use super::engine::Engine;
use super::logs::{Loaded, NewSegment, next_segment_start, segment_at};
use super::tables::{BLOBS, LogId, RECORDS, UNSEALED, remove_pieces};
use super::{Commit, Result, Store, StoreError, compact};
use crate::codec::{Effort, Encoder};

const TICK: Duration = Duration::from_millis(500);
/// A log is sealed once it has been quiet this long, or has this much waiting.
const QUIET: Duration = Duration::from_secs(2);
/// The same for a session in mid-turn, which is about to grow anyway.
const QUIET_WHILE_ACTIVE: Duration = Duration::from_secs(60);
const WAITING_BYTES: usize = 512 << 10;
/// Records are gathered up to this size. It is above what an import aims for, so that a short
/// last segment can join the one before.
const GROUP_BYTES: u64 = 1280 << 10;
/// An earlier segment is taken in again if it is this small, or not much larger than what is new.
/// Each byte is then recompressed a bounded number of times, however slow the conversation.
const SMALL_BYTES: u64 = 128 << 10;
const GROWTH: u64 = 4;

/// What awaits the background thread.
#[derive(Default)]
pub(super) struct Backlog {
    /// For each log, when it will count as quiet and how much is unsealed.
    logs: HashMap<LogId, (Instant, usize)>,
    /// Cleared once free space has been looked at.
    last_commit: Option<Instant>,
}

impl Backlog {
    pub fn add(&mut self, log: LogId, bytes: usize, is_active: bool) {
        if bytes > 0 {
            let waiting = self.logs.get(&log).map_or(0, |(_, waiting)| *waiting);
            let quiet = if is_active { QUIET_WHILE_ACTIVE } else { QUIET };
            self.logs.insert(log, (Instant::now() + quiet, waiting + bytes));
        }
    }

    pub fn add_overdue(&mut self, log: LogId) {
        self.add(log, WAITING_BYTES, false);
    }

    pub fn note_commit(&mut self) {
        self.last_commit = Some(Instant::now());
    }

    fn take_due(&mut self) -> Vec<LogId> {
        let due = |_: &LogId, (quiet_at, bytes): &mut (Instant, usize)| {
            *quiet_at <= Instant::now() || *bytes >= WAITING_BYTES
        };
        self.logs.extract_if(due).map(|(log, _)| log).collect()
    }

    fn take_idle(&mut self) -> bool {
        self.logs.is_empty() && self.last_commit.take_if(|last| last.elapsed() >= QUIET).is_some()
    }
}

/// The background thread.
pub(super) fn run(engine: &Engine, stop: &Receiver<()>) {
    // On Linux this lowers one thread's priority, so that tokens come first on a busy machine.
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
    let stopped = |wait| stop.recv_timeout(wait) != Err(RecvTimeoutError::Timeout);
    let report = |log, outcome: Result<()>| match outcome {
        Err(StoreError::Unavailable(_)) => engine.backlog.lock().add(log, 1, false),
        Err(error) => tracing::warn!(%error, "could not seal a log"),
        Ok(()) => {}
    };
    while !stopped(TICK) {
        // Nothing could be saved, and compressing it again and again would waste a core.
        if engine.fault.lock().is_some() {
            continue;
        }
        let due = engine.backlog.lock().take_due();
        // In batches, which share a sync without holding many segments in memory.
        for logs in due.chunks(64) {
            let commits: Vec<_> = logs.iter().map(|&log| (log, seal_tail(engine, log))).collect();
            for (log, commit) in commits {
                report(
                    log,
                    commit.and_then(|commits| commits.into_iter().try_for_each(Commit::wait)),
                );
            }
            if stopped(Duration::ZERO) {
                return;
            }
        }
        let idle = engine.backlog.lock().take_idle();
        if idle && let Err(error) = compact::reclaim(engine) {
            tracing::warn!(%error, "could not give free space back");
        }
    }
}

impl Store {
    /// Seals a session's new events now, rather than when it has gone quiet.
    pub fn seal(&self, id: &str) -> Result<()> {
        seal_tail(&self.engine, self.session(id)?.record.log)?
            .into_iter()
            .try_for_each(Commit::wait)
    }
}

/// Consecutive segments that are to become one.
pub(super) struct Group {
    log: LogId,
    seqs: Range<u64>,
    plain_len: u64,
    /// The effort of its segment, while it has only one.
    alone: Option<Effort>,
}

fn seal_tail(engine: &Engine, log: LogId) -> Result<Vec<Commit<()>>> {
    let first =
        engine.read(|txn| Ok(txn.open_table(UNSEALED)?.get(log)?.map(|seq| seq.value())))?;
    let mut groups = first.map_or(Ok(Vec::new()), |first| plan(engine, log, first))?;
    if let Some(group) = groups.first_mut() {
        engine.read(|txn| {
            let records = txn.open_table(RECORDS)?;
            while let Some(Ok(earlier)) =
                group.seqs.start.checked_sub(1).map(|seq| segment_at(&records, log, seq))
                && earlier.plain_len() <= SMALL_BYTES.max(GROWTH * group.plain_len)
                && earlier.plain_len() + group.plain_len <= GROUP_BYTES
            {
                group.seqs.start = earlier.seqs.start;
                group.plain_len += earlier.plain_len();
            }
            Ok(())
        })?;
    }
    groups.iter().map(|group| group.seal(engine, Effort::Quick)).collect()
}

/// Groups a log's segments from seq `from` on. Damaged ones are passed over.
pub(super) fn plan(engine: &Engine, log: LogId, mut from: u64) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    loop {
        let next = engine.read(|txn| {
            let records = txn.open_table(RECORDS)?;
            Ok(next_segment_start(&records, log, from)?
                .map(|start| (start, segment_at(&records, log, start))))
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
                log,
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

    /// Compresses on this thread, and has the writer swap the result in. Events never change, so
    /// the swap is right whenever the log still has segment boundaries at both ends.
    pub fn seal(&self, engine: &Engine, effort: Effort) -> Result<Commit<()>> {
        let (log, Range { start, end }) = (self.log, self.seqs.clone());
        let (mut encoder, mut seq) = (Encoder::default(), start);
        while seq < end {
            let loaded = engine.read(|txn| {
                Loaded::at(&txn.open_table(RECORDS)?, &txn.open_table(BLOBS)?, log, seq)
            });
            match loaded {
                Ok(loaded) if loaded.segment.seqs.start == seq => {
                    seq = loaded.segment.seqs.end;
                    loaded.copy_into(&mut encoder, end)?;
                }
                // Deleted or resealed since it was planned, or else damaged, which `verify` reports.
                Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(Commit::ready(Ok(()))),
                Err(error) => return Err(error),
            }
        }
        let sealed = NewSegment::from(encoder.finish(effort)?);
        Ok(engine.submit(move |tables| {
            let starts_there = next_segment_start(&tables.records, log, start)? == Some(start);
            if !starts_there
                || !segment_at(&tables.records, log, end - 1).is_ok_and(|last| last.seqs.end == end)
            {
                return Ok(());
            }
            remove_pieces(&mut tables.records, log, start..=end - 1)?;
            tables.put_segment(log, &sealed)?;
            if tables.unsealed.get(log)?.is_some_and(|first| (start..end).contains(&first.value()))
            {
                match next_segment_start(&tables.records, log, end)? {
                    Some(next) => tables.unsealed.insert(log, next)?,
                    None => tables.unsealed.remove(log)?,
                };
            }
            Ok(())
        }))
    }
}
