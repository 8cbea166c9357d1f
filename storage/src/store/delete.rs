//! Deleting a session, down to the last event and blob that only it needs.

use redb::ReadableTable;

use super::catalog::SessionRecord;
use super::tables::{LogId, Tables};
use super::{Commit, Result, Store, StoreError};

impl Store {
    /// Deletes a session without decoding its events. Its forks keep what they inherited.
    /// Freed pages keep their old bytes until they are reused or the store is compacted.
    pub fn delete(&self, id: &str) -> Commit<()> {
        let id = id.to_owned();
        let mut has_run = false;
        self.engine.submit_removal(move |tables| {
            let logs = match SessionRecord::load(&tables.sessions, &id) {
                Ok(record) => tables.unlist(&record)?,
                Err(StoreError::Damaged { .. }) => tables.unlist_by_search(id.as_bytes())?,
                // A commit that reported a failure may have reached the disk all the same.
                Err(StoreError::NotFound(_)) if has_run => return Ok(()),
                Err(error) => return Err(error),
            };
            has_run = true;
            tables.sessions.remove(id.as_bytes())?;
            tables.active.remove(id.as_bytes())?;
            for log in logs {
                tables.readers.remove((log, id.as_bytes()))?;
                tables.release_log(log)?;
            }
            Ok(())
        })
    }
}

impl Tables<'_> {
    /// Takes a session out of the indexes, and returns its logs.
    fn unlist(&mut self, record: &SessionRecord) -> Result<Vec<LogId>> {
        let id = record.info.id.as_bytes();
        self.recent.remove((record.info.updated_at, id))?;
        if let Some(parent) = &record.info.parent {
            self.children.remove((parent.as_bytes(), id))?;
        }
        Ok(record.parts().map(|part| part.log).collect())
    }

    /// The same for a session whose record cannot say where its entries are.
    fn unlist_by_search(&mut self, id: &[u8]) -> Result<Vec<LogId>> {
        self.recent.retain(|(_, listed), ()| listed != id)?;
        self.children.retain(|(_, child), ()| child != id)?;
        let mut logs = Vec::new();
        for entry in self.readers.iter()? {
            let (key, _) = entry?;
            logs.extend((key.value().1 == id).then_some(key.value().0));
        }
        Ok(logs)
    }
}
