//! A thread that writes. A batch is whatever queued up during its last commit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::Shared;
use super::pools::Use;
use super::txn::Txn;
use crate::backend::{Change, Result, StoreError};

const MOST_IN_A_BATCH: usize = 64;
/// Batches take their locks in any order, so one that must wait is taken apart instead.
const BATCH_LOCK_WAIT_MS: u64 = 20;
/// A change that waits longer may be in a deadlock, and starts again.
const LOCK_WAIT_MS: u64 = 250;
/// A node that is paused inside a transaction holds its locks for no longer.
const IDLE_MS: u64 = 3000;
const STUCK_AFTER: Duration = Duration::from_secs(4);
/// For locks, and for learning the fate of a commit.
const KEEPS_TRYING_FOR: Duration = Duration::from_secs(15);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Job {
    pub change: Change,
    pub reply: oneshot::Sender<Result<()>>,
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    id: i64,
    /// Counts its transactions that wrote.
    last: u64,
}

/// Why a transaction had no effect.
enum Undone {
    Contended,
    Failed(StoreError),
}

impl From<StoreError> for Undone {
    fn from(error: StoreError) -> Self {
        Self::Failed(error)
    }
}

impl Writer {
    pub fn run(shared: Arc<Shared>, jobs: &Receiver<Job>) {
        let mut writer = Self { shared, id: super::random_id(), last: 0 };
        while let Ok(first) = jobs.recv() {
            let mut batch = vec![first];
            batch.extend(jobs.try_iter().take(MOST_IN_A_BATCH - 1));
            let outcomes =
                match (batch.len() > 1).then(|| writer.commit(&mut batch, BATCH_LOCK_WAIT_MS)) {
                    Some(Ok(outcomes)) => outcomes,
                    // One change's lock or failure must not be its neighbours'.
                    Some(Err(_)) | None => {
                        for mut job in batch {
                            let outcome = writer.commit_alone(&mut job);
                            job.reply.send(outcome).ok();
                        }
                        continue;
                    }
                };
            for (job, outcome) in batch.into_iter().zip(outcomes) {
                job.reply.send(outcome).ok();
            }
        }
    }

    fn commit_alone(&mut self, job: &mut Job) -> Result<()> {
        let started = Instant::now();
        loop {
            match self.commit(std::slice::from_mut(job), LOCK_WAIT_MS) {
                Ok(outcomes) => return outcomes.into_iter().collect(),
                Err(Undone::Failed(error)) => return Err(error),
                Err(Undone::Contended) if started.elapsed() < KEEPS_TRYING_FOR => {
                    self.end_stuck_transactions()?
                }
                Err(Undone::Contended) => {
                    return Err(StoreError::Unavailable(
                        "something else holds a lock in Postgres".to_owned(),
                    ));
                }
            }
        }
    }

    /// A node that falls silent halfway through a statement is not idle to Postgres, so no timeout frees its locks.
    fn end_stuck_transactions(&self) -> Result<()> {
        let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE usename = current_user AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => $2)
            AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) >> 16 = $1)
            AND datname = current_database()";
        Txn::none(&self.shared.pools, Use::Writing)?
            .rows(sql, &[&self.shared.schema, &STUCK_AFTER])
            .map(drop)
    }

    /// The outcome of each change. If nobody can say whether they were committed, each is a failure.
    fn commit(&mut self, batch: &mut [Job], lock_wait_ms: u64) -> Result<Vec<Result<()>>, Undone> {
        let opening = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {lock_wait_ms}; SET LOCAL idle_in_transaction_session_timeout = {IDLE_MS}"
        );
        let mut txn = Txn::begin(&self.shared.pools, Use::Writing, &opening)?;
        txn.schema = self.shared.schema;
        let outcomes = batch
            .iter_mut()
            .map(|job| apply(&mut job.change, &mut txn))
            .collect::<Result<Vec<_>>>();
        if txn.has_written && outcomes.is_ok() {
            self.last += 1;
            let sql = "INSERT INTO dsh_writers VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET last = $2, at = now()";
            txn.send(sql, &[&self.id, &self.last]);
        }
        let outcomes = match txn.flush().and(outcomes) {
            Err(_) if txn.was_contended.get() => return Err(Undone::Contended),
            outcomes => outcomes?,
        };
        if !txn.has_written {
            return Ok(outcomes);
        }
        let Err(error) = txn.commit() else { return Ok(outcomes) };
        match self.has_committed() {
            Some(true) => Ok(outcomes),
            Some(false) => Err(error.into()),
            None => {
                let unknown =
                    "Postgres went away during a commit, which may or may not have been made";
                Ok(vec![Err(StoreError::Unavailable(unknown.to_owned())); batch.len()])
            }
        }
    }

    /// The transaction has this writer's row locked until it ends, so the answer is final.
    fn has_committed(&self) -> Option<bool> {
        let started = Instant::now();
        while started.elapsed() < KEEPS_TRYING_FOR {
            let sql = "INSERT INTO dsh_writers VALUES ($1, 0) ON CONFLICT (id) DO UPDATE SET at = now() RETURNING last";
            match Txn::none(&self.shared.pools, Use::Writing)
                .and_then(|txn| txn.number(sql, &[&self.id]))
            {
                Ok(last) => return Some(last == Some(self.last)),
                Err(_) => std::thread::sleep(ASK_AGAIN_AFTER),
            }
        }
        None
    }
}

/// The outer error undoes the transaction. The inner one only turns the change down.
fn apply(change: &mut Change, txn: &mut Txn<'_>) -> Result<Result<()>> {
    match catch_unwind(AssertUnwindSafe(|| change(txn))) {
        Ok(Err(error)) if error.is_failure() => Err(error),
        Ok(outcome) => Ok(outcome),
        Err(_) => Err(StoreError::Internal("a write panicked".to_owned())),
    }
}
