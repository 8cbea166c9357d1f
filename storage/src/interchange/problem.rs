//! Why a log was not imported: a code for programs, and a message for people.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Says which option, if any, would let the log in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ImportFailureCode)]
pub enum FailureCode {
    /// `salvage` keeps what can be kept of it.
    Damaged,
    /// It or its parent differs from the stored session of the same id. `newId` imports it beside that.
    Differs,
    Other,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Problem {
    pub code: FailureCode,
    pub message: String,
}

impl Problem {
    pub fn at_line(self, number: u64) -> Self {
        Self { message: format!("line {number}: {}", self.message), ..self }
    }
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        Self { code: FailureCode::Other, message }
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        error.to_string().into()
    }
}
