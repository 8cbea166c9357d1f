//! Entering a session in the store, and keeping its info in step with its events.

use super::{Result, SessionInfo, StoreError};
use crate::backend::{StoredSession, Strand, Write};
use crate::codec::Streams;
use crate::limits;
use crate::log::{EventType, Row};
use crate::view::{Event, Reader};

/// What some rows change in an info row.
#[derive(Clone, Debug, Default)]
pub(super) struct Digest {
    title: Option<String>,
    /// Stands in until the log names a title.
    first_prompt: Option<String>,
    end: Option<(u64, i64)>,
}

impl Digest {
    pub fn push(&mut self, row: &Row<'_>) {
        self.end = Some((row.end(), row.time));
        let untitled = self.title.is_none() && self.first_prompt.is_none();
        if row.is(EventType::Title) || (untitled && row.is(EventType::UserMessage)) {
            Reader::new(Streams::Omit).push(row, |entry| match entry.event {
                Event::Title(named) => self.title = Some(named.title),
                Event::UserMessage(user) if user.0.is_prompt() => {
                    self.first_prompt = user.0.title()
                }
                _ => {}
            });
        }
    }

    pub fn apply_to(&self, info: &mut SessionInfo) {
        let title = self.title.as_ref().or(info.title.as_ref()).or(self.first_prompt.as_ref());
        info.title = title.map(|title| title.chars().take(limits::TITLE_CHARS).collect());
        if let Some(end) = self.end {
            (info.events, info.updated_at) = end;
        }
    }
}

impl dyn Write + '_ {
    /// Refuses a new session whose id is taken, or whose inherited events have been deleted.
    pub(super) fn check_new_session(&mut self, stored: &StoredSession) -> Result<()> {
        match self.lock_session(&stored.info.id) {
            Err(StoreError::NotFound(_)) => {}
            Ok(_) | Err(StoreError::Damaged { .. } | StoreError::NewerFormat(_)) => {
                return Err(StoreError::Exists(stored.info.id.clone()));
            }
            Err(error) => return Err(error),
        }
        if let Some(base) = stored.base
            && !self.still_holds(base)?
        {
            let cause = "the session that this one starts from has just been deleted";
            return Err(StoreError::Conflict(cause.to_owned()));
        }
        Ok(())
    }

    /// Saves a session and its new strand. `previous` is the info that it replaces.
    pub(super) fn install_session(
        &mut self,
        stored: &StoredSession,
        previous: Option<&SessionInfo>,
    ) -> Result<()> {
        let id = &stored.info.id;
        self.put_strand(stored.strand, &Strand { base: stored.base, session: Some(id.clone()) })?;
        if let Some(parent) = &stored.info.parent {
            self.set_child(parent, id, true)?;
        }
        self.put_session(stored, previous)
    }
}
