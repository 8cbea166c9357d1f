//! The routes that the AI SDK's `useChat` calls.

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::events::{SentEvent, event_stream};
use super::{Api, Shared, rpc};
use crate::lane::{apart, apart_if_large};
use crate::ops::Context;
use crate::ops::ai_sdk::{ChatPost, ChatStream};
use crate::users::Caller;
use crate::{ApiError, ErrorCode, limits};

/// `slot` is held for as long as the stream lasts.
fn respond(api: &Api, chunks: ChatStream, slot: impl Send + 'static) -> Response {
    let period = api.timeouts.heartbeat;
    let pieces = stream::unfold((chunks, slot), move |(mut chunks, slot)| async move {
        // A comment keeps proxies from closing a stream that waits for a slow tool.
        let piece = tokio::time::timeout(period, chunks.next())
            .await
            .unwrap_or_else(|_| Some(":\n\n".to_owned()));
        Some((Bytes::from(piece?), (chunks, slot)))
    });
    let mut response = event_stream(pieces);
    response.headers_mut().insert("x-vercel-ai-ui-message-stream", HeaderValue::from_static("v1"));
    response
}

/// Sends, edits or regenerates, or answers tool calls, and streams the answer.
#[utoipa::path(post, path = "/api/ai-sdk/chat", operation_id = "ai-sdk.chat", request_body = ChatPost, responses(
    (status = 200, description = "A UI message stream", body = inline(SentEvent), content_type = "text/event-stream"),
))]
pub(super) async fn chat(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let slot = api.socket_slot(&caller)?;
    let (body, _memory) = api.read_body(body, limits::BODY_BYTES).await?;
    let bytes = body.len();
    let parse = move || {
        let post = serde_json::from_str::<ChatPost>(&rpc::checked_json(&body)?);
        post.map_err(|error| ErrorCode::BadRequest.because(error))
    };
    let post = apart_if_large(bytes, parse).await??;
    // It runs to its end, so that a client who hangs up cannot leave it half done.
    let chunks = tokio::spawn(Context::new(api.ops.clone(), caller).post_chat(post)).await??;
    Ok(respond(&api, chunks, slot))
}

/// Streams the answer that is under way, from its start.
#[utoipa::path(get, path = "/api/ai-sdk/chat/{id}/stream", operation_id = "ai-sdk.resume", params(("id" = String, Path)), responses(
    (status = 200, description = "A UI message stream", body = inline(SentEvent), content_type = "text/event-stream"),
    (status = 204, description = "There is none"),
))]
pub(super) async fn resume(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    let slot = api.socket_slot(&caller)?;
    Ok(match Context::new(api.ops.clone(), caller).resume_chat(id).await? {
        Some(chunks) => respond(&api, chunks, slot),
        None => StatusCode::NO_CONTENT.into_response(),
    })
}

/// Gives the chat's messages, for `useChat` to start from.
#[utoipa::path(get, path = "/api/ai-sdk/chat/{id}/messages", operation_id = "ai-sdk.messages", params(("id" = String, Path)), responses(
    (status = 200, description = "A list of `UIMessage`s", body = Vec<HashMap<String, Value>>),
))]
pub(super) async fn messages(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    // A page shows a file by its URL alone, so that needs the host and the user's token.
    let token =
        text(header::AUTHORIZATION).split(' ').next_back().filter(|_| caller.token().is_some());
    let (host, token) =
        (text(header::HOST).to_owned(), token.map(|it| format!("&token={it}")).unwrap_or_default());
    let mut messages = Context::new(api.ops.clone(), caller).chat_messages(id).await?;
    let reply = move || {
        let parts =
            messages.iter_mut().filter_map(|message| message["parts"].as_array_mut()).flatten();
        for url in parts.filter_map(|part| part.get_mut("url")) {
            *url = format!("//{host}{}{token}", url.as_str().unwrap_or_default()).into();
        }
        Json::<Vec<Value>>(messages).into_response()
    };
    apart(reply).await
}
