//! The embedded backend: one redb file, in a directory that one writing process has locked.

mod batches;
mod disk;
mod engine;
mod error;
mod format1;
mod frame;
mod free_pages;
mod handle;
mod identity;
mod keys;
mod leaves;
mod migration;
mod names;
mod overlay;
mod ownership;
mod panics;
mod pieces;
mod read;
mod reindex;
mod remains;
mod reserve;
mod rewrite;
mod room;
mod salvage;
mod shrink;
mod tables;
#[cfg(test)]
mod tests;
mod verify;
mod write;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use redb::ReadTransaction;

use super::{Activity, Backend, Change, Chores, Commit, Read, Result, Size, StoreError, StrandId};
use crate::stop::Stop;
use disk::{DataDir, Disk};
use engine::Engine;
pub(crate) use format1::{Format1, OldSession};
use keys::Kind;
pub(crate) use migration::{Migration, format_1_file};
pub(crate) use remains::{FoundSession, Remains, is_store_file};
use tables::{Snapshot, TableSet};

struct Redb {
    engine: Arc<Engine>,
    /// `None` if the database is only being read.
    writer: Option<JoinHandle<()>>,
}

/// Opens `dir` for this process alone, creating it if need be.
pub(crate) fn open_directory(dir: &Path) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Redb::open(Box::new(DataDir::lock_exclusive(dir)?))?))
}

/// Opens `dir` beside other readers. A file that is missing or was not closed is opened for writing
/// instead, or recovered in memory where that cannot be done.
pub(crate) fn open_directory_for_reading(dir: &Path) -> Result<Arc<dyn Backend>> {
    if let Some(engine) = DataDir::lock_shared(dir)?.and_then(Engine::read_only) {
        // A file whose tables cannot be found goes the longer way, which says what is wrong.
        if engine.read(|txn| Snapshot::new(txn).active_sessions()).is_ok() {
            return Ok(Arc::new(Redb { engine: Arc::new(engine), writer: None }));
        }
    }
    let error = match open_directory(dir) {
        Err(error @ (StoreError::Unavailable(_) | StoreError::Locked(_))) => error,
        outcome => return outcome,
    };
    match DataDir::lock_shared(dir)? {
        Some(shared) if shared.has_database()? => {
            let mut backend = Redb::open(Box::new(shared))?;
            // A later write would be acknowledged, and kept only in memory.
            backend.stop_writer();
            Ok(Arc::new(backend))
        }
        _ => Err(error),
    }
}

impl Redb {
    fn open(disk: Box<dyn Disk>) -> Result<Self> {
        let (engine, queue) = Engine::writable(disk)?;
        if let Err(error) = room::secure_reserve(&engine) {
            writer::fail(&engine, &error);
        }
        let engine = Arc::new(engine);
        let writing = engine.clone();
        let writer = std::thread::Builder::new().name("dsh-writer".to_owned());
        let writer = writer.spawn(move || writer::run(&writing, &queue))?;
        Ok(Self { engine, writer: Some(writer) })
    }

    fn stop_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            self.engine.stop_writer();
            writer.join().ok();
        }
    }
}

/// No other process can be writing, so every staged strand has been abandoned.
fn find_chores(txn: &ReadTransaction) -> Result<Chores> {
    let strands = |kind: Kind| Snapshot::new(txn).collect(kind.key().all(), |mut key| key.number());
    Ok(Chores { abandoned: strands(Kind::Staged)?, unsealed: strands(Kind::Unsealed)? })
}

impl Backend for Redb {
    fn snapshot(&self, work: &mut dyn FnMut(&dyn Read) -> Result<()>) -> Result<()> {
        self.engine.read(|txn| work(&Snapshot::new(txn)))
    }

    fn submit(&self, mut change: Change) -> Commit<()> {
        self.engine.submit(move |tables| change(tables))
    }

    fn submit_removal(&self, mut change: Change) -> Commit<()> {
        self.engine.submit_removal(move |tables| change(tables))
    }

    fn new_number(&self) -> Result<StrandId> {
        Ok(self.engine.new_number())
    }

    fn chores(&self) -> Result<Chores> {
        if self.writer.is_none() {
            return Ok(Chores::default());
        }
        match self.engine.read(find_chores) {
            // The store must open, or it could not be compacted.
            Err(damage @ StoreError::FileDamaged(_)) => {
                self.engine.set_fault(&damage);
                Ok(Chores::default())
            }
            outcome => outcome,
        }
    }

    fn fault(&self) -> Option<StoreError> {
        self.engine.fault.lock().clone()
    }

    fn size(&self) -> Result<Size> {
        Ok(self.engine.disk.size()?)
    }

    fn check_structure(&self) -> Vec<StoreError> {
        let checks = [
            self.verify_writable(),
            self.engine.read(tables::read_every_page),
            self.verify_listing(),
        ];
        checks.into_iter().filter_map(Result::err).collect()
    }

    fn check_integrity(&self) -> Result<()> {
        self.verify_page_checksums()
    }

    fn mend_indexes(&self) -> Result<()> {
        if self.engine.read(|txn| reindex::find_repairs(&Snapshot::new(txn)))?.is_empty() {
            return Ok(());
        }
        self.engine.submit(|tables| tables.reindex()).wait()
    }

    fn mend_file(&self) -> Result<Option<PathBuf>> {
        let _drafting = self.engine.drafting.lock();
        self.engine.submit_alone(Engine::rewrite_what_is_readable).wait()
    }

    fn activity(&self) -> Activity {
        *self.engine.activity.lock()
    }

    fn size_if_rewritten(&self, stop: &Stop) -> Result<u64> {
        shrink::size_if_rewritten(&self.engine, stop)
    }

    fn rewrite(&self, erased: Option<i64>, stop: &Stop) -> Result<()> {
        rewrite::rewrite(&self.engine, erased, stop)
    }
}

impl Drop for Redb {
    fn drop(&mut self) {
        if self.writer.is_some() {
            self.stop_writer();
            shrink::trim(&self.engine).ok();
        }
    }
}
