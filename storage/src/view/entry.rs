//! What a log says, whichever format says it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::log::SurfaceOp;
use crate::model::{Chunk, FinishReason, Message, Record, Usage};

#[derive(Clone, Debug)]
pub struct Entry {
    pub seq: u64,
    pub time: i64,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    TurnStart {
        turn: u64,
    },
    TurnEnd {
        reason: Value,
    },
    StepStart(Position),
    StepEnd(Position),
    /// A message that is not the model's. Tool results have their v4 shape.
    Message {
        message: Arc<Message>,
        op: SurfaceOp,
    },
    Attempt(Attempt),
    ToolCall {
        call_id: String,
    },
    /// The `data` of a `request/header`.
    RequestHeader(Value),
    Splice(Splice),
    Title(String),
    /// Images taken out of the model's view: a message's seq, and which of its images.
    ImageOffload(Vec<(u64, Vec<usize>)>),
    Compaction {
        open: bool,
    },
    /// The session was reopened or, if `inherited`, forked here.
    EndSeed {
        inherited: bool,
    },
    /// It changes what the model sees, in a way that we cannot read.
    Unreadable {
        kind: String,
    },
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    pub turn: u64,
    pub step: u64,
}

/// One call to a provider.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub at: Position,
    /// Empty if the reader was told to omit streams.
    pub stream: Vec<Record>,
    /// Why the stream could not be read, if it could not.
    pub stream_fault: Option<String>,
    /// `None` for an attempt that failed or was cut.
    pub message: Option<Arc<Message>>,
    pub op: SurfaceOp,
    pub usage: Option<Usage>,
    /// The user stopped it, and the message holds what had been visible.
    pub interrupted: bool,
}

impl Attempt {
    pub fn finish(&self) -> Option<&FinishReason> {
        self.stream.iter().rev().find_map(|record| match record {
            Record::Chunk(timed) => match &timed.chunk {
                Chunk::Finish { reason, .. } => Some(reason),
                _ => None,
            },
            Record::Run(_) => None,
        })
    }
}

/// The two queues of waiting prompts.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inbox {
    NextTurn,
    NextStep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Splice {
    pub target: Inbox,
    pub start: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removed_count: Option<usize>,
    pub inserted: Vec<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
}
