//! The envelope around every method's payload and value.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use dsh_storage::json;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::SemaphorePermit;

use super::methods::{self, Context};
use super::{Api, Shared};
use crate::{ApiError, ErrorCode, limits};

const BODY_WITHIN: Duration = Duration::from_secs(120);
const RPC_ID_BYTES: usize = 256;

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
        Err(error) => Outcome { ok: false, value: None, error: Some(error) },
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

impl Api {
    /// Reads a body, having refused at once if it cannot fit. The permit stands for its memory.
    pub(super) async fn read_body(
        &self,
        body: Body,
        limit: usize,
    ) -> Result<(bytes::Bytes, SemaphorePermit<'_>), ApiError> {
        let too_large =
            || ErrorCode::TooLarge.because(format!("a request body may be {} MiB", limit >> 20));
        let len = body.size_hint().exact().unwrap_or(limit as u64);
        let len =
            u32::try_from(len).ok().filter(|len| *len as usize <= limit).ok_or_else(too_large)?;
        let reading = async {
            // Small bodies are not counted, so that uploads cannot hold up a cancel.
            let permit = self.body_bytes.acquire_many(len.saturating_sub(64 << 10)).await;
            let permit = permit.map_err(|error| ErrorCode::Internal.because(error))?;
            Ok((axum::body::to_bytes(body, limit).await.map_err(|_| too_large())?, permit))
        };
        let late =
            |_| Err(ErrorCode::LimitReached.because("the request body did not arrive in time"));
        tokio::time::timeout(BODY_WITHIN, reading).await.unwrap_or_else(late)
    }
}

pub(super) async fn call(State(api): Shared, Path(method): Path<String>, body: Body) -> Response {
    let mut rpc_id = None;
    let answer = async {
        let bad = |message: String| ErrorCode::BadRequest.because(message);
        let (body, _memory) = api.read_body(body, limits::BODY_BYTES).await?;
        let body = json::well_formed(
            str::from_utf8(&body).map_err(|_| bad("the body is not UTF-8".to_owned()))?,
        );
        let call: Call<'_> = serde_json::from_str(&body).map_err(|error| {
            bad(format!(r#"the body must be JSON such as {{"payload":{{…}}}}: {error}"#))
        })?;
        rpc_id = call.rpc_id;
        let id_text =
            rpc_id.as_ref().map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned));
        if id_text.as_ref().is_some_and(|id| id.len() > RPC_ID_BYTES) {
            return Err(bad(format!("an rpcId may be {RPC_ID_BYTES} bytes long")));
        }
        if let Some(named) = call.method.filter(|named| *named != method) {
            return Err(bad(format!(
                "the body names the method {named:?}, but the path names {method:?}"
            )));
        }
        let context =
            Context { service: api.service.clone(), rpc_id: id_text.filter(|id| !id.is_empty()) };
        methods::dispatch(&method, call.payload.get(), context).await
    };
    let result = answer.await;
    respond(rpc_id, result)
}
