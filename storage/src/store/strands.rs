//! The tree of strands. Each knows only its base, so a chain of forks costs one row for each fork.

use super::{Result, StoreError};
use crate::backend::{Part, Read, StoredSession, Strand, StrandId, Write};

/// The parts that hold a session's events, oldest first. Only the last can be empty.
pub(super) fn parts_of(txn: &dyn Read, stored: &StoredSession) -> Result<Vec<Part>> {
    let mut parts = vec![Part { strand: stored.strand, end: stored.info.events }];
    let mut base = stored.base;
    while let Some(part) = base {
        parts.push(part);
        base = inherited(txn, part)?.base;
    }
    parts.reverse();
    Ok(parts)
}

pub(super) fn inherited(txn: &dyn Read, part: Part) -> Result<Strand> {
    txn.strand(part.strand)?.ok_or_else(|| StoreError::damaged("an inherited strand is missing"))
}

impl dyn Write + '_ {
    /// Whether these events are still stored, which they then stay for this transaction.
    pub(super) fn still_holds(&mut self, part: Part) -> Result<bool> {
        self.lock_strand(part.strand)?;
        let has_session = self.strand(part.strand)?.is_some_and(|strand| strand.session.is_some());
        Ok(has_session || self.last_branch(part.strand)? >= Some(part.end))
    }

    /// For a strand whose session has gone: removes what no branch needs, of it and of its bases.
    pub(super) fn release_strand(
        &mut self,
        mut id: StrandId,
        mut base: Option<Part>,
    ) -> Result<()> {
        loop {
            self.lock_strand(id)?;
            let last_branch = self.last_branch(id)?;
            self.cut_strand(id, last_branch.unwrap_or(0))?;
            if last_branch.is_some() {
                return self.put_strand(id, &Strand { base, session: None });
            }
            self.remove_strand(id, base)?;
            let Some(part) = base else { return Ok(()) };
            self.lock_strand(part.strand)?;
            match self.strand(part.strand) {
                Ok(Some(Strand { session: None, base: next })) => (id, base) = (part.strand, next),
                // A strand that is too damaged to say may still have a session.
                Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}
