//! Storing a fork, which branches off its parent's strand instead of copying it. What a fork holds is
//! decided in [`crate::view::fork`].

use super::catalog::note_model;
use super::{Result, Session, Store, StoreError};
use crate::backend::StoredSession;
use crate::codec::Streams;
use crate::log::Header;
use crate::now_ms;
use crate::view::fork::{self, SettingsSource};
use crate::view::{Event, State, TurnEnd};

impl Store {
    /// Starts session `fork_id` from the events of `parent_id` up to and including `at_seq`, or
    /// from all of them. The fork of an older format is a v4 session with the same history.
    pub fn fork(&self, parent_id: &str, at_seq: Option<u64>, fork_id: &str) -> Result<()> {
        self.fork_session(&self.session(parent_id)?, at_seq, fork_id)
    }

    /// The same for a parent that has been looked up already.
    pub fn fork_session(
        &self,
        parent: &Session<'_>,
        at_seq: Option<u64>,
        fork_id: &str,
    ) -> Result<()> {
        let parent_id = &parent.info().id;
        let events = match at_seq {
            None => parent.info().events,
            Some(seq) if seq < parent.info().events => seq + 1,
            Some(seq) => {
                return Err(StoreError::Invalid(format!("session {parent_id:?} has no seq {seq}")));
            }
        };
        let is_shared = fork::shares_events(parent.info().version);
        let state = if at_seq.is_none() && parent.stored.opens_idle {
            // So each link of a chain of forks is read once.
            parent.outline_of(parent.strand_start()..events)?
        } else if is_shared {
            parent.outline_at(events)?
        } else {
            parent.state_at(events)?
        };
        let header = Header::parse(parent.header()?.fork(fork_id, now_ms()).line())?;

        let mut stored = StoredSession::new(&header, self.backend.new_number()?);
        stored.info.title = match (at_seq, &parent.info().title) {
            (None, Some(title)) => Some(title.clone()),
            _ => state.title.clone(),
        };
        let asked = state.request_header.as_ref().map(|request| &request.header.config.model);
        if let Some(model) = asked.or(parent.info().models.last()) {
            note_model(&mut stored.info.models, model);
        }
        stored.info.labels = parent.info().labels.clone();
        let settings = match at_seq {
            None => parent.settings()?,
            Some(_) if is_shared => parent.settings_in_force(&state)?,
            Some(_) => None,
        };
        let mut journal = if is_shared {
            (stored.base, stored.opens_idle) = (parent.base_at(events)?, true);
            fork::start_shared(fork_id, state)
        } else {
            fork::start_retold(fork_id, &state, &parent.endings_before(events)?)
                .map_err(|error| StoreError::Invalid(error.to_string()))?
        };
        journal.unsaved().settings = settings;
        self.start_session(stored, &journal.take()).wait()
    }
}

impl Session<'_> {
    fn endings_before(&self, events: u64) -> Result<Vec<(u64, TurnEnd)>> {
        let mut endings = Vec::new();
        self.entries(0..events, Streams::Omit, |entry| {
            if let Event::TurnEnd(ended) = entry.event {
                endings.push((entry.seq, ended.reason));
            }
        })?;
        Ok(endings)
    }

    /// The settings to store with a fork that starts from `state`. `None` if the events that it
    /// inherits show them.
    fn settings_in_force(&self, state: &State) -> Result<Option<String>> {
        if !fork::settings_may_follow(state) {
            return Ok(None);
        }
        let mut cursor = self.cursor(Streams::Omit);
        let mut end = state.next_seq;
        while end < self.info().events && !fork::comes_after_settings(&cursor.row(end)?) {
            end += 1;
        }
        match fork::settings_source(state, &self.outline_at(end)?) {
            SettingsSource::Inherited => Ok(None),
            SettingsSource::Logged(settings) => Ok(Some(settings)),
            SettingsSource::Parent => self.settings(),
        }
    }
}
