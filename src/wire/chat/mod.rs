//! The Chat Completions protocol.

mod arguments;
mod calls;
mod details;
mod request;
mod response;

pub use details::Details;
pub(super) use request::body;
pub(super) use response::Decoder;
pub use response::overrules;

/// Marks this adapter's replay state.
pub(super) const REPLAY_KIND: &str = "chat-completions";
