//! A session that an export was asked for and does not hold. The export itself says so, so that
//! the file cannot be taken for a whole backup later.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::log::LineError;
use crate::{StoreError, json, limits};

/// The `type` of the line that stands in the session's place in a bundle.
pub(super) const LINE_TYPE: &str = "left-out";
/// The entry of a ZIP archive that holds those lines.
pub(super) const ZIP_ENTRY: &str = "left-out.ndjson";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "left-out", rename_all = "camelCase")]
pub struct LeftOut {
    pub session_id: String,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    /// It was deleted while the export ran, so the export lacks nothing that the store has.
    Deleted,
    Damaged,
}

impl LeftOut {
    /// Gives `error` back if it is not the fault of this one session, and so must stop the export.
    pub(super) fn because(id: &str, error: StoreError) -> Result<Self, StoreError> {
        let (reason, message) = match error {
            StoreError::NotFound(_) => {
                (Reason::Deleted, format!("session {id:?} was deleted during the export"))
            }
            StoreError::Damaged { seq, cause, .. } => {
                let placed = StoreError::Damaged { session: Some(id.to_owned()), seq, cause };
                (Reason::Damaged, placed.to_string())
            }
            other => return Err(other),
        };
        Ok(Self { session_id: id.to_owned(), reason, message })
    }

    pub(super) fn to_line(&self) -> String {
        json::to_string(self) + "\n"
    }

    pub(super) fn from_line(line: &str) -> Result<Self, LineError> {
        Ok(serde_json::from_str(line)?)
    }
}

/// What an import tells the user on meeting such a line.
pub(super) fn note(line: &str) -> String {
    if line.len() <= limits::LIGHT_LINE_BYTES
        && let Ok(left_out) = LeftOut::from_line(line)
    {
        return format!("the export lacks a session: {left_out}");
    }
    "the export lacks a session".to_owned()
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
