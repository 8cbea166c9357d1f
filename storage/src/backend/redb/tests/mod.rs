//! A whole store on the real redb, over a simulated disk.

mod faults;
mod faulty_disk;
mod migration;
mod power_loss;

use std::sync::Arc;

use super::Redb;
use super::engine::Engine;
use crate::Store;
use crate::backend::Result;
use faulty_disk::FaultyDisk;

/// A store with no background threads, and a way in underneath it.
struct Rig {
    store: Store,
    engine: Arc<Engine>,
}

impl Rig {
    fn open(disk: FaultyDisk) -> Result<Self> {
        let backend = Redb::open(Box::new(disk))?;
        let engine = backend.engine.clone();
        Ok(Self { store: Store::on(Arc::new(backend))?, engine })
    }
}

impl std::ops::Deref for Rig {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}
