//! What a session adds to the figures of a store. One is kept with each session, so that those
//! figures need not read every log. It is only a cache, and holds none of the conversation's text.

use serde::{Deserialize, Serialize};

use super::totals::Counter;
use super::{Entry, Reader, Stopwatch, Timing, Totals};
use crate::codec::Streams;
use crate::log::{EventType, ModelConfig, Row};

/// Raised whenever a figure is defined anew, so that stored tallies are passed over.
const VERSION: u8 = 2;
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
    pub(super) timings: Vec<Timing>,
    pub(crate) has_inherited: bool,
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

    /// Of its calls to models.
    pub fn calls(&self) -> impl Iterator<Item = &Timing> {
        self.timings.iter().filter(|timing| !timing.is_given)
    }

    fn add(&mut self, entry: &Entry, seed_length: u64, inherited: &mut Inherited) {
        self.timings.extend(self.stopwatch.time(entry, self.counter.step_started()));
        self.totals += &self.counter.added_by(entry);
        if entry.ends_inheritance(seed_length) {
            self.has_inherited = true;
            inherited.totals += &std::mem::take(&mut self.totals);
            inherited.timings.append(&mut self.timings);
        }
    }
}

/// What a tally has left out.
#[derive(Default)]
pub(crate) struct Inherited {
    pub(super) totals: Totals,
    pub(super) timings: Vec<Timing>,
}

/// Adds rows to a tally.
pub(crate) struct Tallier {
    tally: Tally,
    inherited: Inherited,
    reader: Reader,
    seed_length: u64,
}

impl Tallier {
    pub fn new(tally: Tally, seed_length: Option<u64>) -> Self {
        let (inherited, reader) = (Inherited::default(), Reader::new(Streams::Include));
        Self { tally, inherited, reader, seed_length: seed_length.unwrap_or(0) }
    }

    /// The seq of the row that must come next.
    pub fn next_seq(&self) -> u64 {
        self.tally.events
    }

    pub fn push(&mut self, row: &Row<'_>) {
        let Self { tally, inherited, reader, seed_length } = self;
        (tally.events, tally.jsonl) = (row.end(), tally.jsonl + row.line.len() as u64 + 1);
        tally.has_inherited |= row.seq < *seed_length;
        if !UNREAD.into_iter().any(|unread| row.is(unread)) {
            reader.push(row, |entry| tally.add(&entry, *seed_length, inherited));
        }
    }

    pub fn finish(mut self) -> (Tally, Inherited) {
        self.reader.flush(|entry| self.tally.add(&entry, self.seed_length, &mut self.inherited));
        (self.tally, self.inherited)
    }
}
