//! The ways in which a turn ends.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::model::Failure;
use crate::model::schema::open_union;

/// The `reason` of a turn's last event.
#[derive(Clone, Debug, PartialEq)]
pub enum TurnEnd {
    Completed,
    /// The answer was cut off at the output cap.
    MaxTokens,
    Error(Failure),
    Cancelled,
    /// The process stopped, or could not write.
    Interrupted,
    /// The session is a fork that was made inside the turn.
    Forked,
    /// Any other reason that an imported log gives.
    Other(Value),
}

/// No reason was given.
impl Default for TurnEnd {
    fn default() -> Self {
        Self::Other(Value::Null)
    }
}

impl TurnEnd {
    /// The reason's `kind` in the log.
    pub fn kind(&self) -> &str {
        match self {
            Self::Completed => "completed",
            Self::MaxTokens => "max-tokens",
            Self::Error(_) => "error",
            Self::Cancelled => "aborted",
            Self::Interrupted => "interrupted",
            Self::Forked => "forked",
            Self::Other(reason) => reason["kind"].as_str().unwrap_or_default(),
        }
    }
}

/// Why a turn ended.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Spelled {
    Completed,
    MaxTokens,
    Error { error: Failure },
    Aborted { reason: StoppedBy },
    Interrupted,
    Forked,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct StoppedBy {
    /// Always `user` in our own logs.
    kind: String,
}

open_union!(TurnEnd, Spelled, "kind");

impl Serialize for TurnEnd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let spelled = match self {
            Self::Completed => Spelled::Completed,
            Self::MaxTokens => Spelled::MaxTokens,
            Self::Error(failure) => Spelled::Error { error: failure.clone() },
            Self::Cancelled => Spelled::Aborted { reason: StoppedBy { kind: "user".to_owned() } },
            Self::Interrupted => Spelled::Interrupted,
            Self::Forked => Spelled::Forked,
            Self::Other(reason) => return reason.serialize(serializer),
        };
        spelled.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TurnEnd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let reason = Value::deserialize(deserializer)?;
        Ok(match Spelled::deserialize(&reason) {
            Ok(Spelled::Completed) => Self::Completed,
            Ok(Spelled::MaxTokens) => Self::MaxTokens,
            Ok(Spelled::Error { error }) => Self::Error(error),
            Ok(Spelled::Aborted { .. }) => Self::Cancelled,
            Ok(Spelled::Interrupted) => Self::Interrupted,
            Ok(Spelled::Forked) => Self::Forked,
            // The earliest logs do not say who stopped a turn.
            Err(_) if reason["kind"] == Self::Cancelled.kind() => Self::Cancelled,
            Err(_) => Self::Other(reason),
        })
    }
}
