//! The rules of storage: sessions, their events, and what they share. They hold on any backend.
//!
//! A *strand* is a run of stored events under a number of its own. A *session* is a header and the
//! strand that it appends to. A strand may branch off another, which holds its earlier events. That
//! is how a fork shares its parent's events, and how an import of any size appears in one step.

mod append;
mod background;
mod blobs;
mod catalog;
mod claims;
mod compact;
mod cursor;
mod delete;
mod filter;
mod fork;
mod grants;
mod lease;
mod ledger;
mod listing;
pub(crate) mod migration;
mod open_packs;
mod packing;
mod page;
mod publication;
mod repacking;
mod rescue;
mod seal;
mod search;
mod segments;
mod session;
mod staging;
mod strands;
mod synced;
mod tallies;
mod upkeep;
mod usage;
mod verify;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

pub use crate::backend::{
    Commit, GrantKey, Member, NodeId, Result, Roster, SessionInfo, StoreError,
};
pub use crate::view::Append;
pub use claims::Claimed;
pub use compact::Compaction;
pub use cursor::{Cursor, Line};
pub use filter::{Filter, Wanted};
pub use lease::Lease;
pub use listing::Listing;
pub use migration::{Migrated, Progress};
pub use page::{Page, PageRequest};
pub(crate) use rescue::Rescue;
pub use search::{Hit, Hits, Match, Pattern, Place};
pub use session::Session;
pub(crate) use staging::{Base, Extras, Staging};
pub use synced::Stamps;
pub use usage::{StoreStats, Usage};
pub use verify::Verification;

use crate::backend::{self, Backend};
use crate::stop::Stop;
use background::Worker;
use open_packs::OpenPacks;
use seal::Backlog;
use upkeep::UpkeepLock;

/// An open data directory or database. Reads block briefly; writes return a [`Commit`].
pub struct Store {
    backend: Arc<dyn Backend>,
    backlog: Arc<Mutex<Backlog>>,
    open_packs: Arc<OpenPacks>,
    upkeep: Arc<UpkeepLock>,
    /// That of the last lease that this process took.
    last_epoch: Arc<AtomicU64>,
    closing: Arc<Stop>,
    workers: Vec<Worker>,
}

impl Store {
    /// Opens `dir` for this process alone, creating or migrating it if need be. A turn that a crash left open
    /// stays so until [`Store::take_lease`].
    pub fn open(dir: &Path) -> Result<Self> {
        Self::migrate_quietly(dir)?;
        let mut store = Self::on(backend::open_directory(dir)?)?;
        store.start_workers()?;
        Ok(store)
    }

    /// Opens `dir` for reading, beside other readers and without writing to it. A store that is
    /// missing, of format 1 or not closed is first opened for writing, which changes no session. Where that
    /// cannot be done, as on a read-only mount, the file is recovered in memory.
    pub fn open_for_reading(dir: &Path) -> Result<Self> {
        Self::migrate_quietly(dir)?;
        Self::on(backend::open_directory_for_reading(dir)?)
    }

    /// Opens a Postgres database, beside any other processes, making or migrating its tables if need be.
    pub fn connect(url: &str) -> Result<Self> {
        let mut store = Self::connect_briefly(url)?;
        store.start_workers()?;
        Ok(store)
    }

    /// The same for a process that leaves sealing and upkeep to others.
    pub fn connect_briefly(url: &str) -> Result<Self> {
        Self::on(backend::open_database(url)?)
    }

    pub(crate) fn on(backend: Arc<dyn Backend>) -> Result<Self> {
        let (backlog, open_packs, upkeep, last_epoch, closing, workers) = Default::default();
        let store = Self { backend, backlog, open_packs, upkeep, last_epoch, closing, workers };
        if store.roster().is_none() {
            store.do_chores()?;
        }
        Ok(store)
    }

    /// Drops the imports that a crash cut short, and queues what it left unsealed.
    fn do_chores(&self) -> Result<()> {
        let (backend, chores) = (&self.backend, self.backend.chores()?);
        for strand in chores.unsealed {
            self.backlog.lock().add_overdue(strand);
        }
        let release =
            |strand| backend.submit_removal(Box::new(move |txn| txn.drop_if_staged(strand)));
        let removals: Vec<_> = chores.abandoned.into_iter().map(release).collect();
        for removal in removals {
            // Damage, or a full disk, must not keep the sessions from being read.
            if let Err(error) = removal.wait() {
                tracing::warn!(%error, "could not finish recovering from a crash");
            }
        }
        Ok(())
    }

    /// Why writes are being refused, if they are. The store keeps trying the disk by itself, but a
    /// damaged file needs [`Store::compact`].
    pub fn fault(&self) -> Option<StoreError> {
        self.backend.fault()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if !self.workers.is_empty() {
            self.make_room_if_disk_is_full();
            self.closing.ask();
            self.workers.clear();
        }
    }
}
