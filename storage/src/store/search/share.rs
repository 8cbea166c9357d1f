//! Which of the events that several sessions have is searched under which of them. Each answers
//! this alone, and all agree, so pages that are fetched apart repeat nothing.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;

use crate::backend::{Read, StoredSession, StrandId};
use crate::store::{Result, StoreError, Wanted, strands};

pub(super) struct Shares<'a> {
    wanted: &'a Wanted,
    /// For a strand with no wanted session, the branch that searches it.
    heirs: Mutex<HashMap<StrandId, StrandId>>,
}

impl<'a> Shares<'a> {
    pub fn new(wanted: &'a Wanted) -> Self {
        Self { wanted, heirs: Mutex::default() }
    }

    /// Its own events, and those of its ancestors that no other wanted session takes.
    pub fn of(
        &self,
        txn: &dyn Read,
        session: &StoredSession,
    ) -> Result<Vec<(StrandId, Range<u64>)>> {
        let info = &session.info;
        // A fork may hold a copy of what it inherited, and not its parent's strand.
        let parent = info.parent.as_ref().filter(|_| info.inherited > 0);
        let parent = parent.map(|id| self.if_wanted(txn, id)).transpose()?.flatten();
        let is_its_parent = |parent: &StoredSession| parent.info.created_at <= info.created_at;
        let first = if parent.as_ref().is_some_and(is_its_parent) { info.inherited } else { 0 };
        let (mut parts, mut strand, mut end, mut base) =
            (Vec::new(), session.strand, info.events, session.base);
        loop {
            parts.push((strand, base.map_or(0, |base| base.end).max(first)..end));
            let Some(part) = base.filter(|part| part.end > first) else { return Ok(parts) };
            if self.has_wanted_session(txn, part.strand)?
                || self.heir(txn, part.strand)? != Some(strand)
            {
                return Ok(parts);
            }
            (strand, end, base) = (part.strand, part.end, strands::inherited(txn, part)?.base);
        }
    }

    fn if_wanted(&self, txn: &dyn Read, id: &str) -> Result<Option<StoredSession>> {
        match txn.session(id) {
            Ok(session) => Ok(self.wanted.has(&session.info).then_some(session)),
            Err(StoreError::NotFound(_) | StoreError::Damaged { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn has_wanted_session(&self, txn: &dyn Read, strand: StrandId) -> Result<bool> {
        let Some(id) = txn.strand(strand)?.and_then(|strand| strand.session) else {
            return Ok(false);
        };
        Ok(self.if_wanted(txn, &id)?.is_some())
    }

    /// Of the branches that lead to a wanted session, the one that has the most of the strand.
    fn heir(&self, txn: &dyn Read, strand: StrandId) -> Result<Option<StrandId>> {
        if let Some(heir) = self.heirs.lock().get(&strand) {
            return Ok(Some(*heir));
        }
        // Depth first, with a stack of our own, since a chain of forks can be long.
        let (mut path, mut next) = (Vec::new(), vec![(strand, 0)]);
        while let Some((strand, depth)) = next.pop() {
            path.truncate(depth);
            path.push(strand);
            if depth > 0
                && (self.heirs.lock().contains_key(&strand)
                    || self.has_wanted_session(txn, strand)?)
            {
                self.heirs.lock().extend(path.windows(2).map(|pair| (pair[0], pair[1])));
                return Ok(Some(path[1]));
            }
            let mut branches = txn.branches(strand)?;
            branches.sort_unstable_by_key(|&(end, branch)| (end, Reverse(branch)));
            next.extend(branches.into_iter().map(|(_, branch)| (branch, depth + 1)));
        }
        Ok(None)
    }
}
