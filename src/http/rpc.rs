//! The envelope around every method's payload and value.

use std::borrow::Cow;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use dsh_storage::json;
use futures_util::future::BoxFuture;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Api, query};
use crate::lane::apart_if_large;
use crate::ops::Context;
use crate::users::Caller;
use crate::{ApiError, ErrorCode, limits};

const RPC_ID_BYTES: usize = 256;
/// An error may quote the caller's input, which can be as large as a body.
const MESSAGE_BYTES: usize = 4096;

/// A call whose payload has been read. It starts when it is first polled, and gives JSON.
pub(super) type Prepared = BoxFuture<'static, Result<Box<RawValue>, ApiError>>;
/// Reads one method's payload.
pub(super) type Prepare = fn(&str, Context) -> Prepared;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Call<'a> {
    #[serde(rename = "type")]
    _kind: Option<IgnoredAny>,
    rpc_id: Option<Value>,
    method: Option<String>,
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// A response.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Envelope<T> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpc_id: Option<Value>,
    pub result: Outcome<T>,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome<T> {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ApiError>,
}

pub(super) fn respond<T: Serialize>(
    rpc_id: Option<Value>,
    result: Result<T, ApiError>,
) -> Response {
    let status =
        result.as_ref().err().and_then(|error| StatusCode::from_u16(error.code.http_status()).ok());
    let result = match result {
        Ok(value) => Outcome { ok: true, value: Some(value), error: None },
        Err(mut error) => {
            error.message.truncate(error.message.floor_char_boundary(MESSAGE_BYTES));
            Outcome { ok: false, value: None, error: Some(error) }
        }
    };
    let body = json::to_string(&Envelope { kind: "server-response".to_owned(), rpc_id, result });
    (status.unwrap_or(StatusCode::OK), [(header::CONTENT_TYPE, "application/json")], body)
        .into_response()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        respond::<()>(None, Err(self))
    }
}

/// `prepare` is `None` if there is no such method.
pub(super) async fn call(
    api: Arc<Api>,
    caller: Caller,
    method: String,
    prepare: Option<Prepare>,
    request: Request,
) -> Result<Response, ApiError> {
    query::refuse_unknown(request.uri(), &[])?;
    let (body, memory) = api.read_body(request.into_body(), limits::BODY_BYTES).await?;
    let context = Context {
        ops: api.ops.clone(),
        caller,
        rpc_id: None,
        payload_memory: Some(Box::new(memory)),
    };
    let opened =
        apart_if_large(body.len(), move || open_envelope(context, &method, prepare, &body));
    let (rpc_id, prepared) = opened.await??;
    Ok(respond(rpc_id, async { prepared?.await }.await))
}

/// Gives the `rpcId` to echo, and the call or why it is refused.
fn open_envelope(
    context: Context,
    method: &str,
    prepare: Option<Prepare>,
    body: &[u8],
) -> Result<(Option<Value>, Result<Prepared, ApiError>), ApiError> {
    let bad = |message: String| ErrorCode::BadRequest.because(message);
    let body = checked_json(body)?;
    let call: Call<'_> = serde_json::from_str(&body).map_err(|error| {
        bad(format!(r#"the body must be JSON such as {{"payload":{{…}}}}: {error}"#))
    })?;
    let id_text =
        call.rpc_id.as_ref().map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned));
    if id_text.as_ref().is_some_and(|id| id.len() > RPC_ID_BYTES) {
        return Err(bad(format!("an rpcId may be {RPC_ID_BYTES} bytes long")));
    }
    let prepared = match (call.method, prepare) {
        (Some(named), _) if named != method => {
            Err(bad(format!("the body names the method {named:?}, but the path names {method:?}")))
        }
        (_, None) => {
            Err(ErrorCode::MethodNotFound.because(format!("there is no method {method:?}")))
        }
        (_, Some(prepare)) => {
            let rpc_id = id_text.filter(|id| !id.is_empty());
            Ok(prepare(call.payload.get(), Context { rpc_id, ..context }))
        }
    };
    Ok((call.rpc_id, prepared))
}

/// The body as text that is safe to parse.
pub(super) fn checked_json(body: &[u8]) -> Result<Cow<'_, str>, ApiError> {
    let body =
        str::from_utf8(body).map_err(|_| ErrorCode::BadRequest.because("the body is not UTF-8"))?;
    if has_more_values_than(body, limits::BODY_VALUES) {
        return Err(ErrorCode::TooLarge
            .because(format!("a request body may hold {} JSON values", limits::BODY_VALUES)));
    }
    Ok(json::well_formed(body))
}

/// Once parsed, a value takes up to fifty times the two bytes that it needs in a body. So values are
/// counted first, by the commas and opening brackets outside strings.
fn has_more_values_than(json: &str, limit: usize) -> bool {
    let (mut rest, mut values) = (json.as_bytes(), 0);
    while let [byte, after @ ..] = rest {
        rest = after;
        match byte {
            b',' | b'[' | b'{' if values == limit => return true,
            b',' | b'[' | b'{' => values += 1,
            b'"' => rest = after_string(rest),
            _ => {}
        }
    }
    false
}

/// What follows the closing quote of the string that `rest` starts inside.
fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[at] == b'"' {
            return &rest[at + 1..];
        }
        rest = rest.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_punctuation_outside_strings_counts_as_values() {
        let json = r#"{"a,[\",":["\\",{"b":"{,"}]}"#;
        assert_eq!([3, 4].map(|limit| has_more_values_than(json, limit)), [true, false]);
    }
}
