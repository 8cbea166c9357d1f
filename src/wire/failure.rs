//! Stable failure codes, and the sorting of providers' errors into them.

use dsh_storage::json;
use dsh_storage::model::Failure;
use serde_json::Value;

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
pub const STORAGE: &str = "STORAGE";
pub const UNKNOWN: &str = "UNKNOWN";

/// The most of an error body that is read.
pub(crate) const BODY_BYTES: usize = 64 << 10;

const QUOTA_WORDING: [&str; 9] = [
    "insufficient_quota",
    "insufficient quota",
    "insufficient balance",
    "insufficient_balance",
    "insufficient credit",
    "exceeded your current quota",
    "credit balance",
    "out of credit",
    "billing_error",
];
const CONTEXT_WORDING: [&str; 7] = [
    "maximum context length",
    "context_length_exceeded",
    "max context length",
    "exceed_context_size_error",
    "prompt is too long",
    "exceeds the available context size",
    "exceeds the context window",
];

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

pub(super) fn empty() -> Failure {
    Failure::new(EMPTY_RESPONSE, "the model stopped without saying anything")
}

pub(super) fn refused(explanation: &str) -> Failure {
    Failure::new(
        CONTENT_REFUSED,
        if explanation.is_empty() { "the model refused to answer" } else { explanation },
    )
}

/// Sorts an error body. `status` is `None` for one that came inside a stream.
pub fn classify(status: Option<u16>, body: &str) -> Failure {
    let parsed: Value = json::parse(body).unwrap_or_default();
    let error = parsed.get("error").filter(|error| !error.is_null()).unwrap_or(&parsed);
    let number = |key: &str| error[key].as_u64().and_then(|code| u16::try_from(code).ok());
    let in_body = number("code")
        .into_iter()
        .chain(number("status_code"))
        .find(|code| (400..600).contains(code));
    let status = status.or(in_body).filter(|status| (100..600).contains(status));
    let message = [error, &error["message"], &parsed["detail"]]
        .into_iter()
        .find_map(Value::as_str)
        .unwrap_or(body)
        .trim();
    let said = format!("{message} {} {}", error["type"], error["code"]).to_lowercase();
    let says = |wordings: &[&str]| wordings.iter().any(|wording| said.contains(wording));
    let is = |statuses: &[u16], types: &[&str]| {
        status.is_some_and(|status| statuses.contains(&status))
            || types.iter().any(|kind| error["type"] == *kind)
    };
    let code = match status {
        _ if is(&[401, 403], &["authentication_error", "permission_error"]) => AUTH,
        _ if is(&[402], &[]) || says(&QUOTA_WORDING) => QUOTA,
        _ if is(&[429], &["rate_limit_error"]) => RATE_LIMIT,
        _ if says(&CONTEXT_WORDING) => CONTEXT_WINDOW_EXCEEDED,
        _ if is(&[400, 413, 422], &["invalid_request_error"]) => INVALID_REQUEST,
        _ if is(&[408], &["timeout_error"]) => TIMEOUT,
        _ if is(&[], &["api_error", "overloaded_error"]) => SERVER,
        Some(status @ ..500) => &format!("HTTP_{status}"),
        _ => SERVER,
    };
    let message = match (message, status) {
        ("", Some(status)) => format!("the provider answered with status {status}"),
        ("", None) => "the provider reported an error".to_owned(),
        _ => message.to_owned(),
    };
    Failure { status, ..Failure::new(code, message) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_rule_gives_the_code() {
        for (status, body, code) in [
            (Some(401), "", AUTH),
            (Some(402), "", QUOTA),
            (Some(429), r#"{"error":{"message":"x","code":"insufficient_quota"}}"#, QUOTA),
            (Some(429), r#"{"error":"slow down"}"#, RATE_LIMIT),
            (
                Some(400),
                r#"{"error":{"type":"invalid_request_error","message":"prompt is too long"}}"#,
                CONTEXT_WINDOW_EXCEEDED,
            ),
            (Some(422), "<html>", INVALID_REQUEST),
            (Some(408), "", TIMEOUT),
            (Some(529), "", SERVER),
            (Some(404), "", "HTTP_404"),
            (None, r#"{"error":{"type":"overloaded_error"}}"#, SERVER),
            (None, r#"{"error":{"code":400,"message":"no"}}"#, INVALID_REQUEST),
            (None, r#"{"error":{"status_code":429,"code":null}}"#, RATE_LIMIT),
        ] {
            let failure = classify(status, body);
            assert_eq!(failure.code, code, "{body}");
            assert!(!failure.message.is_empty());
        }
    }
}
