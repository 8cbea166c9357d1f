//! The frames of `events.mux`. Each is encoded once, however many viewers it goes to.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use dsh_storage::json::to_string;
use dsh_storage::model::{Record, TimedChunk, pack};
use dsh_storage::view::{Inbox, Position, State};
use serde::{Deserialize, Serialize};
use serde_json::json;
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

/// Names an attempt in each of its frames.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AttemptName {
    pub attempt_id: String,
    /// The session's next seq when it began, so a later attempt has a higher one.
    pub revision: u64,
    #[serde(flatten)]
    pub at: Position,
    /// The text of its frames before and after their `type`.
    #[serde(skip)]
    around_type: (String, String),
}

impl AttemptName {
    pub fn new(session_id: &str, revision: u64, at: Position) -> Self {
        let attempt_id = dsh_storage::log::short_id();
        let before = format!(
            r#"{{"type":"assistant/stream","sessionId":{},"frame":{{"type":""#,
            to_string(session_id)
        );
        let after = format!(r#"","attemptId":"{attempt_id}","revision":{revision},"#);
        Self { attempt_id, revision, at, around_type: (before, after) }
    }

    fn frame(&self, kind: &str, members: std::fmt::Arguments<'_>) -> Frame {
        let (before, after) = &self.around_type;
        format!("{before}{kind}{after}{members}}}}}").into()
    }

    pub fn start(&self) -> Frame {
        self.frame("start", format_args!(r#""turn":{},"step":{}"#, self.at.turn, self.at.step))
    }

    /// `settled` is the type and seq of its event, or `None` if it could not be saved.
    pub fn end(&self, chunks: u64, settled: Option<(&str, u64)>) -> Frame {
        let outcome = match settled {
            Some((event_type, seq)) => {
                json!({"kind": "committed", "eventType": event_type, "seq": seq})
            }
            None => json!({"kind": "abandoned"}),
        };
        self.frame("end", format_args!(r#""index":{chunks},"outcome":{outcome}"#))
    }
}

/// Chunks that were ready together. The first viewer to want either form encodes it for all.
#[derive(Debug)]
pub struct Batch {
    attempt: Arc<AttemptName>,
    first_index: u64,
    chunks: Vec<TimedChunk>,
    one_each: OnceLock<Vec<Frame>>,
    packed: OnceLock<Frame>,
}

impl Batch {
    pub(super) fn new(
        attempt: Arc<AttemptName>,
        first_index: u64,
        chunks: Vec<TimedChunk>,
    ) -> Self {
        Self { attempt, first_index, chunks, one_each: OnceLock::new(), packed: OnceLock::new() }
    }

    /// Roughly what its deltas take.
    pub(super) fn bytes(&self) -> usize {
        let text = |timed: &TimedChunk| timed.chunk.delta().map_or(0, |delta| delta.text.len());
        self.chunks.iter().map(|timed| size_of::<TimedChunk>() + text(timed)).sum()
    }

    pub fn frames(&self, packed: bool) -> &[Frame] {
        if !packed {
            return self.one_each.get_or_init(|| self.encode_each());
        }
        std::slice::from_ref(self.packed.get_or_init(|| {
            let stream = to_string(&pack(&self.chunks));
            self.attempt
                .frame("chunks", format_args!(r#""index":{},"stream":{stream}"#, self.first_index))
        }))
    }

    /// This runs for every token, so the frames share one buffer and skip `format!`.
    fn encode_each(&self) -> Vec<Frame> {
        let (before, after) = &self.attempt.around_type;
        let mut text = Vec::with_capacity(self.chunks.len() * (before.len() + after.len() + 112));
        let (mut ends, mut digits) =
            (Vec::with_capacity(self.chunks.len()), [itoa::Buffer::new(); 2]);
        for (index, TimedChunk { time, chunk }) in (self.first_index..).zip(&self.chunks) {
            let [index_digits, time_digits] = &mut digits;
            let (index, time) = (index_digits.format(index), time_digits.format(*time));
            for part in
                [before, "chunk", after, r#""index":"#, index, r#","time":"#, time, r#","chunk":"#]
            {
                text.extend_from_slice(part.as_bytes());
            }
            serde_json::to_writer(&mut text, chunk).expect("map keys are strings");
            text.extend_from_slice(b"}}");
            ends.push(text.len());
        }
        let (text, mut start) = (Bytes::from(text), 0);
        let frame = |end| Frame::try_from(text.slice(std::mem::replace(&mut start, end)..end));
        ends.into_iter().map(frame).collect::<Result<_, _>>().expect("JSON is UTF-8")
    }
}

pub(super) fn event(session_id: &str, event: &str) -> Frame {
    format!(r#"{{"type":"session/event","sessionId":{},"event":{event}}}"#, to_string(session_id))
        .into()
}

pub(super) fn waiting(session_id: &str, waiting: &Waiting) -> Frame {
    json!({"type": "session/waiting", "sessionId": session_id, "waiting": waiting})
        .to_string()
        .into()
}

pub(super) fn removed(session_id: &str) -> Frame {
    json!({"type": "session/removed", "sessionId": session_id}).to_string().into()
}

pub fn error(session_id: Option<&str>, error: &ApiError) -> Frame {
    let mut frame = json!({"type": "stream/error", "error": error});
    if let Some(id) = session_id {
        frame["sessionId"] = id.into();
    }
    frame.to_string().into()
}

/// The `session/subscribed` frame: where a session stands as its live frames begin.
#[derive(Serialize)]
#[serde(tag = "type", rename = "session/subscribed", rename_all = "camelCase")]
pub(super) struct Subscribed {
    pub session_id: String,
    pub last_seq: i64,
    pub running: bool,
    pub waiting: Waiting,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_attempt: Option<ActiveAttempt>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ActiveAttempt {
    #[serde(flatten)]
    pub name: Arc<AttemptName>,
    pub next_index: u64,
    pub stream: Vec<Record>,
}
