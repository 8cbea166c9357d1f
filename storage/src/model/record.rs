//! Compact records: an attempt's chunks with consecutive deltas gathered into runs.
//! `expand(&pack(chunks)) == chunks` for any chunks, in any order, with any times.

use super::{Chunk, Delta, DeltaKind, FinishReason, TimedChunk};

/// The largest integer that JavaScript holds exactly.
pub(super) const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Chunk(TimedChunk),
    Run(Run),
}

impl Record {
    pub fn first_time(&self) -> Option<i64> {
        self.times().first().copied()
    }

    pub fn last_time(&self) -> Option<i64> {
        self.times().last().copied()
    }

    fn times(&self) -> &[i64] {
        match self {
            Self::Chunk(timed) => std::slice::from_ref(&timed.time),
            Self::Run(run) => run.times(),
        }
    }
}

/// One or more consecutive deltas of one block, with each one's boundary and time.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub index: u64,
    pub kind: DeltaKind,
    pub(super) text: String,
    pub(super) ends: Vec<usize>,
    pub(super) times: Vec<i64>,
}

impl Run {
    /// All the deltas as one.
    pub fn joined(&self) -> Delta<'_> {
        Delta { index: self.index, kind: self.kind.borrowed(), text: &self.text }
    }

    /// Each delta with its arrival time.
    pub fn deltas(&self) -> impl Iterator<Item = (i64, Delta<'_>)> {
        let joined = self.joined();
        let starts = std::iter::once(&0).chain(&self.ends);
        let texts = starts.zip(&self.ends).map(|(&start, &end)| &self.text[start..end]);
        self.times.iter().zip(texts).map(move |(&time, text)| (time, Delta { text, ..joined }))
    }

    pub fn times(&self) -> &[i64] {
        &self.times
    }

    fn last(&self, count: usize) -> Self {
        let skipped = self.times.len().saturating_sub(count);
        let start = skipped.checked_sub(1).map_or(0, |last| self.ends[last]);
        Self {
            index: self.index,
            kind: self.kind.clone(),
            text: self.text[start..].to_owned(),
            ends: self.ends[skipped..].iter().map(|end| end - start).collect(),
            times: self.times[skipped..].to_vec(),
        }
    }

    fn continues_with(&self, time: i64, delta: &Delta<'_>) -> bool {
        self.index == delta.index
            && self.kind.borrowed() == delta.kind
            && self.times.last().is_some_and(|last| last.abs_diff(time) <= MAX_SAFE_INTEGER)
    }

    fn push(&mut self, time: i64, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
        self.times.push(time);
    }
}

/// Packs chunks as they arrive.
#[derive(Clone, Debug, Default)]
pub struct Accumulator {
    records: Vec<Record>,
}

impl Accumulator {
    pub fn push(&mut self, time: i64, chunk: &Chunk) {
        match chunk.delta() {
            Some(delta) => self.push_delta(time, delta),
            None => self.records.push(Record::Chunk(TimedChunk { time, chunk: chunk.clone() })),
        }
    }

    /// Adds a record's chunks, merging across its boundary where the rules allow.
    pub fn push_record(&mut self, record: &Record) {
        match record {
            Record::Chunk(timed) => self.push(timed.time, &timed.chunk),
            Record::Run(run) => run.deltas().for_each(|(time, delta)| self.push_delta(time, delta)),
        }
    }

    fn push_delta(&mut self, time: i64, delta: Delta<'_>) {
        match (self.records.last_mut(), delta.kind) {
            // The format forbids an empty id or name in a run.
            (
                _,
                DeltaKind::ToolCall { id: "", .. } | DeltaKind::ToolCall { name: Some(""), .. },
            ) => {
                self.records.push(Record::Chunk(TimedChunk { time, chunk: delta.into() }));
            }
            (Some(Record::Run(run)), _) if run.continues_with(time, &delta) => {
                run.push(time, delta.text);
            }
            _ => self.records.push(Record::Run(Run {
                index: delta.index,
                kind: delta.kind.owned(),
                text: delta.text.to_owned(),
                ends: vec![delta.text.len()],
                times: vec![time],
            })),
        }
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The records of the last `count` chunks. It costs what they take, however many came before.
    pub fn last(&self, mut count: usize) -> Vec<Record> {
        let mut tail = Vec::new();
        for record in self.records.iter().rev() {
            let (taken, len) = match record {
                _ if count == 0 => break,
                Record::Chunk(_) => (record.clone(), 1),
                Record::Run(run) => (Record::Run(run.last(count)), run.times.len().min(count)),
            };
            tail.push(taken);
            count -= len;
        }
        tail.reverse();
        tail
    }

    pub fn into_records(self) -> Vec<Record> {
        self.records
    }
}

pub fn pack(chunks: &[TimedChunk]) -> Vec<Record> {
    let mut accumulator = Accumulator::default();
    chunks.iter().for_each(|timed| accumulator.push(timed.time, &timed.chunk));
    accumulator.records
}

pub fn expand(records: &[Record]) -> Vec<TimedChunk> {
    let mut chunks = Vec::new();
    for record in records {
        match record {
            Record::Chunk(timed) => chunks.push(timed.clone()),
            Record::Run(run) => chunks
                .extend(run.deltas().map(|(time, delta)| TimedChunk { time, chunk: delta.into() })),
        }
    }
    chunks
}

/// How an attempt's stream ends, unless it was cut.
pub fn finish_of(stream: &[Record]) -> Option<&FinishReason> {
    stream.iter().rev().find_map(|record| match record {
        Record::Chunk(TimedChunk { chunk: Chunk::Finish { reason, .. }, .. }) => Some(reason),
        _ => None,
    })
}
