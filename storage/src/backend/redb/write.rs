//! [`Write`] on redb's tables. There is one writer, so the locks have nothing to keep out.

use std::ops::RangeInclusive;

use super::frame::frame;
use super::pieces::{put_pieces, remove_pieces};
use super::tables::{Tables, blob_name};
use crate::ContentId;
use crate::backend::{Read, Result, SessionInfo, StoreError, StoredSession, StrandId, Write};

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
        let id = session.info.id.as_bytes();
        let body = postcard::to_stdvec(session).map_err(StoreError::damaged)?;
        self.sessions.insert(id, &*frame(id, &body))?;
        if let Some(previous) = previous {
            self.recent.remove((previous.updated_at, id))?;
        }
        self.recent.insert((session.info.updated_at, id), ())?;
        Ok(())
    }

    fn remove_session(&mut self, id: &str, info: Option<&SessionInfo>) -> Result<()> {
        let id = id.as_bytes();
        if let Some(info) = info {
            self.recent.remove((info.updated_at, id))?;
            if let Some(parent) = &info.parent {
                self.lineage.remove((parent.as_bytes(), id))?;
            }
        } else {
            self.recent.retain(|(_, listed), ()| listed != id)?;
            self.lineage.retain(|(_, child), ()| child != id)?;
        }
        self.sessions.remove(id)?;
        Ok(())
    }

    fn set_child(&mut self, parent: &str, child: &str, is_child: bool) -> Result<()> {
        if is_child {
            self.lineage.insert((parent.as_bytes(), child.as_bytes()), ())?;
        } else {
            self.lineage.remove((parent.as_bytes(), child.as_bytes()))?;
        }
        Ok(())
    }

    fn remove_children(&mut self, parent: &str) -> Result<()> {
        let next_parent = [parent.as_bytes(), &[0]].concat();
        let keys = (parent.as_bytes(), &[][..])..(&next_parent[..], &[][..]);
        Ok(self.lineage.retain_in(keys, |_, ()| false)?)
    }

    fn set_active(&mut self, id: &str, is_active: bool) -> Result<()> {
        if is_active {
            self.active.insert(id.as_bytes(), ())?;
        } else {
            self.active.remove(id.as_bytes())?;
        }
        Ok(())
    }

    fn put_claim(&mut self, strand: StrandId, id: &str, end: u64) -> Result<()> {
        self.claims.insert((strand, id.as_bytes()), end)?;
        Ok(())
    }

    fn remove_claim(&mut self, strand: StrandId, id: &str) -> Result<()> {
        self.claims.remove((strand, id.as_bytes()))?;
        Ok(())
    }

    fn set_staged(&mut self, strand: StrandId, is_staged: bool) -> Result<()> {
        if is_staged {
            self.staged.insert(strand, ())?;
        } else {
            self.staged.remove(strand)?;
        }
        Ok(())
    }

    fn put_segment(&mut self, strand: StrandId, first_seq: u64, bytes: &[u8]) -> Result<()> {
        put_pieces(&mut self.segments, (strand, first_seq), bytes)
    }

    fn remove_segments(&mut self, strand: StrandId, first_seqs: RangeInclusive<u64>) -> Result<()> {
        remove_pieces(&mut self.segments, strand, first_seqs)
    }

    fn set_first_unsealed(&mut self, strand: StrandId, seq: Option<u64>) -> Result<()> {
        match seq {
            Some(seq) => self.unsealed.insert(strand, seq)?,
            None => self.unsealed.remove(strand)?,
        };
        Ok(())
    }

    fn put_scratch(&mut self, strand: StrandId, number: u64, bytes: &[u8]) -> Result<()> {
        put_pieces(&mut self.in_flight, (strand, number), bytes)
    }

    fn clear_scratch(&mut self, strand: StrandId) -> Result<()> {
        remove_pieces(&mut self.in_flight, strand, 0..=u64::MAX)
    }

    fn put_blob(&mut self, id: ContentId, bytes: &[u8]) -> Result<()> {
        // A damaged copy may have more pieces than the new one.
        self.remove_blob(id)?;
        put_pieces(&mut self.blobs, blob_name(id), bytes)
    }

    fn remove_blob(&mut self, id: ContentId) -> Result<()> {
        let (high, low) = blob_name(id);
        remove_pieces(&mut self.blobs, high, low..=low)
    }

    fn put_use(&mut self, strand: StrandId, id: ContentId, first_seq: u64) -> Result<()> {
        self.blob_uses.insert((strand, id.0), first_seq)?;
        self.blob_users.insert((id.0, strand), ())?;
        Ok(())
    }

    fn remove_use(&mut self, strand: StrandId, id: ContentId) -> Result<()> {
        self.blob_uses.remove((strand, id.0))?;
        self.blob_users.remove((id.0, strand))?;
        Ok(())
    }
}
