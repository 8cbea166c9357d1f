//! The rows that can be read, in a snapshot or in the middle of a change.

use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow, RangeInclusive};

use super::{
    GrantKey, Member, PackId, PackInfo, Part, Placement, Result, SessionInfo, StoredSegment,
    StoredSession, Strand, StrandId,
};
use crate::ContentId;
use crate::view::{Claim, Label, LedgerRow, TurnProgress};

/// Which sessions to list, and in what order.
#[derive(Clone, Copy)]
pub(crate) enum Query<'a> {
    /// Most recently updated first, starting just past this time and id.
    Recent { after: Option<(i64, &'a str)> },
    /// In order of id, starting just past `after`.
    ById { prefix: &'a str, after: Option<&'a str> },
}

/// Bytes come back as they were written, or else as [`super::StoreError::Damaged`].
pub(crate) trait Read {
    /// Fails with [`super::StoreError::NotFound`] if there is no such session.
    fn session(&self, id: &str) -> Result<StoredSession>;
    /// The same for each. Where each read is a round trip, such lists take one.
    fn sessions(&self, ids: &[&str]) -> Result<Vec<Result<StoredSession>>> {
        Ok(ids.iter().map(|id| self.session(id)).collect())
    }
    fn session_count(&self) -> Result<u64>;
    /// Up to `limit` ids that start with `prefix`, in order.
    fn session_ids(&self, prefix: &str, limit: usize) -> Result<Vec<String>>;
    /// Visits info rows until told to stop. One that cannot be read is marked as damaged.
    fn list(
        &self,
        query: Query<'_>,
        visit: &mut dyn FnMut(SessionInfo) -> ControlFlow<()>,
    ) -> Result<()>;
    /// Whether [`Query::Recent`] would find the session.
    fn is_listed(&self, info: &SessionInfo) -> Result<bool>;
    fn children(&self, parent: &str) -> Result<Vec<String>>;
    /// The ids of the sessions that have a label, in order.
    fn labelled(&self, label: Label<'_>) -> Result<Vec<String>>;
    fn is_active(&self, id: &str) -> Result<bool>;
    /// `None` if it is damaged too, so that the turn is only closed.
    fn turn_progress(&self, id: &str) -> Result<Option<TurnProgress>>;
    fn active_sessions(&self) -> Result<Vec<String>>;
    /// The claim on a session, if its node's lease has not run out. There is none without a roster.
    fn claim_on(&self, _id: &str) -> Result<Option<(Member, Claim)>> {
        Ok(None)
    }

    /// The times of the first and the last deletion whose bytes have not been erased.
    fn deletions(&self) -> Result<Option<RangeInclusive<i64>>>;

    fn strand(&self, strand: StrandId) -> Result<Option<Strand>>;
    /// Visits every strand whose row is sound, in order of id.
    fn strands(&self, visit: &mut dyn FnMut(StrandId, Strand)) -> Result<()>;
    fn is_staged(&self, strand: StrandId) -> Result<bool>;
    /// The highest seq at which another strand branches off this one.
    fn last_branch(&self, strand: StrandId) -> Result<Option<u64>>;
    /// Whether [`Self::last_branch`] knows of this one.
    fn has_branch(&self, base: Part, strand: StrandId) -> Result<bool>;

    fn segment(&self, strand: StrandId, first_seq: u64) -> Result<Option<StoredSegment>>;
    /// The last segment that starts at `seq` or earlier, with its first seq. Where each read is a
    /// round trip, up to `ahead` small ones that follow come with it.
    fn segments_at(
        &self,
        strand: StrandId,
        seq: u64,
        ahead: u64,
    ) -> Result<Vec<(u64, StoredSegment)>>;
    /// The packed segments of these strands, by strand and first seq. A backend gives none if
    /// [`Self::segments_at`] is as quick.
    fn placements(&self, _strands: &[StrandId]) -> Result<BTreeMap<(StrandId, u64), Placement>> {
        Ok(BTreeMap::new())
    }
    /// The first seq of the first segment that starts at `seq` or later.
    fn next_segment_start(&self, strand: StrandId, seq: u64) -> Result<Option<u64>>;
    /// Visits the strand and first seq of every segment, in order, and the place of a packed one.
    fn segments(&self, visit: &mut dyn FnMut(StrandId, u64, Option<Placement>)) -> Result<()>;
    fn first_unsealed(&self, strand: StrandId) -> Result<Option<u64>>;
    /// One save of the attempt in flight.
    fn scratch(&self, strand: StrandId, number: u64) -> Result<Option<Vec<u8>>>;
    /// The strand's one saved state, if that is of at most `end` events and is sound.
    fn checkpoint(&self, strand: StrandId, end: u64) -> Result<Option<Vec<u8>>>;
    /// That of each strand's session, if one is stored and is sound.
    fn tallies(&self, strands: &[StrandId]) -> Result<Vec<Option<Vec<u8>>>>;

    fn pack(&self, id: PackId) -> Result<Option<Vec<u8>>>;
    /// Every pack in order of id, with its info unless that is damaged.
    fn packs(&self) -> Result<Vec<(PackId, Option<PackInfo>)>>;

    /// Each strand and seq that has this fingerprint.
    fn fingerprinted(&self, fingerprint: u128) -> Result<Vec<(StrandId, u64)>>;

    fn ledger_row(&self, day: u64, id: u64) -> Result<Option<LedgerRow>>;
    /// In order of day.
    fn ledger(&self, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>>;
    /// The rows of one user or, for `None`, the open ones of nobody.
    fn ledger_of(&self, user: Option<&str>, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>>;

    fn has_tombstone(&self, fingerprint: u128) -> Result<bool>;
    /// What each file was like when it was last synced, unless that is damaged.
    fn stamps(&self, files: &[u64]) -> Result<Vec<Option<u64>>>;

    fn grant(&self, key: &GrantKey) -> Result<Option<Vec<u8>>>;

    fn blob(&self, id: ContentId) -> Result<Option<Vec<u8>>>;
    /// The space that a blob takes, which is 0 if it is not stored.
    fn blob_len(&self, id: ContentId) -> Result<u64>;
    /// Whether some blob is stored that no strand refers to, which only damage can cause.
    fn has_stray_blob(&self) -> Result<bool>;
    fn total_blob_len(&self) -> Result<u64>;
    /// The first seq at which a strand refers to a blob.
    fn first_use(&self, strand: StrandId, id: ContentId) -> Result<Option<u64>>;
    /// The blobs that a strand first refers to within `seqs`.
    fn blobs_first_used(
        &self,
        strand: StrandId,
        seqs: (Bound<u64>, Bound<u64>),
    ) -> Result<Vec<ContentId>>;
    /// Up to `limit` of the strands that refer to a blob.
    fn users_of(&self, id: ContentId, limit: usize) -> Result<Vec<StrandId>>;
}
