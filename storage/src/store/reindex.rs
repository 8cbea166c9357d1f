//! Mending the tables that only repeat what other tables say. Sound ones are left as they are.

use redb::ReadableTable;

use super::catalog::SessionRecord;
use super::tables::{Tables, id_text};
use super::{Result, StoreError};

impl Tables<'_> {
    pub fn reindex(&mut self) -> Result<()> {
        self.mark_lost_sessions()?;
        self.index_sessions()?;
        self.drop_stray_listings()?;
        self.mirror_blob_references()
    }

    /// A session that has lost its summary gets an empty one. It then shows as damaged rather than
    /// vanishing, and deleting it releases its events.
    fn mark_lost_sessions(&mut self) -> Result<()> {
        for entry in self.readers.iter()? {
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
            let Some(record) = readable(SessionRecord::load(&self.sessions, &id_text(id)))? else {
                continue;
            };
            if self.recent.get((record.info.updated_at, id))?.is_none() {
                self.recent.insert((record.info.updated_at, id), ())?;
            }
            if let Some(parent) = &record.info.parent
                && self.children.get((parent.as_bytes(), id))?.is_none()
                // A session that was created after the child only reuses its parent's id.
                && readable(SessionRecord::load(&self.sessions, parent))?
                    .is_none_or(|parent| parent.info.created_at <= record.info.created_at)
            {
                self.children.insert((parent.as_bytes(), id), ())?;
            }
            for part in record.parts() {
                let needed = if part.log == record.log { u64::MAX } else { part.end };
                if self.readers.get((part.log, id))?.is_none_or(|end| end.value() < needed) {
                    self.readers.insert((part.log, id), needed)?;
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
            let is_stray = match readable(SessionRecord::load(&self.sessions, &id_text(id)))? {
                Some(record) => record.info.updated_at != time,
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
            let (log, hash) = entry?.0.value();
            if self.blob_users.get((hash, log))?.is_none() {
                self.blob_users.insert((hash, log), ())?;
            }
        }
        for entry in self.blob_users.iter()? {
            let (hash, log) = entry?.0.value();
            if self.blob_uses.get((log, hash))?.is_none() {
                // The first seq that refers to it is lost, and 0 keeps it for every reader.
                self.blob_uses.insert((log, hash), 0)?;
            }
        }
        Ok(())
    }
}

fn readable(record: Result<SessionRecord>) -> Result<Option<SessionRecord>> {
    match record {
        Ok(record) => Ok(Some(record)),
        Err(StoreError::Damaged { .. } | StoreError::NotFound(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
