//! The rows that a change can write, and the locks that it takes first.

use std::ops::RangeInclusive;

use super::{
    GrantKey, NodeId, PackId, PackInfo, Part, Placement, Read, Result, SessionInfo, StoredSession,
    Strand, StrandId,
};
use crate::ContentId;
use crate::view::{Claim, LedgerRow, TurnProgress};

/// Reads see the change's own writes. Locks last until its transaction ends, and a backend with
/// several writers runs a change again if it deadlocks. Removing what is not there is no error.
pub(crate) trait Write: Read {
    /// Reads a session and keeps other changes off its id, even if there is no such session yet.
    fn lock_session(&mut self, id: &str) -> Result<StoredSession>;
    /// Keeps other changes off a strand's row, segments and branches.
    fn lock_strand(&mut self, strand: StrandId) -> Result<()>;
    /// Keeps other changes off a blob and its uses, whether or not it is stored.
    fn lock_blob(&mut self, id: ContentId) -> Result<()>;

    /// Replaces any claim by one with a higher epoch. `None` if the node is not on the roster.
    fn put_claim(&mut self, _id: &str, _node: NodeId) -> Result<Option<Claim>> {
        Ok(None)
    }
    /// Leaves any other claim as it is.
    fn remove_claim(&mut self, _id: &str, _claim: Claim) -> Result<()> {
        Ok(())
    }

    /// `previous` is the info that this replaces, if its time or its labels may have changed.
    fn put_session(
        &mut self,
        session: &StoredSession,
        previous: Option<&SessionInfo>,
    ) -> Result<()>;
    /// Also takes it out of listings and of its parent's children. `info` is `None` if damaged.
    fn remove_session(&mut self, id: &str, info: Option<&SessionInfo>) -> Result<()>;
    fn set_child(&mut self, parent: &str, child: &str, is_child: bool) -> Result<()>;
    fn remove_children(&mut self, parent: &str) -> Result<()>;
    fn set_active(&mut self, id: &str, is_active: bool) -> Result<()>;
    /// Also makes it active. [`Self::set_active`] drops the progress.
    fn put_turn_progress(&mut self, id: &str, progress: &TurnProgress) -> Result<()>;
    /// Notes that users' text has been removed, at a time later than that of any earlier note.
    /// If a session went, `first_strand` is its own.
    fn note_deletion(&mut self, first_strand: Option<StrandId>) -> Result<()>;

    /// These two also enter it among its base's branches, and take it out. A base never changes.
    fn put_strand(&mut self, id: StrandId, strand: &Strand) -> Result<()>;
    fn remove_strand(&mut self, id: StrandId, base: Option<Part>) -> Result<()>;
    /// Marks a strand that an import is still writing, and that no session has yet.
    fn set_staged(&mut self, strand: StrandId, is_staged: bool) -> Result<()>;

    /// Any segment that starts at `first_seq` must have been removed.
    fn put_segment(&mut self, strand: StrandId, first_seq: u64, bytes: &[u8]) -> Result<()>;
    /// The same for one that is in a pack.
    fn put_placement(&mut self, strand: StrandId, first_seq: u64, place: Placement) -> Result<()>;
    fn remove_segments(&mut self, strand: StrandId, first_seqs: RangeInclusive<u64>) -> Result<()>;
    fn set_first_unsealed(&mut self, strand: StrandId, seq: Option<u64>) -> Result<()>;
    fn put_scratch(&mut self, strand: StrandId, number: u64, bytes: &[u8]) -> Result<()>;
    fn clear_scratch(&mut self, strand: StrandId) -> Result<()>;
    /// Any earlier one must have been removed.
    fn put_checkpoint(&mut self, strand: StrandId, events: u64, bytes: &[u8]) -> Result<()>;
    fn remove_checkpoint(&mut self, strand: StrandId) -> Result<()>;
    /// `None` removes it.
    fn set_tally(&mut self, strand: StrandId, bytes: Option<&[u8]>) -> Result<()>;

    fn put_pack(&mut self, id: PackId, info: &PackInfo, bytes: &[u8]) -> Result<()>;
    fn remove_pack(&mut self, id: PackId) -> Result<()>;

    fn put_fingerprint(&mut self, strand: StrandId, seq: u64, fingerprint: u128) -> Result<()>;
    fn remove_fingerprints(&mut self, strand: StrandId, from_seq: u64) -> Result<()>;

    /// Keeps other changes off a user's rows of the ledger.
    fn lock_ledger(&mut self, user: Option<&str>) -> Result<()>;
    /// `previous` is the row that it replaces.
    fn put_ledger_row(&mut self, row: &LedgerRow, previous: Option<&LedgerRow>) -> Result<()>;

    fn put_tombstone(&mut self, fingerprint: u128) -> Result<()>;
    fn put_stamp(&mut self, file: u64, stamp: u64) -> Result<()>;

    fn put_grant(&mut self, key: &GrantKey, bytes: &[u8]) -> Result<()>;
    fn remove_grants(&mut self, user: &str) -> Result<()>;
    fn remove_expired_grants(&mut self, now: i64) -> Result<()>;

    /// Replaces whatever is stored under `id`.
    fn put_blob(&mut self, id: ContentId, bytes: &[u8]) -> Result<()>;
    fn remove_blob(&mut self, id: ContentId) -> Result<()>;
    fn put_use(&mut self, strand: StrandId, id: ContentId, first_seq: u64) -> Result<()>;
    fn remove_use(&mut self, strand: StrandId, id: ContentId) -> Result<()>;
}
