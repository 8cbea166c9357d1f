//! [`Read`] on redb's tables, be they a snapshot's or those of the transaction being written.

use std::ops::{Bound, ControlFlow, RangeBounds, RangeInclusive};

use redb::ReadableTableMetadata;

use super::keys::{Kind, TableId};
use super::names;
use super::pieces::{get_pieces, stored_len};
use super::tables::{Entry, TableSet};
use crate::ContentId;
use crate::backend::session_row::SessionRow;
use crate::backend::{
    GrantKey, PackId, PackInfo, Part, Placement, Query, Read, Result, SessionInfo, StoreError,
    StoredSegment, StoredSession, Strand, StrandId,
};
use crate::view::{Label, LedgerRow, TurnProgress};

fn session_row(tables: &impl TableSet, id: &str) -> Result<SessionRow> {
    let row = tables.value(&names::session(id)).map_err(|error| error.at(id, None))?;
    row.ok_or_else(|| StoreError::NotFound(id.to_owned()))
}

fn info(row: Result<SessionRow>, id: String) -> Result<SessionInfo> {
    match row {
        Ok(row) => Ok(row.info(id)),
        Err(error @ StoreError::Unavailable(_)) => Err(error),
        Err(_) => Ok(SessionInfo { id, damaged: true, ..SessionInfo::default() }),
    }
}

fn unless_damaged<T>(value: Result<Option<T>>) -> Result<Option<T>> {
    if let Err(StoreError::Damaged { .. }) = value { Ok(None) } else { value }
}

/// The first two fields of a row's key, if there is a row.
fn two_numbers(entry: Option<Result<Entry>>) -> Result<Option<(u64, u64)>> {
    let Some(entry) = entry.transpose()? else { return Ok(None) };
    let mut fields = entry.fields();
    Ok(Some((fields.number()?, fields.number()?)))
}

impl<T: TableSet> Read for T {
    fn session(&self, id: &str) -> Result<StoredSession> {
        Ok(session_row(self, id)?.into_session(id.to_owned()))
    }

    fn session_count(&self) -> Result<u64> {
        Ok(self.table(TableId::Sessions)?.len()?)
    }

    fn session_ids(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        let entries = self.scan(names::session(prefix).all())?;
        entries.take(limit).map(|entry| Ok(entry?.fields().last())).collect()
    }

    fn list(
        &self,
        query: Query<'_>,
        visit: &mut dyn FnMut(SessionInfo) -> ControlFlow<()>,
    ) -> Result<()> {
        match query {
            Query::Recent { after } => {
                let keys = match after {
                    Some((time, id)) => Kind::Recent.key().until(names::recent(time, id)),
                    None => Kind::Recent.key().all(),
                };
                for entry in self.scan(keys)?.rev() {
                    let entry = entry?;
                    let mut fields = entry.fields();
                    // The index knows the time even of a session whose own row is damaged.
                    let (updated_at, id) = (fields.time()?, fields.last());
                    let info = SessionInfo { updated_at, ..info(session_row(self, &id), id)? };
                    if visit(info).is_break() {
                        break;
                    }
                }
            }
            Query::ById { prefix, after } => {
                let start = after.map_or(names::session(prefix), |id| names::session(id).next());
                for entry in self.scan(start.through(names::session(prefix)))? {
                    let entry = entry?;
                    if visit(info(entry.value(), entry.fields().last())?).is_break() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn is_listed(&self, info: &SessionInfo) -> Result<bool> {
        self.has(&names::recent(info.updated_at, &info.id))
    }

    fn children(&self, parent: &str) -> Result<Vec<String>> {
        self.collect(names::children(parent).all(), |mut key| key.text().map(|_| key.last()))
    }

    fn labelled(&self, label: Label<'_>) -> Result<Vec<String>> {
        let name = names::labelled(label);
        let id = |entry: Entry| String::from_utf8_lossy(&entry.key()[name.0.len()..]).into_owned();
        let entries = self.scan(name.clone().all())?;
        // Damage can put a key of any length among them.
        let sound =
            entries.filter(|it| it.as_ref().map_or(true, |it| it.key().starts_with(&name.0)));
        sound.map(|entry| entry.map(id)).collect()
    }

    fn is_active(&self, id: &str) -> Result<bool> {
        self.has(&names::active(id))
    }

    fn turn_progress(&self, id: &str) -> Result<Option<TurnProgress>> {
        unless_damaged(self.value(&names::active(id)))
    }

    fn active_sessions(&self) -> Result<Vec<String>> {
        self.collect(Kind::Active.key().all(), |key| Ok(key.last()))
    }

    fn deletions(&self) -> Result<Option<RangeInclusive<i64>>> {
        let mut times = self.scan(Kind::Deletion.key().all())?.map(|entry| entry?.fields().time());
        let Some(first) = times.next().transpose()? else { return Ok(None) };
        Ok(Some(first..=times.next_back().transpose()?.unwrap_or(first)))
    }

    fn strand(&self, strand: StrandId) -> Result<Option<Strand>> {
        self.value(&names::strand(strand))
    }

    fn strands(&self, visit: &mut dyn FnMut(StrandId, Strand)) -> Result<()> {
        for entry in self.scan(Kind::Strand.key().all())? {
            let entry = entry?;
            if let Ok(strand) = entry.value() {
                visit(entry.fields().number()?, strand);
            }
        }
        Ok(())
    }

    fn is_staged(&self, strand: StrandId) -> Result<bool> {
        self.has(&Kind::Staged.key().number(strand))
    }

    fn last_branch(&self, strand: StrandId) -> Result<Option<u64>> {
        let last = self.scan(Kind::Branch.key().number(strand).all())?.next_back();
        Ok(two_numbers(last)?.map(|(_, end)| end))
    }

    fn has_branch(&self, base: Part, strand: StrandId) -> Result<bool> {
        self.has(&names::branch(base, strand))
    }

    fn segment(&self, strand: StrandId, first_seq: u64) -> Result<Option<StoredSegment>> {
        // A placement's key is the segment's name alone, with no number of a piece.
        let name = names::segments(strand).number(first_seq);
        match self.value(&name)? {
            Some(placement) => Ok(Some(StoredSegment::Packed(placement))),
            None => Ok(get_pieces(self, &name)?.map(StoredSegment::Loose)),
        }
    }

    fn segments_at(&self, strand: StrandId, seq: u64, _: u64) -> Result<Vec<(u64, StoredSegment)>> {
        let keys = names::segments(strand).through(names::segments(strand).number(seq));
        let Some((_, start)) = two_numbers(self.scan(keys)?.next_back())? else {
            return Ok(Vec::new());
        };
        Ok(Vec::from_iter(self.segment(strand, start)?.map(|segment| (start, segment))))
    }

    fn next_segment_start(&self, strand: StrandId, seq: u64) -> Result<Option<u64>> {
        let keys = names::segments(strand).number(seq).through(names::segments(strand));
        Ok(two_numbers(self.scan(keys)?.next())?.map(|(_, start)| start))
    }

    fn segments(&self, visit: &mut dyn FnMut(StrandId, u64, Option<Placement>)) -> Result<()> {
        for entry in self.scan(Kind::Segment.key().all())? {
            let entry = entry?;
            let mut fields = entry.fields();
            let (strand, first_seq) = (fields.number()?, fields.number()?);
            if fields.is_empty() {
                visit(strand, first_seq, entry.value().ok());
            } else if fields.number()? == 0 {
                visit(strand, first_seq, None);
            }
        }
        Ok(())
    }

    fn first_unsealed(&self, strand: StrandId) -> Result<Option<u64>> {
        match self.value(&names::unsealed(strand)) {
            // Sealing from the start costs only time.
            Err(StoreError::Damaged { .. }) => Ok(Some(0)),
            seq => seq,
        }
    }

    fn scratch(&self, strand: StrandId, number: u64) -> Result<Option<Vec<u8>>> {
        get_pieces(self, &names::scratch(strand).number(number))
    }

    fn checkpoint(&self, strand: StrandId, end: u64) -> Result<Option<Vec<u8>>> {
        let keys = names::checkpoints(strand).through(names::checkpoints(strand).number(end));
        let Some((_, events)) = two_numbers(self.scan(keys)?.next())? else { return Ok(None) };
        unless_damaged(get_pieces(self, &names::checkpoints(strand).number(events)))
    }

    fn tallies(&self, strands: &[StrandId]) -> Result<Vec<Option<Vec<u8>>>> {
        strands.iter().map(|&it| unless_damaged(get_pieces(self, &names::tally(it)))).collect()
    }

    fn pack(&self, id: PackId) -> Result<Option<Vec<u8>>> {
        get_pieces(self, &names::pack(id))
    }

    fn packs(&self) -> Result<Vec<(PackId, Option<PackInfo>)>> {
        // By their pieces, so that one whose info is lost is still found, and can be erased.
        let (mut packs, mut next) = (Vec::new(), 0);
        while let Some(entry) = self.scan(names::pack(next).through(Kind::Pack.key()))?.next() {
            let id = entry?.fields().number()?.max(next);
            let info = match self.value(&names::pack_info(id)) {
                Err(StoreError::Damaged { .. }) => None,
                info => info?,
            };
            packs.push((id, info));
            next = id
                .checked_add(1)
                .ok_or_else(|| StoreError::FileDamaged("a pack has a wild id".to_owned()))?;
        }
        Ok(packs)
    }

    fn fingerprinted(&self, fingerprint: u128) -> Result<Vec<(StrandId, u64)>> {
        self.collect(names::fingerprinted(fingerprint).all(), |mut key| {
            key.fingerprint()?;
            Ok((key.number()?, key.number()?))
        })
    }

    fn ledger_row(&self, day: u64, id: u64) -> Result<Option<LedgerRow>> {
        self.value(&names::ledger(day).number(id))
    }

    fn ledger(&self, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>> {
        let keys = names::ledger(*days.start()).through(names::ledger(*days.end()));
        self.scan(keys)?.map(|entry| entry?.value()).collect()
    }

    fn ledger_of(&self, user: Option<&str>, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>> {
        let keys =
            names::ledger_of(user, *days.start()).through(names::ledger_of(user, *days.end()));
        let places = self.collect(keys, |mut key| {
            key.text()?;
            Ok((key.number()?, key.number()?))
        })?;
        places.into_iter().filter_map(|(day, id)| self.ledger_row(day, id).transpose()).collect()
    }

    fn has_tombstone(&self, fingerprint: u128) -> Result<bool> {
        self.has(&names::tombstone(fingerprint))
    }

    fn stamps(&self, files: &[u64]) -> Result<Vec<Option<u64>>> {
        files.iter().map(|&file| unless_damaged(self.value(&names::stamp(file)))).collect()
    }

    fn grant(&self, key: &GrantKey) -> Result<Option<Vec<u8>>> {
        get_pieces(self, &names::grant(key))
    }

    fn blob(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        get_pieces(self, &names::blob(id))
    }

    fn blob_len(&self, id: ContentId) -> Result<u64> {
        stored_len(self, names::blob(id))
    }

    fn has_stray_blob(&self) -> Result<bool> {
        let mut ids = self.collect(Kind::Blob.key().all(), |mut key| key.hash())?;
        ids.dedup();
        for id in ids {
            if self.users_of(id, 1)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn total_blob_len(&self) -> Result<u64> {
        stored_len(self, Kind::Blob.key())
    }

    fn first_use(&self, strand: StrandId, id: ContentId) -> Result<Option<u64>> {
        match self.value(&names::blob_uses(strand).hash(id)) {
            Err(StoreError::Damaged { .. }) => Ok(Some(LOST_FIRST_USE)),
            seq => seq,
        }
    }

    fn blobs_first_used(
        &self,
        strand: StrandId,
        seqs: (Bound<u64>, Bound<u64>),
    ) -> Result<Vec<ContentId>> {
        let mut ids = Vec::new();
        for entry in self.scan(names::blob_uses(strand).all())? {
            let entry = entry?;
            if seqs.contains(&entry.value().unwrap_or(LOST_FIRST_USE)) {
                let mut fields = entry.fields();
                ids.push(fields.number().and_then(|_strand| fields.hash())?);
            }
        }
        Ok(ids)
    }

    fn users_of(&self, id: ContentId, limit: usize) -> Result<Vec<StrandId>> {
        let user = |entry: Result<Entry>| {
            let entry = entry?;
            let mut fields = entry.fields();
            fields.hash().and_then(|_blob| fields.number())
        };
        self.scan(names::blob_users(id).all())?.take(limit).map(user).collect()
    }
}

/// Stands in for a damaged first use, since it keeps the blob for every reader of the strand.
pub(super) const LOST_FIRST_USE: u64 = 0;
