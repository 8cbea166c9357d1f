//! A recording as an HTTP response.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header, request};
use axum::response::{IntoResponse, Response};
use dsh_storage::model::{FinishReason, Record};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Original, Recording, Recordings};
use crate::exchange::{Asked, Timed, as_stream, as_whole, events_of, folded};
use crate::wire::Protocol;

/// Clients drop what they have not yet read when a connection breaks.
const BEFORE_A_CUT: Duration = Duration::from_millis(200);

/// An error in a shape that the clients of all three protocols show.
pub fn refusal(status: u16, kind: &str, message: &str) -> Response {
    let body = json!({"type": "error", "error": {"type": kind, "code": kind, "message": message}});
    (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), axum::Json(body))
        .into_response()
}

impl Recordings {
    /// The error explains a miss.
    pub fn respond(
        &self,
        head: &request::Parts,
        body: &[u8],
        is_strict: bool,
        speed: f64,
    ) -> Result<Response, String> {
        let Some(protocol) = Protocol::at(head.uri.path()).filter(|_| head.method == Method::POST)
        else {
            let why = format!(
                "only requests that generate are recorded, and not {}",
                head.uri.path().rsplit('/').next().unwrap_or_default()
            );
            // Agents do without these.
            let is_optional = head.method != Method::POST || why.ends_with("count_tokens");
            return if is_optional { Ok(refusal(404, "not_found_error", &why)) } else { Err(why) };
        };
        let asked = Asked::read(body);
        Ok(self.answer(&asked, is_strict)?.reply(protocol, asked.is_streamed, speed))
    }

    /// Each known client gives up at once on one of these two statuses.
    pub fn miss(request: &HeaderMap, explanation: &str) -> Response {
        let status = if request.contains_key("x-stainless-retry-count") { 409 } else { 400 };
        ([("x-should-retry", "false")], refusal(status, "playback_miss", explanation))
            .into_response()
    }
}

impl Recording {
    /// An error is the same whether or not a stream was asked for.
    fn original_for(&self, protocol: Protocol, is_streamed: bool) -> Option<&Original> {
        let fits = |it: &&Original| it.is_streamed == is_streamed || it.response.status >= 300;
        self.original.as_ref().filter(|it| it.protocol == protocol).filter(fits)
    }

    /// At a `speed` of 0 there is no waiting.
    fn reply(&self, protocol: Protocol, is_streamed: bool, speed: f64) -> Response {
        let stream = &self.attempt.stream;
        if let Some(Original { response, messages, .. }) = self.original_for(protocol, is_streamed)
            && let Some(events) = events_of(response, &self.attempt, messages)
        {
            let header = |(name, value): (&String, &String)| {
                Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
            };
            let headers: HeaderMap = response.headers.iter().filter_map(header).collect();
            let status = StatusCode::from_u16(response.status).unwrap_or(StatusCode::BAD_GATEWAY);
            return (status, headers, self.paced(events, response.cut, speed)).into_response();
        }
        let made = || Some(as_whole(protocol, &self.attempt, self.attempt.message.as_ref()?));
        let Some(whole) = self.recorded_whole(protocol).or_else(made) else {
            let failure = self.attempt.finish().and_then(FinishReason::failure);
            let cause = failure.map_or("it was cut", |failure| &failure.message);
            return refusal(502, "api_error", &format!("the recorded attempt failed: {cause}"));
        };
        if !is_streamed {
            let time = stream.last().and_then(Record::last_time);
            let body =
                self.paced(vec![Timed { time, bytes: whole.to_string().into() }], false, speed);
            return ([(header::CONTENT_TYPE, "application/json")], body).into_response();
        }
        let body = self.paced(as_stream(protocol, &whole, stream), false, speed);
        ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
    }

    /// Unlike one that is made from the answer, it has the ids and signatures that later requests quote.
    fn recorded_whole(&self, protocol: Protocol) -> Option<Value> {
        let original = self.original.as_ref().filter(|it| it.protocol == protocol)?;
        let events = events_of(&original.response, &self.attempt, &original.messages)?;
        if original.is_streamed {
            return folded(
                protocol,
                original.has_several_answers,
                &events,
                self.attempt.message.as_deref(),
            );
        }
        serde_json::from_slice(&Vec::from_iter(events.into_iter().flat_map(|it| it.bytes))).ok()
    }

    fn paced(&self, events: Vec<Timed>, is_cut: bool, speed: f64) -> Body {
        let (started, asked_at) = (Instant::now(), self.asked_at);
        let events = stream::iter(events).then(move |Timed { time, bytes }| async move {
            let seconds =
                time.map_or(0.0, |time| time.saturating_sub(asked_at) as f64 / 1000.0) / speed;
            if let Ok(due) = Duration::try_from_secs_f64(seconds) {
                tokio::time::sleep(due.saturating_sub(started.elapsed())).await;
            }
            Ok(bytes)
        });
        let cut = stream::iter(is_cut.then_some(())).then(async |()| {
            tokio::time::sleep(BEFORE_A_CUT).await;
            Err(std::io::Error::other("the recorded response broke off here"))
        });
        Body::from_stream(events.chain(cut))
    }
}
