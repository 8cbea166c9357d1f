//! Entering a session in the store, and keeping its info in step with its events.

use super::{Result, SessionInfo, StoreError};
use crate::backend::{StoredSession, Strand, Write};
use crate::codec::Streams;
use crate::limits;
use crate::log::{EventType, Row, SessionKind};
use crate::view::{Event, Reader};

const FORK_MARK: &str = " (fork)";
const MOST_MODELS: usize = 32;

/// What some rows change in an info row.
#[derive(Clone, Debug, Default)]
pub(super) struct Digest {
    title: Option<String>,
    /// Stands in until the log names a title.
    first_prompt: Option<String>,
    models: Vec<String>,
    has_proxied_request: bool,
    inherited: Option<u64>,
    /// No title has been set since the inherited events ended.
    has_parents_title: bool,
    end: Option<(u64, i64)>,
}

/// Moves `model` to the end of the list.
pub(super) fn note_model(models: &mut Vec<String>, model: &str) {
    let model: String = model.chars().take(limits::TITLE_CHARS).collect();
    models.retain(|other| *other != model);
    models.extend((!model.is_empty()).then_some(model));
    models.drain(..models.len().saturating_sub(MOST_MODELS));
}

impl Digest {
    pub fn push(&mut self, row: &Row<'_>) {
        self.end = Some((row.end(), row.time));
        self.has_proxied_request |= row.is(EventType::RequestSent);
        let untitled = self.title.is_none() && self.first_prompt.is_none();
        let telling = [EventType::Title, EventType::RequestHeader, EventType::EndSeed];
        if !(telling.into_iter().any(|it| row.is(it))
            || (untitled && row.is(EventType::UserMessage)))
        {
            return;
        }
        match Reader::new(Streams::Omit).event(row) {
            Event::Title(named) => {
                (self.title, self.has_parents_title) = (Some(named.title), false)
            }
            Event::UserMessage(user) if user.0.is_prompt() => {
                (self.first_prompt, self.has_parents_title) = (user.0.title(), false)
            }
            Event::RequestHeader(request) => {
                note_model(&mut self.models, &request.header.config.model)
            }
            Event::EndSeed(end) if end.inherited => self.end_inheritance(row.end()),
            _ => {}
        }
    }

    /// Of its parent's models, a fork keeps the one that it would go on with.
    pub fn end_inheritance(&mut self, events: u64) {
        (self.inherited, self.has_parents_title) = (Some(events), true);
        self.models.drain(..self.models.len().saturating_sub(1));
    }

    pub fn apply_to(&self, info: &mut SessionInfo) {
        let title = self.title.as_ref().or(info.title.as_ref()).or(self.first_prompt.as_ref());
        let mark =
            if self.has_parents_title && info.kind == SessionKind::Fork { FORK_MARK } else { "" };
        info.title = title.map(|title| {
            let unmarked = title.strip_suffix(mark).unwrap_or(title);
            unmarked.chars().take(limits::TITLE_CHARS - mark.len()).collect::<String>() + mark
        });
        info.has_unlogged_title &= self.title.is_none();
        self.models.iter().for_each(|model| note_model(&mut info.models, model));
        if self.has_proxied_request && info.kind == SessionKind::Chat {
            info.kind = SessionKind::Recorded;
        }
        info.inherited = self.inherited.unwrap_or(info.inherited);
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
