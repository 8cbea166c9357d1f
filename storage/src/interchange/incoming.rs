//! One log on its way in: checked, compared with what the store holds, and staged.

use super::attachments::{self, Named};
use super::reports::Notes;
use super::sync::{Copies, EndBeforeTitles, title_in};
use super::{FailureCode, Fate, ImportOptions, Outcome, Problem, Status, extras, heavy, settings};
use crate::codec::Streams;
use crate::log::{Envelope, Header, LineError, Row, RowClass, Version, short_id};
use crate::store::{Base, Cursor, Extras, Staging};
use crate::view::Labels;
use crate::{Commit, ContentId, Session, Store, StoreError, limits};

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("{0}")]
    Damage(#[from] LineError),
    #[error("it differs from the stored session {0}")]
    Differs(String),
    #[error("its parent {0:?} differs from the stored session of that id")]
    ParentDiffers(String),
    #[error("it names more than the limit of {} attachments", limits::ATTACHMENTS_PER_LOG)]
    TooManyAttachments,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Damage(_) => FailureCode::Damaged,
            Refusal::Differs(_) | Refusal::ParentDiffers(_) => FailureCode::Differs,
            Refusal::TooManyAttachments | Refusal::Store(_) => FailureCode::Other,
        };
        Self { code, message: refusal.to_string() }
    }
}

/// A stored session that the log may repeat: itself, or its parent.
struct Relative<'s> {
    session: Session<'s>,
    /// Present for as long as the log has matched.
    cursor: Option<Cursor<'s>>,
    matched: u64,
}

pub(super) struct Incoming<'s> {
    store: &'s Store,
    options: ImportOptions,
    header: Header,
    /// The id that the log came with, once it is known to be another session's.
    differs_from: Option<String>,
    relative: Option<Relative<'s>>,
    staging: Staging<'s>,
    next_seq: u64,
    bytes: u64,
    named: Named,
    extras: Extras,
    /// What salvage changed before the log came here.
    repairs: Vec<String>,
    /// What has been changed in its header.
    changes: Vec<String>,
    torn: bool,
    /// Set in a sync.
    copies: Option<Copies>,
    /// Set once the log is to take the place of some of the stored session's events.
    replaces: Option<EndBeforeTitles>,
    /// The log has the title that the stored session has.
    has_stored_title: bool,
    last_time: i64,
}

/// What a log's header says of the need to read on.
pub(super) enum Verdict {
    Read,
    /// A sync has nothing to take from it.
    PassOver,
}

impl<'s> Incoming<'s> {
    pub fn new(
        store: &'s Store,
        options: ImportOptions,
        header: Header,
        repairs: Vec<String>,
    ) -> Self {
        Self {
            store,
            options,
            bytes: header.line().len() as u64,
            staging: Staging::new(store, &header, options.dry_run),
            header,
            differs_from: None,
            relative: None,
            next_seq: 0,
            named: Named::default(),
            extras: Extras::default(),
            repairs,
            changes: Vec::new(),
            torn: false,
            copies: None,
            replaces: None,
            has_stored_title: false,
            last_time: i64::MIN,
        }
    }

    /// Finds the stored session that the log may repeat. It must be called before any line is added.
    pub fn compare_header(&mut self, parent_fate: &Fate, source: &str) -> Result<Verdict, Refusal> {
        if self.options.sync {
            let Some(copies) = Copies::find(self.store, &self.header, source)? else {
                return Ok(Verdict::PassOver);
            };
            if copies.id() != self.header.id {
                self.header = self.header.with_id(&copies.id())?;
            }
            self.copies = Some(copies);
        }
        if let Fate::Renamed(parent) = parent_fate {
            self.header = self.header.with_parent(parent)?;
            self.changes.push(format!("follows its parent to the new id {parent:?}"));
        }
        let session = match (self.store.session(&self.header.id), &self.header.parent) {
            (Err(StoreError::NotFound(_)), Some(parent)) => self.store.session(parent).ok(),
            (Err(StoreError::NotFound(_)), None) => None,
            (stored, _) => Some(stored?),
        };
        self.relative = session.map(|session| Relative {
            cursor: Some(session.cursor(Streams::Include)),
            session,
            matched: 0,
        });
        if let Some(stored) = self.other_generation() {
            if stored.info().version > self.header.version {
                return Ok(Verdict::PassOver);
            }
            self.replaces = Some(EndBeforeTitles::of(stored)?);
            self.relative.iter_mut().for_each(|relative| relative.cursor = None);
        } else if let Some(stored) = self.stored()
            && stored.header_line() != self.header.line()
        {
            self.diverge(match (stored.info().version, self.header.version) {
                (ours, theirs) if ours != theirs => {
                    format!("in its header: format v{theirs}, not v{ours}")
                }
                _ => "in its header, before seq 0".to_owned(),
            })?;
        }
        // As a new session, it would hang under a stranger. Its own children must not be left
        // without it either, so it counts as differing too.
        if let (Fate::Refused, None, Some(parent)) =
            (parent_fate, self.stored(), &self.header.parent)
        {
            let refusal = Refusal::ParentDiffers(parent.clone());
            self.differs_from = Some(self.original_id().to_owned());
            return Err(refusal);
        }
        Ok(Verdict::Read)
    }

    /// In a sync, the stored session if it is this log in another format.
    fn other_generation(&self) -> Option<&Session<'s>> {
        let Header { version, created_at, .. } = self.header;
        let is_other =
            |it: &&Session<'s>| it.info().created_at == created_at && it.info().version != version;
        self.stored().filter(|_| self.options.sync).filter(is_other)
    }

    pub fn passed_over(&self, source: &str) -> Outcome {
        let blank = Outcome::failed(source, Some(&self.header.id), "");
        Outcome { status: Status::Unchanged, code: None, error: None, ..blank }
    }

    /// The id that the log came with.
    pub fn original_id(&self) -> &str {
        self.differs_from.as_ref().unwrap_or(&self.header.id)
    }

    pub fn differs_from(&self) -> Option<&str> {
        self.differs_from.as_deref()
    }

    pub fn failure(&self, source: &str, problem: Problem) -> Outcome {
        let failure = Outcome::refused(source, Some(self.original_id()), problem);
        Outcome { differs_from: self.differs_from.clone(), ..failure }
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
        let id = match &mut self.copies {
            // Its children stay where earlier syncs have put them.
            Some(copies) => copies.next_id(),
            None => {
                self.differs_from = Some(self.header.id.clone());
                self.options.new_id.then(short_id).ok_or_else(|| Refusal::Differs(place.clone()))?
            }
        };
        self.changes.push(format!(
            "took a new id, since it differs from session {:?} {place}",
            self.header.id
        ));
        self.header = self.header.with_id(&id)?;
        Ok(())
    }

    /// Adds any line that may follow a header.
    pub fn add(
        &mut self,
        text: &str,
        envelope: Envelope<'_>,
        notes: &mut Notes,
    ) -> Result<(), Refusal> {
        self.bytes += text.len() as u64;
        if envelope.is_bare(attachments::LINE_TYPE) {
            self.attach(&attachments::from_line(text)?.1, notes)
        } else if extras::is_extra(&envelope) {
            Ok(self.add_extra(text, &envelope)?)
        } else {
            self.push(&envelope.into_row(text)?)
        }
    }

    /// Adds a line of the kind that an archive or a home keeps beside the log.
    pub fn add_extra(&mut self, text: &str, envelope: &Envelope<'_>) -> Result<(), LineError> {
        self.extras.add_line(text, envelope)
    }

    fn push(&mut self, row: &Row<'_>) -> Result<(), Refusal> {
        if row.seq != self.next_seq {
            return Err(
                LineError(format!("expected seq {}, found {}", self.next_seq, row.seq)).into()
            );
        }
        if row.class == RowClass::Packed && !Version(self.header.version).has_chunk_events() {
            return Err(LineError::from("packed rows belong to formats v0 and v1").into());
        }
        (self.next_seq, self.last_time) = (row.end(), row.time);
        if let Some(stored) = self.stored().filter(|_| self.options.sync) {
            self.has_stored_title |=
                title_in(row).is_some_and(|it| Some(it) == stored.info().title);
        }
        self.named.add_from(row.line);
        if self.named.0.len() > limits::ATTACHMENTS_PER_LOG {
            return Err(Refusal::TooManyAttachments);
        }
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
                // A cursor keeps its last segment, which must not outlive the permit for a long line.
                if row.line.len() > limits::LIGHT_LINE_BYTES {
                    *comparing = Some(session.cursor(Streams::Include));
                }
                return Ok(true);
            }
            Some(Ok(stored)) => Some(first_difference(stored.text, row)),
            // A parent that cannot be read is simply not shared.
            Some(Err(error)) if is_same_session => return Err(error.into()),
            _ => None,
        };
        *comparing = None;
        if let Some(seq) = differs_at.filter(|_| is_same_session) {
            let end = self.options.sync.then(|| EndBeforeTitles::of(session)).transpose()?;
            self.replaces = end.filter(|end| end.events <= seq);
            if self.replaces.is_none() {
                self.diverge(format!("at seq {seq}"))?;
            }
        }
        Ok(false)
    }

    fn attach(&mut self, content: &[u8], notes: &mut Notes) -> Result<(), Refusal> {
        let id = self.staging.attach(content)?;
        if self.named.0.remove(&id).is_none() {
            notes.push(format!("the log does not name attachment {id}, which follows it"));
        }
        Ok(())
    }

    pub fn note_torn_tail(&mut self) {
        self.torn = true;
    }

    pub fn finish(
        mut self,
        source: &str,
        find: impl FnMut(ContentId) -> Option<Vec<u8>>,
        notes: &mut Notes,
    ) -> Result<(Outcome, Commit<()>), Refusal> {
        let missing_attachments = self.attach_from_beside(find)?;
        if self.other_generation().is_some()
            && self.replaces.take_if(|end| self.last_time < end.time).is_some()
        {
            self.diverge("in being shorter, and of another format".to_owned())?;
        }
        self.keep_what_was_set_here()?;
        self.changes.drain(..).for_each(|change| notes.push(change));
        if self.torn {
            notes.push(format!(
                "torn tail: the file ends in mid-write, after {} whole events",
                self.next_seq
            ));
        }
        let settings = self.extras.settings.as_deref();
        let (status, commit) = match self.stored().cloned() {
            Some(stored) if stored.info().events >= self.next_seq && self.replaces.is_none() => {
                let missing = Extras {
                    settings: self.settings_missing_from(&stored, notes)?,
                    labels: self.labels_missing_from(&stored, notes),
                    title: None,
                };
                (Status::Unchanged, self.staging.supplement(&stored, missing)?)
            }
            stored => {
                if let Some(stored) = &stored
                    && settings::unlogged(stored)?.is_some_and(|old| Some(&*old) != settings)
                {
                    notes.push(
                        "the longer log's settings replace those of the stored session".into(),
                    );
                }
                let status = match (stored, &self.replaces) {
                    (None, _) => Status::Imported,
                    (Some(_), None) => Status::Extended,
                    (Some(_), Some(_)) => Status::Replaced,
                };
                let relative = self.relative.as_ref();
                let base =
                    relative.map(|base| Base { session: &base.session, events: base.matched });
                (status, self.staging.publish(&self.header, base, self.extras)?)
            }
        };
        let outcome = Outcome {
            source: source.to_owned(),
            session_id: Some(self.header.id),
            differs_from: self.differs_from,
            status,
            events: self.next_seq,
            code: None,
            error: None,
            notes: self.repairs,
            missing_attachments,
            unlisted: None,
        };
        Ok((outcome, commit))
    }

    /// A longer log does not undo a rename or, in a sync, a change of settings.
    fn keep_what_was_set_here(&mut self) -> Result<(), StoreError> {
        let Some(stored) = self.stored().cloned() else { return Ok(()) };
        let info = stored.info();
        let loses_title = self.replaces.as_ref().is_some_and(|end| end.events < info.events)
            && !self.has_stored_title;
        if (loses_title || info.has_unlogged_title) && self.extras.title.is_none() {
            self.extras.title.clone_from(&info.title);
        }
        if self.options.sync && self.extras.settings.is_none() {
            self.extras.settings = settings::unlogged(&stored)?;
        }
        Ok(())
    }

    /// Looks for the attachments that did not follow the log, and returns those not found.
    fn attach_from_beside(
        &mut self,
        mut find: impl FnMut(ContentId) -> Option<Vec<u8>>,
    ) -> Result<Vec<String>, StoreError> {
        let mut missing = Vec::new();
        for id in std::mem::take(&mut self.named.0).into_keys() {
            let _permit = heavy::permit();
            match find(id) {
                Some(content) => drop(self.staging.attach(&content)?),
                None => missing.push(id.to_string()),
            }
        }
        Ok(missing)
    }

    /// The settings to give a session that has all of this log. A change of settings has no time,
    /// so the file's are known to be newer only if the session has no more events and has never
    /// been given any settings.
    fn settings_missing_from(
        &self,
        stored: &Session<'_>,
        notes: &mut Notes,
    ) -> Result<Option<String>, StoreError> {
        if self.extras.settings.is_none() || stored.info().events > self.next_seq {
            return Ok(None);
        }
        match stored.settings()? {
            None => {
                notes.push("took the settings that came with the log".to_owned());
                return Ok(self.extras.settings.clone());
            }
            same if same == self.extras.settings => {}
            _ => notes.push("kept the stored session's settings, which differ".to_owned()),
        }
        Ok(None)
    }

    fn labels_missing_from(&self, stored: &Session<'_>, notes: &mut Notes) -> Option<Labels> {
        let (ours, theirs) = (&stored.info().labels, self.extras.labels.as_ref()?);
        if *ours == Labels::default() {
            notes.push("took the user and metadata that came with the log".to_owned());
            return Some(theirs.clone());
        }
        if ours != theirs {
            notes.push("kept the stored session's user and metadata, which differ".to_owned());
        }
        None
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
