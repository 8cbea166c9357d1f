//! Moves a response from the provider to the client, and hands a copy to the decoder. It waits for
//! neither the decoder nor the disk.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use dsh_storage::model::Failure;
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use regex::bytes::Regex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::secrets::Secrets;
use crate::burst::read_burst;
use crate::dormant::dormant;
use crate::exchange::as_stream;
use crate::lane::apart;
use crate::limits;
use crate::playback::refusal;
use crate::provider::middleware::failed;
use crate::provider::{Provider, transport};
use crate::threads::FedFrom;
use crate::wire::{ChunkStream, Protocol, decode, failure};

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
/// One of these is in a stream's last event. In any other it costs only a short wait.
static LAST_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\[DONE\]|message_stop|response\.(?:completed|incomplete|failed)|event: error")
        .expect("it is a valid pattern")
});
/// How far a client may fall behind before it slows the provider down.
const UNREAD_PIECES: usize = 4096;
/// The server writes no more than this at once.
const BURST_PIECES: usize = 16;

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

/// What has come of a response.
#[derive(Default)]
pub(super) struct Kept {
    /// `None` until the provider has answered.
    pub head: Option<(u16, HeaderMap)>,
    pub body: Vec<u8>,
    pub is_cut: bool,
}

pub(super) struct Relay {
    pub kept: Mutex<Kept>,
    pub stop: CancellationToken,
    pub ended: CancellationToken,
    /// Called once the client may have all that it needs for its next request.
    pub on_ending: Box<dyn Fn() + Send + Sync>,
}

/// The exchanges that are over for their clients, but not yet on disk, each with its owner. A client's
/// next request must wait for those, or it would not find what it continues.
#[derive(Default)]
pub struct Endings(Mutex<Vec<(u128, CancellationToken)>>);

impl Endings {
    pub fn add(&self, owner: u128, stored: &CancellationToken) {
        let mut all = self.0.lock();
        all.retain(|(_, stored)| !stored.is_cancelled());
        all.push((owner, stored.clone()));
    }

    pub async fn wait(&self, owner: u128) {
        const PATIENCE: Duration = Duration::from_secs(2);
        let own: Vec<_> =
            self.0.lock().iter().filter(|it| it.0 == owner).map(|it| it.1.clone()).collect();
        if tokio::time::timeout(PATIENCE, join_all(own.iter().map(CancellationToken::cancelled)))
            .await
            .is_err()
        {
            // Those that were not ending after all are not waited for twice.
            own.iter().for_each(CancellationToken::cancel);
        }
    }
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

fn client_left() -> Failure {
    Failure::new(failure::CANCELLED, "the client left before the answer had ended")
}

fn stopped() -> Failure {
    Failure::new(failure::CANCELLED, "the request was stopped in dsh")
}

impl Relay {
    /// Sends the request, and gives the chunks of its answer.
    pub async fn open(
        self: Arc<Self>,
        call: Call,
        model: String,
        is_streamed: bool,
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
            self.pump(response, client, decoder).await;
            drop(ended);
        });
        let copy = stream::poll_fn(move |context| undecoded.poll_recv(context));
        if is_stream {
            return decode(protocol, &model, copy, allowed, annotate).map(note_request_id).boxed();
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

    async fn pump(
        &self,
        response: reqwest::Response,
        client: mpsc::Sender<Result<Bytes, Failure>>,
        decoder: mpsc::UnboundedSender<Result<Bytes, Failure>>,
    ) {
        let (mut is_ending, mut to_come) = (false, response.content_length());
        let moving = async {
            let (mut pieces, mut burst, mut outcome) = (response.bytes_stream(), Vec::new(), None);
            loop {
                let take = |next: Option<reqwest::Result<Bytes>>| {
                    let Some(Ok(piece)) = next else {
                        outcome = Some(next.transpose().map(drop).map_err(transport));
                        return Break(());
                    };
                    let has_last_words = self.keep(&piece, |end| LAST_WORDS.is_match(end));
                    if has_last_words && !std::mem::replace(&mut is_ending, true) {
                        (self.on_ending)();
                    }
                    to_come = to_come.map(|bytes| bytes.saturating_sub(piece.len() as u64));
                    outcome = (to_come == Some(0)).then_some(Ok(()));
                    decoder.send(Ok(piece.clone())).ok();
                    burst.push(piece);
                    if outcome.is_some() || burst.len() == BURST_PIECES {
                        Break(())
                    } else {
                        Continue(())
                    }
                };
                read_burst(&mut pieces, take).await;
                for piece in burst.drain(..) {
                    if client.send(Ok(piece)).await.is_err() {
                        return outcome.unwrap_or_else(|| Err(client_left()));
                    }
                }
                if let Some(outcome) = outcome {
                    return outcome;
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            () = dormant(self.stop.cancelled()) => Err(stopped()),
            outcome = moving => outcome,
            () = dormant(client.closed()) => Err(client_left()),
        };
        (self.on_ending)();
        if let Err(failure) = outcome {
            // A client may hang up as soon as it has the last event.
            self.kept.lock().is_cut |= !(is_ending && client.is_closed());
            decoder.send(Err(failure.clone())).ok();
            // A client that has stopped reading must not hold up the session.
            tokio::spawn(async move { client.send(Err(failure)).await });
        }
    }

    /// Also looks at the piece, together with the few bytes before it.
    fn keep(&self, piece: &[u8], look: impl Fn(&[u8]) -> bool) -> bool {
        const OVERLAP: usize = 20;
        let mut kept = self.kept.lock();
        let start = kept.body.len();
        if start + piece.len() > limits::KEPT_RESPONSE_BYTES || kept.is_cut {
            kept.is_cut = true;
            return look(piece);
        }
        kept.body.extend_from_slice(piece);
        look(&kept.body[start.saturating_sub(OVERLAP)..])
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
