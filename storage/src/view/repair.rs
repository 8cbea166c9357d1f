//! What a session's next holder writes when the last one stopped in mid-turn.

use super::Journal;
use crate::model::{Accumulator, Record};

/// Ends the open turn as interrupted. `saved` is what its attempt had saved, oldest first.
pub(crate) fn close_abandoned_turn(journal: &mut Journal, saved: &[Record]) {
    // A run of deltas that spanned several saves becomes one record again.
    let mut rescued = Accumulator::default();
    for record in saved {
        rescued.push_record(record);
    }
    journal.repair(rescued.records());
    // The saved tokens go even if no step was open to take them.
    journal.unsaved().settles_attempt = true;
}
