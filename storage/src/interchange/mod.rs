//! Import and export. What comes in goes out again with the same bytes; `docs/formats.md` says
//! exactly what that promises.

mod attachments;
mod export;
mod frames;
mod home;
mod import;
mod incoming;
mod lines;
mod mend;
mod salvage;
mod sources;

use serde::{Deserialize, Serialize};

pub use attachments::find_in_home;
pub use export::{ExportError, Format, Selection, export, zip_name};
pub use home::{Home, log_name};
pub use import::Importer;
pub use sources::{Source, discover};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ImportOptions {
    /// Check and report, but store nothing.
    pub dry_run: bool,
    /// Repair a damaged log instead of refusing it.
    pub salvage: bool,
    /// Give a new id to a log that differs from the stored session of the same id.
    pub new_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Imported,
    /// The log was a longer version of a stored session.
    Extended,
    /// The store already held all of it.
    Unchanged,
    Failed,
}

/// What became of one log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    pub status: Status,
    pub events: u64,
    /// Why it failed, naming the line where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Everything that was dropped or changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Attachments that the log names, but that neither came with it nor are in the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_attachments: Vec<String>,
}

impl Outcome {
    pub fn failed(source: &str, session_id: Option<&str>, error: impl ToString) -> Self {
        Self {
            source: source.to_owned(),
            session_id: session_id.map(str::to_owned),
            status: Status::Failed,
            events: 0,
            error: Some(error.to_string()),
            notes: Vec::new(),
            missing_attachments: Vec::new(),
        }
    }
}
