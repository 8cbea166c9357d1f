//! What keeps a store small, and erases deleted text, without being asked. `docs/storage.md` gives
//! the rules. No write waits for any of it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::packing::Purpose;
use super::{Result, Store, StoreError};
use crate::backend::PackId;
use crate::now_ms;

/// A store is idle after this long without a commit. It is longer than sealing waits.
const IDLE_AFTER: Duration = Duration::from_secs(3);
/// A store that is never idle is looked at this often all the same.
const BUSY_ROUND_EVERY: Duration = Duration::from_secs(600);
/// Rounds that find nothing to do, or fail, take at most one part in this many of the time.
const REST_FACTOR: u32 = 100;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_secs(3600);
/// Of the processes that share a store, one at a time does a round.
const DUTY: &str = "upkeep";
const LONGEST_DUTY: Duration = Duration::from_secs(300);

/// Erasing writes the whole file, so a larger store gathers deletions for longer.
fn erasure_delay(store_bytes: u64) -> Duration {
    const PER_MIB: Duration = Duration::from_secs(60);
    let delay = PER_MIB.mul_f64(store_bytes as f64 / f64::from(1 << 20));
    delay.clamp(Duration::from_secs(10), Duration::from_secs(20 * 3600))
}

#[derive(Default)]
pub(super) struct Upkeep {
    changed_bytes_at_rewrite: u64,
    /// Whether the waste that earlier processes left has been measured.
    has_measured: bool,
    /// Routine packing would otherwise choose these again and again.
    pub damaged_packs: HashSet<PackId>,
}

/// Held by whoever is packing or rewriting, since two would undo each other's work.
#[derive(Default)]
pub(super) struct UpkeepLock {
    upkeep: Mutex<Upkeep>,
    waiting: AtomicUsize,
}

impl UpkeepLock {
    pub fn lock(&self) -> MutexGuard<'_, Upkeep> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let upkeep = self.upkeep.lock();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        upkeep
    }

    /// Work that can be put off gives way once someone is waiting.
    pub fn is_awaited(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}

/// Decides when the next round is due.
pub(super) struct Schedule {
    /// When the last round started, and how much had been changed by then.
    last_round: Instant,
    changed_bytes: Option<u64>,
    resting_until: Instant,
    /// The time of the last deletion whose room has been given back on a full disk.
    made_room_after: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Round {
    Erasure,
    Idle,
    Busy,
    DiskFull,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            last_round: Instant::now(),
            changed_bytes: None,
            resting_until: Instant::now(),
            made_room_after: None,
        }
    }

    pub fn run_if_due(&mut self, store: &Store) {
        let (started, activity) = (Instant::now(), store.backend.activity());
        let fault = store.fault();
        if started < self.resting_until && fault.is_none() {
            return;
        }
        let round = if fault.is_none() && store.is_erasure_due().unwrap_or(false) {
            Round::Erasure
        } else if let Some(fault) = fault {
            let last_deletion = store.backend.read(|txn| txn.deletions()).unwrap_or_default();
            let last_deletion = last_deletion.map(|times| *times.end());
            let is_new =
                std::mem::replace(&mut self.made_room_after, last_deletion) != last_deletion;
            if !is_new || !matches!(fault, StoreError::Unavailable(_)) {
                return;
            }
            Round::DiskFull
        } else if self.changed_bytes == Some(activity.changed_bytes) {
            return;
        } else if activity.last_commit.elapsed() >= IDLE_AFTER {
            self.changed_bytes = Some(activity.changed_bytes);
            Round::Idle
        } else if self.last_round.elapsed() >= BUSY_ROUND_EVERY {
            Round::Busy
        } else {
            return;
        };
        let roster = store.roster();
        if roster.is_some_and(|roster| roster.take_duty(DUTY, LONGEST_DUTY) != Ok(true)) {
            self.changed_bytes = None;
            self.resting_until = started + IDLE_AFTER;
            return;
        }
        self.last_round = started;
        // The allocator keeps a thread's memory for as long as the thread lives.
        let outcome = std::thread::scope(|scope| scope.spawn(|| store.keep_up(round)).join());
        roster.map(|roster| roster.end_duty(DUTY));
        let rest = (started.elapsed() * REST_FACTOR).min(LONGEST_REST);
        let rest = match outcome {
            Ok(Ok(true)) => Duration::ZERO,
            Ok(Ok(false)) => rest,
            Ok(Err(_)) | Err(_) => {
                if let (Ok(Err(error)), Ok(())) = (outcome, store.closing.check()) {
                    tracing::warn!(%error, "could not pack the store, or erase deleted text");
                }
                self.changed_bytes = None;
                rest.max(REST_AFTER_FAILURE)
            }
        };
        self.resting_until = Instant::now() + rest;
    }
}

impl Store {
    /// Packs the small sessions that an import has added, and gives free space back if that is
    /// worth doing. An open store does more by itself; a short-lived process calls this last.
    pub fn reclaim(&self) -> Result<()> {
        let mut upkeep = self.upkeep.lock();
        upkeep.has_measured = true;
        self.seal_what_is_due();
        self.pack(&mut upkeep, Purpose::AfterImport)?;
        self.rewrite_if_wasteful(&mut upkeep).map(drop)
    }

    /// Returns whether there was anything to do.
    fn keep_up(&self, round: Round) -> Result<bool> {
        let mut upkeep = self.upkeep.lock();
        match round {
            // A compaction may have done it while this waited for the lock.
            Round::Erasure if !self.is_erasure_due()? => Ok(false),
            Round::Erasure => self.erase(&mut upkeep, Purpose::Erasure).map(|_| true),
            Round::DiskFull => self.pack(&mut upkeep, Purpose::MakingRoom).map(|_| true),
            Round::Busy => Ok(self.pack(&mut upkeep, Purpose::Routine)? > 0),
            Round::Idle => {
                let has_packed = self.pack(&mut upkeep, Purpose::Routine)? > 0;
                if self.upkeep.is_awaited() {
                    return Ok(true);
                }
                Ok(self.rewrite_if_wasteful(&mut upkeep)? || has_packed)
            }
        }
    }

    /// A delete only leaves dead members. On a full disk, a process that is about to exit gives their
    /// room back, or the next could write no more than it.
    pub(super) fn make_room_if_disk_is_full(&self) {
        if let Some(StoreError::Unavailable(_)) = self.fault().filter(|_| self.roster().is_none())
            && let Err(error) = self.pack(&mut self.upkeep.lock(), Purpose::MakingRoom)
        {
            tracing::warn!(%error, "could not give back the room of deleted sessions");
        }
    }

    fn is_erasure_due(&self) -> Result<bool> {
        let Some(times) = self.backend.read(|txn| txn.deletions())? else { return Ok(false) };
        // A clock that has been set back must not put the erasure off.
        let waited = Duration::from_millis(now_ms().abs_diff(*times.start()));
        Ok(waited >= erasure_delay(self.backend.size()?.on_disk))
    }

    /// Takes all that has been deleted so far out of the packs, and then out of the file. Returns
    /// the number of segments packed.
    pub(super) fn erase(&self, upkeep: &mut Upkeep, purpose: Purpose) -> Result<u64> {
        let deletions = self.backend.read(|txn| txn.deletions())?;
        let packed = self.pack(upkeep, purpose)?;
        self.rewrite(upkeep, deletions.map(|times| *times.end())).map(|()| packed)
    }

    fn rewrite(&self, upkeep: &mut Upkeep, erased: Option<i64>) -> Result<()> {
        self.backend.rewrite(erased, &self.closing)?;
        upkeep.changed_bytes_at_rewrite = self.backend.activity().changed_bytes;
        Ok(())
    }

    fn rewrite_if_wasteful(&self, upkeep: &mut Upkeep) -> Result<bool> {
        let size = self.backend.size()?.on_disk;
        let changed = self.backend.activity().changed_bytes - upkeep.changed_bytes_at_rewrite;
        // This keeps what rewrites write in proportion to what else is written.
        let is_earned = changed >= size / 4;
        if !is_earned && upkeep.has_measured {
            return Ok(false);
        }
        upkeep.has_measured = true;
        let needed = self.backend.size_if_rewritten(&self.closing)?;
        let allowed = if is_earned { needed / 25 + (8 << 10) } else { needed / 12 + (32 << 10) };
        if size <= needed + allowed {
            return Ok(false);
        }
        self.rewrite(upkeep, None).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn erasure_starts_within_a_day_at_any_size_even_after_the_longest_rest() {
        assert_eq!(erasure_delay(0).as_secs(), 10);
        assert_eq!(erasure_delay(37 << 20).as_secs(), 37 * 60);
        assert!(erasure_delay(1 << 50) + LONGEST_REST < Duration::from_secs(22 * 3600));
    }
}
