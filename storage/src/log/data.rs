//! The `data` of each type of event. Members are written in the order in which they are declared.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};
use utoipa::ToSchema;

use super::TurnEnd;
use super::tolerant::or_default;
use crate::model::{Failure, Message};

/// A step of a turn. Both count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Position {
    #[serde(default)]
    #[schema(required)]
    pub turn: u64,
    #[serde(default)]
    #[schema(required)]
    pub step: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
pub struct TurnStarted {
    pub turn: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TurnEnded {
    pub turn: u64,
    pub reason: TurnEnd,
}

/// The two queues of waiting prompts.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Inbox {
    NextTurn,
    NextStep,
}

/// Removes `removedCount` prompts from a queue at `start`, and puts `inserted` there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Splice {
    pub target: Inbox,
    pub start: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removed_count: Option<usize>,
    pub inserted: Vec<Message>,
    /// `canceled` if the removed prompts will not be answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
}

/// A prompt, or context that a program put in. The data is the message itself.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[schema(value_type = Message)]
pub struct UserMessage(pub Arc<Message>);

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct StepMessage {
    pub turn: u64,
    pub step: u64,
    #[schema(value_type = Message)]
    pub message: Arc<Message>,
}

/// What is asked of the model from here on, apart from the history.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RequestHeader {
    pub header: RequestSetup,
    pub reason: HeaderReason,
    /// The settings that the session chose, as opposed to defaults. Only our own logs have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chosen: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RequestSetup {
    #[serde(default, deserialize_with = "or_default")]
    #[schema(required)]
    pub config: ModelConfig,
    /// Each has a `name`, a `description`, and a JSON Schema as its `parameters`.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Value>,
    /// The system prompt, in formats up to v2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelConfig {
    pub provider: String,
    pub model: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_effort: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
}

/// Why a request header was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HeaderReason {
    /// It is the first of its log.
    #[default]
    Initial,
    /// Upstream reopened the session.
    Resume,
    Change,
    /// The header is the same, but the history before it was rewritten.
    Series,
}

/// Where requests go from here on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RequestContext {
    pub provider: String,
    pub model: String,
}

/// A failed attempt will be made again after a wait.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Retry {
    pub turn: u64,
    pub step: u64,
    /// Shared by the retries of one step.
    pub retry_id: String,
    pub provider: String,
    pub mode: String,
    pub policy_key: String,
    /// Counts from 1.
    pub retry: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_retries: Option<u64>,
    /// Upstream's waits have fractions.
    #[schema(value_type = f64)]
    pub delay_ms: Option<Number>,
    pub failure: Failure,
}

/// The wait before a retry is over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetryStarted {
    pub turn: u64,
    pub step: u64,
    pub retry_id: String,
    pub retry: u64,
}

/// A tool call is about to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CallStarted {
    pub turn: u64,
    pub step: u64,
    pub call_id: String,
    pub name: String,
    /// Meant to be JSON, but it is whatever the model wrote.
    pub arguments: String,
    /// Absent from upstream's calls, and from those that are logged only to be closed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor: Option<Executor>,
}

/// Who runs a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Executor {
    Client,
    /// The service, through an MCP server.
    Host,
    /// The tool is unknown or its arguments are not valid, so nobody does.
    #[serde(rename = "none")]
    Nobody,
}

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[schema(as = CallAnswered)]
pub struct ToolResult {
    pub turn: u64,
    pub step: u64,
    #[schema(value_type = Message)]
    pub message: Arc<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<CallError>,
}

/// Why a call has a result that its tool did not give.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CallError {
    pub name: String,
    pub code: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Title {
    pub title: String,
    /// The prompts that it was made from.
    pub message_seqs: Vec<u64>,
    pub source: TitleSource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TitleSource {
    /// `user`, `fallback` for a prompt's opening words, or upstream's `provider`.
    pub kind: String,
}

/// The session was reopened or, if `inherited`, forked here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EndSeed {
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
}

/// Images were taken out of the model's view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ImageOffload {
    pub targets: Vec<OffloadTarget>,
}

/// A message's seq, and which of its images are meant, counting from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OffloadTarget {
    pub seq: u64,
    pub image_indexes: Vec<usize>,
}

/// Data of which we use no member.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[schema(value_type = Value)]
pub struct Unread(pub ());
