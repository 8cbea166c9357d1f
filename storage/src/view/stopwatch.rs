//! Times each attempt from when its request was made, so that a retry's back-off is not the model's.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::Entry;
use super::stream_facts::{StreamFacts, elapsed, token_times};
use crate::limits;
use crate::log::{Attempt, AttemptOutcome, Event, ModelConfig, Summary};
use crate::model::{DeltaKind, Record, Usage};

/// A wait that a reader would notice.
pub const STALL_MS: u64 = 500;

/// The position of a text in a [`Stopwatch`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Name(usize);

/// One attempt, or all the calls that made one summary. It is part of a stored tally.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub seq: u64,
    pub turn: u64,
    pub step: u64,
    pub is_summary: bool,
    /// An answer that was given as history came from no call.
    pub(super) is_given: bool,
    pub(super) in_step: InStep,
    /// The provider, and the model that was asked for.
    pub route: Option<(Name, Name)>,
    /// The model that the provider named.
    pub answered_by: Option<Name>,
    pub outcome: AttemptOutcome,
    pub failure: Option<Name>,
    pub started_at: i64,
    pub first_token_ms: Option<u64>,
    /// In tenths of a token a second.
    speed: Option<u64>,
    pub duration_ms: u64,
    /// These two count the waits before the first token and after the last too.
    pub longest_gap_ms: Option<u64>,
    pub stalls: u64,
    pub deltas: u64,
    /// Input, output, read from a cache, and written to one.
    pub tokens: [Option<u64>; 4],
}

/// The times of an attempt, from the start of its step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct InStep {
    pub started_ms: i64,
    pub first_delta_ms: Option<u64>,
    pub first_text_ms: Option<u64>,
    pub end_ms: u64,
}

impl Timing {
    pub fn tokens_per_second(&self) -> Option<f64> {
        self.speed.map(|tenths| tenths as f64 / 10.0)
    }
}

/// Reasoning that was not streamed took its time before the first token, and is left out. Deltas stand
/// in for tokens that the provider did not count.
fn streamed_tokens(stream: &[Record], facts: &StreamFacts<'_>) -> u64 {
    let Some(Usage { output_tokens: Some(all), reasoning_tokens, .. }) = facts.usage else {
        return facts.deltas;
    };
    let shows_reasoning =
        stream.iter().any(|it| matches!(it, Record::Run(run) if run.kind == DeltaKind::Reasoning));
    all.saturating_sub(reasoning_tokens.filter(|_| !shows_reasoning).unwrap_or(0))
}

fn counts(usage: Option<&Usage>) -> [Option<u64>; 4] {
    usage.map_or([None; 4], |it| {
        [it.input_tokens, it.output_tokens, it.cache_read_tokens, it.cache_write_tokens]
    })
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stopwatch {
    names: IndexSet<String>,
    route: Option<(Name, Name)>,
    /// `None` if the log does not show when the next request is made, as after a restart.
    asked_at: Option<i64>,
    turn: u64,
}

impl Stopwatch {
    pub fn text(&self, Name(position): Name) -> &str {
        self.names.get_index(position).map_or("", |name| name)
    }

    fn name(&mut self, text: &str) -> Name {
        let text = &text[..text.floor_char_boundary(limits::LABEL_BYTES)];
        Name(
            self.names
                .get_index_of(text)
                .unwrap_or_else(|| self.names.insert_full(text.to_owned()).0),
        )
    }

    fn route(&mut self, provider: &str, model: &str) -> (Name, Name) {
        (self.name(provider), self.name(model))
    }

    /// For a log that is read from its middle.
    pub(super) fn set_route(&mut self, config: &ModelConfig) {
        self.route =
            (!config.model.is_empty()).then(|| self.route(&config.provider, &config.model));
    }

    /// The entry must have been read with its stream.
    pub(super) fn time(&mut self, entry: &Entry, step_started: Option<i64>) -> Option<Timing> {
        let mut asked_at = entry.time;
        match &entry.event {
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                return Some(self.attempt(entry, attempt, step_started.unwrap_or(entry.time)));
            }
            Event::Summary(summary) => return self.summary(entry, summary),
            Event::RequestHeader(request) => self.set_route(&request.header.config),
            // Older logs do not mark the end of the wait.
            Event::Retry(retry) => {
                let delay = retry.delay_ms.as_ref().and_then(|delay| delay.as_f64());
                asked_at = asked_at.saturating_add(delay.unwrap_or(0.0) as i64);
            }
            Event::StepStart(at) => self.turn = at.turn,
            Event::RetryStarted(_)
            | Event::RequestSent(_)
            | Event::SummaryStart(_)
            | Event::SummaryEnd(_) => {}
            _ => return None,
        }
        self.asked_at = Some(asked_at);
        None
    }

    fn attempt(&mut self, entry: &Entry, attempt: &Attempt, step_started: i64) -> Timing {
        let (facts, stream, finish) = (StreamFacts::of(attempt), &attempt.stream, attempt.finish());
        let asked_at = std::mem::replace(&mut self.asked_at, finish.map(|_| entry.time));
        let first_chunk = stream.first().and_then(Record::first_time).unwrap_or(entry.time);
        let started_at = asked_at.map_or(first_chunk, |asked_at| asked_at.min(first_chunk));
        let ended_at = finish.and(stream.last()).and_then(Record::last_time).unwrap_or(entry.time);
        let (mut last_token, mut longest_gap, mut stalls) = (started_at, 0, 0);
        let mut wait = |from, to| {
            longest_gap = elapsed(from, to).max(longest_gap);
            stalls += u64::from(elapsed(from, to) >= STALL_MS);
        };
        token_times(stream).for_each(|time| wait(std::mem::replace(&mut last_token, time), time));
        wait(last_token, ended_at);

        let streaming_ms = facts.first_token.map_or(0, |first| elapsed(first, last_token));
        let speed =
            streamed_tokens(stream, &facts).saturating_mul(10_000).checked_div(streaming_ms);
        let source = attempt.message.as_ref().map(|message| &message.source);
        let named = source.and_then(|it| it.provider.as_ref().zip(it.model.as_ref()));
        let failure = finish.and_then(|reason| reason.failure());
        let in_step = |time| elapsed(step_started, time);
        Timing {
            seq: entry.seq,
            turn: attempt.at.turn,
            step: attempt.at.step,
            is_summary: false,
            is_given: attempt.message.is_some() && stream.is_empty() && facts.usage.is_none(),
            in_step: InStep {
                started_ms: started_at.wrapping_sub(step_started),
                first_delta_ms: facts.first_token.map(in_step),
                first_text_ms: facts.first_text.map(in_step),
                end_ms: in_step(entry.time),
            },
            route: named.map(|(provider, model)| self.route(provider, model)).or(self.route),
            answered_by: attempt.answered_by().map(|model| self.name(model)),
            outcome: attempt.outcome(),
            failure: failure.map(|failure| self.name(&failure.code)),
            started_at,
            first_token_ms: asked_at.and(facts.first_token).map(|time| elapsed(started_at, time)),
            speed: speed.filter(|_| attempt.outcome() == AttemptOutcome::Answered),
            duration_ms: elapsed(started_at, ended_at),
            longest_gap_ms: Some(longest_gap.min(elapsed(started_at, ended_at))),
            stalls,
            deltas: facts.deltas,
            tokens: counts(facts.usage),
        }
    }

    /// One with no usage only says that messages were dropped.
    fn summary(&mut self, entry: &Entry, summary: &Summary) -> Option<Timing> {
        let (usage, started_at) = (summary.usage.as_ref()?, self.asked_at.unwrap_or(entry.time));
        Some(Timing {
            seq: entry.seq,
            turn: self.turn,
            step: 0,
            is_summary: true,
            is_given: false,
            in_step: InStep::default(),
            route: Some(self.route(&summary.provider, &summary.model)),
            answered_by: None,
            outcome: AttemptOutcome::Answered,
            failure: None,
            started_at,
            first_token_ms: None,
            speed: None,
            duration_ms: elapsed(started_at, entry.time),
            longest_gap_ms: None,
            stalls: 0,
            deltas: 0,
            tokens: counts(Some(usage)),
        })
    }
}
