//! The open database, as the store's threads share it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use redb::{CompactionMode, Database, ReadTransaction, ReadableDatabase, WriteTransaction};

use super::disk::{DATABASE, DataDir, Disk, FORMAT_1_DATABASE};
use super::format1;
use super::handle::Handle;
use super::keys::{Kind, TableId};
use super::panics::{drop_as_if_panicking, guarded, guarded_against_bugs};
use super::tables::{self, Changes, Snapshot, TableSet, Tables};
use super::writer::Job;
use crate::backend::{Activity, Result, StoreError, StrandId};

pub(super) struct Engine {
    /// Each read holds a clone, so the file can be replaced without waiting for readers. It comes
    /// before `disk`, which holds the directory's lock, so that it closes first.
    handle: RwLock<Arc<Handle>>,
    pub disk: Box<dyn Disk>,
    pub queue: Sender<Job>,
    pub fault: Mutex<Option<StoreError>>,
    pub activity: Mutex<Activity>,
    /// Held by whoever is making a draft.
    pub drafting: Mutex<()>,
    /// The keys that have changed since a draft took them. `None` if no draft is following, or if
    /// it no longer can, since a failed commit may or may not have changed its rows.
    pub changed_keys: Mutex<Option<BTreeSet<Vec<u8>>>>,
    next_number: AtomicU64,
    /// False while nothing can have freed a page since free pages were last given back.
    may_have_free_pages: AtomicBool,
}

pub(super) fn commit<T>(
    database: &Database,
    changes: &mut Changes,
    work: impl FnOnce(&mut Tables) -> Result<T>,
) -> Result<T> {
    let mut txn = database.begin_write()?;
    // Saves the allocator's state, without which opening after a crash reads the whole file.
    txn.set_quick_repair(true);
    let mut tables = Tables::open(&txn, changes)?;
    // redb rolls a transaction back after an error, but leaks its pages if a panic drops it.
    let value = guarded_against_bugs(|| work(&mut tables))?;
    drop(tables);
    txn.commit()?;
    Ok(value)
}

/// Commits to a copy of the database in memory, to learn whether the real one could take a write.
pub(super) fn rehearse_write(disk: &dyn Disk) -> Result<()> {
    guarded(|| {
        let copy = disk.open_overlaid()?;
        // A backup of 0.1 that is restored under today's name would pass for an empty store.
        if copy.begin_read()?.open_table(format1::SEGMENTS).is_ok() {
            let advice = format!("{DATABASE} has format 1; rename it to {FORMAT_1_DATABASE}");
            return Err(StoreError::Invalid(advice));
        }
        commit(&copy, &mut Changes::default(), |tables| tables.read_last_entries())?;
        Ok(copy.close()?)
    })
}

impl Engine {
    fn new(handle: Handle, disk: Box<dyn Disk>) -> (Self, Receiver<Job>) {
        let (queue, jobs) = channel();
        let engine = Self {
            handle: RwLock::new(Arc::new(handle)),
            disk,
            queue,
            fault: Mutex::default(),
            activity: Mutex::new(Activity { last_commit: Instant::now(), changed_bytes: 0 }),
            drafting: Mutex::default(),
            changed_keys: Mutex::default(),
            next_number: AtomicU64::new(0),
            may_have_free_pages: AtomicBool::new(true),
        };
        (engine, jobs)
    }

    /// `None` if the database is missing or needs a writer to repair it.
    pub fn read_only(dir: DataDir) -> Option<Self> {
        let database = guarded(|| dir.open_read_only()).ok()?;
        Some(Self::new(Handle::ReadOnly(database), Box::new(dir)).0)
    }

    /// A file too damaged to write to is opened for reading, with the damage as its fault.
    pub fn writable(disk: Box<dyn Disk>) -> Result<(Self, Receiver<Job>)> {
        disk.discard_draft();
        if !disk.has_database()? {
            // By way of a draft, so that a crash cannot leave half a database.
            guarded(|| write_draft(&*disk, |_| Ok(()))).inspect_err(|_| disk.discard_draft())?;
            adopt_durably(&*disk)?;
        }
        let (handle, damage) = match rehearse_write(&*disk) {
            Ok(()) => (Handle::Writable(guarded(|| disk.open())?), None),
            Err(damage @ StoreError::FileDamaged(_)) => (open_damaged(&*disk)?, Some(damage)),
            Err(error) => return Err(error),
        };
        disk.note_opened()?;
        let (engine, jobs) = Self::new(handle, disk);
        if let Some(damage) = damage {
            engine.set_fault(&damage);
        }
        engine.next_number.store(engine.first_unused_number()?, Ordering::Relaxed);
        Ok((engine, jobs))
    }

    fn first_unused_number(&self) -> Result<StrandId> {
        let next = self.read(|txn| {
            let tables = Snapshot::new(txn);
            let is_empty = tables.scan(Kind::Strand.key().all())?.next().is_none();
            match tables.value(&Kind::Counter.key())? {
                None if is_empty => Ok(0),
                next => next.ok_or_else(|| StoreError::damaged("the count of strands is lost")),
            }
        });
        match next {
            // Strands are counted one by one, and never catch up with a count of microseconds.
            Err(StoreError::FileDamaged(_) | StoreError::Damaged { .. }) => {
                Ok(crate::now_ms().unsigned_abs() * 1000)
            }
            next => next,
        }
    }

    pub fn new_number(&self) -> StrandId {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// Starts refusing writes. Damage stays the reason until a rewrite, whatever else goes wrong.
    pub fn set_fault(&self, error: &StoreError) {
        let mut fault = self.fault.lock();
        match (&*fault, error) {
            (Some(StoreError::FileDamaged(_)), _) => return,
            (None, _) | (_, StoreError::FileDamaged(_)) => {
                tracing::error!(%error, "refusing writes");
            }
            (Some(_), _) => {}
        }
        *fault = Some(error.clone());
    }

    /// The damage that has stopped all writing, if any has.
    pub fn damage(&self) -> Option<StoreError> {
        self.fault.lock().clone().filter(|fault| matches!(fault, StoreError::FileDamaged(_)))
    }

    /// Reads from one snapshot. Keep it short: an open read stops freed pages from being reused.
    pub fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        let handle = self.handle.read().clone();
        let outcome = guarded(|| work(&handle.begin_read()?));
        if outcome.as_ref().is_err_and(StoreError::is_failure) {
            self.queue.send(Job::CheckHandle).ok();
        }
        outcome
    }

    /// For the writer thread alone, as is everything below.
    pub fn commit<T>(&self, work: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        let mut changes =
            Changes { bytes: 0, keys: self.changed_keys.lock().is_some().then(Vec::new) };
        let outcome = self.writing(|| commit(self.handle.read().writable()?, &mut changes, work));
        let mut changed_keys = self.changed_keys.lock();
        match (&outcome, &mut *changed_keys) {
            (Err(StoreError::Unavailable(_) | StoreError::FileDamaged(_)), _) => {
                *changed_keys = None
            }
            (_, Some(keys)) => keys.extend(changes.keys.unwrap_or_default()),
            (_, None) => {}
        }
        let mut activity = self.activity.lock();
        activity.last_commit = Instant::now();
        activity.changed_bytes += changes.bytes;
        outcome
    }

    /// Looks at a write transaction that is then abandoned.
    pub fn inspect<T>(&self, look: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        self.writing(|| look(&self.handle.read().writable()?.begin_write()?))
    }

    /// Runs `work` only on a file that is sound and still ours, and lets it succeed only if the
    /// file is still ours afterwards.
    fn writing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(damage) = self.damage() {
            return Err(damage);
        }
        self.disk.check_in_place()?;
        let outcome = guarded(work);
        self.disk.note_own_write()?;
        self.disk.check_in_place()?;
        outcome
    }

    /// redb refuses all work after an I/O error until it is opened again.
    pub fn reopen(&self) -> Result<()> {
        self.reopen_after(|_| Ok(()))
    }

    pub fn reopen_after(&self, while_closed: impl FnOnce(&dyn Disk) -> Result<()>) -> Result<()> {
        if self.damage().is_none() {
            return self.swap(while_closed);
        }
        // If this fails, the old handle is kept for whatever it can still read.
        self.disk.check_in_place()?;
        let mut shared = self.handle.write();
        let handle = once_unshared(&mut shared);
        if matches!(handle, Handle::Writable(_) | Handle::Closed(_)) {
            drop_as_if_panicking(std::mem::replace(handle, open_damaged(&*self.disk)?));
        }
        Ok(())
    }

    /// Puts a finished draft in the file's place, and returns the handle to the old file. Closing
    /// that frees the file's blocks, which takes too long for this thread.
    pub fn adopt(&self, draft: Database) -> Result<Arc<Handle>> {
        self.disk.check_in_place()?;
        self.disk.adopt_draft()?;
        let old = std::mem::replace(&mut *self.handle.write(), Arc::new(Handle::Writable(draft)));
        // Until the rename is on disk, a loss of power would take later commits with it.
        if let Err(error) = self.disk.note_opened().and_then(|()| self.disk.sync_directory()) {
            self.set_fault(&error.into());
        }
        Ok(old)
    }

    /// Copies what can be read into a new file, and mends its indexes. If some pages could not be
    /// read, the old file is kept at the path returned.
    pub fn rewrite_what_is_readable(&self) -> Result<Option<PathBuf>> {
        self.disk.check_in_place()?;
        let mut kept = None;
        let mut fill = |tables: &mut Tables, source: &ReadTransaction| {
            if !tables.copy_from(source)? {
                kept = Some(self.disk.keep_database()?);
            }
            tables.use_number(self.new_number())?;
            tables.reindex()
        };
        self.read(|source| write_draft(&*self.disk, |tables| fill(tables, source)))
            .and_then(|()| self.swap(adopt_durably))
            .inspect_err(|_| self.disk.discard_draft())?;
        if self.fault.lock().take_if(|fault| matches!(fault, StoreError::FileDamaged(_))).is_some()
        {
            tracing::info!("the damaged file has been rewritten; accepting writes");
        }
        Ok(kept)
    }

    pub fn note_freed_pages(&self) {
        self.may_have_free_pages.store(true, Ordering::Relaxed);
    }

    pub fn take_may_have_free_pages(&self) -> bool {
        self.may_have_free_pages.swap(false, Ordering::Relaxed)
    }

    /// Moves pages off the end of the file, and cuts it short. Readers wait meanwhile.
    pub fn shrink(&self) -> Result<()> {
        // If a damaged page stopped redb halfway, the next open would check the whole file, and
        // refuse it.
        self.read(tables::read_every_page)?;
        self.writing(|| {
            if let Handle::Writable(database) = once_unshared(&mut self.handle.write()) {
                database.compact(CompactionMode::Balanced)?;
            }
            Ok(())
        })
    }

    fn swap(&self, while_closed: impl FnOnce(&dyn Disk) -> Result<()>) -> Result<()> {
        // The handle to a removed file is the only way left to export what it holds.
        self.disk.check_in_place()?;
        let mut shared = self.handle.write();
        let handle = once_unshared(&mut shared);
        self.close(handle);
        let outcome = while_closed(&*self.disk);
        let opened = guarded(|| self.disk.open());
        if let Err(error) = &opened {
            *handle = Handle::Closed(error.clone());
        }
        self.disk.note_opened()?;
        *handle = Handle::Writable(opened?);
        outcome
    }

    fn close(&self, handle: &mut Handle) {
        let open = std::mem::replace(handle, Handle::closed());
        // Closing commits. That would spoil a file that is no longer ours, and after damage it
        // leaves out the allocator's state, without which a damaged file does not open again.
        if self.damage().is_some() || self.disk.check_in_place().is_err() {
            return drop_as_if_panicking(open);
        }
        let close = || {
            drop(open);
            Ok(())
        };
        guarded(close).ok();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close(once_unshared(&mut self.handle.write()));
    }
}

/// Waits for the reads that are using the handle.
pub(super) fn once_unshared(handle: &mut Arc<Handle>) -> &mut Handle {
    while Arc::strong_count(handle) > 1 {
        std::thread::sleep(Duration::from_millis(1));
    }
    Arc::get_mut(handle).expect("nobody else can reach the last clone")
}

fn adopt_durably(disk: &dyn Disk) -> Result<()> {
    disk.adopt_draft()?;
    Ok(disk.sync_directory()?)
}

fn open_damaged(disk: &dyn Disk) -> Result<Handle> {
    Handle::open_untouched(disk, |txn| Ok(txn.open_table(TableId::Data.definition()).map(drop)?))
}

fn write_draft(disk: &dyn Disk, fill: impl FnOnce(&mut Tables) -> Result<()>) -> Result<()> {
    let mut draft = disk.create_draft()?;
    commit(&draft, &mut Changes::default(), fill)?;
    draft.compact(CompactionMode::Balanced)?;
    Ok(draft.close()?)
}
