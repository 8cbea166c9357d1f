//! The shared backend: tables in a Postgres database, which any number of processes may write to.

mod address;
mod pools;
mod read;
mod roster;
mod schema;
mod txn;
mod write;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::pools::{Pools, Use, WRITERS};
use self::txn::{Txn, number};
use self::writer::{Job, Writer};
use super::{
    Activity, Backend, Change, Chores, Commit, Read, Result, Roster, Size, StoreError, StrandId,
};
use crate::stop::Stop;

/// A table up to this size is copied to give its space back, which holds its readers and writers up.
const COPIED_BYTES: u64 = 64 << 20;
const VACUUM_WITHIN: Duration = Duration::from_secs(6 * 3600);

struct Shared {
    pools: Pools,
    /// As [`schema::prepare`] gives it.
    schema: i64,
}

struct Postgres {
    shared: Arc<Shared>,
    process: i64,
    queues: Vec<Sender<Job>>,
    writers: Vec<JoinHandle<()>>,
    activity: Mutex<Activity>,
}

fn random_id() -> i64 {
    uuid::Uuid::new_v4().as_u64_pair().1.cast_signed()
}

/// Makes or migrates the tables if need be.
pub(crate) fn open_database(url: &str) -> Result<Arc<dyn Backend>> {
    let pools = Pools::new(url)?;
    let shared = Arc::new(Shared { schema: schema::prepare(&pools)?, pools });
    let (mut queues, mut writers) = (Vec::new(), Vec::new());
    for _ in 0..WRITERS {
        let (shared, (queue, jobs)) = (shared.clone(), channel());
        let thread = std::thread::Builder::new().name("dsh-writer".to_owned());
        writers.push(thread.spawn(move || Writer::run(shared, &jobs))?);
        queues.push(queue);
    }
    let activity = Mutex::new(Activity { last_commit: Instant::now(), changed_bytes: 0 });
    Ok(Arc::new(Postgres { shared, process: random_id(), queues, writers, activity }))
}

impl Postgres {
    fn enqueue(&self, writer: usize, change: Change) -> Commit<()> {
        if let Some(fault) = self.fault() {
            return Commit::refused(fault);
        }
        let mut activity = self.activity.lock();
        // Nothing here is rewritten in proportion to it, so it only has to grow.
        *activity =
            Activity { last_commit: Instant::now(), changed_bytes: activity.changed_bytes + 1 };
        let (reply, commit) = Commit::pending();
        self.queues[writer].send(Job { change, reply }).ok();
        commit
    }

    fn reader(&self) -> Result<Txn<'_>> {
        Txn::none(&self.shared.pools, Use::Reading)
    }

    /// Gives up at once rather than keep others waiting.
    fn copy_table(&self, table: &str) -> Result<()> {
        let opening = "BEGIN; SET LOCAL lock_timeout = 50; SET LOCAL statement_timeout = 500; SET LOCAL idle_in_transaction_session_timeout = 500";
        let txn = Txn::begin(&self.shared.pools, Use::Reading, opening)?;
        txn.send_script(&format!("CLUSTER {table} USING {table}_pkey"));
        txn.commit()
    }
}

impl Backend for Postgres {
    fn snapshot(&self, work: &mut dyn FnMut(&dyn Read) -> Result<()>) -> Result<()> {
        let opening = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = '30s'";
        let txn = Txn::begin(&self.shared.pools, Use::Reading, opening)?;
        let outcome = work(&txn);
        // The work may have taken a failed read for a missing row.
        txn.flush().and(outcome)
    }

    fn submit(&self, change: Change) -> Commit<()> {
        self.enqueue(0, change)
    }

    /// The first writer is left to imports and upkeep, whose changes are large.
    fn submit_for(&self, session_id: &str, change: Change) -> Commit<()> {
        self.enqueue(1 + crc32fast::hash(session_id.as_bytes()) as usize % (WRITERS - 1), change)
    }

    fn submit_removal(&self, change: Change) -> Commit<()> {
        self.submit(change)
    }

    fn new_number(&self) -> Result<StrandId> {
        Ok(self.reader()?.number("SELECT nextval('dsh_numbers')", &[])?.unwrap_or_default())
    }

    fn roster(&self) -> Option<&dyn Roster> {
        Some(self)
    }

    /// Another process may still be at work, so only what has lain for a while counts.
    fn chores(&self) -> Result<Chores> {
        let txn = self.reader()?;
        txn.send_script(
            "DELETE FROM dsh_nodes WHERE expires < now() - interval '1 minute';
             DELETE FROM dsh_claims WHERE NOT EXISTS (SELECT FROM dsh_nodes n WHERE n.id = node);
             DELETE FROM dsh_writers WHERE at < now() - interval '1 day'",
        );
        let strands = |sql| {
            Ok::<_, StoreError>(txn.rows(sql, &[])?.iter().map(|row| number(row, 0)).collect())
        };
        Ok(Chores {
            abandoned: strands(
                "SELECT strand FROM dsh_staged WHERE at < now() - interval '1 hour'",
            )?,
            unsealed: strands(
                "SELECT strand FROM dsh_unsealed WHERE at < now() - interval '2 minutes'",
            )?,
        })
    }

    fn fault(&self) -> Option<StoreError> {
        self.shared.pools.fault()
    }

    fn size(&self) -> Result<Size> {
        let len = schema::tables(&self.reader()?)?.iter().map(|(_, bytes)| bytes).sum();
        Ok(Size { len, on_disk: len })
    }

    /// Postgres keeps its own pages and indexes, so these four have nothing to do.
    fn check_structure(&self) -> Vec<StoreError> {
        Vec::from_iter(self.fault())
    }

    fn check_integrity(&self) -> Result<()> {
        Ok(())
    }

    fn mend_indexes(&self) -> Result<()> {
        Ok(())
    }

    fn mend_file(&self) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    fn activity(&self) -> Activity {
        *self.activity.lock()
    }

    /// Autovacuum sees to it that free space is used again.
    fn size_if_rewritten(&self, _: &Stop) -> Result<u64> {
        Ok(self.size()?.on_disk)
    }

    fn rewrite(&self, erased: Option<i64>, stop: &Stop) -> Result<()> {
        let tables = schema::tables(&self.reader()?)?;
        for (table, bytes) in
            tables.into_iter().filter(|(name, _)| !["dsh_nodes", "dsh_schema"].contains(&&name[..]))
        {
            stop.check()?;
            if bytes > COPIED_BYTES || self.copy_table(&table).is_err() {
                let mut txn = self.reader()?;
                txn.patience = VACUUM_WITHIN;
                txn.send_script(&format!("VACUUM {table}"));
                txn.flush()?;
            }
        }
        let forget =
            |time: i64| self.reader()?.rows("DELETE FROM dsh_deletions WHERE at <= $1", &[&time]);
        erased.map(forget).transpose().map(drop)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.queues.clear();
        for writer in self.writers.drain(..) {
            writer.join().ok();
        }
    }
}
