//! Moving every row to a new file while writes go on. That is the only way to be sure that deleted
//! bytes are gone, and it leaves every page full.
//!
//! The rows are copied to a draft, and then those that have changed meanwhile are copied again.
//! Writers wait only for the last few of these, and for the rename.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redb::{CompactionMode, Database, ReadableDatabase, ReadableTableMetadata};

use super::batches::for_each_batch;
use super::disk::DRAFT;
use super::engine::{Engine, commit, once_unshared};
use super::handle::Handle;
use super::keys::{Fields, Key, Kind, TableId};
use super::panics::{drop_as_if_panicking, guarded};
use super::shrink::size_if_rewritten;
use super::tables::{Changes, Snapshot, TableSet, Tables};
use crate::backend::{Result, StoreError};
use crate::stop::Stop;

/// After a round of catching up as short as this, few changes can be left for the writer's thread.
const CAUGHT_UP_IN: Duration = Duration::from_millis(40);
/// If writes outrun the draft for so many rounds, they wait for it.
const MOST_ROUNDS: usize = 50;
const KEYS_PER_COMMIT: usize = 512;
/// The draft gives up rather than take the last of the disk from ordinary writes.
const SPARE_BYTES: u64 = 1 << 20;

/// The notes of deletions up to the time `erased` are left behind.
pub(super) fn rewrite(engine: &Engine, erased: Option<i64>, stop: &Stop) -> Result<()> {
    let _drafting = engine.drafting.lock();
    let (free, on_disk) = (engine.disk.free_bytes()?, engine.disk.size()?.on_disk);
    if free < on_disk + SPARE_BYTES && free < size_if_rewritten(engine, stop)? + SPARE_BYTES {
        return Err(no_room());
    }
    let start_following = |engine: &Engine| {
        engine.disk.check_in_place()?;
        *engine.changed_keys.lock() = Some(BTreeSet::new());
        engine.damage().map_or(Ok(()), Err)
    };
    let outcome = engine.submit_alone(start_following).wait().and_then(|()| {
        let draft = guarded(|| Draft::fill(engine, erased, stop))?;
        engine.submit_alone(move |engine| draft.take_over(engine)).wait()
    });
    *engine.changed_keys.lock() = None;
    let mut old = outcome.inspect_err(|_| engine.disk.discard_draft())?;
    // Closing it properly would write to a file that no longer has a name.
    drop_as_if_panicking(std::mem::replace(once_unshared(&mut old), Handle::closed()));
    Ok(())
}

struct Draft {
    database: Database,
    rows_left_behind: u64,
}

impl Draft {
    fn fill(engine: &Engine, erased: Option<i64>, stop: &Stop) -> Result<Self> {
        let is_erased = |key: &[u8]| {
            key.first() == Some(&(Kind::Deletion as u8))
                && Fields::of(key).time().is_ok_and(|time| Some(time) <= erased)
        };
        let (mut database, mut rows_left_behind) = (engine.disk.create_draft()?, 0);
        write(&database, |_| Ok(()))?;
        for table in TableId::ALL {
            for_each_batch(engine, table, |batch| {
                stop.check()?;
                let bytes: usize = batch.iter().map(|(key, value)| key.len() + value.len()).sum();
                if engine.disk.free_bytes()? < bytes as u64 + SPARE_BYTES {
                    return Err(no_room());
                }
                rows_left_behind += batch.iter().filter(|(key, _)| is_erased(key)).count() as u64;
                let mut kept = batch.iter().filter(|(key, _)| !is_erased(key));
                write(&database, |tables| {
                    kept.try_for_each(|(key, value)| tables.insert_in(table, key, value))
                })
            })?;
        }
        database.compact(CompactionMode::Balanced)?;
        // Closing saves the allocator's state in the file as it is. A commit would double its length.
        database.close()?;
        let draft = Self { database: engine.disk.sibling(DRAFT)?.open()?, rows_left_behind };
        for _ in 0..MOST_ROUNDS {
            let started = Instant::now();
            stop.check()?;
            draft.catch_up(engine)?;
            if started.elapsed() < CAUGHT_UP_IN {
                break;
            }
        }
        Ok(draft)
    }

    /// Copies the rows that have changed since the last call.
    fn catch_up(&self, engine: &Engine) -> Result<()> {
        let changed = engine.changed_keys.lock().as_mut().map(std::mem::take).ok_or_else(|| {
            StoreError::Unavailable("a write failed while the store was being copied".to_owned())
        })?;
        for keys in Vec::from_iter(changed.into_iter().map(Key)).chunks(KEYS_PER_COMMIT) {
            let values: Vec<_> = engine.read(|txn| {
                let source = Snapshot::new(txn);
                let value = |key: &Key| Ok(source.row(&key.0)?.map(|value| value.value().to_vec()));
                keys.iter().map(value).collect::<Result<_>>()
            })?;
            write(&self.database, |tables| {
                keys.iter().zip(&values).try_for_each(|(key, value)| match value {
                    Some(value) => tables.insert(key, value),
                    None => tables.remove(key),
                })
            })?;
        }
        Ok(())
    }

    /// On the writer's thread, so that nothing changes meanwhile. Returns the old file's handle.
    fn take_over(self, engine: &Engine) -> Result<Arc<Handle>> {
        self.catch_up(engine)?;
        // A damaged branch page can send a scan past sound rows without a word.
        if row_count(&self.database.begin_read()?)? + self.rows_left_behind
            != engine.read(row_count)?
        {
            return Err(StoreError::FileDamaged("some of its rows cannot be reached".to_owned()));
        }
        engine.adopt(self.database)
    }
}

fn no_room() -> StoreError {
    StoreError::Unavailable("there is no room for a second copy of the store".to_owned())
}

fn write(draft: &Database, work: impl FnOnce(&mut Tables) -> Result<()>) -> Result<()> {
    commit(draft, &mut Changes::default(), work)
}

fn row_count(txn: &redb::ReadTransaction) -> Result<u64> {
    TableId::ALL.iter().map(|table| Ok(txn.open_table(table.definition())?.len()?)).sum()
}
