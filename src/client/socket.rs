//! `events.mux`, from the client's side.

use std::time::Duration;

use anyhow::{Context, bail};
use dsh_storage::json;
use dsh_storage::model::Record;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};

use super::Client;
use crate::ApiError;
use crate::ops::Waiting;
use crate::session::frames::{ClientMessage, Settlement};

/// A frame of a packed subscription.
#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase")]
pub enum Frame {
    #[serde(rename = "session/event")]
    Event { event: Value },
    #[serde(rename = "session/subscribed")]
    Subscribed { waiting: Waiting, active_attempt: Option<ActiveAttempt> },
    #[serde(rename = "session/waiting")]
    Waiting { waiting: Waiting },
    #[serde(rename = "assistant/stream")]
    Stream { frame: StreamFrame },
    #[serde(rename = "session/removed")]
    Removed,
    #[serde(rename = "stream/error")]
    Error { error: ApiError },
    #[serde(other)]
    Other,
}

#[derive(Debug, Deserialize)]
pub struct ActiveAttempt {
    pub stream: Vec<Record>,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum StreamFrame {
    Chunks {
        index: usize,
        stream: Vec<Record>,
    },
    End {
        outcome: Settlement,
    },
    #[serde(other)]
    Other,
}

/// A socket that follows one session.
pub struct Socket(WebSocketStream<MaybeTlsStream<TcpStream>>);

const PING_AFTER: Duration = Duration::from_secs(4);

impl Client {
    /// Follows what is new in a session. The first frame is `session/subscribed`.
    pub async fn follow(&self, session_id: &str) -> anyhow::Result<Socket> {
        self.follow_after(session_id, None).await
    }

    /// The same, but first come the stored events that follow `seq`.
    pub async fn follow_after(&self, session_id: &str, seq: Option<u64>) -> anyhow::Result<Socket> {
        let mut request = format!("{}/api/events.mux", self.address.url.replacen("http", "ws", 1))
            .into_client_request()?;
        request
            .headers_mut()
            .insert("authorization", format!("Bearer {}", self.address.token).try_into()?);
        // An event is as large as its answer.
        let config = WebSocketConfig::default().max_message_size(None).max_frame_size(None);
        let (mut socket, _) = connect_async_with_config(request, Some(config), true)
            .await
            .context("cannot open the server's socket")?;
        let subscribe = ClientMessage::Subscribe {
            session_id: session_id.to_owned(),
            after_seq: seq.map(u64::cast_signed),
            packed: true,
            streams: None,
        };
        socket.send(Message::text(json::to_string(&subscribe))).await?;
        Ok(Socket(socket))
    }
}

impl Socket {
    pub async fn next(&mut self) -> anyhow::Result<Frame> {
        loop {
            if let Some(frame) = self.next_message().await? {
                return Ok(frame);
            }
        }
    }

    /// The same, but it fails if the server stops answering pings.
    pub async fn next_while_answered(&mut self) -> anyhow::Result<Frame> {
        let mut has_pinged = false;
        loop {
            match timeout(PING_AFTER, self.next_message()).await {
                Ok(message) => match message? {
                    Some(frame) => return Ok(frame),
                    None => has_pinged = false,
                },
                Err(_) if std::mem::replace(&mut has_pinged, true) => {
                    bail!("the server has fallen silent")
                }
                Err(_) => self.0.send(Message::Ping(Default::default())).await?,
            }
        }
    }

    /// `None` for a message that is no frame.
    async fn next_message(&mut self) -> anyhow::Result<Option<Frame>> {
        match self
            .0
            .next()
            .await
            .and_then(Result::ok)
            .context("the server closed the connection")?
        {
            Message::Text(text) => Ok(Some(json::parse(&text)?)),
            _ => Ok(None),
        }
    }
}
