//! The chunks of the attempt in flight, packed as they arrive.

use dsh_storage::model::{Accumulator, Record, TimedChunk};
use parking_lot::Mutex;

/// The recorder adds to them, while it saves the newest and viewers who join take a copy.
#[derive(Default)]
pub(super) struct Tokens(Mutex<Packed>);

#[derive(Default)]
struct Packed {
    records: Accumulator,
    count: u64,
}

impl Tokens {
    /// Gives the index of the first one added.
    pub fn add(&self, chunks: &[TimedChunk]) -> u64 {
        let mut packed = self.0.lock();
        let first_index = packed.count;
        chunks.iter().for_each(|timed| packed.records.push(timed.time, &timed.chunk));
        packed.count += chunks.len() as u64;
        first_index
    }

    pub fn count(&self) -> u64 {
        self.0.lock().count
    }

    /// The chunks from the one at `index` on, and the index after the last.
    pub fn since(&self, index: u64) -> (Vec<Record>, u64) {
        let packed = self.0.lock();
        (packed.records.last((packed.count - index) as usize), packed.count)
    }
}
