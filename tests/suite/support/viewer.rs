//! A WebSocket client that checks, on every frame, that there is no gap and no repeat.

use dsh::storage::model::{Record, TimedChunk, expand};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};

use super::{PATIENCE, TOKEN};

pub struct Viewer {
    pub socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    pub events: Vec<Value>,
    /// Of the latest attempt.
    pub chunks: Vec<TimedChunk>,
    pub attempt_id: Value,
    pub waiting: Value,
    pub snapshots: usize,
}

fn chunks_of(stream: &Value) -> Vec<TimedChunk> {
    expand(&Vec::<Record>::deserialize(stream).unwrap_or_default())
}

impl Viewer {
    pub async fn connect(url: &str, socket: &str) -> tungstenite::Result<Self> {
        Self::connect_as(TOKEN, url, socket).await
    }

    pub async fn connect_as(token: &str, url: &str, socket: &str) -> tungstenite::Result<Self> {
        let url = format!("{}/api/events.{socket}?token={token}", url.replacen("http", "ws", 1));
        let config = WebSocketConfig::default().max_frame_size(None).max_message_size(None);
        let (socket, _) = connect_async_with_config(url, Some(config), true).await?;
        Ok(Self {
            socket,
            events: Vec::new(),
            chunks: Vec::new(),
            attempt_id: Value::Null,
            waiting: Value::Null,
            snapshots: 0,
        })
    }

    pub async fn subscribe(&mut self, mut subscription: Value) {
        subscription["type"] = "subscribe".into();
        self.socket.send(Message::text(subscription.to_string())).await.ok();
    }

    /// `None` once the socket has closed.
    pub async fn next(&mut self) -> Option<Value> {
        loop {
            if let Message::Text(text) =
                timeout(PATIENCE, self.socket.next()).await.expect("no frame came")?.ok()?
            {
                let frame = serde_json::from_str(&text).unwrap();
                self.fold(&frame);
                return Some(frame);
            }
        }
    }

    fn fold(&mut self, frame: &Value) {
        let (live, active) = (&frame["frame"], &frame["activeAttempt"]);
        let last_seq = self.events.last().map(|last| last["seq"].as_u64().unwrap());
        match frame["type"].as_str().unwrap() {
            "session/event" => {
                assert!(
                    last_seq.is_none_or(|last| frame["event"]["seq"] == last + 1),
                    "gap or repeat at {frame}"
                );
                self.events.push(frame["event"].clone());
            }
            "session/subscribed" => {
                assert!(last_seq.is_none_or(|last| frame["lastSeq"] == last));
                (self.chunks, self.attempt_id) =
                    (chunks_of(&active["stream"]), active["attemptId"].clone());
                assert_eq!(active["nextIndex"].as_u64().unwrap_or(0), self.chunks.len() as u64);
                self.waiting = frame["waiting"].clone();
                self.snapshots += 1;
            }
            "session/waiting" => self.waiting = frame["waiting"].clone(),
            "assistant/stream" if live["type"] == "start" => {
                assert_ne!(live["attemptId"], self.attempt_id);
                (self.chunks, self.attempt_id) = (Vec::new(), live["attemptId"].clone());
            }
            "assistant/stream" => {
                assert_eq!(
                    (&live["attemptId"], &live["index"]),
                    (&self.attempt_id, &self.chunks.len().into())
                );
                self.chunks.extend(
                    TimedChunk::deserialize(live)
                        .ok()
                        .into_iter()
                        .chain(chunks_of(&live["stream"])),
                );
                if let Some(stream) = self
                    .events
                    .last()
                    .filter(|_| live["outcome"]["kind"] == "committed")
                    .and_then(|event| event["data"].get("stream"))
                {
                    assert_eq!(live["outcome"]["seq"].as_u64(), last_seq);
                    assert!(
                        chunks_of(stream) == self.chunks,
                        "the stored stream differs from the live one"
                    );
                }
            }
            _ => {}
        }
    }

    pub async fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        let started = std::time::Instant::now();
        loop {
            assert!(started.elapsed() < PATIENCE, "the frame never came");
            let frame = self.next().await.expect("the socket closed");
            if wanted(&frame) {
                return frame;
            }
        }
    }

    /// The data of the next event of this type.
    pub async fn event(&mut self, kind: &str) -> Value {
        self.until(|frame| frame["event"]["type"] == kind).await["event"]["data"].take()
    }

    /// The reason that the next turn ends with.
    pub async fn turn_end(&mut self) -> Value {
        self.event("turn/end").await["reason"].take()
    }

    pub async fn until_deltas(&mut self, count: usize) {
        self.until(|frame| frame["type"] == "assistant/stream").await;
        while self.chunks.iter().filter(|timed| timed.chunk.delta().is_some()).count() < count {
            self.next().await.unwrap();
        }
    }

    /// The chunks of the last attempt among `events`.
    pub fn stored_chunks(events: &[Value]) -> Vec<TimedChunk> {
        chunks_of(events.iter().rev().find_map(|event| event["data"].get("stream")).unwrap())
    }
}
