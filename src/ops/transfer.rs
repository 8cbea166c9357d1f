//! The operations whose input or output is a file: export, import and attachments. A transport gives
//! them a reader or a writer, so those that are not `async` block.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use dsh_storage::interchange::{
    EarlierParent, ExportError, Exporter, Format, ImportOptions, Importer, Item, LeftOut, Outcome,
    Reason, Selection, Status,
};
use dsh_storage::view::Label;
use dsh_storage::{ContentId, Store, StoreError, json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::share::Readable;
use super::{Accepted, Operations};
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

/// The reply to an import lists outcomes until it is this large, and counts the rest.
const LISTED_BYTES: usize = 2 << 20;

/// The kinds of file that sessions are exported as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ExportFormat {
    #[default]
    Jsonl,
    Zstd,
    Zip,
    Md,
    Html,
}

pub(crate) enum Layout {
    Logs(Format),
    Readable(Readable),
}

impl From<Readable> for ExportFormat {
    fn from(format: Readable) -> Self {
        match format {
            Readable::Markdown => Self::Md,
            Readable::Html => Self::Html,
        }
    }
}

impl ExportFormat {
    pub fn layout(self) -> Layout {
        match self {
            Self::Jsonl => Layout::Logs(Format::Jsonl),
            Self::Zstd => Layout::Logs(Format::Zstd),
            Self::Zip => Layout::Logs(Format::Zip),
            Self::Md => Layout::Readable(Readable::Markdown),
            Self::Html => Layout::Readable(Readable::Html),
        }
    }

    pub fn extension_and_media_type(self) -> (&'static str, &'static str) {
        match self {
            Self::Jsonl => ("jsonl", "application/x-ndjson"),
            Self::Zstd => ("jsonl.zstd", "application/zstd"),
            Self::Zip => ("zip", "application/zip"),
            Self::Md => ("md", "text/markdown; charset=utf-8"),
            Self::Html => ("html", "text/html; charset=utf-8"),
        }
    }
}

impl Operations {
    /// Each of the sessions in turn, or why it is left out.
    pub fn read_sessions(
        &self,
        selection: &Selection,
    ) -> Result<impl Iterator<Item = Result<Item, ExportError>> + use<'_>, ApiError> {
        Ok(selection.read(&self.store)?)
    }

    /// Writes every session that can be read. Unless the caller looks for `left-out` lines, and says
    /// so with `skip_damaged`, damage then fails the export: a partial backup must not pass for whole.
    pub fn export(
        &self,
        selection: &Selection,
        format: Format,
        skip_damaged: bool,
        out: impl Write,
    ) -> Result<(), ApiError> {
        let unwritable = |error: io::Error| ErrorCode::Internal.because(error);
        let items = self.read_sessions(selection)?;
        let (mut exporter, mut ending) = (Exporter::new(format, out).map_err(unwritable)?, Ok(()));
        for item in items {
            let item = item.map_err(|error| match error {
                ExportError::Store(error) => error.into(),
                other => ErrorCode::Internal.because(other),
            })?;
            if let Item::LeftOut(left_out) = &item
                && !skip_damaged
            {
                if selection.ids.contains(&left_out.session_id) {
                    return Err(refusal(left_out));
                }
                if left_out.reason == Reason::Damaged {
                    ending = Err(refusal(left_out));
                }
            }
            exporter.add(item).map_err(unwritable)?;
        }
        exporter.finish().map_err(unwritable)?;
        ending
    }

    /// For importing any number of inputs. Viewers hear of each session before `report` does.
    pub fn importer<'a>(
        &'a self,
        options: ImportOptions,
        mut report: impl FnMut(Outcome) + 'a,
    ) -> Result<Importer<'a>, ApiError> {
        if !options.dry_run
            && let Some(fault) = self.store.fault()
        {
            return Err(fault.into());
        }
        Ok(Importer::new(&self.store, options, move |outcome| {
            match (outcome.status, &outcome.session_id) {
                _ if options.dry_run => {}
                (Status::Imported, Some(id)) => self.hub.session_added(id),
                (Status::Extended, Some(id)) => self.hub.session_extended(id),
                (Status::Replaced, Some(id)) => self.hub.session_replaced(id),
                _ => {}
            }
            report(outcome);
        }))
    }

    /// Imports one input. If any log in it fails, the error's `details` hold every outcome.
    pub fn import(
        &self,
        source: &str,
        input: impl Read,
        options: ImportOptions,
        parent: Option<&EarlierParent>,
    ) -> Result<Imported, ApiError> {
        let mut reply = ImportReply::default();
        let mut importer = self.importer(options, |outcome| reply.add(outcome))?;
        importer.import_after(parent, source, input, None);
        importer.finish();
        reply.finish(source)
    }

    pub async fn attachment(&self, caller: Caller, id: &str) -> Result<Vec<u8>, ApiError> {
        let missing = || ErrorCode::NotFound.because("there is no such attachment");
        let id = ContentId::parse(id).ok_or_else(missing)?;
        let read = move |store: &Store| {
            if reaches_attachment(store, &caller, id)? {
                store.public_attachment(id)
            } else {
                Ok(None)
            }
        };
        self.store.read(read).await?.ok_or_else(missing)
    }

    /// Takes the bytes of an attachment that a stored log names.
    pub async fn supply_attachment(&self, content: bytes::Bytes) -> Result<Accepted, ApiError> {
        self.store.blocking(move |store| store.supply_attachment(&content)).await?;
        Ok(Accepted { accepted: true })
    }
}

/// Whether one of the caller's sessions names it.
fn reaches_attachment(store: &Store, caller: &Caller, id: ContentId) -> Result<bool, StoreError> {
    let Some(token) = caller.token() else { return Ok(true) };
    let sessions = match &token.grant.session {
        Some(only) => vec![only.id.clone()],
        None => store.labelled(Label::User(token.user()))?,
    };
    let names_it = |session: &String| caller.session(store, session)?.names_attachment(id);
    Ok(sessions.iter().any(|session| names_it(session) == Ok(true)))
}

fn refusal(left_out: &LeftOut) -> ApiError {
    match left_out.reason {
        Reason::Deleted => ErrorCode::SessionNotFound.because(left_out),
        Reason::Damaged => ErrorCode::SessionDamaged.because(left_out),
    }
}

/// What became of each log.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub sessions: Vec<Outcome>,
}

/// Gathers outcomes into a reply whose size does not follow the number of logs.
#[derive(Default)]
struct ImportReply {
    listed: Vec<Outcome>,
    listed_bytes: usize,
    listed_failures: u64,
    unlisted: BTreeMap<Status, u64>,
}

impl ImportReply {
    fn add(&mut self, outcome: Outcome) {
        // Failures have room of their own, since they are what the caller must act on.
        if outcome.status == Status::Failed
            && self.listed_failures < 2 * dsh_storage::limits::REPORTED_FAILURES
        {
            self.listed_failures += 1;
            self.listed.push(outcome);
        } else if self.listed_bytes < LISTED_BYTES {
            self.listed_bytes += json::to_string(&outcome).len();
            self.listed.push(outcome);
        } else {
            *self.unlisted.entry(outcome.status).or_default() += outcome.unlisted.unwrap_or(1);
        }
    }

    fn finish(self, source: &str) -> Result<Imported, ApiError> {
        let mut sessions = self.listed;
        let unlisted = self.unlisted.into_iter();
        sessions.extend(unlisted.map(|(status, count)| Outcome::unlisted(source, status, count)));
        let first_failure = sessions
            .iter()
            .find_map(|outcome| Some(format!("{}: {}", outcome.source, outcome.error.as_ref()?)));
        let imported = Imported { sessions };
        let Some(message) = first_failure else { return Ok(imported) };
        let details = Some(serde_json::json!(imported).into());
        Err(ApiError { details, ..ErrorCode::ImportFailed.because(message) })
    }
}
