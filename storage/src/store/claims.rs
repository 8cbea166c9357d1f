//! Which node may write to a session, in a database that several share. A claim lasts until it is
//! given up or its node's lease runs out, and each write checks it under the session's lock.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Commit, Member, NodeId, Result, Roster, Store, StoreError};
use crate::backend::Write;
use crate::view::Claim;

pub enum Claimed {
    Ours(Claim),
    Theirs(Member),
}

impl dyn Write + '_ {
    /// A writer with no claim may write only while nobody has one. The session must be locked.
    pub(super) fn check_claim(&self, id: &str, claim: Option<Claim>) -> Result<()> {
        match self.claim_on(id)? {
            held if held.as_ref().map(|(_, claim)| *claim) == claim => Ok(()),
            Some((node, _)) if claim.is_none() => Err(StoreError::Conflict(format!(
                "session {id:?} is in use on the node at {}; try again once it is idle",
                node.url
            ))),
            _ => Err(lapsed()),
        }
    }
}

fn lapsed() -> StoreError {
    StoreError::Unavailable("this node's lease has run out".to_owned())
}

impl Store {
    /// `None` unless other processes can use the store too.
    pub fn roster(&self) -> Option<&dyn Roster> {
        self.backend.roster()
    }

    /// Claims a session, unless another node has. Any earlier claim is then void.
    pub async fn claim(&self, session_id: &str, node: NodeId) -> Result<Claimed> {
        let (id, outcome) = (session_id.to_owned(), Arc::new(Mutex::new(None)));
        let found = outcome.clone();
        let change = move |txn: &mut dyn Write| {
            match txn.lock_session(&id) {
                // A damaged session can still be deleted.
                Ok(_) | Err(StoreError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
            *found.lock() = match txn.claim_on(&id)? {
                Some((holder, _)) if holder.id != node => Some(Claimed::Theirs(holder)),
                _ => txn.put_claim(&id, node)?.map(Claimed::Ours),
            };
            Ok(())
        };
        self.backend.submit_for(session_id, Box::new(change)).await?;
        outcome.lock().take().ok_or_else(lapsed)
    }

    /// It takes effect after all that has been written under the claim.
    pub fn give_up(&self, session_id: &str, claim: Claim) -> Commit<()> {
        let id = session_id.to_owned();
        self.backend.submit_for(session_id, Box::new(move |txn| txn.remove_claim(&id, claim)))
    }
}
