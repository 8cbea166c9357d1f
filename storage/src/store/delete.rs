//! Deleting a session, down to the last event and blob that only it needs.

use super::{Commit, Result, Store, StoreError};
use crate::backend::{Part, Read, StrandId};

impl Store {
    /// Deletes a session without decoding its events. Its forks keep what they inherited.
    /// Freed space keeps its old bytes until it is reused or the store is compacted.
    pub fn delete(&self, id: &str) -> Commit<()> {
        let id = id.to_owned();
        let mut has_run = false;
        self.backend.submit_removal(Box::new(move |txn| {
            let (own, info) = match txn.lock_session(&id) {
                Ok(stored) => (Some((stored.strand, stored.base)), Some(stored.info)),
                Err(StoreError::Damaged { .. }) => (search_for_strand(txn, &id)?, None),
                // A commit that reported a failure may have reached the disk all the same.
                Err(StoreError::NotFound(_)) if has_run => return Ok(()),
                Err(error) => return Err(error),
            };
            has_run = true;
            txn.remove_session(&id, info.as_ref())?;
            txn.set_active(&id, false)?;
            own.map_or(Ok(()), |(strand, base)| txn.release_strand(strand, base))
        }))
    }
}

/// The strand and the base of a session that is too damaged to say.
fn search_for_strand(txn: &dyn Read, id: &str) -> Result<Option<(StrandId, Option<Part>)>> {
    let mut found = None;
    txn.strands(&mut |number, strand| {
        if strand.session.as_deref() == Some(id) {
            found = Some((number, strand.base));
        }
    })?;
    Ok(found)
}
