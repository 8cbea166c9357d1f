//! [`Write`] on redb's tables. There is one writer, so the locks have nothing to keep out.

use std::ops::RangeInclusive;

use super::keys::{Fields, Kind};
use super::names;
use super::pieces::put_pieces;
use super::tables::{TableSet, Tables};
use crate::ContentId;
use crate::backend::session_row::SessionRow;
use crate::backend::{
    GrantKey, PackId, PackInfo, Part, Placement, Read, Result, SessionInfo, StoredSession, Strand,
    StrandId, Write,
};
use crate::view::{LedgerRow, TurnProgress};

impl Tables<'_> {
    fn index_labels(&mut self, info: &SessionInfo, is_present: bool) -> Result<()> {
        info.labels
            .iter()
            .try_for_each(|label| self.set(&names::labelled(label).last(&info.id), is_present))
    }

    /// Keeps a number from being given out again, even after a restart and whatever is deleted.
    pub(super) fn use_number(&mut self, number: u64) -> Result<()> {
        let next: Option<u64> = self.value(&Kind::Counter.key()).unwrap_or_default();
        if next.is_none_or(|next| next <= number) {
            self.put(&Kind::Counter.key(), &(number + 1))?;
        }
        Ok(())
    }
}

impl Write for Tables<'_> {
    fn lock_session(&mut self, id: &str) -> Result<StoredSession> {
        self.session(id)
    }

    fn lock_strand(&mut self, _: StrandId) -> Result<()> {
        Ok(())
    }

    fn lock_blob(&mut self, _: ContentId) -> Result<()> {
        Ok(())
    }

    fn put_session(
        &mut self,
        session: &StoredSession,
        previous: Option<&SessionInfo>,
    ) -> Result<()> {
        let id = &session.info.id;
        self.put(&names::session(id), &SessionRow::new(session))?;
        if let Some(previous) = previous {
            self.remove(&names::recent(previous.updated_at, id))?;
        }
        if previous.is_none_or(|previous| previous.labels != session.info.labels) {
            previous.map_or(Ok(()), |previous| self.index_labels(previous, false))?;
            self.index_labels(&session.info, true)?;
        }
        self.set(&names::recent(session.info.updated_at, id), true)
    }

    fn remove_session(&mut self, id: &str, info: Option<&SessionInfo>) -> Result<()> {
        if let Some(info) = info {
            self.remove(&names::recent(info.updated_at, id))?;
            self.index_labels(info, false)?;
            if let Some(parent) = &info.parent {
                self.set_child(parent, id, false)?;
            }
        } else {
            self.remove_where(Kind::Recent.key().all(), |key| {
                let mut fields = Fields::of(key);
                fields.time().is_ok() && fields.last() == id
            })?;
            for (kind, texts_before_id) in [(Kind::Child, 1), (Kind::User, 1), (Kind::Metadata, 2)]
            {
                self.remove_where(kind.key().all(), |key| {
                    let mut fields = Fields::of(key);
                    (0..texts_before_id).all(|_| fields.text().is_ok()) && fields.last() == id
                })?;
            }
        }
        self.remove(&names::session(id))
    }

    fn set_child(&mut self, parent: &str, child: &str, is_child: bool) -> Result<()> {
        self.set(&names::children(parent).last(child), is_child)
    }

    fn remove_children(&mut self, parent: &str) -> Result<()> {
        self.remove_all(names::children(parent).all())
    }

    fn set_active(&mut self, id: &str, is_active: bool) -> Result<()> {
        self.set(&names::active(id), is_active)
    }

    fn put_turn_progress(&mut self, id: &str, progress: &TurnProgress) -> Result<()> {
        self.put(&names::active(id), progress)
    }

    fn note_deletion(&mut self, first_strand: Option<StrandId>) -> Result<()> {
        let after_last = self.deletions()?.map(|times| times.end().saturating_add(1));
        let time = crate::now_ms().max(after_last.unwrap_or(i64::MIN));
        self.put(&Kind::Deletion.key().time(time), &first_strand)
    }

    fn put_strand(&mut self, id: StrandId, strand: &Strand) -> Result<()> {
        self.use_number(id)?;
        self.put(&names::strand(id), strand)?;
        strand.base.map_or(Ok(()), |base| self.set(&names::branch(base, id), true))
    }

    fn remove_strand(&mut self, id: StrandId, base: Option<Part>) -> Result<()> {
        self.remove(&names::strand(id))?;
        base.map_or(Ok(()), |base| self.set(&names::branch(base, id), false))
    }

    fn set_staged(&mut self, strand: StrandId, is_staged: bool) -> Result<()> {
        self.use_number(strand)?;
        self.set(&Kind::Staged.key().number(strand), is_staged)
    }

    fn put_segment(&mut self, strand: StrandId, first_seq: u64, bytes: &[u8]) -> Result<()> {
        put_pieces(self, &names::segments(strand).number(first_seq), bytes)
    }

    fn put_placement(&mut self, strand: StrandId, first_seq: u64, place: Placement) -> Result<()> {
        self.put(&names::segments(strand).number(first_seq), &place)
    }

    fn remove_segments(&mut self, strand: StrandId, first_seqs: RangeInclusive<u64>) -> Result<()> {
        let name = |seq: &u64| names::segments(strand).number(*seq);
        self.remove_all(name(first_seqs.start()).through(name(first_seqs.end())))
    }

    fn set_first_unsealed(&mut self, strand: StrandId, seq: Option<u64>) -> Result<()> {
        match seq {
            Some(seq) => self.put(&names::unsealed(strand), &seq),
            None => self.remove(&names::unsealed(strand)),
        }
    }

    fn put_scratch(&mut self, strand: StrandId, number: u64, bytes: &[u8]) -> Result<()> {
        put_pieces(self, &names::scratch(strand).number(number), bytes)
    }

    fn clear_scratch(&mut self, strand: StrandId) -> Result<()> {
        self.remove_all(names::scratch(strand).all())
    }

    fn put_checkpoint(&mut self, strand: StrandId, events: u64, bytes: &[u8]) -> Result<()> {
        put_pieces(self, &names::checkpoints(strand).number(events), bytes)
    }

    fn remove_checkpoint(&mut self, strand: StrandId) -> Result<()> {
        self.remove_all(names::checkpoints(strand).all())
    }

    fn set_tally(&mut self, strand: StrandId, bytes: Option<&[u8]>) -> Result<()> {
        self.remove_all(names::tally(strand).all())?;
        bytes.map_or(Ok(()), |bytes| put_pieces(self, &names::tally(strand), bytes))
    }

    fn put_pack(&mut self, id: PackId, info: &PackInfo, bytes: &[u8]) -> Result<()> {
        self.use_number(id)?;
        self.put(&names::pack_info(id), info)?;
        put_pieces(self, &names::pack(id), bytes)
    }

    fn remove_pack(&mut self, id: PackId) -> Result<()> {
        self.remove(&names::pack_info(id))?;
        self.remove_all(names::pack(id).all())
    }

    fn put_fingerprint(&mut self, strand: StrandId, seq: u64, fingerprint: u128) -> Result<()> {
        self.set(&names::fingerprinted(fingerprint).number(strand).number(seq), true)?;
        self.set(&names::fingerprints(strand).number(seq).last(fingerprint.to_be_bytes()), true)
    }

    fn remove_fingerprints(&mut self, strand: StrandId, from_seq: u64) -> Result<()> {
        let keys =
            || names::fingerprints(strand).number(from_seq).through(names::fingerprints(strand));
        let found =
            self.collect(keys(), |mut key| Ok((key.number()?, key.number()?, key.fingerprint()?)))?;
        for (strand, seq, fingerprint) in found {
            self.remove(&names::fingerprinted(fingerprint).number(strand).number(seq))?;
        }
        self.remove_all(keys())
    }

    fn lock_ledger(&mut self, _: Option<&str>) -> Result<()> {
        Ok(())
    }

    fn put_ledger_row(&mut self, row: &LedgerRow, previous: Option<&LedgerRow>) -> Result<()> {
        let index_key = |row: &LedgerRow| {
            let key = names::ledger_of(row.user.as_deref(), row.charge.day).number(row.id);
            (row.user.is_some() || row.is_open).then_some(key)
        };
        let (old, new) = (previous.and_then(index_key), index_key(row));
        if old != new {
            old.map_or(Ok(()), |key| self.set(&key, false))?;
            new.map_or(Ok(()), |key| self.set(&key, true))?;
        }
        self.put(&names::ledger(row.charge.day).number(row.id), row)
    }

    fn put_tombstone(&mut self, fingerprint: u128) -> Result<()> {
        self.set(&names::tombstone(fingerprint), true)
    }

    fn put_stamp(&mut self, file: u64, stamp: u64) -> Result<()> {
        self.put(&names::stamp(file), &stamp)
    }

    fn put_grant(&mut self, key: &GrantKey, bytes: &[u8]) -> Result<()> {
        put_pieces(self, &names::grant(key), bytes)
    }

    fn remove_grants(&mut self, user: &str) -> Result<()> {
        self.remove_all(names::grants(user).all())
    }

    fn remove_expired_grants(&mut self, now: i64) -> Result<()> {
        self.remove_where(Kind::Grant.key().all(), |key| {
            let mut fields = Fields::of(key);
            !fields.text().and_then(|_user| fields.time()).is_ok_and(|expiry| now < expiry)
        })
    }

    fn put_blob(&mut self, id: ContentId, bytes: &[u8]) -> Result<()> {
        // A damaged copy may have more pieces than the new one.
        self.remove_blob(id)?;
        put_pieces(self, &names::blob(id), bytes)
    }

    fn remove_blob(&mut self, id: ContentId) -> Result<()> {
        self.remove_all(names::blob(id).all())
    }

    fn put_use(&mut self, strand: StrandId, id: ContentId, first_seq: u64) -> Result<()> {
        self.put(&names::blob_uses(strand).hash(id), &first_seq)?;
        self.set(&names::blob_users(id).number(strand), true)
    }

    fn remove_use(&mut self, strand: StrandId, id: ContentId) -> Result<()> {
        self.remove(&names::blob_uses(strand).hash(id))?;
        self.set(&names::blob_users(id).number(strand), false)
    }
}
