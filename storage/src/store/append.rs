//! New sessions, and new events for them.

use super::blobs::Blob;
use super::catalog::Digest;
use super::segments::NewSegment;
use super::{Commit, Result, Store, StoreError};
use crate::backend::{StoredSession, Write};
use crate::codec::{Effort, Encoder};
use crate::limits;
use crate::log::{Header, Row};
use crate::view::{Append, Charge, Fence, Labels, TurnProgress};

/// An [`Append`], checked and encoded on the caller's thread.
pub(super) struct Prepared {
    first_seq: u64,
    segments: Vec<NewSegment>,
    digest: Digest,
    attachments: Vec<Blob>,
    settings: Option<Blob>,
    labels: Option<Labels>,
    charges: Vec<Charge>,
    fingerprints: Vec<(u128, u64)>,
    active: Option<bool>,
    progress: Option<TurnProgress>,
    /// With the number of events that it is of.
    checkpoint: Option<(u64, Vec<u8>)>,
    settles_attempt: bool,
}

impl Prepared {
    pub fn new(append: &Append) -> Result<Self> {
        let (mut segments, mut digest, mut seq) = (Vec::new(), Digest::default(), append.first_seq);
        for line in &append.lines {
            if line.len() > limits::LINE_BYTES || memchr::memchr(b'\n', line.as_bytes()).is_some() {
                let limit = limits::LINE_BYTES >> 20;
                return Err(StoreError::Invalid(format!(
                    "an event must be one line of up to {limit} MiB"
                )));
            }
            let row = Row::parse(line)?;
            if row.seq != seq {
                return Err(StoreError::Invalid(format!("expected seq {seq}, found {}", row.seq)));
            }
            seq = row.end();
            digest.push(&row);
            let mut encoder = Encoder::default();
            encoder.push(&row)?;
            if let Some((_, annex)) = append.annexes.iter().find(|(of, _)| *of == row.seq) {
                encoder.push_annex(annex)?;
            }
            segments.push(encoder.finish(Effort::Plain)?.into());
        }
        append.labels.iter().try_for_each(Labels::check).map_err(StoreError::Invalid)?;
        let checkpoint = append.checkpoint.as_ref().filter(|state| state.next_seq == seq);
        Ok(Self {
            first_seq: append.first_seq,
            segments,
            digest,
            attachments: append
                .attachments
                .iter()
                .map(|bytes| Blob::attachment(bytes))
                .collect::<Result<_>>()?,
            settings: append.settings.as_ref().map(|settings| Blob::new(settings.as_bytes())),
            labels: append.labels.clone(),
            charges: append.charges.clone(),
            fingerprints: append.fingerprints.clone(),
            active: append.active,
            progress: append.progress.clone(),
            checkpoint: checkpoint
                .map(|state| Ok::<_, StoreError>((seq, state.to_checkpoint()?)))
                .transpose()?,
            settles_attempt: append.settles_attempt,
        })
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.bytes.len()).sum()
    }

    /// Writes everything but `stored` itself, which it brings up to date.
    pub fn write(&self, txn: &mut dyn Write, stored: &mut StoredSession) -> Result<()> {
        let strand = stored.strand;
        txn.lock_strand(strand)?;
        for segment in &self.segments {
            txn.add_segment(strand, segment)?;
        }
        if !self.segments.is_empty() && txn.first_unsealed(strand)?.is_none() {
            txn.set_first_unsealed(strand, Some(self.first_seq))?;
        }
        if let Some(settings) = &self.settings {
            txn.set_settings(stored, settings)?;
        }
        for blob in &self.attachments {
            txn.add_blob(blob)?;
        }
        match (self.active, &self.progress) {
            (Some(true), Some(progress)) => txn.put_turn_progress(&stored.info.id, progress)?,
            (Some(is_active), _) => txn.set_active(&stored.info.id, is_active)?,
            (None, _) => {}
        }
        if let Some((events, state)) = &self.checkpoint {
            txn.remove_checkpoint(strand)?;
            txn.put_checkpoint(strand, *events, state)?;
        }
        if self.settles_attempt {
            txn.clear_scratch(strand)?;
        }
        for charge in &self.charges {
            txn.add_charge(stored.info.labels.user.as_deref(), charge)?;
        }
        for &(fingerprint, seq) in &self.fingerprints {
            txn.put_fingerprint(strand, seq, fingerprint)?;
        }
        if let Some(labels) = &self.labels {
            if !labels.includes(&stored.info.labels) {
                txn.note_deletion(None)?;
            }
            stored.info.labels.clone_from(labels);
        }
        self.digest.apply_to(&mut stored.info);
        Ok(())
    }
}

impl Store {
    /// Adds an empty session.
    pub fn create(&self, header: Header, settings: Option<String>) -> Commit<()> {
        self.create_with(header, &Append { settings, ..Append::default() })
    }

    /// Adds a session, together with its first events and whatever comes with them.
    pub fn create_with(&self, header: Header, first: &Append) -> Commit<()> {
        if let Err(error) = Header::parse(header.line()) {
            return Commit::refused(error.into());
        }
        let stored = match self.backend.new_number() {
            Ok(strand) => StoredSession::new(&header, strand),
            Err(error) => return Commit::refused(error),
        };
        self.start_session(stored, first)
    }

    pub(super) fn start_session(&self, stored: StoredSession, first: &Append) -> Commit<()> {
        let prepared = match Prepared::new(first) {
            Ok(prepared) => prepared,
            Err(error) => return Commit::refused(error),
        };
        let (backlog, created_at) = (self.backlog.clone(), stored.info.created_at);
        self.backend.submit_for(
            &stored.info.id.clone(),
            Box::new(move |txn| {
                let mut stored = stored.clone();
                txn.check_new_session(&stored)?;
                // Children that name this id are those of an earlier session, which has been deleted.
                txn.remove_children(&stored.info.id)?;
                prepared.write(txn, &mut stored)?;
                // A fork's first events reuse its parent's times, but it is new.
                stored.info.updated_at = created_at;
                backlog.lock().add(stored.strand, prepared.bytes(), prepared.active == Some(true));
                txn.install_session(&stored, None)
            }),
        )
    }

    /// Adds events, all or none. Each is one plain segment at its (strand, seq).
    pub fn append(&self, append: impl std::borrow::Borrow<Append>) -> Commit<()> {
        let append = append.borrow();
        let prepared = match Prepared::new(append) {
            Ok(prepared) => prepared,
            Err(error) => return Commit::refused(error),
        };
        let (id, backlog) = (append.session_id.clone(), self.backlog.clone());
        let (fence, claim) = (append.fence, append.claim);
        self.backend.submit_for(
            &append.session_id,
            Box::new(move |txn| {
                let mut stored = txn.lock_session(&id)?;
                txn.check_claim(&id, claim)?;
                if let Some(Fence { first_strand, epoch, .. }) = fence {
                    if first_strand != stored.first_strand || epoch < stored.epoch {
                        return Err(StoreError::Conflict(format!(
                            "session {id:?} has a new holder"
                        )));
                    }
                    stored.epoch = epoch;
                }
                let (previous, expected) = (stored.info.clone(), prepared.first_seq);
                if previous.events != expected {
                    let tail = previous.events;
                    return Err(StoreError::Conflict(format!(
                        "session {id:?} is at seq {tail}, not {expected}"
                    )));
                }
                prepared.write(txn, &mut stored)?;
                backlog.lock().add(stored.strand, prepared.bytes(), prepared.active == Some(true));
                txn.put_session(&stored, Some(&previous))
            }),
        )
    }
}
