//! The two WebSockets. A socket's task pulls frames only as fast as its client takes them, so a
//! slow one costs a bounded amount of memory and delays nobody.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use futures_util::stream::{AbortHandle, BoxStream, FuturesUnordered, SelectAll, abortable};
use futures_util::{FutureExt, SinkExt, StreamExt, stream};
use serde::Deserialize;
use tokio::time::{Instant, interval_at, timeout};

use super::{Api, Shared};
use crate::live::{Delivery, Subscription, follow, frames};
use crate::{ApiError, ErrorCode, limits};

/// The default, 128 KiB, is allocated and zeroed for every socket, and clients send little.
const READ_BUFFER_BYTES: usize = 1 << 10;
const WRITE_BUFFER_BYTES: usize = 64 << 10;
/// A socket that stays silent or stuck for this many heartbeats is dead.
const MISSED_HEARTBEATS: u32 = 4;
/// The most deliveries written before the client is listened to again.
const DELIVERIES_PER_FLUSH: usize = 64;
const HEARTBEAT: &str = r#"{"type":"heartbeat"}"#;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ClientMessage {
    Subscribe(Subscription),
    #[serde(rename_all = "camelCase")]
    Unsubscribe {
        session_id: String,
    },
}

type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;
type Source = BoxStream<'static, Delivery>;

pub(super) async fn mux(State(api): Shared, upgrade: Upgrade) -> Result<Response, ApiError> {
    accept(api, upgrade, None)
}

pub(super) async fn host(State(api): Shared, upgrade: Upgrade) -> Result<Response, ApiError> {
    let news = stream::unfold(api.service.hub.host_frames(), async |mut news| {
        // A client that has missed some must list the sessions again.
        let frame = news.recv().await.unwrap_or_else(|_| r#"{"type":"host/reset"}"#.into());
        Some((Delivery::Frames(vec![frame]), news))
    });
    accept(api, upgrade, Some(news.boxed()))
}

fn accept(
    api: std::sync::Arc<Api>,
    upgrade: Upgrade,
    host_news: Option<Source>,
) -> Result<Response, ApiError> {
    let upgrade = upgrade.map_err(|_| ErrorCode::BadRequest.because("this path is a WebSocket"))?;
    let full = |_| {
        ErrorCode::LimitReached
            .because(format!("{} sockets are open already", api.service.config.limits.sockets))
    };
    let slot = api.socket_slots.clone().try_acquire_owned().map_err(full)?;
    let upgrade = upgrade
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(WRITE_BUFFER_BYTES)
        .max_frame_size(limits::CLIENT_FRAME_BYTES)
        .max_message_size(limits::CLIENT_FRAME_BYTES);
    Ok(upgrade.on_upgrade(move |socket| {
        api.socket_tasks.clone().track_future(async move {
            let subscriptions = host_news.is_none().then(HashMap::new);
            let sources = SelectAll::from_iter(host_news);
            let patience = api.service.config.timeouts.heartbeat * MISSED_HEARTBEATS;
            Viewer { api: &api, socket, sources, subscriptions, patience }.serve().await;
            drop(slot);
        })
    }))
}

struct Viewer<'a> {
    api: &'a Api,
    socket: WebSocket,
    sources: SelectAll<Source>,
    /// `None` on `events.host`, which takes no messages.
    subscriptions: Option<HashMap<String, AbortHandle>>,
    patience: Duration,
}

impl Viewer<'_> {
    /// Ends, with nothing to report, when the socket does.
    async fn serve(mut self) -> Option<()> {
        let period = self.api.service.config.timeouts.heartbeat;
        let (mut heartbeats, mut missed) = (interval_at(Instant::now() + period, period), 0);
        heartbeats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        // All sockets share this token's lock, so the set polls it only when it is woken.
        let mut closing = FuturesUnordered::from_iter([self.api.closing.clone().cancelled_owned()]);
        loop {
            tokio::select! {
                biased;
                received = self.socket.next() => {
                    missed = 0;
                    match received? {
                        Ok(message) => self.receive(message).await?,
                        Err(_) => return self.close(close_code::SIZE, "the message is malformed or too large").await,
                    }
                }
                _ = heartbeats.tick() => {
                    missed += 1;
                    if missed > MISSED_HEARTBEATS {
                        return None;
                    }
                    self.send(Message::Ping(Default::default())).await?;
                    self.send(Message::Text(Utf8Bytes::from_static(HEARTBEAT))).await?;
                }
                Some(delivery) = self.sources.next() => self.deliver(delivery).await?,
                _ = closing.next() => return self.close(close_code::AWAY, "the service is stopping").await,
            }
        }
    }

    /// Writes `first` and whatever else is ready, in as few system calls as fit.
    async fn deliver(&mut self, first: Delivery) -> Option<()> {
        let ready =
            std::iter::from_fn(|| self.sources.next().now_or_never()?).take(DELIVERIES_PER_FLUSH);
        for delivery in std::iter::once(first).chain(ready) {
            let writing = async {
                for frame in delivery.frames() {
                    self.socket.feed(Message::Text(frame.clone())).await?;
                }
                Ok::<_, axum::Error>(())
            };
            timeout(self.patience, writing).await.ok()?.ok()?;
        }
        timeout(self.patience, self.socket.flush()).await.ok()?.ok()
    }

    async fn send(&mut self, message: Message) -> Option<()> {
        timeout(self.patience, self.socket.send(message)).await.ok()?.ok()
    }

    async fn close(&mut self, code: u16, reason: &'static str) -> Option<()> {
        self.send(Message::Close(Some(CloseFrame { code, reason: Utf8Bytes::from_static(reason) })))
            .await
    }

    async fn receive(&mut self, message: Message) -> Option<()> {
        let outcome = match message {
            Message::Text(text) => self.obey(&text),
            Message::Binary(_) => Err(ErrorCode::BadRequest.because("send JSON in text frames")),
            Message::Ping(_) | Message::Pong(_) | Message::Close(_) => Ok(()),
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
        let (ClientMessage::Subscribe(Subscription { session_id, .. })
        | ClientMessage::Unsubscribe { session_id }) = &message;
        // Subscribing again starts afresh.
        if let Some(earlier) = subscriptions.remove(session_id) {
            earlier.abort();
        }
        let ClientMessage::Subscribe(subscription) = message else { return Ok(()) };
        let limit = self.api.service.config.limits.subscriptions;
        if subscriptions.len() >= limit {
            subscriptions.retain(|_, handle| !handle.is_aborted());
        }
        if subscriptions.len() >= limit {
            return Err(
                ErrorCode::LimitReached.because(format!("a socket may follow {limit} sessions"))
            );
        }
        let session_id = subscription.session_id.clone();
        let (source, handle) = abortable(follow(self.api.service.clone(), subscription));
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
