//! Spares a search the inherited events that it is sure to find under another session.

use std::ops::Range;

use crate::backend::{Read, StoredSession, StrandId};
use crate::log::Version;
use crate::store::{Result, SessionInfo, StoreError, Wanted, strands};

fn if_wanted(txn: &dyn Read, wanted: &Wanted, id: Option<&String>) -> Result<Option<SessionInfo>> {
    match id.map(|id| txn.session(id)).transpose() {
        Ok(session) => Ok(session.map(|it| it.info).filter(|info| wanted.has(info))),
        Err(StoreError::NotFound(_) | StoreError::Damaged { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The events to search under a session, by the strands that hold them.
pub(super) fn share_of(
    txn: &dyn Read,
    wanted: &Wanted,
    session: &StoredSession,
) -> Result<Vec<(StrandId, Range<u64>)>> {
    let info = &session.info;
    // The fork of an older format has been told its parent's history in events of its own.
    let was_retold = |parent: SessionInfo| {
        !Version(parent.version).is_current()
            && parent.version < info.version
            && parent.created_at <= info.created_at
    };
    let parent = if_wanted(txn, wanted, info.parent.as_ref().filter(|_| info.inherited > 0))?;
    let mut first = if parent.is_some_and(was_retold) { info.inherited } else { 0 };
    let (mut parts, mut strand, mut end, mut base) =
        (Vec::new(), session.strand, info.events, session.base);
    loop {
        parts.push((strand, base.map_or(0, |base| base.end).max(first)..end));
        let Some(part) = base.filter(|part| part.end > first) else { return Ok(parts) };
        let earlier = strands::inherited(txn, part)?;
        if if_wanted(txn, wanted, earlier.session.as_ref())?.is_some() {
            first = info.inherited;
        }
        (strand, end, base) = (part.strand, part.end, earlier.base);
    }
}
