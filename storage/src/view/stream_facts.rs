//! What figures need to know of an attempt's stream.

use crate::log::Attempt;
use crate::model::{Chunk, Delta, DeltaKind, Record, Usage};

pub(super) struct StreamFacts<'a> {
    pub first_token: Option<i64>,
    /// The time of the first text that a reader would see.
    pub first_text: Option<i64>,
    pub deltas: u64,
    pub usage: Option<&'a Usage>,
}

/// A clock that steps back counts as no wait.
pub(super) fn elapsed(from: i64, to: i64) -> u64 {
    to.saturating_sub(from).max(0).cast_unsigned()
}

fn deltas(stream: &[Record]) -> impl Iterator<Item = (i64, Delta<'_>)> {
    stream.iter().flat_map(|record| {
        let (run, alone) = match record {
            Record::Run(run) => (Some(run), None),
            Record::Chunk(timed) => (None, timed.chunk.delta().map(|delta| (timed.time, delta))),
        };
        run.into_iter().flat_map(|run| run.deltas()).chain(alone)
    })
}

/// When each delta that says something came.
pub fn token_times(stream: &[Record]) -> impl Iterator<Item = i64> {
    let says_something = |delta: &Delta<'_>| {
        !delta.text.is_empty() || matches!(delta.kind, DeltaKind::ToolCall { name: Some(_), .. })
    };
    deltas(stream).filter(move |(_, delta)| says_something(delta)).map(|(time, _)| time)
}

impl<'a> StreamFacts<'a> {
    pub fn of(Attempt { stream, usage, .. }: &'a Attempt) -> Self {
        let is_visible =
            |delta: &Delta<'_>| delta.kind == DeltaKind::Text && !delta.text.trim().is_empty();
        let counts = stream.iter().map(|record| match record {
            Record::Run(run) => run.times().len() as u64,
            Record::Chunk(timed) => u64::from(timed.chunk.delta().is_some()),
        });
        Self {
            first_token: token_times(stream).next(),
            first_text: deltas(stream).find(|(_, delta)| is_visible(delta)).map(|(time, _)| time),
            deltas: counts.sum(),
            usage: usage.as_ref().or_else(|| streamed_usage(stream)),
        }
    }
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
