//! What the two sockets say. Each frame is encoded once, however many viewers it goes to.

use dsh_storage::json::to_string;
use dsh_storage::log::{EventType, LoggedEvent, Version, without_exchange};
use dsh_storage::model::Message;
use dsh_storage::model::{Chunk, Record};
use dsh_storage::view::upgraded_message;
use dsh_storage::view::{Inbox, State};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::ApiError;

/// The JSON text of one message to a viewer. Clones share it.
pub type Frame = tokio_tungstenite::tungstenite::Utf8Bytes;

/// What a session is waiting on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    /// Tool calls that need something from a client.
    pub calls: Vec<WaitingCall>,
    /// Accepted prompts that the model has not seen yet.
    pub prompts: Vec<WaitingPrompt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaitingCall {
    pub call_id: String,
    pub name: String,
    pub arguments: String,
    pub needs: Needs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Needs {
    /// Answer with `session.toolResult`.
    Result,
    /// Answer with `session.approve`.
    Approval,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaitingPrompt {
    pub prompt_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpc_id: Option<String>,
    pub mode: Mode,
    /// Its opening words.
    pub preview: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Wait for a turn of its own.
    #[default]
    Queue,
    /// Join the running turn at its next step.
    Steer,
}

impl Mode {
    pub fn inbox(self) -> Inbox {
        match self {
            Self::Queue => Inbox::NextTurn,
            Self::Steer => Inbox::NextStep,
        }
    }
}

/// In the order in which they will be taken.
pub fn waiting_prompts(state: &State) -> Vec<WaitingPrompt> {
    let in_mode = |mode: Mode| {
        state.inbox(mode.inbox()).iter().map(move |prompt| WaitingPrompt {
            prompt_id: prompt.id.clone(),
            rpc_id: prompt.source.rpc_id.clone(),
            mode,
            preview: prompt.title().unwrap_or_default(),
        })
    };
    in_mode(Mode::Steer).chain(in_mode(Mode::Queue)).collect()
}

/// What a client sends on `events.mux`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum ClientMessage {
    /// Subscribing to a session again starts afresh.
    #[serde(rename_all = "camelCase")]
    Subscribe {
        session_id: String,
        /// -1 for all events; absent for only what is new.
        #[serde(skip_serializing_if = "Option::is_none")]
        after_seq: Option<i64>,
        /// True sends chunks that were ready together as one frame.
        #[serde(default)]
        packed: bool,
        /// False leaves the token streams out of events.
        #[serde(skip_serializing_if = "Option::is_none")]
        streams: Option<bool>,
    },
    #[serde(rename_all = "camelCase")]
    Unsubscribe { session_id: String },
}

/// What the server sends on `events.mux`.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum MuxFrame<'a> {
    /// An event that has reached the disk.
    #[serde(rename = "session/event", rename_all = "camelCase")]
    Event {
        session_id: &'a str,
        #[schema(value_type = LoggedEvent)]
        event: &'a RawValue,
        /// In a log of an older format, the event's message in the shape that v4 gives it.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<Message>, nullable = false)]
        message: Option<&'a Message>,
    },
    #[serde(rename = "session/subscribed")]
    Subscribed(Subscribed),
    #[serde(rename = "session/waiting", rename_all = "camelCase")]
    Waiting { session_id: &'a str, waiting: &'a Waiting },
    /// News of the attempt in flight.
    #[serde(rename = "assistant/stream", rename_all = "camelCase")]
    Stream { session_id: &'a str, frame: AttemptFrame<'a> },
    /// The session was deleted, and the subscription is over.
    #[serde(rename = "session/removed", rename_all = "camelCase")]
    Removed { session_id: &'a str },
    /// A message was refused or, with a `sessionId`, that subscription is over.
    #[serde(rename = "stream/error", rename_all = "camelCase")]
    Error {
        error: &'a ApiError,
        #[serde(skip_serializing_if = "Option::is_none")]
        session_id: Option<&'a str>,
    },
    #[serde(rename = "heartbeat")]
    Heartbeat,
}

impl MuxFrame<'_> {
    pub fn encode(&self) -> Frame {
        to_string(self).into()
    }
}

/// Where a session stands as its live frames begin.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subscribed {
    pub session_id: String,
    /// -1 if the session has no events.
    pub last_seq: i64,
    pub running: bool,
    pub waiting: Waiting,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_attempt: Option<ActiveAttempt>,
}

/// The attempt in flight, as far as it has come.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ActiveAttempt {
    pub attempt_id: String,
    pub revision: u64,
    pub turn: u64,
    pub step: u64,
    /// How many chunks `stream` holds.
    pub next_index: u64,
    pub stream: Vec<Record>,
}

/// A part of an attempt. A later attempt has a higher `revision`, and `index` counts its chunks.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum AttemptFrame<'a> {
    #[serde(rename_all = "camelCase")]
    Start { attempt_id: &'a str, revision: u64, turn: u64, step: u64 },
    #[serde(rename_all = "camelCase")]
    #[allow(dead_code, reason = "`Batch` builds the same text by hand")]
    Chunk { attempt_id: &'a str, revision: u64, index: u64, time: i64, chunk: &'a Chunk },
    /// Takes the place of `chunk` in a packed subscription.
    #[serde(rename_all = "camelCase")]
    Chunks { attempt_id: &'a str, revision: u64, index: u64, stream: Vec<Record> },
    #[serde(rename_all = "camelCase")]
    End { attempt_id: &'a str, revision: u64, index: u64, outcome: Settlement },
}

/// Whether an attempt reached the log.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Settlement {
    #[serde(rename_all = "camelCase")]
    Committed { event_type: EventType, seq: u64 },
    /// It could not be saved.
    Abandoned,
}

/// What the server sends on `events.host`.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum ListFrame<'a> {
    #[serde(rename = "host/session-added", rename_all = "camelCase")]
    Added { session_id: &'a str },
    /// Its title or its metadata has changed, or an import has added to it.
    #[serde(rename = "host/session-updated", rename_all = "camelCase")]
    Updated { session_id: &'a str },
    #[serde(rename = "host/session-status", rename_all = "camelCase")]
    Status { session_id: &'a str, running: bool },
    #[serde(rename = "host/session-removed", rename_all = "camelCase")]
    Removed { session_id: &'a str },
    /// The calls that wait have changed. A new socket first gets this for each session that has any.
    #[serde(rename = "host/session-waiting", rename_all = "camelCase")]
    Waiting {
        session_id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        user: Option<&'a str>,
        calls: &'a [WaitingCall],
    },
    /// The client has missed some frames, and must list the sessions again.
    #[serde(rename = "host/reset")]
    Reset,
    /// The client sent a message, and this socket takes none.
    #[serde(rename = "stream/error")]
    #[allow(dead_code, reason = "both sockets send the `MuxFrame`")]
    Error { error: &'a ApiError },
    #[serde(rename = "heartbeat")]
    #[allow(dead_code, reason = "both sockets send the `MuxFrame`")]
    Heartbeat,
}

impl ListFrame<'_> {
    pub fn encode(&self) -> Frame {
        to_string(self).into()
    }
}

/// A [`MuxFrame::Event`], built by hand so that the stored line need not be parsed again.
pub(super) fn event(session_id: &str, event: &str) -> Frame {
    let event = without_exchange(event);
    format!(r#"{{"type":"session/event","sessionId":{},"event":{event}}}"#, to_string(session_id))
        .into()
}

/// The same for a stored event, which may be of an older format.
pub(super) fn stored_event(session_id: &str, version: Version, line: &str) -> Frame {
    if let Some(message) = upgraded_message(version, line)
        && let Ok(event) = serde_json::from_str(line)
    {
        return MuxFrame::Event { session_id, event, message: Some(&message) }.encode();
    }
    event(session_id, line)
}

pub fn error(session_id: Option<&str>, error: &ApiError) -> Frame {
    MuxFrame::Error { error, session_id }.encode()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_frame_built_by_hand_is_the_typed_one() {
        let line = r#"{"type":"x", "seq":1.0,"time":2,"data":"\ud83d"}"#;
        let typed = MuxFrame::Event {
            session_id: "a\"b",
            event: serde_json::from_str(line).unwrap(),
            message: None,
        };
        assert_eq!(event("a\"b", line), typed.encode());
    }
}
