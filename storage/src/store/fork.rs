//! Forks, which share their parent's stored events instead of copying them.

use super::catalog::SessionRecord;
use super::{Result, Store, StoreError};
use crate::log::{CURRENT_VERSION, Header};
use crate::now_ms;
use crate::view::{Journal, State, retell};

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
        journal.unsaved().settings = parent.settings()?;
        self.start_session(record, &journal.take()).wait()
    }
}
