//! Import and export. What comes in goes out again with the same bytes; `docs/formats.md` says
//! exactly what that promises.

mod attachments;
mod draft;
mod export;
mod extras;
mod frames;
mod heavy;
mod home;
mod import;
mod incoming;
mod input;
mod ledger;
mod left_out;
mod lineage;
mod lines;
mod mend;
mod parcel;
mod problem;
mod reports;
mod rescue;
mod salvage;
mod selection;
mod settings;
mod sources;
mod spool;
mod sync;
mod waiting;
mod weight;
mod window;
mod zip_reader;
mod zip_writer;

use problem::Problem;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use attachments::find_in_home;
pub use draft::Draft;
pub use export::{ExportError, Exporter, Format, export};
pub use home::{Home, log_name};
pub use import::Importer;
pub use left_out::{LeftOut, Reason};
pub use lineage::{EarlierParent, Fate};
pub use parcel::{ExportedBundle, Item, Parcel};
pub use problem::FailureCode;
pub use rescue::rescue_store;
pub use selection::Selection;
pub use settings::fits_in_a_log;
pub use sources::{Conflicts, Source, discover, find_logs, in_order};
pub use zip_writer::zip_name;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ImportOptions {
    /// Check and report, but store nothing.
    pub dry_run: bool,
    /// Repair a damaged log instead of refusing it.
    pub salvage: bool,
    /// Give a new id to a log that differs from the stored session of the same id.
    pub new_id: bool,
    /// Bring in only what is new: a deleted session stays so, and one that has changed here is no failure.
    pub sync: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ImportStatus)]
pub enum Status {
    Imported,
    /// The log was a longer version of a stored session.
    Extended,
    /// In a sync, the log took the place of an older format, or of a rename's event.
    Replaced,
    /// The store already held all of it or, in a sync, had done so until it was deleted.
    Unchanged,
    Failed,
}

/// What became of one log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = ImportOutcome)]
pub struct Outcome {
    pub source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    /// The id that the log came with, if it could not be stored under that id because it, or an
    /// ancestor that came with it, differs from a stored session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub differs_from: Option<String>,
    pub status: Status,
    pub events: u64,
    /// Present if it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<FailureCode>,
    /// Why it failed, naming the line where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Everything that was dropped or changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Attachments that the log names, but that neither came with it nor are in the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_attachments: Vec<String>,
    /// Present if this is no one log, but stands for so many of this status that are not listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<u64>,
}

impl Outcome {
    pub fn failed(source: &str, session_id: Option<&str>, error: impl ToString) -> Self {
        Self {
            source: reports::clip(source),
            session_id: session_id.map(str::to_owned),
            differs_from: None,
            status: Status::Failed,
            events: 0,
            code: Some(FailureCode::Other),
            error: Some(reports::clip(&error.to_string())),
            notes: Vec::new(),
            missing_attachments: Vec::new(),
            unlisted: None,
        }
    }

    fn refused(source: &str, session_id: Option<&str>, problem: Problem) -> Self {
        Self { code: Some(problem.code), ..Self::failed(source, session_id, problem) }
    }

    /// Stands for `count` logs, in a report that would be too long with each of them.
    pub fn unlisted(source: &str, status: Status, count: u64) -> Self {
        let failures = Self::failed(source, None, format!("{count} more failures are not listed"));
        let failures = Self { unlisted: Some(count), ..failures };
        if status == Status::Failed {
            return failures;
        }
        let notes = vec![format!("{count} more sessions are not listed")];
        Self { status, code: None, error: None, notes, ..failures }
    }
}
