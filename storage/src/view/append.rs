//! What a journal hands to the store.

use super::{Charge, Labels, State, TurnProgress};

/// Events to add to a session, and what must be saved in the same commit.
#[derive(Clone, Debug, Default)]
pub struct Append {
    pub session_id: String,
    /// The seq that the session must have reached.
    pub first_seq: u64,
    /// Set on whatever is written under a lease.
    pub fence: Option<Fence>,
    /// Set on whatever a node of a cluster writes.
    pub claim: Option<Claim>,
    /// One JSON event each, with consecutive seqs.
    pub lines: Vec<String>,
    /// JSON to keep with the event of this seq. Forks inherit it, but no viewer or export is given it.
    pub annexes: Vec<(u64, String)>,
    /// The bytes of the attachments that the events name.
    pub attachments: Vec<Vec<u8>>,
    /// Replaces the session's settings, which the store keeps as it is given them.
    pub settings: Option<String>,
    /// Replaces its labels.
    pub labels: Option<Labels>,
    /// Added to the usage ledger, under the session's user.
    pub charges: Vec<Charge>,
    /// Hashes by which the session can be found again, each with a seq of these events. They are
    /// for telling which conversation a proxied request continues.
    pub fingerprints: Vec<(u128, u64)>,
    /// Whether work is under way, which must be taken up again after a crash.
    pub active: Option<bool>,
    /// With `active`, lets the next holder go on with the open turn.
    pub progress: Option<TurnProgress>,
    /// The state after these events.
    pub checkpoint: Option<Box<State>>,
    /// Drops the saved tokens of the attempt in flight.
    pub settles_attempt: bool,
}

impl Append {
    pub fn new(session_id: &str, first_seq: u64) -> Self {
        Self { session_id: session_id.to_owned(), first_seq, ..Self::default() }
    }

    /// Whether it adds nothing to the session or to the ledger.
    pub fn is_empty(&self) -> bool {
        (self.lines.is_empty() && self.charges.is_empty() && self.fingerprints.is_empty())
            && (self.settings.is_none() && self.labels.is_none() && self.checkpoint.is_none())
    }
}

/// Proof of a lease. It stops being accepted once a later holder has written, or the session has
/// been deleted, even if another has its id.
#[derive(Clone, Copy, Debug)]
pub struct Fence {
    pub(crate) first_strand: u64,
    /// The strand that its events were read from. An import that replaces some starts another.
    pub(crate) strand: u64,
    pub(crate) epoch: u64,
}

impl Fence {
    /// Tells the session from every other, past or to come.
    pub fn session_number(self) -> u64 {
        self.first_strand
    }
}

/// A node's right to write to a session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// Higher than that of any earlier claim.
    pub epoch: u64,
}
