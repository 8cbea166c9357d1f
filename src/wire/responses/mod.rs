//! The Responses protocol. Nothing is stored at the provider: each request holds the whole history.

mod items;
mod request;
mod response;

pub(super) use request::body;
pub(super) use response::Decoder;

/// Marks this adapter's replay state.
pub(super) const REPLAY_KIND: &str = "responses";
