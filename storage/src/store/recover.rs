//! Picking up the store's own work after a crash.

use redb::ReadableTable;

use super::tables::{STAGED, UNSEALED};
use super::{Result, Store};

impl Store {
    /// Drops unfinished imports, and queues what is not sealed yet.
    pub(super) fn recover(&self) -> Result<()> {
        let (staged, unsealed) = self.engine.read(|txn| {
            let staged = txn
                .open_table(STAGED)?
                .iter()?
                .map(|entry| Ok(entry?.0.value()))
                .collect::<Result<Vec<_>>>()?;
            let unsealed = txn
                .open_table(UNSEALED)?
                .iter()?
                .map(|entry| Ok(entry?.0.value()))
                .collect::<Result<Vec<_>>>()?;
            Ok((staged, unsealed))
        })?;
        unsealed.into_iter().for_each(|log| self.engine.backlog.lock().add_overdue(log));
        let commits: Vec<_> = staged
            .into_iter()
            .map(|log| self.engine.submit_removal(move |tables| tables.release_log(log)))
            .collect();
        // One damaged import, or a full disk, must not keep the others from being read.
        for error in commits.into_iter().filter_map(|commit| commit.wait().err()) {
            tracing::warn!(%error, "could not finish recovering from a crash");
        }
        Ok(())
    }
}
