//! Every type of event that we write or act on.
//!
//! To add a type, give it a line in the list below and its data a struct in `data.rs`. The compiler
//! then asks how to read it, and a test asks for its example in `docs/events.md`.

use std::sync::Arc;

use serde::ser::{Error, SerializeMap};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use super::{
    Attempt, CallStarted, EndSeed, ImageOffload, Notice, Position, RequestContext, RequestHeader,
    RequestSent, ResponseReceived, Retry, RetryStarted, Splice, StepMessage, Summary, SummaryEdge,
    SurfaceOp, Title, ToolResult, TurnEnded, TurnStarted, Unread, UserMessage,
};
use crate::model::Message;

/// Declares [`Event`] and [`EventType`] from one list, so that each name is spelled once.
macro_rules! events {
    ($($(#[$attribute:meta])* $variant:ident($data:ident) = $name:tt,)*) => {
        /// What an event says, in the shape that format v4 gives it.
        ///
        /// Reading keeps only the members that we use. The store keeps the line itself, so unknown
        /// events and members are never lost.
        #[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
        #[serde(tag = "type", content = "data")]
        pub enum Event {
            $($(#[$attribute])* #[serde(rename = $name)] $variant($data),)*
            /// An event that changes what the model sees, in a way that we cannot read.
            #[serde(skip)]
            Unreadable { kind: String },
            /// Any other event of an unknown type, or whose data does not fit its type.
            #[serde(skip)]
            Other,
        }

        /// The `type` of an [`Event`], without its data.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
        pub enum EventType {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl EventType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl Event {
            /// `None` for an event that we could not read.
            pub fn event_type(&self) -> Option<EventType> {
                match self {
                    $(Self::$variant(_) => Some(EventType::$variant),)*
                    Self::Unreadable { .. } | Self::Other => None,
                }
            }

            fn serialize_data<M: SerializeMap>(&self, line: &mut M) -> Result<(), M::Error> {
                match self {
                    $(Self::$variant(data) => line.serialize_entry("data", data),)*
                    Self::Unreadable { .. } | Self::Other => Ok(()),
                }
            }
        }
    };
}

events! {
    TurnStart(TurnStarted) = "turn/start",
    TurnEnd(TurnEnded) = "turn/end",
    StepStart(Position) = "step/start",
    StepEnd(Position) = "step/end",
    /// Prompts joined a queue, or left it.
    Splice(Splice) = "agent/inbox/spliced",
    SystemMessage(StepMessage) = "system/message",
    UserMessage(UserMessage) = "user/message",
    RequestHeader(RequestHeader) = "request/header",
    RequestContext(RequestContext) = "request/context",
    /// An attempt that gave a message.
    AssistantMessage(Attempt) = "assistant/message",
    /// An attempt that gave no message.
    AssistantAttempt(Attempt) = "assistant/attempt",
    Retry(Retry) = "llm/retry",
    RetryStarted(RetryStarted) = "llm/retry-started",
    /// Ours alone, like the next two, so it is marked as one that other readers may ignore.
    Notice(Notice) = "request/notice",
    RequestSent(RequestSent) = "request/sent",
    ResponseReceived(ResponseReceived) = "response/received",
    ToolCall(CallStarted) = "tool/call",
    ToolResult(ToolResult) = "tool/result",
    Title(Title) = "session/title",
    EndSeed(EndSeed) = "session/end-seed",
    /// With no content, it marks a retry, and takes the place of whatever is done again.
    DeveloperMessage(StepMessage) = "developer/message",
    SummaryStart(SummaryEdge) = "compaction/start",
    Summary(Summary) = "compaction/summary",
    SummaryEnd(SummaryEdge) = "compaction/end",

    // Only upstream writes the rest.
    ImageOffload(ImageOffload) = "image/offload",
    /// Upstream shortened old tool results.
    Prune(Unread) = "compaction/prune",
}

impl Event {
    /// The attempt that this event settles, with or without a message.
    pub fn into_attempt(self) -> Option<Attempt> {
        match self {
            Self::AssistantMessage(attempt) | Self::AssistantAttempt(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// The message that this event shows to the model, whoever wrote it.
    pub fn message(&self) -> Option<&Arc<Message>> {
        match self {
            Self::UserMessage(UserMessage(message))
            | Self::SystemMessage(StepMessage { message, .. })
            | Self::DeveloperMessage(StepMessage { message, .. })
            | Self::ToolResult(ToolResult { message, .. }) => Some(message),
            Self::AssistantMessage(attempt) | Self::AssistantAttempt(attempt) => {
                attempt.message.as_ref()
            }
            _ => None,
        }
    }
}

/// A whole line of a log: an event, and its place.
#[derive(Clone, Debug)]
pub struct LoggedEvent {
    pub seq: u64,
    pub time: i64,
    pub event: Event,
    /// The earlier events that this one answers or replaces.
    pub source_event_seqs: Vec<u64>,
    /// Set on every event that has a message.
    pub surface_op: Option<SurfaceOp>,
}

// Written by hand because `seq` and `time` come between the event's `type` and its `data`.
impl Serialize for LoggedEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(event_type) = self.event.event_type() else {
            return Err(S::Error::custom("an event that was not read cannot be written"));
        };
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("type", &event_type)?;
        line.serialize_entry("seq", &self.seq)?;
        line.serialize_entry("time", &self.time)?;
        self.event.serialize_data(&mut line)?;
        if matches!(
            event_type,
            EventType::Notice | EventType::RequestSent | EventType::ResponseReceived
        ) {
            line.serialize_entry("ignorable", &true)?;
        }
        if !self.source_event_seqs.is_empty() {
            line.serialize_entry("sourceEventSeqs", &self.source_event_seqs)?;
        }
        if let Some(op) = &self.surface_op {
            line.serialize_entry("surfaceOp", op)?;
        }
        line.end()
    }
}
