//! Forks, which share their parent's stored events instead of copying them.

use super::catalog::SessionRecord;
use super::{Result, Session, Store, StoreError};
use crate::codec::Streams;
use crate::log::{CURRENT_VERSION, Header};
use crate::view::settings::logged_settings;
use crate::view::{Journal, State, retell};
use crate::{json, now_ms};

impl Store {
    /// Starts session `fork_id` from the events of `parent_id` up to and including `at_seq`, or
    /// from all of them. The fork of an older format is a v4 session with the same history.
    pub fn fork(&self, parent_id: &str, at_seq: Option<u64>, fork_id: &str) -> Result<()> {
        let parent = self.session(parent_id)?;
        let events = match at_seq {
            None => parent.info().events,
            Some(seq) if seq < parent.info().events => seq + 1,
            Some(seq) => {
                return Err(StoreError::Invalid(format!("session {parent_id:?} has no seq {seq}")));
            }
        };
        let is_current = parent.info().version == CURRENT_VERSION;
        let state = if is_current { parent.outline_at(events) } else { parent.state_at(events) }?;
        let header = Header::parse(parent.header()?.fork(fork_id, now_ms()).line())?;
        let mut record = SessionRecord::new(&header, self.engine.new_log());
        record.info.title =
            parent.info().title.clone().filter(|_| at_seq.is_none()).or(state.title.clone());
        let settings = match at_seq {
            None => parent.settings()?,
            Some(_) => parent.settings_in_force(&state)?,
        };
        let mut journal = if is_current {
            record.inherited = parent.record.parts_before(events);
            Journal::new(fork_id, state)
        } else if let Some((seq, kind)) = &state.unreadable {
            return Err(StoreError::Invalid(format!(
                "event {seq} ({kind}) changes the history in a way that dsh cannot read; fork before it"
            )));
        } else {
            let mut journal = Journal::new(fork_id, State::default());
            retell(&state, &mut journal);
            journal
        };
        journal.end_inheritance();
        journal.unsaved().settings = settings;
        self.start_session(record, &journal.take()).wait()
    }
}

impl Session<'_> {
    /// The settings to store with a fork that starts from `state`. `None` if the events that it
    /// inherits show them.
    fn settings_in_force(&self, state: &State) -> Result<Option<String>> {
        let may_be_logged_later =
            state.request_header.is_none() || (state.turn_open && state.at.step <= 1);
        if !may_be_logged_later || self.info().version != CURRENT_VERSION {
            return Ok(None);
        }
        // A turn logs its settings after its prompt, and before its first attempt.
        let (mut cursor, mut end) = (self.cursor(Streams::Omit), state.next_seq);
        while end < self.info().events
            && !matches!(
                &*cursor.row(end)?.kind,
                "assistant/message" | "assistant/attempt" | "turn/end"
            )
        {
            end += 1;
        }
        let later = self.outline_at(end)?;
        if later.request_header.is_none() {
            return self.settings();
        }
        let settings = logged_settings(&later);
        Ok((settings != logged_settings(state)).then(|| json::to_string(&settings)))
    }
}
