//! One log on its way in: checked, compared with what the store holds, and staged.

use super::attachments::Named;
use super::{ImportOptions, Outcome, Status};
use crate::codec::Streams;
use crate::log::{Header, LineError, Row, RowClass, short_id};
use crate::store::{Base, Cursor, Staging};
use crate::{Commit, ContentId, Session, Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("{0} (--salvage keeps what can be kept)")]
    Damage(#[from] LineError),
    #[error("it differs from the stored session {0} (--new-id imports it beside that one)")]
    Differs(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A stored session that the log may repeat: itself, or its parent.
struct Relative<'s> {
    session: Session<'s>,
    /// Present for as long as the log has matched.
    cursor: Option<Cursor<'s>>,
    matched: u64,
}

pub(super) struct Incoming<'s> {
    options: ImportOptions,
    header: Header,
    relative: Option<Relative<'s>>,
    staging: Staging<'s>,
    next_seq: u64,
    bytes: u64,
    named: Named,
    notes: Vec<String>,
    torn: bool,
}

impl<'s> Incoming<'s> {
    pub fn new(
        store: &'s Store,
        options: ImportOptions,
        header: Header,
        notes: Vec<String>,
    ) -> Result<Self, Refusal> {
        let session = match store.session(&header.id) {
            Err(StoreError::NotFound(_)) => {
                header.parent.as_ref().and_then(|parent| store.session(parent).ok())
            }
            stored => Some(stored?),
        };
        let relative = session.map(|session| Relative {
            cursor: Some(session.cursor(Streams::Include)),
            session,
            matched: 0,
        });
        let staging = Staging::new(store, options.dry_run);
        let mut log = Self {
            options,
            header,
            relative,
            staging,
            next_seq: 0,
            bytes: 0,
            named: Named::default(),
            notes,
            torn: false,
        };
        if let Some(stored) =
            log.stored().filter(|stored| stored.header_line() != log.header.line())
        {
            let versions = (stored.info().version, log.header.version);
            log.diverge(match versions {
                (ours, theirs) if ours != theirs => {
                    format!("in its header: format v{theirs}, not v{ours}")
                }
                _ => "in its header, before seq 0".to_owned(),
            })?;
        }
        Ok(log)
    }

    pub fn id(&self) -> &str {
        &self.header.id
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The stored session of the same id.
    fn stored(&self) -> Option<&Session<'s>> {
        self.relative
            .as_ref()
            .map(|relative| &relative.session)
            .filter(|session| session.info().id == self.header.id)
    }

    fn diverge(&mut self, place: String) -> Result<(), Refusal> {
        if !self.options.new_id {
            return Err(Refusal::Differs(place));
        }
        self.notes.push(format!(
            "took a new id, since it differs from session {:?} {place}",
            self.header.id
        ));
        self.header = self.header.with_id(&short_id())?;
        Ok(())
    }

    pub fn push(&mut self, row: &Row<'_>) -> Result<(), Refusal> {
        if row.seq != self.next_seq {
            return Err(
                LineError(format!("expected seq {}, found {}", self.next_seq, row.seq)).into()
            );
        }
        if row.class == RowClass::Packed && self.header.version >= 2 {
            return Err(LineError::from("packed rows belong to formats v0 and v1").into());
        }
        self.next_seq = row.end();
        self.bytes += row.line.len() as u64;
        self.named.add_from(row.line);
        if self.is_stored_already(row)? {
            self.staging.skip(row);
            return Ok(());
        }
        Ok(self.staging.push(row)?)
    }

    fn is_stored_already(&mut self, row: &Row<'_>) -> Result<bool, Refusal> {
        let is_same_session = self.stored().is_some();
        let Some(Relative { session, cursor: comparing @ Some(_), matched }) = &mut self.relative
        else {
            return Ok(false);
        };
        let stored = comparing
            .as_mut()
            .filter(|_| row.seq < session.info().events)
            .map(|cursor| cursor.line(row.seq));
        let differs_at = match stored {
            Some(Ok(stored)) if stored.text == row.line => {
                *matched = row.end();
                return Ok(true);
            }
            Some(Ok(stored)) => Some(first_difference(stored.text, row)),
            // A parent that cannot be read is simply not shared.
            Some(Err(error)) if is_same_session => return Err(error.into()),
            _ => None,
        };
        *comparing = None;
        if let Some(seq) = differs_at.filter(|_| is_same_session) {
            self.diverge(format!("at seq {seq}"))?;
        }
        Ok(false)
    }

    pub fn attach(&mut self, content: &[u8]) -> Result<(), Refusal> {
        let id = self.staging.attach(content)?;
        if self.named.0.remove(&id).is_none() {
            self.notes.push(format!("the log does not name attachment {id}, which follows it"));
        }
        Ok(())
    }

    pub fn note_torn_tail(&mut self) {
        self.torn = true;
    }

    pub fn finish(
        mut self,
        source: &str,
        find: &mut dyn FnMut(ContentId) -> Option<Vec<u8>>,
    ) -> Result<(Outcome, Commit<()>), Refusal> {
        let mut missing_attachments = Vec::new();
        for id in std::mem::take(&mut self.named.0).into_keys() {
            match find(id) {
                Some(content) => drop(self.staging.attach(&content)?),
                None => missing_attachments.push(id.to_string()),
            }
        }
        if self.torn {
            self.notes.push(format!(
                "torn tail: the file ends in mid-write, after {} whole events",
                self.next_seq
            ));
        }
        let status = match self.stored() {
            None => Status::Imported,
            Some(stored) if stored.info().events < self.next_seq => Status::Extended,
            Some(_) => Status::Unchanged,
        };
        let base = self
            .relative
            .as_ref()
            .map(|relative| Base { session: &relative.session, events: relative.matched });
        let commit = match status {
            Status::Unchanged => self.staging.publish_attachments()?,
            _ => self.staging.publish(&self.header, base)?,
        };
        let (source, session_id) = (source.to_owned(), Some(self.header.id));
        Ok((
            Outcome {
                source,
                session_id,
                status,
                events: self.next_seq,
                error: None,
                notes: self.notes,
                missing_attachments,
            },
            commit,
        ))
    }
}

/// The first seq at which two rows differ, looking inside them if they are packed.
fn first_difference(stored: &str, row: &Row<'_>) -> u64 {
    let events = |row: &Row<'_>| crate::log::unpack(row).unwrap_or_default();
    let stored = Row::parse(stored).map(|stored| events(&stored)).unwrap_or_default();
    let same =
        stored.iter().zip(events(row)).take_while(|(ours, theirs)| *ours == theirs).count() as u64;
    row.seq + same.min(row.span - 1)
}
