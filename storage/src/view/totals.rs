//! Sums of times and tokens. The times follow upstream's definitions, so the two can be compared.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Entry;
use super::stream_facts::{StreamFacts, elapsed};
use crate::log::{Attempt, Event, ToolResult};
use crate::model::Usage;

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

impl std::ops::AddAssign<&Totals> for Totals {
    fn add_assign(&mut self, other: &Self) {
        macro_rules! each {
            ($($field:ident)*) => { Self { $($field: self.$field.saturating_add(other.$field),)* } };
        }
        *self = each! {
            turns steps llm_ms ttft_ms ttft_steps first_text_ms first_text_steps decode_ms
            decode_tokens tool_ms deltas input_tokens output_tokens cache_read_tokens
            cache_write_tokens
        };
    }
}

/// Says what each entry adds to the totals. It is part of a stored tally.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counter {
    step: Step,
    counted_turn: Option<u64>,
    running_tools: BTreeMap<String, i64>,
}

/// Failed attempts count towards a step's first token, so a retry does not reset it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Step {
    started: Option<i64>,
    first_token: Option<i64>,
    first_text: Option<i64>,
}

fn tokens_of(usage: Option<&Usage>) -> Totals {
    let usage = usage.cloned().unwrap_or_default();
    Totals {
        input_tokens: usage.input_tokens.unwrap_or(0),
        output_tokens: usage.output_tokens.unwrap_or(0),
        cache_read_tokens: usage.cache_read_tokens.unwrap_or(0),
        cache_write_tokens: usage.cache_write_tokens.unwrap_or(0),
        ..Totals::default()
    }
}

impl Counter {
    pub fn step_started(&self) -> Option<i64> {
        self.step.started
    }

    /// The entry must have been read with its stream.
    pub fn added_by(&mut self, entry: &Entry) -> Totals {
        let mut added = Totals::default();
        match &entry.event {
            Event::TurnStart(_) | Event::TurnEnd(_) => self.running_tools.clear(),
            Event::StepStart(_) => {
                self.step = Step { started: Some(entry.time), ..Step::default() }
            }
            Event::StepEnd(at) => {
                added.steps = 1;
                added.turns = u64::from(self.counted_turn.replace(at.turn) != Some(at.turn));
            }
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                added = self.attempt(entry.time, attempt)
            }
            Event::Summary(summary) => added = tokens_of(summary.usage.as_ref()),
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
        added
    }

    fn attempt(&mut self, settled: i64, attempt: &Attempt) -> Totals {
        let StreamFacts { first_token, first_text, deltas, usage } = StreamFacts::of(attempt);
        self.step.first_token = self.step.first_token.or(first_token);
        self.step.first_text = self.step.first_text.or(first_text);
        let mut added = Totals { deltas, ..tokens_of(usage) };
        let Some(started) = self.step.started.filter(|_| attempt.message.is_some()) else {
            return added;
        };
        let step = std::mem::take(&mut self.step);
        added.llm_ms = elapsed(started, settled);
        if let Some(first_token) = step.first_token {
            (added.ttft_ms, added.ttft_steps) = (elapsed(started, first_token), 1);
            if let Some(tokens) = usage.and_then(|usage| usage.output_tokens) {
                (added.decode_ms, added.decode_tokens) = (elapsed(first_token, settled), tokens);
            }
        }
        if let Some(first_text) = step.first_text {
            (added.first_text_ms, added.first_text_steps) = (elapsed(started, first_text), 1);
        }
        added
    }
}
