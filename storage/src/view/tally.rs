//! What a session adds to the figures of a store. One is kept with each session, so that those
//! figures need not read every log. It is only a cache, and holds none of the conversation's text.

use serde::{Deserialize, Serialize};

use super::totals::Counter;
use super::{Entry, Reader, Stopwatch, Timing, Totals};
use crate::codec::Streams;
use crate::log::{EventType, ModelConfig, Row};

/// Raised whenever a figure is defined anew, so that stored tallies are passed over.
const VERSION: u8 = 1;
/// No figure depends on these, and they can be long.
const UNREAD: [EventType; 4] = [
    EventType::UserMessage,
    EventType::SystemMessage,
    EventType::Splice,
    EventType::ResponseReceived,
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// The seq after the last event that it has seen.
    pub(crate) events: u64,
    /// The size of all those events, inherited ones included.
    pub(crate) jsonl: u64,
    /// These two leave out what a fork inherited.
    pub totals: Totals,
    pub timings: Vec<Timing>,
    pub stopwatch: Stopwatch,
    counter: Counter,
}

impl Tally {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&(VERSION, self)).expect("stored types have known lengths")
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }

    /// For a fork's, which starts after so many events of so many bytes.
    pub(crate) fn after(events: u64, jsonl: u64, route: Option<&ModelConfig>) -> Self {
        let mut tally = Self { events, jsonl, ..Self::default() };
        route.into_iter().for_each(|config| tally.stopwatch.set_route(config));
        tally
    }

    fn add(&mut self, entry: &Entry, seed_length: u64) {
        self.totals += &self.counter.added_by(entry);
        self.timings.extend(self.stopwatch.time(entry));
        if entry.ends_inheritance(seed_length) {
            (self.totals, self.timings) = Default::default();
        }
    }
}

/// Adds rows to a tally.
pub(crate) struct Tallier {
    tally: Tally,
    reader: Reader,
    seed_length: u64,
}

impl Tallier {
    pub fn new(tally: Tally, seed_length: Option<u64>) -> Self {
        Self { tally, reader: Reader::new(Streams::Include), seed_length: seed_length.unwrap_or(0) }
    }

    /// The seq of the row that must come next.
    pub fn next_seq(&self) -> u64 {
        self.tally.events
    }

    pub fn push(&mut self, row: &Row<'_>) {
        let Self { tally, reader, seed_length } = self;
        (tally.events, tally.jsonl) = (row.end(), tally.jsonl + row.line.len() as u64 + 1);
        if !UNREAD.into_iter().any(|unread| row.is(unread)) {
            reader.push(row, |entry| tally.add(&entry, *seed_length));
        }
    }

    pub fn finish(mut self) -> Tally {
        self.reader.flush(|entry| self.tally.add(&entry, self.seed_length));
        self.tally
    }
}
