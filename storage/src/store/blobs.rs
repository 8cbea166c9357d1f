//! Values stored once under their hash, for as long as some log refers to them.

use redb::ReadableTable;

use super::catalog::SessionRecord;
use super::logs::segment_at;
use super::tables::{
    BLOB_USERS, BLOB_USES, BLOBS, Bytes, LogId, PieceKey, RECORDS, Tables, get_pieces, id_text,
    put_pieces, remove_pieces,
};
use super::{Result, Store, StoreError};
use crate::{ContentId, limits};

/// No event refers to settings, so their use is recorded at a seq that no log reaches.
const SETTINGS_SEQ: u64 = u64::MAX;

/// A value made ready to write.
pub(super) struct Blob {
    pub id: ContentId,
    pub compressed: Vec<u8>,
}

impl Blob {
    pub fn new(content: &[u8]) -> Self {
        let compressed = zstd::bulk::compress(content, 5).expect("the level is valid");
        Self { id: ContentId::of(content), compressed }
    }

    pub fn attachment(content: &[u8]) -> Result<Self> {
        if content.len() > limits::ATTACHMENT_BYTES {
            let limit = limits::ATTACHMENT_BYTES >> 20;
            return Err(StoreError::Invalid(format!("an attachment is larger than {limit} MiB")));
        }
        Ok(Self::new(content))
    }
}

/// Half of the hash is the key. Reading checks the whole, so a collision is never a wrong answer.
fn name(id: ContentId) -> (u64, u64) {
    let word = |at: usize| u64::from_be_bytes(std::array::from_fn(|byte| id.0[at + byte]));
    (word(0), word(8))
}

pub(super) fn get(
    blobs: &impl ReadableTable<PieceKey, Bytes>,
    id: ContentId,
) -> Result<Option<Vec<u8>>> {
    let Some(compressed) = get_pieces(blobs, name(id))? else { return Ok(None) };
    // The frame states its size, so the buffer is made once.
    let size = zstd::zstd_safe::get_frame_content_size(&compressed).ok().flatten();
    let size = size.unwrap_or(u64::MAX).min(limits::LINE_BYTES as u64);
    let content =
        zstd::bulk::decompress(&compressed, size as usize).map_err(StoreError::damaged)?;
    if ContentId::of(&content) != id {
        return Err(StoreError::damaged(format!("{id} does not match its content")));
    }
    Ok(Some(content))
}

pub(super) fn require(
    blobs: &impl ReadableTable<PieceKey, Bytes>,
    id: ContentId,
) -> Result<Vec<u8>> {
    get(blobs, id)?.ok_or_else(|| StoreError::damaged(format!("shared value {id} is missing")))
}

pub(super) fn stored_len(
    blobs: &impl ReadableTable<PieceKey, Bytes>,
    id: ContentId,
) -> Result<u64> {
    let (a, b) = name(id);
    blobs.range((a, b, 0)..=(a, b, u32::MAX))?.map(|piece| Ok(piece?.1.value().len() as u64)).sum()
}

impl Tables<'_> {
    /// Notes that a log refers to a blob from `seq` on, whether or not we have its content.
    pub fn use_blob(&mut self, log: LogId, id: ContentId, seq: u64) -> Result<()> {
        if self.blob_uses.get((log, id.0))?.is_none_or(|first| seq < first.value()) {
            self.blob_uses.insert((log, id.0), seq)?;
            self.blob_users.insert((id.0, log), ())?;
        }
        Ok(())
    }

    fn blob_is_used(&self, id: ContentId) -> Result<bool> {
        Ok(self.blob_users.range((id.0, 0)..=(id.0, LogId::MAX))?.next().is_some())
    }

    /// Stores the content, unless we have it or no log refers to it.
    pub fn put_blob(&mut self, blob: &Blob) -> Result<()> {
        let (a, b) = name(blob.id);
        // Reading it back keeps damage to one session's copy from spreading to new sessions.
        let intact = matches!(get_pieces(&self.blobs, (a, b)), Ok(Some(_)));
        if !intact && self.blob_is_used(blob.id)? {
            remove_pieces(&mut self.blobs, a, b..=b)?;
            put_pieces(&mut self.blobs, (a, b), &blob.compressed)?;
        }
        Ok(())
    }

    /// Drops the references that a log first makes at `from` or later.
    pub fn release_blobs(&mut self, log: LogId, from: u64) -> Result<()> {
        let uses = (log, [0; 32])..=(log, [u8::MAX; 32]);
        let released = self.blob_uses.extract_if(uses, |_, first| first >= from)?;
        for hash in released.map(|entry| Ok(entry?.0.value().1)).collect::<Result<Vec<_>>>()? {
            self.remove_user(ContentId(hash), log)?;
        }
        Ok(())
    }

    /// Removes the blob too, if that was its last user.
    fn remove_user(&mut self, id: ContentId, log: LogId) -> Result<()> {
        self.blob_users.remove((id.0, log))?;
        if !self.blob_is_used(id)? {
            let (a, b) = name(id);
            remove_pieces(&mut self.blobs, a, b..=b)?;
        }
        Ok(())
    }

    /// Gives a session new settings, and lets go of its old ones. The caller saves `record`.
    pub fn set_settings(&mut self, record: &mut SessionRecord, settings: &Blob) -> Result<()> {
        self.release_settings(record)?;
        self.use_blob(record.log, settings.id, SETTINGS_SEQ)?;
        record.settings = Some(settings.id);
        self.put_blob(settings)
    }

    /// Lets go of the settings of a record that is being replaced.
    pub fn release_settings(&mut self, record: &SessionRecord) -> Result<()> {
        match record.settings {
            Some(id) => self.end_use_as_settings(record.log, id),
            None => Ok(()),
        }
    }

    fn end_use_as_settings(&mut self, log: LogId, id: ContentId) -> Result<()> {
        // A lower seq means that an event refers to the same bytes, and still needs them.
        if self.blob_uses.get((log, id.0))?.is_some_and(|first| first.value() == SETTINGS_SEQ) {
            self.blob_uses.remove((log, id.0))?;
            self.remove_user(id, log)?;
        }
        Ok(())
    }

    /// Version 0.1 kept every set of settings that a session had ever had.
    pub fn release_replaced_settings(&mut self) -> Result<()> {
        let mut replaced = Vec::new();
        for entry in self.blob_uses.iter()? {
            let (key, first_seq) = entry?;
            let (log, hash) = key.value();
            if first_seq.value() == SETTINGS_SEQ && !self.may_be_in_force(log, ContentId(hash))? {
                replaced.push((log, ContentId(hash)));
            }
        }
        replaced.into_iter().try_for_each(|(log, id)| self.end_use_as_settings(log, id))
    }

    /// True if the session that appends to `log` has these settings, or is too damaged to say.
    fn may_be_in_force(&self, log: LogId, settings: ContentId) -> Result<bool> {
        for reader in self.readers.range((log, &[][..])..(log.saturating_add(1), &[][..]))? {
            let (key, needed) = reader?;
            if needed.value() == u64::MAX {
                return match SessionRecord::load(&self.sessions, &id_text(key.value().1)) {
                    Ok(record) => Ok(record.settings == Some(settings)),
                    Err(error @ StoreError::Unavailable(_)) => Err(error),
                    Err(_) => Ok(true),
                };
            }
        }
        Ok(false)
    }
}

impl Store {
    /// The bytes under an id that a log names, if we have them: they may never have been imported.
    /// For an id from anywhere else, use [`Self::public_attachment`].
    pub fn attachment(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        self.engine.read(|txn| get(&txn.open_table(BLOBS)?, id))
    }

    pub fn has_attachment(&self, id: ContentId) -> Result<bool> {
        self.engine.read(|txn| Ok(stored_len(&txn.open_table(BLOBS)?, id)? > 0))
    }

    /// Like [`Self::attachment`], but never settings, a system prompt or a tool list, which are
    /// stored under the same kind of id.
    pub fn public_attachment(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        match self.attachment(id)? {
            Some(content) if !self.is_internal(id, &content)? => Ok(Some(content)),
            _ => Ok(None),
        }
    }

    /// True if some session holds these bytes as its settings, system prompt or tool list.
    fn is_internal(&self, id: ContentId, content: &[u8]) -> Result<bool> {
        // Those are all text, so an image needs no search through the logs that use it.
        if str::from_utf8(content).is_err() {
            return Ok(false);
        }
        self.engine.read(|txn| {
            let (uses, records) = (txn.open_table(BLOB_USES)?, txn.open_table(RECORDS)?);
            for user in txn.open_table(BLOB_USERS)?.range((id.0, 0)..=(id.0, LogId::MAX))? {
                let (_, log) = user?.0.value();
                let Some(first_seq) = uses.get((log, id.0))? else { continue };
                let seq = first_seq.value();
                if seq == SETTINGS_SEQ || segment_at(&records, log, seq)?.shared.contains(&id) {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    /// Supplies the bytes of an attachment that a stored log names. Any others are refused, since
    /// nothing would keep them.
    pub fn supply_attachment(&self, content: &[u8]) -> Result<()> {
        let blob = Blob::attachment(content)?;
        let unnamed = StoreError::Invalid(format!(
            "no stored log names an attachment with these bytes ({}); import the log first",
            blob.id
        ));
        if self.is_internal(blob.id, content)? {
            return Err(unnamed);
        }
        let commit = self.engine.submit(move |tables| {
            if !tables.blob_is_used(blob.id)? {
                return Err(unnamed.clone());
            }
            tables.put_blob(&blob)
        });
        commit.wait()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Effort;
    use crate::log::Header;

    #[test]
    fn compaction_removes_the_replaced_settings_that_0_1_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        store.create(Header::new("s", 1), Some("in force".to_owned())).wait().unwrap();
        let log = store.session("s").unwrap().record.log;
        let keep_as_0_1_did = move |tables: &mut Tables| {
            let replaced = Blob::new(b"replaced");
            tables.use_blob(log, replaced.id, SETTINGS_SEQ)?;
            tables.put_blob(&replaced)
        };
        store.engine.submit(keep_as_0_1_did).wait().unwrap();
        let replaced = ContentId::of(b"replaced");
        assert!(store.has_attachment(replaced).unwrap());
        assert_eq!(store.public_attachment(replaced).unwrap(), None);

        store.compact(Effort::Quick).unwrap();
        assert!(!store.has_attachment(replaced).unwrap());
        assert_eq!(store.session("s").unwrap().settings().unwrap().unwrap(), "in force");
    }
}
