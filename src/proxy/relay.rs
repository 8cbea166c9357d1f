//! Sends a request on, and gives its response to the client and to the decoder. The client waits for
//! neither the decoder nor the disk.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use dsh_storage::model::Failure;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::pump::{Relay, client_left, pump, stopped};
use super::secrets::Secrets;
use crate::exchange::as_stream;
use crate::lane::apart;
use crate::limits;
use crate::playback::refusal;
use crate::provider::middleware::failed;
use crate::provider::{Provider, transport};
use crate::threads::FedFrom;
use crate::wire::{ChunkStream, Protocol, decode, decode_first_answer, failure};

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// How far a client may fall behind before it slows the provider down.
const UNREAD_PIECES: usize = 4096;

pub(super) struct Outgoing {
    pub provider: Arc<Provider>,
    pub request: reqwest::Request,
    /// Set if the request has the service's key, and not the client's.
    pub hidden: Option<Secrets>,
}

pub(super) struct Call {
    pub outgoing: Outgoing,
    pub protocol: Protocol,
    pub to_client: oneshot::Sender<Response>,
}

/// What a request says of its answer.
#[derive(Clone)]
pub(super) struct Expected {
    pub model: String,
    pub is_streamed: bool,
    pub has_several_answers: bool,
}

/// The headers that are meant for the far end, without those that `goes`.
pub(super) fn end_to_end(headers: &HeaderMap, goes: impl Fn(&str) -> bool) -> HeaderMap {
    let kept = headers
        .iter()
        .filter(|(name, _)| !HOP_BY_HOP.contains(&name.as_str()) && !goes(name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

async fn forward(
    Outgoing { provider, request, hidden }: Outgoing,
) -> Result<reqwest::Response, Failure> {
    let missing = || Failure::new(failure::NO_ADAPTER, "this provider has no URL");
    let response = provider.endpoint.as_ref().ok_or_else(missing)?.forward(request).await?;
    Ok(match hidden.filter(|_| !response.status().is_success()) {
        Some(secrets) => secrets.mask_refusal(response).await,
        None => response,
    })
}

fn unreachable(failure: &Failure) -> Response {
    refusal(502, "api_error", &failure.message)
}

fn passed_on(body: impl Stream<Item = Result<Bytes, Failure>> + Send + 'static) -> Body {
    Body::from_stream(body.or_else(async |failure| {
        // The server sends what it has only once the body has made it wait.
        tokio::task::yield_now().await;
        Err(failure.message)
    }))
}

pub(super) async fn unrecorded(outgoing: Outgoing) -> Response {
    match forward(outgoing).await {
        Ok(it) => (
            it.status(),
            end_to_end(it.headers(), |_| false),
            passed_on(it.bytes_stream().map_err(transport)),
        )
            .into_response(),
        Err(failure) => unreachable(&failure),
    }
}

impl Relay {
    /// Sends the request, and gives the chunks of its answer.
    pub async fn open(
        self: Arc<Self>,
        call: Call,
        Expected { model, is_streamed, has_several_answers }: Expected,
        allowed: Duration,
    ) -> ChunkStream {
        let Call { outgoing, protocol, mut to_client } = call;
        let provider = outgoing.provider.clone();
        let ended = self.ended.clone().drop_guard();
        let answered = tokio::select! {
            answered = forward(outgoing) => answered,
            () = to_client.closed() => Err(client_left()),
            () = self.stop.cancelled() => Err(stopped()),
        };
        let (response, endpoint) = match (answered, &provider.endpoint) {
            (Ok(response), Some(endpoint)) => (response, endpoint),
            (answered, _) => {
                let failure = answered.err().unwrap_or_else(stopped);
                (self.on_ending)();
                to_client.send(unreachable(&failure)).ok();
                return failed(failure);
            }
        };
        let (status, headers) = (response.status(), end_to_end(response.headers(), |_| false));
        let media_type =
            headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let is_stream = status.is_success()
            && (media_type.contains("event-stream")
                || (is_streamed && !media_type.contains("json")));
        if !is_stream {
            (self.on_ending)();
        }
        let (annotate, note_request_id) =
            (endpoint.annotator(&headers), endpoint.request_id_noter(&headers));
        self.kept.lock().head = Some((status.as_u16(), headers.clone()));
        let ((client, unread), (decoder, mut undecoded)) =
            (mpsc::channel(UNREAD_PIECES), mpsc::unbounded_channel());
        let (fed_from, body) = FedFrom::with_body(Handle::current(), unread);
        to_client
            .send((status, headers, Extension(fed_from), passed_on(body)).into_response())
            .ok();
        tokio::spawn(async move {
            pump(&self, response, client, decoder).await;
            drop(ended);
        });
        let copy = stream::poll_fn(move |context| undecoded.poll_recv(context));
        if is_stream {
            let chunks = if has_several_answers && protocol == Protocol::Chat {
                decode_first_answer(&model, copy, allowed, annotate)
            } else {
                decode(protocol, &model, copy, allowed, annotate)
            };
            return chunks.map(note_request_id).boxed();
        }
        let mut failure = match whole(copy).await {
            Ok(body) if status.is_success() => {
                let events = apart(move || {
                    as_stream(protocol, &dsh_storage::json::parse(&body).unwrap_or_default(), &[])
                });
                let events = events
                    .await
                    .unwrap_or_default()
                    .into_iter()
                    .map(|event| Ok(event.bytes.into()));
                return decode(protocol, &model, stream::iter(events), allowed, annotate)
                    .map(note_request_id)
                    .boxed();
            }
            Ok(body) => failure::classify(
                Some(status.as_u16()),
                &body[..body.floor_char_boundary(failure::BODY_BYTES)],
            ),
            Err(failure) => failure,
        };
        annotate(&mut failure);
        failed(failure)
    }
}

async fn whole(
    mut pieces: impl Stream<Item = Result<Bytes, Failure>> + Unpin,
) -> Result<String, Failure> {
    let mut body = Vec::new();
    while let Some(piece) = pieces.next().await {
        body.extend_from_slice(&piece?);
        if body.len() > limits::KEPT_RESPONSE_BYTES {
            return Err(failure::too_large());
        }
    }
    Ok(String::from_utf8_lossy(&body).into_owned())
}
