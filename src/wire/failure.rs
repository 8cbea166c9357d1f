//! Stable failure codes, and the failures that we word ourselves.

use dsh_storage::model::Failure;

pub use super::classify::classify;
pub(super) use super::classify::is_bare_error;
use crate::limits;

pub const AUTH: &str = "AUTH";
pub const QUOTA: &str = "QUOTA";
pub const RATE_LIMIT: &str = "RATE_LIMIT";
pub const CONTEXT_WINDOW_EXCEEDED: &str = "CONTEXT_WINDOW_EXCEEDED";
pub const INVALID_REQUEST: &str = "INVALID_REQUEST";
pub const SERVER: &str = "SERVER";
pub const TIMEOUT: &str = "TIMEOUT";
pub const DEADLINE_EXCEEDED: &str = "DEADLINE_EXCEEDED";
pub const TRANSPORT: &str = "TRANSPORT";
pub const STREAM_CLOSED: &str = "STREAM_CLOSED";
pub const MALFORMED_RESPONSE: &str = "MALFORMED_RESPONSE";
pub const EMPTY_RESPONSE: &str = "EMPTY_RESPONSE";
pub const CONTENT_REFUSED: &str = "CONTENT_REFUSED";
pub const RESPONSE_TOO_LARGE: &str = "RESPONSE_TOO_LARGE";
pub const MISSING_CREDENTIAL: &str = "MISSING_CREDENTIAL";
pub const INVALID_CREDENTIAL: &str = "INVALID_CREDENTIAL";
pub const NO_ADAPTER: &str = "NO_ADAPTER";
pub const STEP_LIMIT: &str = "STEP_LIMIT";
pub const USAGE_LIMIT: &str = "USAGE_LIMIT";
pub const CANCELLED: &str = "CANCELLED";
pub const PLAYBACK_MISS: &str = "PLAYBACK_MISS";
pub const STORAGE: &str = "STORAGE";
pub const UNKNOWN: &str = "UNKNOWN";

/// The most of an error body that is read.
pub(crate) const BODY_BYTES: usize = 64 << 10;

pub(super) fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::new(MALFORMED_RESPONSE, format!("the provider's stream is malformed: {cause}"))
}

pub(crate) fn closed() -> Failure {
    Failure::new(STREAM_CLOSED, "the stream ended before the answer did")
}

pub(crate) fn too_large() -> Failure {
    let limit = limits::ATTEMPT_BYTES >> 20;
    Failure::new(RESPONSE_TOO_LARGE, format!("the answer is larger than the limit of {limit} MiB"))
}

pub(super) fn only_filler() -> Failure {
    Failure::new(RESPONSE_TOO_LARGE, "the provider sent a flood of comments or blank lines")
}

pub(crate) fn empty() -> Failure {
    Failure::new(EMPTY_RESPONSE, "the model stopped without saying anything")
}

pub(super) fn only_reasoning() -> Failure {
    Failure::new(EMPTY_RESPONSE, "the model stopped after reasoning, with no answer")
}

pub(super) fn nameless_call() -> Failure {
    Failure::new(EMPTY_RESPONSE, "the model called a tool without naming it")
}

pub(super) fn refused(explanation: &str) -> Failure {
    Failure::new(
        CONTENT_REFUSED,
        if explanation.is_empty() { "the model refused to answer" } else { explanation },
    )
}

pub(crate) fn overdue(allowed: std::time::Duration) -> Failure {
    let seconds = allowed.as_secs_f64();
    let message =
        format!("the answer did not end within {seconds} s; timeouts.attempt raises that limit");
    Failure::new(DEADLINE_EXCEEDED, message)
}
