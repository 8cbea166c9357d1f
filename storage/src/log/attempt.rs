//! One call to a provider, as the event that settles it tells it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Position;
use crate::model::{FinishReason, Message, Record, Usage, finish_of};

/// Members of the `response` of an answer's replay state.
pub const ANSWERED_BY: &str = "responseModel";
pub const REQUEST_ID: &str = "requestId";

/// One call to a provider.
#[derive(Clone, Debug, Default, PartialEq, Serialize, ToSchema)]
pub struct Attempt {
    #[serde(flatten)]
    #[schema(inline)]
    pub at: Position,
    /// Absent if the attempt failed or was cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Message>)]
    pub message: Option<Arc<Message>>,
    /// The user stopped the attempt, and the message holds what had been visible.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// Every chunk, with its time. Left out for a reader that asked for no streams.
    #[schema(required = false)]
    pub stream: Vec<Record>,
    /// Why the stream could not be read, if it could not.
    #[serde(skip)]
    pub stream_fault: Option<String>,
}

impl Attempt {
    /// Fails if its stream could not be read. `seq` is for the message.
    pub fn with_whole_stream(self, seq: u64) -> Result<Self, String> {
        match &self.stream_fault {
            Some(fault) => Err(format!("the stream at seq {seq} is malformed: {fault}")),
            None => Ok(self),
        }
    }

    pub fn outcome(&self) -> AttemptOutcome {
        let has_message = self.message.is_some();
        AttemptOutcome::of(has_message, has_message && self.interrupted)
    }

    pub fn finish(&self) -> Option<&FinishReason> {
        finish_of(&self.stream)
    }

    /// The model that the provider named in its answer.
    pub fn answered_by(&self) -> Option<&str> {
        self.noted_of_response(ANSWERED_BY)
    }

    /// What the provider calls the request.
    pub fn request_id(&self) -> Option<&str> {
        let of_failure = || self.finish()?.failure()?.request_id.as_deref();
        self.noted_of_response(REQUEST_ID).or_else(of_failure)
    }

    fn noted_of_response(&self, member: &str) -> Option<&str> {
        self.message.as_ref()?.source.replay_state.as_ref()?["response"][member].as_str()
    }
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AttemptOutcome {
    #[default]
    Answered,
    Stopped,
    Failed,
}

impl AttemptOutcome {
    /// A log marks a stop only on a message, so there an attempt that was stopped before any text
    /// has failed. Whoever ran the attempt knows better.
    pub fn of(has_message: bool, was_stopped: bool) -> Self {
        if was_stopped {
            Self::Stopped
        } else if has_message {
            Self::Answered
        } else {
            Self::Failed
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        }
    }
}
