//! The database: sessions, their events, and what they share.
//!
//! A *log* is a run of stored events under a number of its own. A *session* is a header and a
//! chain of parts of logs, of which it appends to the last. That is how a fork shares its parent's
//! events, and how an import of any size appears in one step.

mod append;
mod blobs;
mod catalog;
mod compact;
mod delete;
mod disk;
mod engine;
mod error;
#[cfg(test)]
mod faults;
#[cfg(test)]
mod faulty_disk;
mod fork;
mod free_pages;
mod identity;
mod lease;
mod logs;
mod overlay;
mod ownership;
mod page;
mod panics;
#[cfg(test)]
mod power_loss;
mod recover;
mod reindex;
mod reserve;
mod room;
mod salvage;
mod seal;
mod session;
mod staging;
mod tables;
mod usage;
mod verify;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

pub use crate::view::Append;
pub use catalog::{Listing, SessionInfo};
pub use compact::Compaction;
pub use error::{Result, StoreError};
pub use lease::Lease;
pub use page::{Page, PageRequest};
pub use session::{Cursor, Line, Session};
pub(crate) use staging::{Base, Staging};
pub use usage::{StoreStats, Usage};
pub use verify::Verification;
pub use writer::Commit;

use disk::{DataDir, Disk};
use engine::Engine;

/// An open data directory. Reads block briefly; writes return a [`Commit`].
pub struct Store {
    engine: Arc<Engine>,
    writer: Option<JoinHandle<()>>,
    /// The sealer stops when its channel closes.
    sealer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Store {
    /// Opens `dir` for this process alone, creating it if need be. A turn that a crash left open
    /// stays so until [`Store::take_lease`].
    pub fn open(dir: &Path) -> Result<Self> {
        let mut store = Self::open_on(Box::new(DataDir::lock_exclusive(dir)?))?;
        let (stop, stopped) = channel();
        let engine = store.engine.clone();
        let sealer = std::thread::Builder::new().name("dsh-sealer".to_owned());
        store.sealer = Some((stop, sealer.spawn(move || seal::run(&engine, &stopped))?));
        Ok(store)
    }

    /// Opens `dir` for reading, beside other readers and without writing to it. A store that is
    /// missing or was not closed is first opened for writing, which changes no session. Where that
    /// cannot be done, as on a read-only mount, the file is recovered in memory.
    pub fn open_for_reading(dir: &Path) -> Result<Self> {
        if let Some(engine) = DataDir::lock_shared(dir)?.and_then(Engine::read_only) {
            let store = Self { engine: Arc::new(engine), writer: None, sealer: None };
            if store.active_sessions().is_ok() {
                return Ok(store);
            }
        }
        let error = match DataDir::lock_exclusive(dir).and_then(|dir| Self::open_on(Box::new(dir)))
        {
            Err(error @ (StoreError::Unavailable(_) | StoreError::Locked(_))) => error,
            outcome => return outcome,
        };
        match DataDir::lock_shared(dir)? {
            Some(shared) if shared.has_database()? => {
                let mut store = Self::open_on(Box::new(shared))?;
                // A later write would be acknowledged, and kept only in memory.
                store.stop_writer();
                Ok(store)
            }
            _ => Err(error),
        }
    }

    fn open_on(disk: Box<dyn Disk>) -> Result<Self> {
        let (engine, queue) = Engine::writable(disk)?;
        if let Err(error) = room::secure_reserve(&engine) {
            writer::fail(&engine, &error);
        }
        let engine = Arc::new(engine);
        let writing = engine.clone();
        let writer = std::thread::Builder::new().name("dsh-writer".to_owned());
        let writer = writer.spawn(move || writer::run(&writing, &queue))?;
        let store = Self { engine, writer: Some(writer), sealer: None };
        match store.recover() {
            // The store must open, or it could not be compacted.
            Err(damage @ StoreError::FileDamaged(_)) => store.engine.set_fault(&damage),
            outcome => outcome?,
        }
        Ok(store)
    }

    fn stop_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            self.engine.stop_writer();
            writer.join().ok();
        }
    }

    /// Why writes are being refused, if they are. The store keeps trying the disk by itself, but a
    /// damaged file needs [`Store::compact`].
    pub fn fault(&self) -> Option<StoreError> {
        self.engine.fault.lock().clone()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some((stop, sealer)) = self.sealer.take() {
            drop(stop);
            sealer.join().ok();
        }
        if self.writer.is_some() {
            self.stop_writer();
            compact::trim(&self.engine).ok();
        }
    }
}
