//! A saved copy of a session's state, so that waking it need not read what summaries have replaced.
//! It is only a cache: one that cannot be used is passed over.

use super::state::fingerprint;
use super::{Inbox, Journal, State, estimate};
use crate::json;
use crate::model::{Block, Message};

/// Reading less than this again costs less than storing a checkpoint.
const LEAST_REPLACED_TOKENS: u64 = 4096;

/// Differs between builds that would fold or hash a log differently.
fn build_mark() -> u64 {
    fingerprint(Inbox::NextTurn, &Message::user(vec![Block::text(env!("CARGO_PKG_VERSION"))]))
}

impl State {
    pub(crate) fn to_checkpoint(&self) -> std::io::Result<Vec<u8>> {
        zstd::bulk::compress(json::to_string(&(build_mark(), self)).as_bytes(), 3)
    }

    pub(crate) fn from_checkpoint(bytes: &[u8]) -> Option<Self> {
        let (mark, state): (u64, Self) =
            serde_json::from_slice(&zstd::decode_all(bytes).ok()?).ok()?;
        (mark == build_mark()).then_some(state)
    }
}

impl Journal {
    /// Has the next commit save the state, if most of what waking would read is no longer seen.
    /// The journal must hold the whole surface, and nothing more may be written before that commit.
    pub fn checkpoint_if_due(&mut self) {
        let replaced = self.state().replaced_tokens;
        if replaced >= LEAST_REPLACED_TOKENS
            && replaced >= estimate::of_surface(self.state().surface())
        {
            self.state.replaced_tokens = 0;
            self.unsaved().checkpoint = Some(Box::new(self.state.clone()));
        }
    }
}
