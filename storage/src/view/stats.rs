//! Timing and token figures. The totals follow upstream's definitions, so the two can be compared.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Entry;
use crate::log::{Attempt, AttemptOutcome, Event, ToolResult};
use crate::model::{Chunk, Delta, DeltaKind, Failure, Record, Usage};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub turns: u64,
    pub steps: u64,
    /// From the start of each step to its message.
    pub llm_ms: u64,
    /// From the start of each step to its first token, reasoning included.
    pub ttft_ms: u64,
    pub ttft_steps: u64,
    /// From the start of each step to the first text that a reader would see.
    pub first_text_ms: u64,
    pub first_text_steps: u64,
    /// From each step's first token to its message.
    pub decode_ms: u64,
    pub decode_tokens: u64,
    pub tool_ms: u64,
    pub deltas: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl Totals {
    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        macro_rules! each {
            ($($field:ident)*) => { Self { $($field: operation(self.$field, other.$field),)* } };
        }
        each! {
            turns steps llm_ms ttft_ms ttft_steps first_text_ms first_text_steps decode_ms
            decode_tokens tool_ms deltas input_tokens output_tokens cache_read_tokens
            cache_write_tokens
        }
    }

    pub(crate) fn less(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

impl std::ops::AddAssign<&Totals> for Totals {
    fn add_assign(&mut self, other: &Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

/// One attempt. Its three times count from the start of its step.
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
    step: Step,
    #[serde(skip)]
    counted_turn: Option<u64>,
    #[serde(skip)]
    running_tools: HashMap<String, i64>,
}

/// Failed attempts count towards a step's first token, so a retry does not reset it.
#[derive(Clone, Debug, Default)]
struct Step {
    started: Option<i64>,
    first_token: Option<i64>,
    first_text: Option<i64>,
}

fn elapsed(from: i64, to: i64) -> u64 {
    to.saturating_sub(from).max(0).cast_unsigned()
}

impl Stats {
    pub fn push(&mut self, entry: &Entry) {
        let mut added = Totals::default();
        match &entry.event {
            Event::TurnStart(_) => self.running_tools.clear(),
            Event::StepStart(_) => {
                self.step = Step { started: Some(entry.time), ..Step::default() }
            }
            Event::StepEnd(at) => {
                added.steps = 1;
                added.turns = u64::from(self.counted_turn.replace(at.turn) != Some(at.turn));
            }
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                added = self.attempt(entry, attempt)
            }
            Event::ToolCall(call) => {
                self.running_tools.insert(call.call_id.clone(), entry.time);
            }
            Event::ToolResult(ToolResult { message, .. }) => {
                let called =
                    message.tool_call_id.as_ref().and_then(|id| self.running_tools.remove(id));
                added.tool_ms = called.map_or(0, |called| elapsed(called, entry.time));
            }
            _ => {}
        }
        self.totals += &added;
    }

    fn attempt(&mut self, entry: &Entry, attempt: &Attempt) -> Totals {
        let first_token = first_time(&attempt.stream, |delta| {
            !delta.text.is_empty()
                || matches!(delta.kind, DeltaKind::ToolCall { name: Some(_), .. })
        });
        let first_text = first_time(&attempt.stream, |delta| {
            delta.kind == DeltaKind::Text && !delta.text.trim().is_empty()
        });
        self.step.first_token = self.step.first_token.or(first_token);
        self.step.first_text = self.step.first_text.or(first_text);
        let started = self.step.started.unwrap_or(entry.time);
        let since_start = |time| elapsed(started, time);
        let deltas = attempt.stream.iter().map(|record| match record {
            Record::Run(run) => run.times().len() as u64,
            Record::Chunk(timed) => u64::from(timed.chunk.delta().is_some()),
        });
        let usage = attempt.usage.as_ref().or_else(|| streamed_usage(&attempt.stream));
        let usage = usage.cloned().unwrap_or_default();
        let mut added = Totals {
            deltas: deltas.sum(),
            input_tokens: usage.input_tokens.unwrap_or(0),
            output_tokens: usage.output_tokens.unwrap_or(0),
            cache_read_tokens: usage.cache_read_tokens.unwrap_or(0),
            cache_write_tokens: usage.cache_write_tokens.unwrap_or(0),
            ..Totals::default()
        };
        self.attempts.push(AttemptStats {
            seq: entry.seq,
            turn: attempt.at.turn,
            step: attempt.at.step,
            outcome: attempt.outcome(),
            failure: attempt.finish().and_then(|reason| reason.failure()).cloned(),
            deltas: added.deltas,
            step_started_at: started,
            first_delta_ms: first_token.map(since_start),
            first_text_ms: first_text.map(since_start),
            end_ms: since_start(entry.time),
        });
        if attempt.message.is_some() && self.step.started.is_some() {
            let step = std::mem::take(&mut self.step);
            added.llm_ms = since_start(entry.time);
            if let Some(first_token) = step.first_token {
                (added.ttft_ms, added.ttft_steps) = (since_start(first_token), 1);
                if let Some(tokens) = usage.output_tokens {
                    (added.decode_ms, added.decode_tokens) =
                        (elapsed(first_token, entry.time), tokens);
                }
            }
            if let Some(first_text) = step.first_text {
                (added.first_text_ms, added.first_text_steps) = (since_start(first_text), 1);
            }
        }
        added
    }
}

fn first_time(stream: &[Record], counts: impl Fn(&Delta<'_>) -> bool) -> Option<i64> {
    stream.iter().find_map(|record| match record {
        Record::Run(run) => run.deltas().find(|(_, delta)| counts(delta)).map(|(time, _)| time),
        Record::Chunk(timed) => timed.chunk.delta().filter(&counts).map(|_| timed.time),
    })
}

fn streamed_usage(stream: &[Record]) -> Option<&Usage> {
    stream.iter().rev().find_map(|record| match record {
        Record::Chunk(timed) => match &timed.chunk {
            Chunk::Usage { usage } => Some(&**usage),
            _ => None,
        },
        Record::Run(_) => None,
    })
}
