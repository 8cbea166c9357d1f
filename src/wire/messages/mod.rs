//! The Messages protocol.

mod request;
mod response;

pub(super) use request::body;
pub(super) use response::Decoder;

/// Marks this adapter's replay state. Upstream's has the same name and shape, so signatures keep
/// working when a session moves either way.
pub(super) const REPLAY_KIND: &str = "deepseek-messages";
