//! Keeps a child with its own parent when the store has another session under that parent's id.

use std::collections::HashMap;

use super::{Outcome, Status};
use crate::{ContentId, limits};

/// What became of the id that a log came with.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    /// The id means this log in the store too.
    Kept,
    /// The id means another session, so the log took this new one.
    Renamed(String),
    /// The id means another session, and the log was not imported.
    Refused,
}

/// A parent that came in an earlier input than its children.
#[derive(Clone, Debug, PartialEq)]
pub struct EarlierParent {
    /// The id that its children know it by.
    pub id: String,
    pub fate: Fate,
}

impl Outcome {
    /// What later inputs must be told, if the log's id turned out to mean another session.
    pub fn as_parent(&self) -> Option<EarlierParent> {
        let fate = match (self.status, &self.session_id) {
            (Status::Failed, _) | (_, None) => Fate::Refused,
            (_, Some(new_id)) => Fate::Renamed(new_id.clone()),
        };
        Some(EarlierParent { id: self.differs_from.clone()?, fate })
    }
}

/// The fates of the logs of one input. Ids may be long, so the keys are their hashes.
#[derive(Default)]
pub(super) struct Lineage {
    fates: HashMap<ContentId, Fate>,
    conflicts: usize,
}

pub(super) fn key(id: &str) -> ContentId {
    ContentId::of(id.as_bytes())
}

impl Lineage {
    /// `None` if no log of this id has been seen yet.
    pub fn fate_of(&self, id: &str) -> Option<&Fate> {
        self.fates.get(&key(id))
    }

    /// Where an input has an id twice, a child belongs to the one seen last.
    pub fn record(&mut self, id: &str, fate: Fate) {
        if fate != Fate::Kept {
            self.conflicts += 1;
        } else if self.fates.len() >= limits::CONFLICTS {
            // Forgetting a kept id only makes its children wait for the end of the input.
            self.fates.remove(&key(id));
            return;
        }
        self.fates.insert(key(id), fate);
    }

    pub fn has_conflicts(&self) -> bool {
        self.conflicts > 0
    }

    pub fn check_size(&self) -> Result<(), String> {
        if self.conflicts < limits::CONFLICTS {
            return Ok(());
        }
        Err(format!("{} logs differ from stored ones, so the rest was not read", self.conflicts))
    }
}

/// The items in their order, except that each parent moves ahead of its first child. `parents`
/// has the position of each item's parent, and may hold cycles.
pub(super) fn parents_first<T>(items: Vec<T>, parents: &[Option<usize>]) -> Vec<T> {
    let mut unplaced: Vec<_> = items.into_iter().map(Some).collect();
    let mut ordered = Vec::new();
    for start in 0..unplaced.len() {
        let (mut ancestry, mut next) = (Vec::new(), Some(start));
        while let Some(position) = next
            && let Some(item) = unplaced[position].take()
        {
            ancestry.push(item);
            next = parents[position];
        }
        ordered.extend(ancestry.into_iter().rev());
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_move_ahead_and_a_cycle_loses_nothing() {
        let items = vec!["leaf", "other", "branch", "root", "hen", "egg"];
        let parents = [Some(2), None, Some(3), None, Some(5), Some(4)];
        assert_eq!(
            parents_first(items, &parents),
            ["root", "branch", "leaf", "other", "egg", "hen"]
        );
    }
}
