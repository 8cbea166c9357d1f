//! A conversation as people see it: all that was said, summarised or not, less what a retry took back.

use super::Entry;

#[derive(Default)]
pub struct Transcript {
    pub entries: Vec<Entry>,
    /// Those that retries took back, in the order in which they went.
    pub taken_back: Vec<Entry>,
}

impl Transcript {
    pub fn push(&mut self, entry: Entry) {
        if let Some(start) = entry.rewinds_to() {
            let kept = self.entries.partition_point(|earlier| earlier.seq < start);
            self.taken_back.extend(self.entries.drain(kept..));
        }
        self.entries.push(entry);
    }
}
