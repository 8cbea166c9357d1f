//! The Chat Completions protocol.

mod calls;
mod request;
mod response;

pub(super) use request::body;
pub(super) use response::Decoder;

/// Marks this adapter's replay state.
const REPLAY_KIND: &str = "chat-completions";
