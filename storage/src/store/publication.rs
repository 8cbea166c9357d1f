//! The writes with which staged rows become a session, or a part of one.

use std::sync::Arc;

use parking_lot::Mutex;

use super::blobs::Blob;
use super::seal::Backlog;
use super::segments::NewSegment;
use super::{Result, StoreError};
use crate::backend::{StoredSession, StrandId, Write};
use crate::view::Labels;

/// What has been staged and not yet written.
#[derive(Default)]
pub(super) struct Held {
    pub segments: Vec<NewSegment>,
    pub attachments: Vec<Blob>,
    pub bytes: usize,
}

impl Held {
    pub fn write(&self, txn: &mut dyn Write, strand: StrandId) -> Result<()> {
        self.segments.iter().try_for_each(|segment| txn.add_segment(strand, segment))?;
        self.attachments.iter().try_for_each(|blob| txn.add_blob(blob))
    }
}

pub(super) struct Publication {
    pub stored: StoredSession,
    /// The session that it takes the place of, as that was seen.
    pub extends: Option<StoredSession>,
    /// The rows go on that session's own strand.
    pub is_in_place: bool,
    pub was_written_ahead: bool,
    pub held: Held,
    pub settings: Option<Blob>,
    pub labels: Option<Labels>,
    pub tally: Option<Vec<u8>>,
    pub backlog: Arc<Mutex<Backlog>>,
}

impl Publication {
    pub fn write(&self, txn: &mut dyn Write) -> Result<()> {
        let mut stored = self.stored.clone();
        if self.was_written_ahead {
            txn.check_still_staged(stored.strand)?;
        }
        let checked = match &self.extends {
            Some(seen) => txn.check_unchanged(seen).map(Some),
            None => txn.check_new_session(&stored).map(|()| None),
        };
        let Ok(previous) = checked else {
            return txn.drop_staged(stored.strand).and(checked.map(drop));
        };
        if let Some(previous) = &previous {
            (stored.first_strand, stored.epoch) = (previous.first_strand, previous.epoch);
            stored.info.labels = previous.info.labels.clone();
        }
        stored.info.labels = self.labels.clone().unwrap_or(stored.info.labels);
        if let Some(previous) = previous.as_ref().filter(|_| self.is_in_place) {
            return self.append(txn, stored, previous);
        }
        self.held.write(txn, stored.strand)?;
        self.settings.iter().try_for_each(|settings| txn.set_settings(&mut stored, settings))?;
        match &self.tally {
            Some(tally) => txn.set_tally(stored.strand, Some(tally))?,
            None => self.backlog.lock().add_overdue(stored.strand),
        }
        txn.set_staged(stored.strand, false)?;
        txn.install_session(&stored, previous.as_ref().map(|previous| &previous.info))?;
        let Some(previous) = previous else { return Ok(()) };
        txn.release_settings(&previous)?;
        txn.release_strand(previous.strand, previous.base)
    }

    fn append(
        &self,
        txn: &mut dyn Write,
        new: StoredSession,
        previous: &StoredSession,
    ) -> Result<()> {
        let mut stored = StoredSession { info: new.info, was_imported: true, ..previous.clone() };
        let strand = stored.strand;
        txn.lock_strand(strand)?;
        self.held.write(txn, strand)?;
        match &self.settings {
            Some(settings) => txn.set_settings(&mut stored, settings)?,
            None => txn.release_settings(previous).map(|()| stored.settings = None)?,
        }
        // Sealing joins the new segments to the last, and makes the tally anew.
        if txn.first_unsealed(strand)?.is_none() {
            txn.set_first_unsealed(strand, Some(previous.info.events))?;
        }
        txn.set_tally(strand, None)?;
        self.backlog.lock().add(strand, self.held.bytes, false);
        txn.put_session(&stored, Some(&previous.info))
    }
}

impl dyn Write + '_ {
    /// Another process takes an import that has long been silent to be abandoned.
    pub(super) fn check_still_staged(&mut self, strand: StrandId) -> Result<()> {
        self.lock_strand(strand)?;
        if self.is_staged(strand)? {
            return Ok(());
        }
        Err(StoreError::Conflict(
            "the import was silent for so long that it was given up; run it again".to_owned(),
        ))
    }

    /// The import may have finished since it was found.
    pub(super) fn drop_if_staged(&mut self, strand: StrandId) -> Result<()> {
        self.lock_strand(strand)?;
        if self.is_staged(strand)? { self.drop_staged(strand) } else { Ok(()) }
    }

    /// Removes what an import has written ahead.
    pub(super) fn drop_staged(&mut self, strand: StrandId) -> Result<()> {
        if self.next_segment_start(strand, 0)?.is_some() {
            self.note_deletion(None)?;
        }
        self.cut_strand(strand, 0)
    }

    /// The session as it is stored now, provided that it is idle and is still as it was `seen`.
    pub(super) fn check_unchanged(&mut self, seen: &StoredSession) -> Result<StoredSession> {
        let id = &seen.info.id;
        let now = self.lock_session(id)?;
        let unchanged = now.strand == seen.strand
            && now.info.events == seen.info.events
            && now.settings == seen.settings;
        if unchanged && !self.is_active(id)? {
            return Ok(now);
        }
        Err(StoreError::Conflict(format!("session {id:?} is in use; try again once it is idle")))
    }
}
