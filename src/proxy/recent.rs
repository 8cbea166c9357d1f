//! The sessions that have just had a request. With these, the next one reads nothing of the log, and
//! writes only what is new. Any other session is read, and gets its request written whole.

use std::collections::VecDeque;

use dsh_storage::view::{Journal, estimate};
use parking_lot::Mutex;

use crate::exchange::PieceIds;

const MOST_SESSIONS: usize = 1024;
const MOST_TOKENS: u64 = 8 << 20;

pub(super) struct Remembered {
    pub journal: Journal,
    /// Of its last request.
    pub pieces: PieceIds,
}

/// Oldest first, each with its id and its size.
#[derive(Default)]
pub(super) struct Recent(Mutex<VecDeque<(String, u64, Remembered)>>);

impl Recent {
    pub fn put(&self, session_id: String, remembered: Remembered) {
        let tokens = estimate::of_surface(remembered.journal.state().surface());
        let mut all = self.0.lock();
        all.push_back((session_id, tokens, remembered));
        while all.len() > MOST_SESSIONS
            || all.iter().map(|(_, tokens, _)| tokens).sum::<u64>() > MOST_TOKENS
        {
            all.pop_front();
        }
    }

    pub fn take(&self, session_id: &str) -> Option<Remembered> {
        let mut all = self.0.lock();
        let at = all.iter().rposition(|(id, ..)| id == session_id)?;
        all.remove(at).map(|(.., remembered)| remembered)
    }
}
