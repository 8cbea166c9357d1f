//! `events.mux`, from the client's side.

use anyhow::Context;
use dsh_storage::json;
use dsh_storage::model::Record;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpStream;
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
            if let Message::Text(text) = self
                .0
                .next()
                .await
                .and_then(Result::ok)
                .context("the server closed the connection")?
            {
                return Ok(json::parse(&text)?);
            }
        }
    }
}
