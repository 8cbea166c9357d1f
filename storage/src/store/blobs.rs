//! Values stored once under their hash, for as long as some strand refers to them.

use std::ops::Bound;

use super::{Result, Store, StoreError};
use crate::backend::{Read, StoredSession, StrandId, Write};
use crate::{ContentId, limits};

/// No event refers to settings, so their use is noted at a seq that no strand reaches.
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

pub(super) fn get(txn: &dyn Read, id: ContentId) -> Result<Option<Vec<u8>>> {
    txn.blob(id)?.map(|compressed| expand(id, &compressed)).transpose()
}

/// The content of a stored blob, checked against its id.
pub(super) fn expand(id: ContentId, compressed: &[u8]) -> Result<Vec<u8>> {
    // The frame states its size, so the buffer is made once.
    let size = zstd::zstd_safe::get_frame_content_size(compressed).ok().flatten();
    let size = size.unwrap_or(u64::MAX).min(limits::LINE_BYTES as u64);
    let content = zstd::bulk::decompress(compressed, size as usize).map_err(StoreError::damaged)?;
    if ContentId::of(&content) != id {
        return Err(StoreError::damaged(format!("{id} does not match its content")));
    }
    Ok(content)
}

pub(super) fn require(txn: &dyn Read, id: ContentId) -> Result<Vec<u8>> {
    get(txn, id)?.ok_or_else(|| missing(id))
}

pub(super) fn missing(id: ContentId) -> StoreError {
    StoreError::damaged(format!("{id} is missing"))
}

impl dyn Write + '_ {
    /// Notes that a strand refers to a blob from `seq` on, whether or not we have its content.
    pub(super) fn use_blob(&mut self, strand: StrandId, id: ContentId, seq: u64) -> Result<()> {
        self.lock_blob(id)?;
        if self.first_use(strand, id)?.is_none_or(|first| seq < first) {
            self.put_use(strand, id, seq)?;
        }
        Ok(())
    }

    fn blob_is_used(&self, id: ContentId) -> Result<bool> {
        Ok(!self.users_of(id, 1)?.is_empty())
    }

    /// Stores the content, unless we have it or no strand refers to it.
    pub(super) fn add_blob(&mut self, blob: &Blob) -> Result<()> {
        self.lock_blob(blob.id)?;
        // Reading it back keeps damage to one session's copy from spreading to new sessions.
        let intact = matches!(self.blob(blob.id), Ok(Some(_)));
        if !intact && self.blob_is_used(blob.id)? {
            self.put_blob(blob.id, &blob.compressed)?;
        }
        Ok(())
    }

    /// Drops the references that a strand first makes at `from` or later.
    pub(super) fn release_blobs(&mut self, strand: StrandId, from: u64) -> Result<()> {
        for id in self.blobs_first_used(strand, (Bound::Included(from), Bound::Unbounded))? {
            self.end_use(strand, id)?;
        }
        Ok(())
    }

    /// Removes the blob too, if that was its last use.
    fn end_use(&mut self, strand: StrandId, id: ContentId) -> Result<()> {
        self.lock_blob(id)?;
        self.remove_use(strand, id)?;
        if !self.blob_is_used(id)? {
            self.remove_blob(id)?;
        }
        Ok(())
    }

    /// Gives a session new settings, and lets go of its old ones. The caller saves `stored`.
    pub(super) fn set_settings(
        &mut self,
        stored: &mut StoredSession,
        settings: &Blob,
    ) -> Result<()> {
        if stored.settings != Some(settings.id) {
            self.release_settings(stored)?;
        }
        self.use_blob(stored.strand, settings.id, SETTINGS_SEQ)?;
        stored.settings = Some(settings.id);
        self.add_blob(settings)
    }

    /// Lets go of the settings of a session that is being replaced.
    pub(super) fn release_settings(&mut self, stored: &StoredSession) -> Result<()> {
        match stored.settings {
            Some(id) => self.end_use_as_settings(stored.strand, id),
            None => Ok(()),
        }
    }

    fn end_use_as_settings(&mut self, strand: StrandId, id: ContentId) -> Result<()> {
        // A lower seq means that an event refers to the same bytes, and still needs them.
        if self.first_use(strand, id)? == Some(SETTINGS_SEQ) {
            self.end_use(strand, id)?;
            if !self.blob_is_used(id)? {
                self.note_deletion(None)?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// The bytes under an id that a log names, if we have them: they may never have been imported.
    /// For an id from anywhere else, use [`Self::public_attachment`].
    pub fn attachment(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        self.backend.read(|txn| get(txn, id))
    }

    /// Fails if an attachment that cannot be found may be stored all the same, under a damaged key.
    pub(crate) fn check_no_attachment_is_mislaid(&self) -> Result<()> {
        if self.backend.read(|txn| txn.has_stray_blob())? {
            return Err(StoreError::damaged("an attachment is mislaid; `dsh compact` may find it"));
        }
        Ok(())
    }

    pub fn has_attachment(&self, id: ContentId) -> Result<bool> {
        self.backend.read(|txn| Ok(txn.blob_len(id)? > 0))
    }

    /// Like [`Self::attachment`], but never settings, which are stored under
    /// the same kind of id.
    pub fn public_attachment(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        match self.attachment(id)? {
            Some(content) if !self.is_settings(id, &content)? => Ok(Some(content)),
            _ => Ok(None),
        }
    }

    /// True if some session holds these bytes as its settings.
    fn is_settings(&self, id: ContentId, content: &[u8]) -> Result<bool> {
        // Settings are text, so an image needs no search through the strands that use it.
        if str::from_utf8(content).is_err() {
            return Ok(false);
        }
        self.backend.read(|txn| {
            for strand in txn.users_of(id, usize::MAX)? {
                if txn.first_use(strand, id)? == Some(SETTINGS_SEQ) {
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
        if self.is_settings(blob.id, content)? {
            return Err(unnamed);
        }
        let commit = self.backend.submit(Box::new(move |txn| {
            if !txn.blob_is_used(blob.id)? {
                return Err(unnamed.clone());
            }
            txn.add_blob(&blob)
        }));
        commit.wait()
    }
}
