//! One session's frames as server-sent events, which a browser's `EventSource` resumes by itself.

use std::convert::Infallible;
use std::pin::pin;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, Uri, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::sleep;
use utoipa::{IntoParams, ToSchema};

use super::patience::{MISSED_HEARTBEATS, Patience};
use super::{Api, Shared, query};
use crate::dormant::dormant;
use crate::session::frames::{self, Frame, MuxFrame};
use crate::session::{Delivery, PageSlot, Subscription, follow};
use crate::threads::FedFrom;
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

/// The connection is handed copies of this size, so that a stalled one pins no page.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct EventsQuery {
    session_id: String,
    /// -1 for all events; absent for only what is new. A `Last-Event-ID` header overrules it.
    after_seq: Option<i64>,
    /// True sends chunks that were ready together as one frame.
    packed: Option<bool>,
    /// False leaves the token streams out of events.
    streams: Option<bool>,
}

/// Describes one server-sent event.
#[derive(ToSchema)]
#[allow(dead_code, reason = "events are written by hand")]
pub(super) struct SentEvent {
    /// JSON text.
    data: String,
    id: Option<String>,
}

pub(super) fn event_stream(pieces: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    // Without the second, nginx would hold the events back.
    let headers =
        [(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(pieces.map(Ok::<_, Infallible>))).into_response()
}

/// Gives the frames of `events.mux` for one session. A stored event's `id` is its seq.
#[utoipa::path(get, path = "/api/session.events", operation_id = "session.events", params(EventsQuery), responses(
    (status = 200, description = "A `MuxFrame` in each event", body = inline(SentEvent), content_type = "text/event-stream"),
))]
pub(super) async fn follow_session(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    query::refuse_unknown(&uri, &query::names::<EventsQuery>())?;
    let EventsQuery { session_id, mut after_seq, packed, streams } = query::parse(&uri)?;
    if let Some(id) = headers.get("last-event-id").filter(|id| !id.is_empty()) {
        let seq = id.to_str().ok().and_then(|id| id.parse().ok());
        after_seq =
            Some(seq.ok_or_else(|| ErrorCode::BadRequest.because("Last-Event-ID must be a seq"))?);
    }
    // An `EventSource` gives up on an error status, but would reconnect for ever after an error frame.
    caller.session(&api.ops.store, &session_id)?;
    let slot = api.socket_slot(&caller)?;
    let subscription =
        Subscription { session_id, after_seq, packed: packed == Some(true), streams };
    let (sender, pieces) = mpsc::channel(1);
    let (tasks, runtime) = (api.socket_tasks.clone(), api.ops.hub.runtimes.choose());
    let relaying = async move {
        let _slot = slot;
        relay(&api, caller, subscription, sender).await
    };
    tasks.spawn_on(relaying, &runtime);
    let (fed_from, body) = FedFrom::with_body(runtime, pieces);
    Ok((Extension(fed_from), event_stream(body)).into_response())
}

/// Ends, with nothing to report, when the subscription or the connection does.
async fn relay(
    api: &Api,
    caller: Caller,
    subscription: Subscription,
    sender: mpsc::Sender<Bytes>,
) -> Option<()> {
    let (period, page_slot) = (api.timeouts.heartbeat, PageSlot::default());
    let mut writer = EventWriter {
        sender: &sender,
        patience: Patience {
            longest: period * MISSED_HEARTBEATS,
            hub: &api.ops.hub,
            page_slot: page_slot.clone(),
        },
        unsent: Vec::new(),
        has_position: subscription.after_seq.is_some(),
    };
    let mut deliveries = pin!(follow(api.ops.hub.clone(), caller.clone(), subscription, page_slot));
    let mut lapse = pin!(dormant(caller.lapse()));
    let mut ending = pin!(dormant(async {
        tokio::select! {
            () = api.closing.cancelled() => {}
            () = sender.closed() => {}
        }
    }));
    let mut heartbeat = pin!(dormant(sleep(period)));
    loop {
        let delivery = tokio::select! {
            biased;
            error = &mut lapse => return writer.send(&Delivery::Frame(frames::error(None, &error))).await,
            delivery = deliveries.next() => delivery?,
            () = &mut heartbeat => {
                heartbeat.set(dormant(sleep(period)));
                Delivery::Frame(MuxFrame::Heartbeat.encode())
            }
            () = &mut ending => return None,
        };
        writer.send(&delivery).await?;
    }
}

struct EventWriter<'a> {
    sender: &'a mpsc::Sender<Bytes>,
    patience: Patience<'a>,
    unsent: Vec<u8>,
    /// The client would know where to resume.
    has_position: bool,
}

impl EventWriter<'_> {
    async fn send(&mut self, delivery: &Delivery) -> Option<()> {
        for frame in delivery.frames() {
            if !matches!(delivery, Delivery::Chunks { .. })
                && let Some(seq) = self.id_of(frame)
            {
                self.unsent.extend(format!("id: {seq}\n").bytes());
            }
            self.unsent.reserve(frame.len().min(PIECE_BYTES) + "data: \n\n".len());
            self.unsent.extend(b"data: ");
            for piece in frame.as_bytes().chunks(PIECE_BYTES) {
                // An imported event may have a carriage return as white space, which would end the line.
                self.unsent
                    .extend(piece.iter().map(|&byte| if byte == b'\r' { b' ' } else { byte }));
                if self.unsent.len() >= PIECE_BYTES {
                    self.flush().await?;
                }
            }
            self.unsent.extend(b"\n\n");
        }
        self.flush().await
    }

    fn id_of(&mut self, frame: &Frame) -> Option<i64> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Place<'a> {
            #[serde(borrow)]
            event: Option<&'a serde_json::value::RawValue>,
            last_seq: Option<i64>,
        }
        let Place { event, last_seq } = serde_json::from_str(frame).ok()?;
        let seq = match event {
            Some(event) => dsh_storage::log::Row::parse(event.get()).ok()?.seq.cast_signed(),
            None => last_seq.filter(|_| !self.has_position)?,
        };
        self.has_position = true;
        Some(seq)
    }

    async fn flush(&mut self) -> Option<()> {
        let piece = std::mem::take(&mut self.unsent).into();
        self.patience.wait_for(pin!(self.sender.send(piece))).await
    }
}
