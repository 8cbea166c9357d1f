//! [`Read`] on redb's tables, be they a snapshot's or those of the transaction being written.

use std::ops::{Bound, ControlFlow, RangeBounds};

use redb::{ReadableTable, ReadableTableMetadata};

use super::frame::unframe;
use super::pieces::get_pieces;
use super::tables::{Bytes, TableSet, blob_name, claims_on, id_text};
use crate::ContentId;
use crate::backend::{
    Query, Read, Result, SessionInfo, StoreError, StoredSession, StrandId, WHOLE_STRAND,
};

pub(super) fn load_session(
    sessions: &impl ReadableTable<Bytes, Bytes>,
    id: &str,
) -> Result<StoredSession> {
    let framed = sessions.get(id.as_bytes())?.ok_or_else(|| StoreError::NotFound(id.to_owned()))?;
    unframe(id.as_bytes(), framed.value())
        .and_then(|body| postcard::from_bytes(body).map_err(StoreError::damaged))
        .map_err(|error| error.at(id, None))
}

fn info(sessions: &impl ReadableTable<Bytes, Bytes>, id: String) -> Result<SessionInfo> {
    match load_session(sessions, &id) {
        Ok(session) => Ok(session.info),
        Err(error @ StoreError::Unavailable(_)) => Err(error),
        Err(_) => Ok(SessionInfo { id, damaged: true, ..SessionInfo::default() }),
    }
}

impl<T: TableSet> Read for T {
    fn session(&self, id: &str) -> Result<StoredSession> {
        load_session(self.sessions()?, id)
    }

    fn session_count(&self) -> Result<u64> {
        Ok(self.sessions()?.len()?)
    }

    fn session_ids(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for entry in self.sessions()?.range(prefix.as_bytes()..)?.take(limit) {
            let id = id_text(entry?.0.value());
            if !id.starts_with(prefix) {
                break;
            }
            ids.push(id);
        }
        Ok(ids)
    }

    fn list(
        &self,
        query: Query<'_>,
        visit: &mut dyn FnMut(SessionInfo) -> ControlFlow<()>,
    ) -> Result<()> {
        let sessions = self.sessions()?;
        match query {
            Query::Recent { after } => {
                let end = match after {
                    Some((time, id)) => Bound::Excluded((time, id.as_bytes())),
                    None => Bound::Unbounded,
                };
                for entry in self.recent()?.range((Bound::Unbounded, end))?.rev() {
                    let (key, _) = entry?;
                    let (updated_at, id) = key.value();
                    // The index knows the time even of a session whose info is damaged.
                    let info = SessionInfo { updated_at, ..info(sessions, id_text(id))? };
                    if visit(info).is_break() {
                        break;
                    }
                }
            }
            Query::ById { prefix, after } => {
                let start = match after {
                    Some(id) => Bound::Excluded(id.as_bytes()),
                    None => Bound::Included(prefix.as_bytes()),
                };
                for entry in sessions.range((start, Bound::Unbounded))? {
                    let id = id_text(entry?.0.value());
                    if !id.starts_with(prefix) || visit(info(sessions, id)?).is_break() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn is_listed(&self, info: &SessionInfo) -> Result<bool> {
        Ok(self.recent()?.get((info.updated_at, info.id.as_bytes()))?.is_some())
    }

    fn children(&self, parent: &str) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for entry in self.lineage()?.range((parent.as_bytes(), &[][..])..)? {
            let (key, _) = entry?;
            if key.value().0 != parent.as_bytes() {
                break;
            }
            ids.push(id_text(key.value().1));
        }
        Ok(ids)
    }

    fn is_active(&self, id: &str) -> Result<bool> {
        Ok(self.active()?.get(id.as_bytes())?.is_some())
    }

    fn active_sessions(&self) -> Result<Vec<String>> {
        self.active()?.iter()?.map(|entry| Ok(id_text(entry?.0.value()))).collect()
    }

    fn claim(&self, strand: StrandId, id: &str) -> Result<Option<u64>> {
        Ok(self.claims()?.get((strand, id.as_bytes()))?.map(|end| end.value()))
    }

    fn longest_claim(&self, strand: StrandId) -> Result<Option<u64>> {
        let mut longest = None;
        for entry in self.claims()?.range(claims_on(strand))? {
            longest = longest.max(Some(entry?.1.value()));
            if longest == Some(WHOLE_STRAND) {
                break;
            }
        }
        Ok(longest)
    }

    fn claimed_strands(&self) -> Result<Vec<StrandId>> {
        let mut strands = Vec::new();
        for entry in self.claims()?.iter()? {
            strands.push(entry?.0.value().0);
        }
        strands.dedup();
        Ok(strands)
    }

    fn strands_claimed_by(&self, id: &str) -> Result<Vec<StrandId>> {
        let mut strands = Vec::new();
        for entry in self.claims()?.iter()? {
            let (key, _) = entry?;
            let (strand, claimant) = key.value();
            if claimant == id.as_bytes() {
                strands.push(strand);
            }
        }
        Ok(strands)
    }

    fn segment(&self, strand: StrandId, first_seq: u64) -> Result<Option<Vec<u8>>> {
        get_pieces(self.segments()?, (strand, first_seq))
    }

    fn segment_start(&self, strand: StrandId, seq: u64) -> Result<Option<u64>> {
        let mut pieces = self.segments()?.range((strand, 0, 0)..=(strand, seq, u32::MAX))?;
        Ok(pieces.next_back().transpose()?.map(|(key, _)| key.value().1))
    }

    fn next_segment_start(&self, strand: StrandId, seq: u64) -> Result<Option<u64>> {
        let mut pieces = self.segments()?.range((strand, seq, 0)..=(strand, u64::MAX, u32::MAX))?;
        Ok(pieces.next().transpose()?.map(|(key, _)| key.value().1))
    }

    fn next_segment(&self, strand: StrandId, seq: u64) -> Result<Option<(StrandId, u64)>> {
        let mut pieces = self.segments()?.range((strand, seq, 0)..)?;
        Ok(pieces.next().transpose()?.map(|(key, _)| (key.value().0, key.value().1)))
    }

    fn first_unsealed(&self, strand: StrandId) -> Result<Option<u64>> {
        Ok(self.unsealed()?.get(strand)?.map(|seq| seq.value()))
    }

    fn scratch(&self, strand: StrandId, number: u64) -> Result<Option<Vec<u8>>> {
        get_pieces(self.in_flight()?, (strand, number))
    }

    fn blob(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        get_pieces(self.blobs()?, blob_name(id))
    }

    fn blob_len(&self, id: ContentId) -> Result<u64> {
        let (high, low) = blob_name(id);
        let pieces = self.blobs()?.range((high, low, 0)..=(high, low, u32::MAX))?;
        pieces.map(|piece| Ok(piece?.1.value().len() as u64)).sum()
    }

    fn total_blob_len(&self) -> Result<u64> {
        self.blobs()?.iter()?.map(|piece| Ok(piece?.1.value().len() as u64)).sum()
    }

    fn first_use(&self, strand: StrandId, id: ContentId) -> Result<Option<u64>> {
        Ok(self.blob_uses()?.get((strand, id.0))?.map(|seq| seq.value()))
    }

    fn blobs_first_used(
        &self,
        strand: StrandId,
        seqs: (Bound<u64>, Bound<u64>),
    ) -> Result<Vec<ContentId>> {
        let mut ids = Vec::new();
        for entry in self.blob_uses()?.range((strand, [0; 32])..=(strand, [u8::MAX; 32]))? {
            let (key, first_seq) = entry?;
            if seqs.contains(&first_seq.value()) {
                ids.push(ContentId(key.value().1));
            }
        }
        Ok(ids)
    }

    fn users_of(&self, id: ContentId, limit: usize) -> Result<Vec<StrandId>> {
        let users = self.blob_users()?.range((id.0, 0)..=(id.0, StrandId::MAX))?;
        users.take(limit).map(|user| Ok(user?.0.value().1)).collect()
    }
}
