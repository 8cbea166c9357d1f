//! The store, as async code uses it: on blocking threads, with slow reads taking turns.

use std::ops::Deref;
use std::sync::Arc;

use dsh_storage::{Store, StoreError};

use crate::lane::{Lane, apart};
use crate::{ApiError, limits};

#[derive(Clone)]
pub(crate) struct SharedStore {
    store: Arc<Store>,
    /// For callers' work that grows with one session, or with its input.
    pub reads: Lane,
    /// For work that reads the whole store.
    scans: Lane,
    /// The same for what users may ask, which must not wait for a compaction.
    surveys: Lane,
}

impl SharedStore {
    pub fn new(store: Store) -> Self {
        let (reads, scans) = (Lane::new(limits::READS_AT_ONCE), Lane::new(limits::SCANS_AT_ONCE));
        Self { store: store.into(), reads, scans, surveys: Lane::new(limits::SCANS_AT_ONCE) }
    }

    /// Reads a session, in turn with other callers who do.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(self.reads.run(move || work(&store)).await??)
    }

    /// Reads the whole store, in turn with other callers who do.
    pub async fn scan<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(self.scans.run(move || work(&store)).await??)
    }

    /// Searches or sums many sessions, in turn with other callers who do.
    pub async fn survey<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(self.surveys.run(move || work(&store)).await??)
    }

    /// Reads a few rows. From a file, that takes less time than a change of threads does.
    pub async fn look_up<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if self.store.roster().is_some() {
            self.blocking(work).await
        } else {
            Ok(work(&self.store)?)
        }
    }

    /// Works on the store at once: for what is quick, and for what a turn is waiting on.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(apart(move || work(&store)).await??)
    }
}

/// For writes, which return at once, and for code that is on a blocking thread already.
impl Deref for SharedStore {
    type Target = Arc<Store>;

    fn deref(&self) -> &Arc<Store> {
        &self.store
    }
}
