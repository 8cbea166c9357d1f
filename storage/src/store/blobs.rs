//! Values stored once under their hash, for as long as some log refers to them.

use redb::ReadableTable;

use super::tables::{BLOBS, Bytes, LogId, PieceKey, Tables, get_pieces, put_pieces, remove_pieces};
use super::{Commit, Result, Store, StoreError};
use crate::{ContentId, limits};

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
    let content = zstd::decode_all(&compressed[..]).map_err(StoreError::damaged)?;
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
            self.blob_users.remove((hash, log))?;
            if !self.blob_is_used(ContentId(hash))? {
                let (a, b) = name(ContentId(hash));
                remove_pieces(&mut self.blobs, a, b..=b)?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// An attachment's bytes, if we have them. A log may name one that was never imported.
    pub fn attachment(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        self.engine.read(|txn| get(&txn.open_table(BLOBS)?, id))
    }

    pub fn has_attachment(&self, id: ContentId) -> Result<bool> {
        self.engine.read(|txn| Ok(stored_len(&txn.open_table(BLOBS)?, id)? > 0))
    }

    /// Supplies the bytes of an attachment that a stored log names. Any other is dropped.
    pub fn supply_attachment(&self, content: &[u8]) -> Commit<()> {
        match Blob::attachment(content) {
            Ok(blob) => self.engine.submit(move |tables| tables.put_blob(&blob)),
            Err(error) => Commit::refused(error),
        }
    }
}
