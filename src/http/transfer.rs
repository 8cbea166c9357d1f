//! Routes whose bodies are files: exports, imports and attachments.

use std::io::{self, Read, Write};
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Uri, Version, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use dsh_storage::interchange::{self, EarlierParent, Fate, ImportOptions, Selection};
use dsh_storage::limits::ATTACHMENT_BYTES;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;

use super::openapi::{Binary, Success};
use super::rpc::respond;
use super::{Api, Shared, query};
use crate::lane::apart;
use crate::ops::{Accepted, ExportFormat, Imported, Layout};
use crate::users::{Caller, Scope};
use crate::{ApiError, ErrorCode, images, limits};

/// A transfer holds a thread, so one whose client has stalled this long is dropped.
const STALL: Duration = Duration::from_secs(120);
/// After a refusal this much more is read, so that a client still sending hears the reason.
const DRAIN_BYTES: u64 = 256 << 20;
/// Breaking a body off drops what the connection has not sent yet, so it gets this long to send it.
const BEFORE_BREAKING_OFF: Duration = Duration::from_millis(250);

impl Api {
    fn transfer_slot(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let busy = |_| {
            ErrorCode::LimitReached
                .because(format!("{} imports and exports are under way already", limits::TRANSFERS))
        };
        self.transfer_slots.clone().try_acquire_owned().map_err(busy)
    }
}

/// It stands apart from [`ExportQuery`], whose deserializer cannot take a repeated parameter.
#[derive(IntoParams)]
#[into_params(parameter_in = Query, rename_all = "camelCase")]
struct ExportedSessions {
    /// The sessions to export, unless `all` is true.
    #[param(required = false)]
    session_id: Vec<String>,
}

impl ExportedSessions {
    fn named_in(uri: &Uri) -> Result<Self, ApiError> {
        let pairs = query::parse::<Vec<(String, String)>>(uri)?.into_iter();
        let ids = pairs.filter(|(name, _)| name == "sessionId").map(|(_, id)| id);
        Ok(Self { session_id: ids.collect() })
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", default)]
#[into_params(parameter_in = Query)]
struct ExportQuery {
    all: bool,
    #[param(inline)]
    format: ExportFormat,
    /// Add the sessions' descendants, which is the default for `zip`.
    subagents: Option<bool>,
    /// The client will look for `left-out` lines, so damage need not fail the download.
    skip_damaged: bool,
}

/// Streams sessions as logs, in jsonl, zstd or zip, or for reading, in md or html. A user's token may have only those two.
#[utoipa::path(
    get,
    path = "/api/session.export",
    operation_id = "session.export",
    params(ExportedSessions, ExportQuery),
    responses((status = 200, description = "The file", content(
        (inline(Binary) = "application/x-ndjson"),
        (inline(Binary) = "application/zstd"),
        (inline(Binary) = "application/zip"),
        // It is never sent, but openapi-python-client knows no other media type for a download,
        // and takes the first that it knows.
        (inline(Binary) = "application/octet-stream"),
        (inline(Binary) = "text/markdown"),
        (inline(Binary) = "text/html"),
    ))),
)]
pub(super) async fn export(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    version: Version,
) -> Result<Response, ApiError> {
    let known = [query::names::<ExportedSessions>(), query::names::<ExportQuery>()].concat();
    query::refuse_unknown(&uri, &known)?;
    let ExportQuery { all, format, subagents, skip_damaged } = query::parse(&uri)?;
    if matches!(format.layout(), Layout::Logs(_)) {
        caller.check(Scope::Operator)?;
    }
    let ids = ExportedSessions::named_in(&uri)?.session_id;
    if ids.is_empty() != all {
        return Err(ErrorCode::BadRequest.because("give either sessionId or all=true"));
    }
    if all && version < Version::HTTP_11 {
        let cause = "all=true needs HTTP/1.1: in HTTP/1.0 a backup that broke off would look whole";
        return Err(ErrorCode::BadRequest.because(cause));
    }
    // Users take at most half of the slots, so that they cannot keep a backup from starting.
    let slot = api.transfer_slot()?;
    if caller.token().is_some() && api.transfer_slots.available_permits() < limits::TRANSFERS / 2 {
        return Err(ErrorCode::LimitReached.because("too many exports are under way"));
    }
    let name =
        ids.first().map_or_else(|| "dsh-sessions".to_owned(), |id| interchange::zip_name(id));
    let selection =
        Selection { ids, all, descendants: subagents.unwrap_or(format == ExportFormat::Zip) };

    let (sender, mut pieces) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let mut body = BodyWriter(sender, Handle::current());
        let mut out = io::BufWriter::with_capacity(64 << 10, &mut body);
        let ending = match format.layout() {
            Layout::Logs(format) => api.ops.export(&selection, format, skip_damaged, &mut out),
            Layout::Readable(format) => {
                api.ops.share(&caller, &selection, format, &mut out).map_err(Into::into)
            }
        };
        drop(out);
        body.send(ending.map(|()| None)).ok();
        drop(slot);
    });
    // Until the first piece has been sent, a failure can still be an ordinary error.
    let body = match next_piece(&mut pieces).await? {
        Some(first) => streamed_body(first, pieces),
        None => Body::empty(),
    };
    let (extension, media_type) = format.extension_and_media_type();
    let disposition = format!("attachment; filename=\"{name}.{extension}\"");
    Ok(([(header::CONTENT_TYPE, media_type), (header::CONTENT_DISPOSITION, &disposition)], body)
        .into_response())
}

/// Some of a response's body. `None` marks its proper end.
type Piece = Result<Option<Bytes>, ApiError>;

async fn next_piece(pieces: &mut mpsc::Receiver<Piece>) -> Piece {
    let unfinished = || Err(ErrorCode::Internal.because("the export did not finish"));
    pieces.recv().await.unwrap_or_else(unfinished)
}

/// The status has gone out by the time that this is read, so a failure can only break it off.
fn streamed_body(first: Bytes, pieces: mpsc::Receiver<Piece>) -> Body {
    let rest = stream::try_unfold(pieces, async |mut pieces| match next_piece(&mut pieces).await {
        Ok(piece) => Ok(piece.map(|piece| (piece, pieces))),
        Err(error) => {
            tracing::warn!(%error, "an export was broken off");
            tokio::time::sleep(BEFORE_BREAKING_OFF).await;
            Err(error)
        }
    });
    Body::from_stream(stream::iter([Ok(first)]).chain(rest))
}

/// Feeds a response's body from a blocking thread.
struct BodyWriter(mpsc::Sender<Piece>, Handle);

impl BodyWriter {
    fn send(&self, piece: Piece) -> io::Result<()> {
        self.1
            .block_on(self.0.send_timeout(piece, STALL))
            .map_err(|_| io::Error::other("the client stopped reading"))
    }
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The channel counts pieces, so its memory is bounded only if they are.
        let piece = &bytes[..bytes.len().min(1 << 20)];
        self.send(Ok(Some(Bytes::copy_from_slice(piece)))).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", default)]
#[into_params(parameter_in = Query)]
struct ImportQuery {
    /// What to call the body in reports.
    name: Option<String>,
    /// Check and report, but store nothing.
    dry_run: bool,
    /// Repair a damaged log instead of refusing it.
    salvage: bool,
    /// Give a new id to a log that differs from the stored session of the same id.
    new_id: bool,
    /// Bring in only what is new, as `dsh sync` does. Give a file the same `name` each time.
    sync: bool,
    /// The `differsFrom` of an earlier outcome, whose children are in this body.
    differing_parent: Option<String>,
    /// The id that it took, unless it was refused.
    new_parent_id: Option<String>,
}

/// Imports a log, a bundle or a ZIP archive.
#[utoipa::path(
    post,
    path = "/api/session.import",
    operation_id = "session.import",
    params(ImportQuery),
    request_body(content = inline(Binary), content_type = "application/octet-stream"),
    responses(Success<Imported>),
)]
pub(super) async fn import(State(api): Shared, uri: Uri, body: Body) -> Result<Response, ApiError> {
    query::refuse_unknown(&uri, &query::names::<ImportQuery>())?;
    let ImportQuery { name, dry_run, salvage, new_id, sync, differing_parent, new_parent_id } =
        query::parse(&uri)?;
    let options = ImportOptions { dry_run, salvage, new_id, sync };
    let parent = match (differing_parent, new_parent_id) {
        (Some(id), Some(new_id)) => Some(EarlierParent { id, fate: Fate::Renamed(new_id) }),
        (Some(id), None) => Some(EarlierParent { id, fate: Fate::Refused }),
        (None, Some(_)) => {
            return Err(ErrorCode::BadRequest.because("newParentId needs differingParent"));
        }
        (None, None) => None,
    };
    let slot = api.transfer_slot()?;
    // A broken upload is an error, never the end of the input, which would pass for a torn tail.
    let pieces = stream::unfold(body.into_data_stream(), async |mut body| {
        let piece = timeout(STALL, body.next()).await.map_err(io::Error::other).transpose()?;
        Some((piece.and_then(|piece| piece.map_err(io::Error::other)), body))
    });
    let mut input = SyncIoBridge::new(StreamReader::new(Box::pin(pieces.fuse())));
    let importing = apart(move || {
        let source = name.as_deref().unwrap_or("request body");
        let outcome = api.ops.import(source, &mut input, options, parent.as_ref());
        io::copy(&mut input.take(DRAIN_BYTES), &mut io::sink()).ok();
        // The reply may be megabytes of JSON, so it too is made on this thread.
        let response = respond(None, outcome);
        drop(slot);
        response
    });
    importing.await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct AttachmentQuery {
    /// As a log names it: `sha256:…`.
    id: String,
}

/// Gives an attachment's bytes.
#[utoipa::path(
    get,
    path = "/api/attachment",
    operation_id = "attachment.get",
    params(AttachmentQuery),
    responses((status = 200, description = "The bytes", content(
        (inline(Binary) = "application/octet-stream"),
        (inline(Binary) = "image/*"),
    ))),
)]
pub(super) async fn attachment(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    uri: Uri,
) -> Result<Response, ApiError> {
    query::refuse_unknown(&uri, &query::names::<AttachmentQuery>())?;
    let bytes = api.ops.attachment(caller, &query::parse::<AttachmentQuery>(&uri)?.id).await?;
    // The type comes from the bytes, never from a log, so nothing is ever served as a page.
    let media_type = images::media_type(&bytes).unwrap_or("application/octet-stream");
    Ok(([(header::CONTENT_TYPE, media_type)], bytes).into_response())
}

/// Supplies an attachment that an imported log names.
#[utoipa::path(
    post,
    path = "/api/attachment",
    operation_id = "attachment.supply",
    request_body(content = inline(Binary), content_type = "application/octet-stream"),
    responses(Success<Accepted>),
)]
pub(super) async fn supply_attachment(
    State(api): Shared,
    uri: Uri,
    body: Body,
) -> Result<Response, ApiError> {
    query::refuse_unknown(&uri, &[])?;
    let (bytes, _memory) = api.read_body(body, ATTACHMENT_BYTES).await?;
    Ok(respond(None, api.ops.supply_attachment(bytes).await))
}
