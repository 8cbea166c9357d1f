//! New sessions, and new events for them.

use redb::ReadableTable;

use super::blobs::Blob;
use super::catalog::{Digest, SessionRecord};
use super::logs::NewSegment;
use super::tables::{Tables, remove_pieces};
use super::{Commit, Result, Store, StoreError};
use crate::codec::{Effort, Encoder};
use crate::limits;
use crate::log::{Header, Row};
use crate::view::Append;

/// An [`Append`], checked and encoded on the caller's thread.
pub(super) struct Prepared {
    first_seq: u64,
    segments: Vec<NewSegment>,
    digest: Digest,
    attachments: Vec<Blob>,
    settings: Option<Blob>,
    active: Option<bool>,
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
            segments.push(encoder.finish(Effort::Plain)?.into());
        }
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
            active: append.active,
            settles_attempt: append.settles_attempt,
        })
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.bytes.len()).sum()
    }

    /// Writes everything but `record` itself, which it brings up to date.
    pub fn write(&self, tables: &mut Tables, record: &mut SessionRecord) -> Result<()> {
        let log = record.log;
        for segment in &self.segments {
            tables.put_segment(log, segment)?;
        }
        if !self.segments.is_empty() && tables.unsealed.get(log)?.is_none() {
            tables.unsealed.insert(log, self.first_seq)?;
        }
        if let Some(settings) = &self.settings {
            tables.set_settings(record, settings)?;
        }
        for blob in &self.attachments {
            tables.put_blob(blob)?;
        }
        match self.active {
            Some(true) => drop(tables.active.insert(record.info.id.as_bytes(), ())?),
            Some(false) => drop(tables.active.remove(record.info.id.as_bytes())?),
            None => {}
        }
        if self.settles_attempt {
            remove_pieces(&mut tables.scratch, log, 0..=u64::MAX)?;
        }
        self.digest.apply_to(&mut record.info);
        Ok(())
    }
}

impl Store {
    /// Adds an empty session.
    pub fn create(&self, header: Header, settings: Option<String>) -> Commit<()> {
        if let Err(error) = Header::parse(header.line()) {
            return Commit::refused(error.into());
        }
        let record = SessionRecord::new(&header, self.engine.new_log());
        self.start_session(record, &Append { settings, ..Append::default() })
    }

    pub(super) fn start_session(&self, record: SessionRecord, first: &Append) -> Commit<()> {
        let prepared = match Prepared::new(first) {
            Ok(prepared) => prepared,
            Err(error) => return Commit::refused(error),
        };
        let (backlog, created_at) = (self.engine.backlog.clone(), record.info.created_at);
        self.engine.submit(move |tables| {
            let mut record = record.clone();
            tables.check_new_session(&record)?;
            // Children that name this id are those of an earlier session, which has been deleted.
            let id = record.info.id.as_bytes();
            tables
                .children
                .retain_in((id, &[][..])..(&[id, &[0]].concat()[..], &[][..]), |_, ()| false)?;
            prepared.write(tables, &mut record)?;
            // A fork's first events reuse its parent's times, but it is new.
            record.info.updated_at = created_at;
            backlog.lock().add(record.log, prepared.bytes(), prepared.active == Some(true));
            tables.install_session(&record, None)
        })
    }

    /// Adds events, all or none. Each is one postcard record at its (log, seq).
    pub fn append(&self, append: impl std::borrow::Borrow<Append>) -> Commit<()> {
        let append = append.borrow();
        let prepared = match Prepared::new(append) {
            Ok(prepared) => prepared,
            Err(error) => return Commit::refused(error),
        };
        let (id, backlog) = (append.session_id.clone(), self.engine.backlog.clone());
        self.engine.submit(move |tables| {
            let mut record = SessionRecord::load(&tables.sessions, &id)?;
            let (previous, expected) = (record.info.clone(), prepared.first_seq);
            if previous.events != expected {
                let tail = previous.events;
                return Err(StoreError::Conflict(format!(
                    "session {id:?} is at seq {tail}, not {expected}"
                )));
            }
            prepared.write(tables, &mut record)?;
            backlog.lock().add(record.log, prepared.bytes(), prepared.active == Some(true));
            tables.save_session(&record, Some(&previous))
        })
    }
}
