//! Routes whose bodies are files: exports, imports and attachments.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use dsh_storage::interchange::{self, Format, ImportOptions, Importer, Outcome, Selection, Status};
use dsh_storage::{ContentId, limits::ATTACHMENT_BYTES};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::ToSchema;

use super::methods::Accepted;
use super::rpc::respond;
use super::{Api, Shared};
use crate::{ApiError, ErrorCode, images, limits};

/// A transfer holds a thread, so one whose client has stalled this long is dropped.
const STALL: Duration = Duration::from_secs(120);
/// After a refusal this much more is read, so that a client still sending hears the reason.
const DRAIN_BYTES: u64 = 256 << 20;

type Parameters<T> = Result<Query<T>, QueryRejection>;

fn parameters<T>(query: Parameters<T>) -> Result<T, ApiError> {
    query
        .map(|Query(parameters)| parameters)
        .map_err(|error| ErrorCode::BadRequest.because(error.body_text()))
}

impl Api {
    fn transfer_slot(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let busy = |_| {
            ErrorCode::LimitReached
                .because(format!("{} imports and exports are under way already", limits::TRANSFERS))
        };
        self.transfer_slots.clone().try_acquire_owned().map_err(busy)
    }
}

#[derive(Deserialize)]
pub(super) struct ExportQuery {
    #[serde(default)]
    format: Format,
    #[serde(default)]
    all: bool,
    subagents: Option<bool>,
}

pub(super) async fn export(
    State(api): Shared,
    query: Parameters<ExportQuery>,
    pairs: Parameters<Vec<(String, String)>>,
) -> Result<Response, ApiError> {
    let ExportQuery { format, all, subagents } = parameters(query)?;
    let ids: Vec<_> = parameters(pairs)?
        .into_iter()
        .filter_map(|(key, id)| (key == "sessionId").then_some(id))
        .collect();
    if ids.is_empty() != all {
        return Err(ErrorCode::BadRequest.because("give either sessionId or all=true"));
    }
    let slot = api.transfer_slot()?;
    let name =
        ids.first().map_or_else(|| "dsh-sessions".to_owned(), |id| interchange::zip_name(id));
    let selection = Selection { ids, all, descendants: subagents.unwrap_or(format == Format::Zip) };
    let ids = api.service.blocking(move |store| selection.resolve(store)).await?;

    let (sender, mut pieces) = mpsc::channel(4);
    let store = api.service.store.clone();
    tokio::task::spawn_blocking(move || {
        let out =
            io::BufWriter::with_capacity(64 << 10, BodyWriter(sender.clone(), Handle::current()));
        // The status has gone out, so a failure can only break the body off.
        let ending = interchange::export(&store, &ids, format, out).map_err(|error| {
            tracing::warn!(%error, "an export was broken off");
            io::Error::other(error)
        });
        BodyWriter(sender, Handle::current()).send(ending.map(|()| None)).ok();
        drop(slot);
    });
    let unfinished = || Err(io::Error::other("the export did not finish"));
    let body = stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|piece| piece.unwrap_or_else(unfinished).transpose())
    });
    let (extension, media_type) = match format {
        Format::Jsonl => ("jsonl", "application/x-ndjson"),
        Format::Zstd => ("jsonl.zstd", "application/zstd"),
        Format::Zip => ("zip", "application/zip"),
    };
    let disposition = format!("attachment; filename=\"{name}.{extension}\"");
    Ok((
        [(header::CONTENT_TYPE, media_type), (header::CONTENT_DISPOSITION, &disposition)],
        Body::from_stream(body),
    )
        .into_response())
}

/// Feeds a response body from a blocking thread. `None` marks its proper end.
struct BodyWriter(mpsc::Sender<io::Result<Option<Bytes>>>, Handle);

impl BodyWriter {
    fn send(&self, piece: io::Result<Option<Bytes>>) -> io::Result<()> {
        self.1
            .block_on(self.0.send_timeout(piece, STALL))
            .map_err(|_| io::Error::other("the client stopped reading"))
    }
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Ok(Some(Bytes::copy_from_slice(bytes)))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Deserialize)]
pub(super) struct ImportName {
    /// What to call the body in reports.
    name: Option<String>,
}

/// What became of each log.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    #[schema(value_type = Vec<Object>)]
    pub sessions: Vec<Outcome>,
}

pub(super) async fn import(
    State(api): Shared,
    name: Parameters<ImportName>,
    options: Parameters<ImportOptions>,
    body: Body,
) -> Result<Response, ApiError> {
    let (name, options, slot) =
        (parameters(name)?.name, parameters(options)?, api.transfer_slot()?);
    if let Some(fault) = api.service.store.fault() {
        return Err(fault.into());
    }
    // A broken upload is an error, never the end of the input, which would pass for a torn tail.
    let pieces = stream::unfold(body.into_data_stream(), async |mut body| {
        let piece = timeout(STALL, body.next()).await.map_err(io::Error::other).transpose()?;
        Some((piece.and_then(|piece| piece.map_err(io::Error::other)), body))
    });
    let (mut input, hub) = (
        SyncIoBridge::new(StreamReader::new(Box::pin(pieces.fuse()))),
        Arc::clone(&api.service.hub),
    );
    let importing = api.service.blocking(move |store| {
        let mut sessions = Vec::new();
        let mut importer = Importer::new(store, options, |outcome| {
            match (outcome.status, outcome.session_id.as_ref().filter(|_| !options.dry_run)) {
                (Status::Imported, Some(id)) => hub.session_added(id),
                (Status::Extended, Some(id)) => hub.session_updated(id, true),
                _ => {}
            }
            sessions.push(outcome);
        });
        importer.import(name.as_deref().unwrap_or("request body"), &mut input, None);
        importer.finish();
        io::copy(&mut input.take(DRAIN_BYTES), &mut io::sink()).ok();
        drop(slot);
        Ok(Imported { sessions })
    });
    let imported = importing.await?;
    match imported
        .sessions
        .iter()
        .find_map(|outcome| Some(format!("{}: {}", outcome.source, outcome.error.as_ref()?)))
    {
        Some(message) => Err(ApiError {
            details: Some(serde_json::json!(imported).into()),
            ..ErrorCode::ImportFailed.because(message)
        }),
        None => Ok(respond(None, Ok(imported))),
    }
}

#[derive(Deserialize)]
pub(super) struct AttachmentQuery {
    id: String,
}

pub(super) async fn attachment(
    State(api): Shared,
    query: Parameters<AttachmentQuery>,
) -> Result<Response, ApiError> {
    let missing = || ErrorCode::NotFound.because("there is no such attachment");
    let id = ContentId::parse(&parameters(query)?.id).ok_or_else(missing)?;
    let bytes =
        api.service.blocking(move |store| store.public_attachment(id)).await?.ok_or_else(missing)?;
    // The type comes from the bytes, never from a log, so nothing is ever served as a page.
    let media_type = images::media_type(&bytes).unwrap_or("application/octet-stream");
    Ok(([(header::CONTENT_TYPE, media_type)], bytes).into_response())
}

pub(super) async fn supply_attachment(
    State(api): Shared,
    body: Body,
) -> Result<Response, ApiError> {
    let (bytes, _memory) = api.read_body(body, ATTACHMENT_BYTES).await?;
    api.service.blocking(move |store| store.supply_attachment(&bytes)).await?;
    Ok(respond(None, Ok(Accepted { accepted: true })))
}
