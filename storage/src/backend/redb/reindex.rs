//! Mending the tables that only repeat what other tables say. Sound ones are left as they are.

use redb::ReadableTable;

use super::read::load_session;
use super::tables::{Tables, id_text};
use crate::backend::{Result, StoreError, StoredSession, WHOLE_STRAND};

impl Tables<'_> {
    pub fn reindex(&mut self) -> Result<()> {
        self.mark_lost_sessions()?;
        self.index_sessions()?;
        self.drop_stray_listings()?;
        self.mirror_blob_references()
    }

    /// A session that has lost its info gets an empty one. It then shows as damaged rather than
    /// vanishing, and deleting it releases its events.
    fn mark_lost_sessions(&mut self) -> Result<()> {
        for entry in self.claims.iter()? {
            let (key, _) = entry?;
            let (_, id) = key.value();
            if self.sessions.get(id)?.is_none() {
                self.sessions.insert(id, &[][..])?;
            }
        }
        Ok(())
    }

    fn index_sessions(&mut self) -> Result<()> {
        for entry in self.sessions.iter()? {
            let (key, _) = entry?;
            let id = key.value();
            let Some(stored) = readable(load_session(&self.sessions, &id_text(id)))? else {
                continue;
            };
            if self.recent.get((stored.info.updated_at, id))?.is_none() {
                self.recent.insert((stored.info.updated_at, id), ())?;
            }
            if let Some(parent) = &stored.info.parent
                && self.lineage.get((parent.as_bytes(), id))?.is_none()
                // A session that was created after the child only reuses its parent's id.
                && readable(load_session(&self.sessions, parent))?
                    .is_none_or(|parent| parent.info.created_at <= stored.info.created_at)
            {
                self.lineage.insert((parent.as_bytes(), id), ())?;
            }
            for part in stored.parts() {
                let needed = if part.strand == stored.strand { WHOLE_STRAND } else { part.end };
                if self.claims.get((part.strand, id))?.is_none_or(|end| end.value() < needed) {
                    self.claims.insert((part.strand, id), needed)?;
                }
            }
        }
        Ok(())
    }

    fn drop_stray_listings(&mut self) -> Result<()> {
        let mut strays = Vec::new();
        for entry in self.recent.iter()? {
            let (key, _) = entry?;
            let (time, id) = key.value();
            let is_stray = match readable(load_session(&self.sessions, &id_text(id)))? {
                Some(stored) => stored.info.updated_at != time,
                None => self.sessions.get(id)?.is_none(),
            };
            if is_stray {
                strays.push((time, id.to_vec()));
            }
        }
        for (time, id) in strays {
            self.recent.remove((time, &id[..]))?;
        }
        Ok(())
    }

    /// A blob with no users would be removed while a session still needs it.
    fn mirror_blob_references(&mut self) -> Result<()> {
        for entry in self.blob_uses.iter()? {
            let (strand, hash) = entry?.0.value();
            if self.blob_users.get((hash, strand))?.is_none() {
                self.blob_users.insert((hash, strand), ())?;
            }
        }
        for entry in self.blob_users.iter()? {
            let (hash, strand) = entry?.0.value();
            if self.blob_uses.get((strand, hash))?.is_none() {
                // The first seq that refers to it is lost, and 0 keeps it for every reader.
                self.blob_uses.insert((strand, hash), 0)?;
            }
        }
        Ok(())
    }
}

fn readable(stored: Result<StoredSession>) -> Result<Option<StoredSession>> {
    match stored {
        Ok(stored) => Ok(Some(stored)),
        Err(StoreError::Damaged { .. } | StoreError::NotFound(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
