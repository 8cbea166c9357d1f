//! Deleting a session, down to the last event and blob that only it needs.

use super::{Commit, Store, StoreError};

impl Store {
    /// Deletes a session without decoding its events. Its forks keep what they inherited.
    /// Freed space keeps its old bytes until it is reused or the store is compacted.
    pub fn delete(&self, id: &str) -> Commit<()> {
        let id = id.to_owned();
        let mut has_run = false;
        self.backend.submit_removal(Box::new(move |txn| {
            let (strands, info) = match txn.lock_session(&id) {
                Ok(stored) => (stored.parts().map(|part| part.strand).collect(), Some(stored.info)),
                Err(StoreError::Damaged { .. }) => (txn.strands_claimed_by(&id)?, None),
                // A commit that reported a failure may have reached the disk all the same.
                Err(StoreError::NotFound(_)) if has_run => return Ok(()),
                Err(error) => return Err(error),
            };
            has_run = true;
            txn.remove_session(&id, info.as_ref())?;
            txn.set_active(&id, false)?;
            for strand in strands {
                txn.lock_strand(strand)?;
                txn.remove_claim(strand, &id)?;
                txn.release_strand(strand)?;
            }
            Ok(())
        }))
    }
}
