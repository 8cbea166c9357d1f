//! Mending the rows that only repeat what other rows say. Sound ones are left as they are.

use std::collections::BTreeSet;

use super::frame::unframe;
use super::keys::{Key, Kind};
use super::names;
use super::pieces::join_pieces;
use super::read::LOST_FIRST_USE;
use super::tables::{TableSet, Tables, encode};
use crate::backend::{Read, Result, StoreError, StoredSession, Strand};

/// A row to write or, with no value, to remove.
type Repair = (Key, Option<Vec<u8>>);

impl Tables<'_> {
    pub fn reindex(&mut self) -> Result<()> {
        for (key, value) in find_repairs(self)? {
            match value {
                Some(value) => self.insert(&key, &value)?,
                None => self.remove(&key)?,
            }
        }
        Ok(())
    }
}

pub(super) fn find_repairs(tables: &impl TableSet) -> Result<Vec<Repair>> {
    let mut search = Search { tables, repairs: Vec::new(), lost_sessions: BTreeSet::new() };
    search.strands()?;
    search.sessions()?;
    search.stray_listings()?;
    search.blob_uses()?;
    search.misnamed_blobs()?;
    Ok(search.repairs)
}

struct Search<'a, T> {
    tables: &'a T,
    repairs: Vec<Repair>,
    lost_sessions: BTreeSet<String>,
}

impl<T: TableSet> Search<'_, T> {
    /// Adds a row that is only a key, unless it is there.
    fn require(&mut self, key: Key) -> Result<()> {
        if !self.tables.has(&key)? {
            self.repairs.push((key, Some(Vec::new())));
        }
        Ok(())
    }

    fn readable(&self, id: &str) -> Result<Option<StoredSession>> {
        match self.tables.session(id) {
            Ok(stored) => Ok(Some(stored)),
            Err(StoreError::Damaged { .. } | StoreError::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn strands(&mut self) -> Result<()> {
        for entry in self.tables.scan(Kind::Strand.key().all())? {
            let entry = entry?;
            let Ok(Strand { base, session }) = entry.value() else { continue };
            if let Some(base) = base {
                self.require(names::branch(base, entry.fields().number()?))?;
            }
            // A session that has lost its row gets an empty one. It then shows as damaged rather
            // than vanishing, and deleting it releases its events.
            if let Some(id) = session
                && !self.tables.has(&names::session(&id))?
            {
                self.require(names::session(&id))?;
                self.lost_sessions.insert(id);
            }
        }
        Ok(())
    }

    fn sessions(&mut self) -> Result<()> {
        for id in self.tables.session_ids("", usize::MAX)? {
            let Some(stored) = self.readable(&id)? else { continue };
            self.require(names::recent(stored.info.updated_at, &id))?;
            for label in stored.info.labels.iter() {
                self.require(names::labelled(label).last(&id))?;
            }
            if let Some(parent) = &stored.info.parent
                // A session that was created after the child only reuses its parent's id.
                && self.readable(parent)?.is_some_and(|it| it.info.created_at <= stored.info.created_at)
            {
                self.require(names::children(parent).last(&id))?;
            }
            if let Ok(None) | Err(StoreError::Damaged { .. }) = self.tables.strand(stored.strand) {
                let key = names::strand(stored.strand);
                let value = encode(&key, &Strand { base: stored.base, session: Some(id) });
                self.repairs.push((key, Some(value)));
                stored
                    .base
                    .map_or(Ok(()), |base| self.require(names::branch(base, stored.strand)))?;
            }
        }
        Ok(())
    }

    fn stray_listings(&mut self) -> Result<()> {
        for entry in self.tables.scan(Kind::Recent.key().all())? {
            let entry = entry?;
            let mut fields = entry.fields();
            let (time, id) = (fields.time().ok(), fields.last());
            let is_stray = match self.readable(&id)? {
                Some(stored) => Some(stored.info.updated_at) != time,
                None => {
                    !self.tables.has(&names::session(&id))? && !self.lost_sessions.contains(&id)
                }
            };
            if is_stray {
                self.repairs.push((Key(entry.key().to_vec()), None));
            }
        }
        Ok(())
    }

    /// A blob whose key is damaged would pass for one that was never imported. Its checksum covers
    /// its name, and so tells which of the missing ones it is.
    fn misnamed_blobs(&mut self) -> Result<()> {
        let ids = |kind: Kind| -> Result<BTreeSet<_>> {
            let ids = self.tables.collect(kind.key().all(), |mut key| Ok(key.hash().ok()))?;
            Ok(ids.into_iter().flatten().collect())
        };
        let (stored, used) = (ids(Kind::Blob)?, ids(Kind::BlobUser)?);
        for unused in stored.difference(&used).map(|id| names::blob(*id)) {
            let framed = join_pieces(self.tables, &unused)?;
            let mut missing = used.difference(&stored).map(|id| names::blob(*id));
            let Some(name) = missing.find(|name| unframe(&name.0, &framed).is_ok()) else {
                continue;
            };
            for piece in self.tables.scan(unused.clone().all())? {
                let piece = piece?;
                let renamed = name.clone().last(&piece.key()[unused.0.len()..]);
                self.repairs.push((renamed, Some(piece.bytes().to_vec())));
                self.repairs.push((Key(piece.key().to_vec()), None));
            }
        }
        Ok(())
    }

    /// A blob with no users would be removed while a session still needs it.
    fn blob_uses(&mut self) -> Result<()> {
        for entry in self.tables.scan(Kind::BlobUse.key().all())? {
            let entry = entry?;
            let mut fields = entry.fields();
            if let (Ok(strand), Ok(id)) = (fields.number(), fields.hash()) {
                self.require(names::blob_users(id).number(strand))?;
            }
        }
        for entry in self.tables.scan(Kind::BlobUser.key().all())? {
            let entry = entry?;
            let mut fields = entry.fields();
            let (Ok(id), Ok(strand)) = (fields.hash(), fields.number()) else { continue };
            let key = names::blob_uses(strand).hash(id);
            if !self.tables.has(&key)? {
                let value = encode(&key, &LOST_FIRST_USE);
                self.repairs.push((key, Some(value)));
            }
        }
        Ok(())
    }
}
