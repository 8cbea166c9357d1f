//! One session's figures.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::stream_facts::{StreamFacts, elapsed};
use super::totals::Counter;
use super::{Entry, Pace, Samples, Stopwatch, Totals};
use crate::log::{AttemptOutcome, Event};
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

/// Folds entries, read with their streams, into figures.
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
    counter: Counter,
    #[serde(skip)]
    stopwatch: Stopwatch,
    #[serde(skip)]
    samples: Samples,
}

impl Stats {
    pub fn push(&mut self, entry: &Entry) {
        let timing = self.stopwatch.time(entry);
        timing.iter().for_each(|timing| self.samples.add(timing));
        if let Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) = &entry.event {
            let (facts, started) =
                (StreamFacts::of(attempt), self.counter.step_started().unwrap_or(entry.time));
            let since_start = |time| elapsed(started, time);
            self.attempts.push(AttemptStats {
                seq: entry.seq,
                turn: attempt.at.turn,
                step: attempt.at.step,
                outcome: attempt.outcome(),
                failure: attempt.finish().and_then(|reason| reason.failure()).cloned(),
                deltas: facts.deltas,
                step_started_at: started,
                first_delta_ms: facts.first_token.map(since_start),
                first_text_ms: facts.first_text.map(since_start),
                end_ms: since_start(entry.time),
                started_at: timing.as_ref().map(|timing| timing.started_at),
                duration_ms: timing.as_ref().map(|timing| timing.duration_ms),
                first_token_ms: timing.as_ref().and_then(|timing| timing.first_token_ms),
                longest_gap_ms: timing.and_then(|timing| timing.longest_gap_ms),
            });
        }
        self.totals += &self.counter.added_by(entry);
    }

    /// Of the entries that have been pushed.
    pub fn pace(&self) -> Pace {
        self.samples.clone().pace()
    }
}
