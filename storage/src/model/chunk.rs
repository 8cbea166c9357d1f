//! The seven neutral chunks that every provider's stream is turned into.

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};
use utoipa::ToSchema;

use super::Block;

/// One piece of a streamed answer. `index` names a block within the attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Chunk {
    BlockStart {
        index: u64,
        block_type: String,
    },
    TextDelta {
        index: u64,
        text: String,
    },
    ReasoningDelta {
        index: u64,
        text: String,
    },
    ToolCallDelta {
        index: u64,
        id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        arguments_delta: String,
    },
    BlockEnd {
        index: u64,
        block: Box<Block>,
    },
    Usage {
        usage: Box<Usage>,
    },
    Finish {
        reason: FinishReason,
        #[serde(skip_serializing_if = "Option::is_none")]
        replay_state: Option<Box<Value>>,
    },
    /// Anything else that an imported log holds. It has no effect on assembly.
    #[serde(untagged)]
    Other(Box<Value>),
}

/// A delta of any of the three kinds, borrowed from a chunk or from a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta<'a> {
    pub index: u64,
    pub kind: DeltaKind<&'a str>,
    pub text: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeltaKind<S = String> {
    Text,
    Reasoning,
    ToolCall { id: S, name: Option<S> },
}

impl DeltaKind {
    pub fn borrowed(&self) -> DeltaKind<&str> {
        match self {
            Self::Text => DeltaKind::Text,
            Self::Reasoning => DeltaKind::Reasoning,
            Self::ToolCall { id, name } => DeltaKind::ToolCall { id, name: name.as_deref() },
        }
    }
}

impl DeltaKind<&str> {
    pub fn owned(self) -> DeltaKind {
        match self {
            Self::Text => DeltaKind::Text,
            Self::Reasoning => DeltaKind::Reasoning,
            Self::ToolCall { id, name } => {
                DeltaKind::ToolCall { id: id.to_owned(), name: name.map(str::to_owned) }
            }
        }
    }
}

impl From<Delta<'_>> for Chunk {
    fn from(Delta { index, kind, text }: Delta<'_>) -> Self {
        let text = text.to_owned();
        match kind.owned() {
            DeltaKind::Text => Self::TextDelta { index, text },
            DeltaKind::Reasoning => Self::ReasoningDelta { index, text },
            DeltaKind::ToolCall { id, name } => {
                Self::ToolCallDelta { index, id, name, arguments_delta: text }
            }
        }
    }
}

impl Chunk {
    pub fn text(index: u64, text: impl Into<String>) -> Self {
        Self::TextDelta { index, text: text.into() }
    }

    /// The chunk that ends a failed attempt.
    pub fn failed(failure: Failure) -> Self {
        Self::Finish {
            reason: FinishReason::Error { failure: Box::new(failure) },
            replay_state: None,
        }
    }

    pub fn delta(&self) -> Option<Delta<'_>> {
        let (&index, kind, text) = match self {
            Self::TextDelta { index, text } => (index, DeltaKind::Text, text),
            Self::ReasoningDelta { index, text } => (index, DeltaKind::Reasoning, text),
            Self::ToolCallDelta { index, id, name, arguments_delta } => {
                let kind = DeltaKind::ToolCall { id: id.as_str(), name: name.as_deref() };
                (index, kind, arguments_delta)
            }
            _ => return None,
        };
        Some(Delta { index, kind, text })
    }
}

/// A chunk and the Unix millisecond at which it arrived.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TimedChunk {
    pub time: i64,
    pub chunk: Chunk,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum FinishReason {
    #[default]
    Stop,
    ToolCalls,
    MaxTokens,
    Error {
        failure: Box<Failure>,
    },
    Aborted {
        failure: Box<Failure>,
    },
    #[serde(untagged)]
    Other(Box<Value>),
}

impl FinishReason {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Error { failure } | Self::Aborted { failure } => Some(failure),
            _ => None,
        }
    }
}

/// Why an attempt gave no answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    #[serde(default)]
    #[schema(required)]
    pub message: String,
    /// A stable name such as `RATE_LIMIT`. The set is open.
    #[serde(default)]
    #[schema(required)]
    pub code: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub provider_retry_after_ms: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// Overrules the code in deciding on a retry. Logs have no member for it.
    #[serde(skip)]
    pub should_retry: Option<bool>,
}

impl Failure {
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), ..Self::default() }
    }
}

/// Token counts. They do not overlap, except that reasoning is a part of output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = TokenUsage)]
pub struct Usage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_read_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_tokens: Option<u64>,
}

impl Usage {
    /// The size of the whole prompt, cached or not.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let cached = [self.cache_read_tokens, self.cache_write_tokens].into_iter().flatten();
        Some(cached.fold(self.input_tokens?, u64::saturating_add))
    }
}
