//! Which sessions an export holds, and in what order.

use std::collections::HashSet;

use super::{ExportError, Item, LeftOut, Parcel, Reason, ledger};
use crate::{Store, StoreError};

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub ids: Vec<String>,
    /// Every session, oldest first, so that an import meets parents before their forks.
    pub all: bool,
    /// Follow each of `ids` with its forks and subagents, depth first.
    pub descendants: bool,
}

struct Selected {
    id: String,
    /// The listing has it, but could not read its summary.
    is_damaged: bool,
}

impl Selection {
    /// The ids in order, none repeated. It fails if one of [`Self::ids`] does not exist.
    pub fn resolve(&self, store: &Store) -> Result<Vec<String>, StoreError> {
        Ok(self.select(store)?.into_iter().map(|selected| selected.id).collect())
    }

    /// Reads the sessions one at a time. One that is damaged, or has been deleted by the time that
    /// its turn comes, is left out and does not stop the others.
    pub fn read<'s>(
        &self,
        store: &'s Store,
    ) -> Result<impl Iterator<Item = Result<Item, ExportError>> + use<'s>, StoreError> {
        let sessions = self.select(store)?.into_iter().map(|selected| selected.read(store));
        let usage = self.all.then_some(store).into_iter().filter_map(read_ledger);
        Ok(sessions.chain(usage))
    }

    fn select(&self, store: &Store) -> Result<Vec<Selected>, StoreError> {
        if self.all {
            let mut sessions = store.list_all()?;
            sessions.sort_unstable_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
            let sessions = sessions.into_iter();
            return Ok(sessions
                .map(|info| Selected { id: info.id, is_damaged: info.damaged })
                .collect());
        }
        for id in &self.ids {
            if let Err(missing @ StoreError::NotFound(_)) = store.session(id) {
                return Err(missing);
            }
        }
        let (mut selected, mut seen) = (Vec::new(), HashSet::new());
        let mut next: Vec<String> = self.ids.iter().rev().cloned().collect();
        while let Some(id) = next.pop() {
            if seen.insert(id.clone()) {
                if self.descendants {
                    next.extend(store.children(&id)?.into_iter().rev());
                }
                selected.push(Selected { id, is_damaged: false });
            }
        }
        Ok(selected)
    }
}

/// `None` if it is empty.
fn read_ledger(store: &Store) -> Option<Result<Item, ExportError>> {
    Some(match store.ledger(None, 0..=u64::MAX) {
        Ok(rows) if rows.is_empty() => return None,
        Ok(rows) => Ok(Item::Ledger(ledger::to_lines(rows))),
        Err(StoreError::Damaged { cause, .. }) => Ok(Item::LeftOut(LeftOut {
            session_id: String::new(),
            reason: Reason::Damaged,
            message: format!("the usage ledger is damaged: {cause}"),
        })),
        Err(error) => Err(error.into()),
    })
}

impl Selected {
    fn read(self, store: &Store) -> Result<Item, ExportError> {
        let error = match Parcel::read(store, &self.id) {
            Ok(parcel) => return Ok(Item::Whole(Box::new(parcel))),
            // A summary that damage has made unfindable must not pass for a deleted one.
            Err(ExportError::Store(StoreError::NotFound(_))) if self.is_damaged => {
                let cause = "it is listed, but its summary is missing".to_owned();
                StoreError::Damaged { session: None, seq: None, cause }
            }
            Err(ExportError::Store(error)) => error,
            Err(other) => return Err(other),
        };
        Ok(Item::LeftOut(LeftOut::because(&self.id, error)?))
    }
}
