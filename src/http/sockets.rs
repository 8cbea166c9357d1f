//! The two WebSockets. A socket's task pulls frames only as fast as its client takes them, so a
//! slow one costs a bounded amount of memory and delays nobody.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use futures_util::future::poll_immediate;
use futures_util::stream::{AbortHandle, BoxStream, abortable};
use futures_util::{FutureExt, StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::time::sleep;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::outbox::{Outbox, Socket};
use super::patience::{MISSED_HEARTBEATS, Patience};
use super::{Api, Shared};
use crate::dormant::Merged;
use crate::session::frames::{self, ClientMessage, Frame, ListFrame, MuxFrame};
use crate::session::{Delivery, PageSlot, Subscription, follow};
use crate::users::Caller;
use crate::{ApiError, ErrorCode, limits};

/// The default, 128 KiB, is allocated and zeroed for every socket, and clients send little.
const READ_BUFFER_BYTES: usize = 1 << 10;
const WRITE_BUFFER_BYTES: usize = 32 << 10;

/// What a socket's task can be woken by.
enum Input {
    Frames(Delivery),
    Received(Option<Result<Message, tungstenite::Error>>),
    Heartbeat,
    Closing,
    /// The token has expired, or has been revoked.
    Lapsed(ApiError),
}

type Source = BoxStream<'static, Input>;

/// A WebSocket of sessions' events and tokens. It takes `ClientMessage`s and gives `MuxFrame`s.
#[utoipa::path(get, path = "/api/events.mux", operation_id = "events.mux", responses(
    (status = 101, description = "The socket"),
))]
pub(super) async fn mux(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    accept(api, caller, request, None)
}

/// A WebSocket of changes to the list of sessions. It gives `ListFrame`s.
#[utoipa::path(get, path = "/api/events.host", operation_id = "events.host", responses(
    (status = 101, description = "The socket"),
))]
pub(super) async fn host(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let (present, later) = api.ops.hub.list_news();
    let later = stream::unfold(later, async |mut later| Some((later.recv().await.ok(), later)));
    let viewer = caller.clone();
    let frames = stream::iter(present).map(Some).chain(later).filter_map(move |news| {
        // A client that has missed some must list the sessions again.
        let frame =
            news.map_or_else(|| Some(ListFrame::Reset.encode()), |it| it.for_caller(&viewer));
        std::future::ready(frame.map(|frame| Input::Frames(Delivery::Frame(frame))))
    });
    accept(api, caller, request, Some(frames.boxed()))
}

fn accept(
    api: Arc<Api>,
    caller: Caller,
    mut request: Request,
    list_news: Option<Source>,
) -> Result<Response, ApiError> {
    let response = create_response_with_body(&request, Body::empty)
        .map_err(|_| ErrorCode::BadRequest.because("this path is a WebSocket"))?;
    let slot = api.socket_slot(&caller)?;
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(WRITE_BUFFER_BYTES)
        .max_frame_size(Some(limits::CLIENT_FRAME_BYTES))
        .max_message_size(Some(limits::CLIENT_FRAME_BYTES));
    let upgrade = hyper::upgrade::on(&mut request);
    let (tasks, runtime) = (api.socket_tasks.clone(), api.ops.hub.runtimes.choose());
    let viewing = async move {
        let _slot = slot;
        let connection = TokioIo::new(upgrade.await.ok()?);
        let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await;
        Viewer::new(&api, caller, socket, list_news).serve().await
    };
    tasks.spawn_on(viewing, &runtime);
    Ok(response)
}

/// The codes of RFC 6455, section 7.4.1.
fn close_for(error: &tungstenite::Error) -> (CloseCode, &'static str) {
    match error {
        tungstenite::Error::Capacity(_) => (CloseCode::Size, "the message is too large"),
        tungstenite::Error::Utf8(_) => (CloseCode::Invalid, "the text is not valid UTF-8"),
        _ => (CloseCode::Protocol, "the frame breaks the WebSocket protocol"),
    }
}

struct Viewer<'a> {
    api: &'a Api,
    caller: Caller,
    outbox: Outbox<'a>,
    page_slot: PageSlot,
    sources: Merged<Source>,
    /// `None` on `events.host`, which takes no messages.
    subscriptions: Option<HashMap<String, AbortHandle>>,
}

impl<'a> Viewer<'a> {
    fn new(api: &'a Api, caller: Caller, socket: Socket, list_news: Option<Source>) -> Self {
        let (period, (socket, received)) = (api.timeouts.heartbeat, socket.split());
        let received = received.map(Some).chain(stream::iter([None])).map(Input::Received);
        let heartbeats = stream::repeat(period).then(sleep).map(|()| Input::Heartbeat);
        let closing = api.closing.clone().cancelled_owned().map(|()| Input::Closing).into_stream();
        let subscriptions = list_news.is_none().then(HashMap::new);
        let lapse = caller.clone().lapse().map(Input::Lapsed).into_stream();
        let sources = [received.boxed(), heartbeats.boxed(), closing.boxed(), lapse.boxed()];
        let sources = Merged::new(sources.into_iter().chain(list_news));
        let (page_slot, longest) = (PageSlot::default(), period * MISSED_HEARTBEATS);
        let patience = Patience { longest, hub: &api.ops.hub, page_slot: page_slot.clone() };
        Self {
            api,
            caller,
            outbox: Outbox::new(socket, patience),
            page_slot,
            sources,
            subscriptions,
        }
    }

    /// Ends, with nothing to report, when the socket does. It flushes once nothing else is ready.
    async fn serve(mut self) -> Option<()> {
        let (mut missed, mut is_closing, mut ready) = (0, false, None);
        loop {
            let input = match ready {
                Some(input) => input,
                None if is_closing => {
                    return self.close(CloseCode::Away, "the service is stopping").await;
                }
                None => {
                    self.outbox.flush().await?;
                    self.sources.next().await?
                }
            };
            match input {
                Input::Frames(delivery) => {
                    for frame in delivery.frames() {
                        self.outbox.push_frame(frame).await?;
                    }
                }
                Input::Received(message) => {
                    missed = 0;
                    match message? {
                        Ok(message) => self.receive(message).await?,
                        Err(error) => {
                            let (code, reason) = close_for(&error);
                            return self.close(code, reason).await;
                        }
                    }
                }
                Input::Heartbeat if missed == MISSED_HEARTBEATS => return None,
                Input::Heartbeat => {
                    missed += 1;
                    self.send(Message::Ping(Default::default())).await?;
                    self.send(Message::Text(MuxFrame::Heartbeat.encode())).await?;
                }
                Input::Closing => is_closing = true,
                Input::Lapsed(error) => {
                    self.send(Message::Text(frames::error(None, &error))).await?;
                    return self.close(CloseCode::Policy, "the token is no longer good").await;
                }
            }
            ready = poll_immediate(self.sources.next()).await.flatten();
        }
    }

    async fn send(&mut self, message: Message) -> Option<()> {
        self.outbox.push(message).await?;
        self.outbox.flush().await
    }

    async fn close(&mut self, code: CloseCode, reason: &'static str) -> Option<()> {
        self.send(Message::Close(Some(CloseFrame { code, reason: Frame::from_static(reason) })))
            .await
    }

    async fn receive(&mut self, message: Message) -> Option<()> {
        let outcome = match message {
            Message::Text(text) => self.obey(&text),
            Message::Binary(_) => Err(ErrorCode::BadRequest.because("send JSON in text frames")),
            Message::Ping(_) | Message::Pong(_) | Message::Close(_) | Message::Frame(_) => Ok(()),
        };
        match outcome {
            Ok(()) => Some(()),
            Err(error) => self.send(Message::Text(frames::error(None, &error))).await,
        }
    }

    fn obey(&mut self, text: &str) -> Result<(), ApiError> {
        let subscriptions = self
            .subscriptions
            .as_mut()
            .ok_or_else(|| ErrorCode::BadRequest.because("events.host takes no messages"))?;
        let message: ClientMessage =
            dsh_storage::json::parse(text).map_err(|error| ErrorCode::BadRequest.because(error))?;
        let (ClientMessage::Subscribe { session_id, .. }
        | ClientMessage::Unsubscribe { session_id }) = &message;
        // Subscribing again starts afresh.
        if let Some(earlier) = subscriptions.remove(session_id) {
            earlier.abort();
        }
        let ClientMessage::Subscribe { session_id, after_seq, packed, streams } = message else {
            return Ok(());
        };
        let limit = self.api.limits.subscriptions;
        if subscriptions.len() >= limit {
            subscriptions.retain(|_, handle| !handle.is_aborted());
        }
        if subscriptions.len() >= limit {
            return Err(
                ErrorCode::LimitReached.because(format!("a socket may follow {limit} sessions"))
            );
        }
        let subscription =
            Subscription { session_id: session_id.clone(), after_seq, packed, streams };
        let (source, handle) = abortable(
            follow(
                self.api.ops.hub.clone(),
                self.caller.clone(),
                subscription,
                self.page_slot.clone(),
            )
            .map(Input::Frames),
        );
        // One that ends by itself gives up its place too.
        let ended = handle.clone();
        let ending = stream::poll_fn(move |_| {
            ended.abort();
            std::task::Poll::Ready(None)
        });
        self.sources.push(source.chain(ending).boxed());
        subscriptions.insert(session_id, handle);
        Ok(())
    }
}
