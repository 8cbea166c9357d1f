//! What a session's next holder does when the last one stopped in mid-turn.

use serde::{Deserialize, Serialize};

use super::{Journal, Settled, State};
use crate::model::{Accumulator, Record};

/// A turn that was cut longer ago has lost its reader.
const GOES_ON_WITHIN_MS: i64 = 10 * 60 * 1000;

/// What the log does not say of a running turn. It is in no export, so no restored turn goes on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TurnProgress {
    pub saved_at: i64,
    /// A call to the model is under way.
    pub is_attempting: bool,
    /// The open step has been cut once already.
    pub was_resumed: bool,
    /// The open calls that the service is known not to have run, by id.
    pub held_calls: Vec<(String, Hold)>,
    /// When the wait for their results and approvals ends.
    pub calls_wait_until: i64,
}

/// What a tool call is held up by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hold {
    Result,
    Approval,
    /// Only by the service, which has yet to start it.
    Start,
}

/// A turn as its last holder left it.
pub(crate) struct CutTurn {
    pub progress: Option<TurnProgress>,
    /// The tokens that its attempt had saved.
    rescued: Vec<Record>,
}

impl CutTurn {
    pub fn new(progress: Option<TurnProgress>, saved: &[Record]) -> Self {
        // A run of deltas that spanned several saves becomes one record again.
        let mut rescued = Accumulator::default();
        saved.iter().for_each(|record| rescued.push_record(record));
        Self { progress, rescued: rescued.into_records() }
    }

    pub fn can_go_on(&self, state: &State, now: i64) -> bool {
        let Some(progress) = self.progress.as_ref().filter(|_| state.turn_open) else {
            return false;
        };
        let last_alive = progress.saved_at.max(last_chunk_time(&self.rescued).unwrap_or(i64::MIN));
        let is_recent = now.saturating_sub(last_alive) <= GOES_ON_WITHIN_MS;
        let is_waiting = progress.held_calls.iter().any(|(_, hold)| *hold != Hold::Start);
        let is_cut_twice = progress.was_resumed && state.step_open && !state.step_answered;
        !is_cut_twice && (is_recent || (is_waiting && now < progress.calls_wait_until))
    }

    /// Logs the cut attempt, and leaves its step open.
    pub fn resume(self, journal: &mut Journal) -> Option<TurnProgress> {
        if self.progress.as_ref().is_some_and(|progress| progress.is_attempting) {
            journal.freeze_time(last_chunk_time(&self.rescued));
            journal.charge_attempt(&self.rescued);
            journal.settle(&Settled::failed(&self.rescued));
            journal.freeze_time(None);
        }
        journal.abandon_summary("the service stopped");
        self.progress
    }

    /// Ends the turn as interrupted.
    pub fn close(self, journal: &mut Journal) {
        journal.repair(&self.rescued);
        // The saved tokens go even if no step was open to take them.
        journal.unsaved().settles_attempt = true;
    }
}

pub(super) fn last_chunk_time(stream: &[Record]) -> Option<i64> {
    stream.last()?.last_time()
}
