//! One session's figures.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Inherited, Pace, Samples, Tally, Timing, Totals};
use crate::log::AttemptOutcome;
use crate::model::Failure;

/// One attempt. `firstDeltaMs`, `firstTextMs` and `endMs` count from the start of its step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptStats {
    pub seq: u64,
    pub turn: u64,
    pub step: u64,
    pub outcome: AttemptOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    pub deltas: u64,
    pub step_started_at: i64,
    pub first_delta_ms: Option<u64>,
    pub first_text_ms: Option<u64>,
    pub end_ms: u64,
    /// When its own request was made. An answer that was given as history has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub started_at: Option<i64>,
    /// This and the next count from `startedAt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub duration_ms: Option<u64>,
    pub first_token_ms: Option<u64>,
    /// Of the waits for a token, and for the end after the last.
    pub longest_gap_ms: Option<u64>,
}

/// The figures of a session, or of some of its events.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Stats {
    #[serde(flatten)]
    pub totals: Totals,
    /// For a fork, the part of the totals that is its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub own: Option<Totals>,
    /// For a fork, the part that it took over from its parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub inherited: Option<Totals>,
    pub attempts: Vec<AttemptStats>,
    #[serde(skip)]
    pace: Pace,
}

impl AttemptStats {
    fn new(timing: &Timing, failure: Option<Failure>) -> Self {
        let (call, in_step) = (Some(timing).filter(|it| !it.is_given), &timing.in_step);
        Self {
            seq: timing.seq,
            turn: timing.turn,
            step: timing.step,
            outcome: timing.outcome,
            failure,
            deltas: timing.deltas,
            step_started_at: timing.started_at.wrapping_sub(in_step.started_ms),
            first_delta_ms: in_step.first_delta_ms,
            first_text_ms: in_step.first_text_ms,
            end_ms: in_step.end_ms,
            started_at: call.map(|call| call.started_at),
            duration_ms: call.map(|call| call.duration_ms),
            first_token_ms: call.and_then(|call| call.first_token_ms),
            longest_gap_ms: call.and_then(|call| call.longest_gap_ms),
        }
    }
}

impl Stats {
    /// A tally has only the codes of failures, so `failure_at` is asked for each, by seq.
    pub(crate) fn new<E>(
        tally: &Tally,
        inherited: Inherited,
        mut failure_at: impl FnMut(u64) -> Result<Option<Failure>, E>,
    ) -> Result<Self, E> {
        let (mut attempts, mut samples) = (Vec::new(), Samples::default());
        for timing in inherited.timings.iter().chain(&tally.timings) {
            if !timing.is_given {
                samples.add(timing);
            }
            if !timing.is_summary {
                let failure = timing.failure.map(|_| failure_at(timing.seq)).transpose()?;
                attempts.push(AttemptStats::new(timing, failure.flatten()));
            }
        }
        let mut totals = inherited.totals.clone();
        totals += &tally.totals;
        let parts = tally.has_inherited.then(|| (tally.totals.clone(), inherited.totals));
        let (own, inherited) = parts.unzip();
        Ok(Self { totals, own, inherited, attempts, pace: samples.pace() })
    }

    /// Of the same attempts, and of summaries.
    pub fn pace(&self) -> Pace {
        self.pace.clone()
    }
}
