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
mod fork;
mod logs;
mod page;
#[cfg(test)]
mod power_loss;
mod recover;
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

pub use append::Append;
pub use catalog::{Listing, SessionInfo};
pub use compact::Compaction;
pub use engine::is_catching_panics;
pub use error::{Result, StoreError};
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
    /// Opens `dir` for this process alone, creating it if need be, and closes any turn that a
    /// crash left open.
    pub fn open(dir: &Path) -> Result<Self> {
        let mut store = Self::open_on(Box::new(DataDir::lock_exclusive(dir)?))?;
        let (stop, stopped) = channel();
        let engine = store.engine.clone();
        let sealer = std::thread::Builder::new().name("dsh-sealer".to_owned());
        store.sealer = Some((stop, sealer.spawn(move || seal::run(&engine, &stopped))?));
        Ok(store)
    }

    /// Opens `dir` for reading, beside other readers and without writing to it. A store that is
    /// missing or needs repair is first opened for writing.
    pub fn open_for_reading(dir: &Path) -> Result<Self> {
        if let Some(engine) = DataDir::lock_shared(dir)?.and_then(Engine::read_only) {
            let store = Self { engine: Arc::new(engine), writer: None, sealer: None };
            if store.active_sessions()?.is_empty() {
                return Ok(store);
            }
        }
        Self::open_on(Box::new(DataDir::lock_exclusive(dir)?))
    }

    fn open_on(disk: Box<dyn Disk>) -> Result<Self> {
        let (engine, queue) = Engine::writable(disk)?;
        let engine = Arc::new(engine);
        let writing = engine.clone();
        let writer = std::thread::Builder::new().name("dsh-writer".to_owned());
        let writer = writer.spawn(move || writer::run(&writing, &queue))?;
        let store = Self { engine, writer: Some(writer), sealer: None };
        store.recover()?;
        Ok(store)
    }

    /// Why writes are being refused, if they are. The store keeps trying the disk by itself.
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
        if let Some(writer) = self.writer.take() {
            self.engine.stop_writer();
            writer.join().ok();
            compact::trim(&self.engine).ok();
        }
    }
}
