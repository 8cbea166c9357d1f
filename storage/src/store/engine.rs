//! The open database, as the store's threads share it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::{Mutex, RwLock};
use redb::{
    CompactionMode, Database, ReadOnlyDatabase, ReadTransaction, ReadableDatabase, ReadableTable,
    WriteTransaction,
};

use super::disk::{DataDir, Disk};
use super::seal::Backlog;
use super::tables::{LogId, READERS, STAGED, Tables};
use super::writer::Job;
use super::{Result, StoreError};

enum Handle {
    Writable(Database),
    ReadOnly(ReadOnlyDatabase),
    /// It could not be opened again after a failure.
    Closed(StoreError),
}

pub(super) struct Engine {
    /// Locked for writing only to swap the file. It comes before `disk`, which holds the
    /// directory's lock, so that it closes first.
    handle: RwLock<Handle>,
    pub disk: Box<dyn Disk>,
    pub queue: Sender<Job>,
    pub fault: Mutex<Option<StoreError>>,
    pub backlog: Arc<Mutex<Backlog>>,
    next_log: AtomicU64,
}

/// Runs `work`, reporting a panic as damage: that is how redb meets some damaged pages.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    outcome.unwrap_or_else(|_| Err(StoreError::damaged("a page of the database cannot be read")))
}

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// For a panic hook: true if a panic on this thread is about to be reported as damage instead.
pub fn is_catching_panics() -> bool {
    CATCHING.get()
}

fn commit<T>(database: &Database, work: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
    let mut txn = database.begin_write()?;
    // Saves the allocator's state, without which opening after a crash reads the whole file.
    txn.set_quick_repair(true);
    let value = work(&mut Tables::open(&txn)?)?;
    txn.commit()?;
    Ok(value)
}

impl Engine {
    fn new(handle: Handle, disk: Box<dyn Disk>) -> (Self, Receiver<Job>) {
        let (queue, jobs) = channel();
        let (fault, backlog, next_log) = Default::default();
        (Self { handle: RwLock::new(handle), disk, queue, fault, backlog, next_log }, jobs)
    }

    /// `None` if the database is missing or needs a writer to repair it.
    pub fn read_only(dir: DataDir) -> Option<Self> {
        let database = guarded(|| dir.open_read_only()).ok()?;
        Some(Self::new(Handle::ReadOnly(database), Box::new(dir)).0)
    }

    pub fn writable(disk: Box<dyn Disk>) -> Result<(Self, Receiver<Job>)> {
        disk.discard_draft();
        let database = guarded(|| match disk.open()? {
            Some(database) => Ok(database),
            // By way of a draft, so that a crash cannot leave half a database.
            None => {
                write_draft(&*disk, |_| Ok(()))?;
                disk.adopt_draft()?;
                open_existing(&*disk)
            }
        })?;
        let (engine, jobs) = Self::new(Handle::Writable(database), disk);
        let last_log = engine.read(|txn| {
            let read = txn.open_table(READERS)?.last()?.map(|(key, _)| key.value().0);
            Ok(read.max(txn.open_table(STAGED)?.last()?.map(|(key, _)| key.value())))
        })?;
        engine.next_log.store(last_log.map_or(0, |last| last + 1), Ordering::Relaxed);
        Ok((engine, jobs))
    }

    pub fn new_log(&self) -> LogId {
        self.next_log.fetch_add(1, Ordering::Relaxed)
    }

    /// Reads from one snapshot. Keep it short: an open read stops freed pages from being reused.
    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        let handle = self.handle.read();
        let outcome = guarded(|| match &*handle {
            Handle::Writable(database) => work(&database.begin_read()?),
            Handle::ReadOnly(database) => work(&database.begin_read()?),
            Handle::Closed(error) => Err(error.clone()),
        });
        if let Err(StoreError::Damaged { .. } | StoreError::Unavailable(_)) = outcome {
            self.queue.send(Job::CheckHandle).ok();
        }
        outcome
    }

    fn with_database<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        match &*self.handle.read() {
            Handle::Writable(database) => guarded(|| work(database)),
            Handle::ReadOnly(_) => Err(StoreError::Invalid("the store is read-only".to_owned())),
            Handle::Closed(error) => Err(error.clone()),
        }
    }

    /// For the writer thread alone, as is everything below.
    pub fn commit<T>(&self, work: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        self.with_database(|database| commit(database, work))
    }

    /// Looks at a write transaction that is then abandoned.
    pub fn inspect<T>(&self, look: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        self.with_database(|database| look(&database.begin_write()?))
    }

    /// redb refuses all work after an I/O error until it is opened again.
    pub fn reopen(&self) -> Result<()> {
        self.swap(|| Ok(()))
    }

    /// Copies everything live into a new file that replaces the old one. That is the only way to
    /// be sure that deleted bytes are gone, and readers carry on meanwhile.
    pub fn rewrite(&self) -> Result<()> {
        self.read(|source| write_draft(&*self.disk, |tables| tables.copy_from(source)))
            .and_then(|()| self.swap(|| Ok(self.disk.adopt_draft()?)))
            .inspect_err(|_| self.disk.discard_draft())
    }

    /// Moves pages off the end of the file, and cuts it short.
    pub fn shrink(&self) -> Result<()> {
        let Handle::Writable(database) = &mut *self.handle.write() else { return Ok(()) };
        guarded(|| Ok(database.compact(CompactionMode::Balanced).map(drop)?))
    }

    fn swap(&self, while_closed: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut handle = self.handle.write();
        handle.close();
        let outcome = while_closed();
        match guarded(|| open_existing(&*self.disk)) {
            Ok(database) => *handle = Handle::Writable(database),
            Err(error) => {
                *handle = Handle::Closed(error.clone());
                return Err(error);
            }
        }
        outcome
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.handle.get_mut().close();
    }
}

impl Handle {
    fn close(&mut self) {
        let closed = Self::Closed(StoreError::Unavailable("the database is closed".to_owned()));
        // Closing writes, and so may meet a damaged page.
        guarded(|| {
            drop(std::mem::replace(self, closed));
            Ok(())
        })
        .ok();
    }
}

fn open_existing(disk: &dyn Disk) -> Result<Database> {
    disk.open()?.ok_or_else(|| StoreError::Unavailable("the database file is gone".to_owned()))
}

fn write_draft(disk: &dyn Disk, fill: impl FnOnce(&mut Tables) -> Result<()>) -> Result<()> {
    let mut draft = disk.create_draft()?;
    commit(&draft, fill)?;
    draft.compact(CompactionMode::Balanced)?;
    Ok(draft.close()?)
}
