//! Deleting a session, down to the last event and blob that only it needs.

use super::synced::tombstone_of;
use super::{Commit, Result, SessionInfo, Store, StoreError};
use crate::backend::{Part, Read, StrandId};
use crate::view::Claim;

impl Store {
    /// Deletes a session without decoding its events. Its forks keep what they inherited.
    /// Its bytes leave the disk at the next erasure, which an open store does by itself.
    pub fn delete(&self, id: &str) -> Commit<()> {
        self.delete_if(id, None, |_| true)
    }

    /// The same, but a session for which `is_meant` is false counts as not found. That is asked in the
    /// transaction, with `None` for a session whose info cannot be read.
    pub fn delete_if(
        &self,
        id: &str,
        claim: Option<Claim>,
        is_meant: impl Fn(Option<&SessionInfo>) -> bool + Send + 'static,
    ) -> Commit<()> {
        let id = id.to_owned();
        let mut has_run = false;
        self.backend.submit_removal(Box::new(move |txn| {
            let (own, stored) = match txn.lock_session(&id) {
                Ok(stored) => (Some((stored.strand, stored.base)), Some(stored)),
                Err(StoreError::Damaged { .. }) => (search_for_strand(txn, &id)?, None),
                // A commit that reported a failure may have reached the disk all the same.
                Err(StoreError::NotFound(_)) if has_run => return Ok(()),
                Err(error) => return Err(error),
            };
            if !is_meant(stored.as_ref().map(|stored| &stored.info)) {
                return Err(StoreError::NotFound(id.clone()));
            }
            txn.check_claim(&id, claim)?;
            has_run = true;
            txn.note_deletion(stored.as_ref().map(|stored| stored.first_strand))?;
            if let Some(stored) = stored.as_ref().filter(|stored| stored.was_imported) {
                txn.put_tombstone(tombstone_of(&id, stored.info.created_at))?;
            }
            txn.remove_session(&id, stored.as_ref().map(|stored| &stored.info))?;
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
