//! Export and import, from the client's side.

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::Context;
use dsh_storage::ContentId;
use dsh_storage::interchange::{
    EarlierParent, ExportError, ExportedBundle, Fate, ImportOptions, Item, Outcome, Selection,
    Status, find_in_home,
};
use futures_util::TryStreamExt;
use reqwest::{Body, Response};
use tokio::runtime::Handle;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{Client, value_of};
use crate::ops::{Accepted, ExportFormat, Imported};
use crate::{ApiError, ErrorCode};

impl Client {
    /// Each of the sessions in turn, or why it is left out. It blocks, as does the iterator.
    pub(crate) fn read_sessions(
        &self,
        selection: &Selection,
    ) -> anyhow::Result<impl Iterator<Item = Result<Item, ExportError>> + use<>> {
        let body =
            BufReader::with_capacity(64 << 10, self.download(selection, ExportFormat::Jsonl)?);
        Ok(ExportedBundle::new(body)?)
    }

    /// It blocks, as does the reader.
    pub(crate) fn download(
        &self,
        selection: &Selection,
        format: ExportFormat,
    ) -> anyhow::Result<impl Read + use<>> {
        let broke_off = |error| io::Error::other(format!("the export broke off: {error}"));
        let response = Handle::current().block_on(self.export(selection, format))?;
        Ok(SyncIoBridge::new(StreamReader::new(response.bytes_stream().map_err(broke_off))))
    }

    /// Imports one input, and then supplies the attachments that it names from `home`, an upstream home.
    pub(crate) async fn upload(
        &self,
        name: &str,
        mut input: impl Read + Send + 'static,
        home: Option<&Path>,
        options: ImportOptions,
        parent: Option<&EarlierParent>,
    ) -> anyhow::Result<Vec<Outcome>> {
        const PIPE_BYTES: usize = 256 << 10;
        let (reader, writer) = tokio::io::duplex(PIPE_BYTES);
        let mut writer = SyncIoBridge::new(writer);
        let copying = tokio::task::spawn_blocking(move || {
            io::copy(&mut input, &mut writer).and(writer.shutdown())
        });
        // A failed read breaks the upload off, so that the server does not take it for a shorter log.
        let ending =
            futures_util::stream::once(async { copying.await?.map(|()| bytes::Bytes::new()) });
        let body =
            futures_util::StreamExt::chain(ReaderStream::with_capacity(reader, PIPE_BYTES), ending);
        let mut outcomes =
            self.import(name, options, parent, reqwest::Body::wrap_stream(body)).await?;
        for outcome in outcomes.iter_mut().filter(|outcome| outcome.status != Status::Failed) {
            for id in std::mem::take(&mut outcome.missing_attachments) {
                match home.zip(ContentId::parse(&id)).and_then(|(home, id)| find_in_home(home, id))
                {
                    Some(_) if options.dry_run => {}
                    Some(content) => self.supply_attachment(content).await?,
                    None => outcome.missing_attachments.push(id),
                }
            }
        }
        Ok(outcomes)
    }

    /// A session that cannot be read does not fail a bundle, but is named in it.
    async fn export(
        &self,
        selection: &Selection,
        format: ExportFormat,
    ) -> anyhow::Result<Response> {
        let ids: Vec<_> = selection.ids.iter().map(|id| ("sessionId", id)).collect();
        let request = self
            .http
            .get(format!("{}/api/session.export", self.address.url))
            .query(&ids)
            .query(&[("format", format)])
            .query(&[("skipDamaged", true)]);
        let response = self
            .send(request.query(&[("all", selection.all), ("subagents", selection.descendants)]))
            .await?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(value_of::<()>(response).await.err().context("the export failed")?)
        }
    }

    async fn import(
        &self,
        name: &str,
        options: ImportOptions,
        parent: Option<&EarlierParent>,
        body: Body,
    ) -> anyhow::Result<Vec<Outcome>> {
        let parent = match parent {
            Some(EarlierParent { id, fate: Fate::Renamed(new_id) }) => {
                vec![("differingParent", id), ("newParentId", new_id)]
            }
            Some(EarlierParent { id, fate: Fate::Refused }) => vec![("differingParent", id)],
            Some(EarlierParent { fate: Fate::Kept, .. }) | None => Vec::new(),
        };
        let request = self
            .post("session.import")
            .query(&[("name", name)])
            .query(&options)
            .query(&parent)
            .body(body);
        let imported: Imported =
            match value_of(self.send(request).await?).await.map_err(anyhow::Error::downcast) {
                Ok(imported) => imported,
                Err(Ok(ApiError {
                    code: ErrorCode::ImportFailed, details: Some(details), ..
                })) => serde_json::from_value(*details)?,
                Err(error) => return Err(error.map_or_else(|other| other, Into::into)),
            };
        Ok(imported.sessions)
    }

    async fn supply_attachment(&self, content: Vec<u8>) -> anyhow::Result<()> {
        value_of::<Accepted>(self.send(self.post("attachment").body(content)).await?)
            .await
            .map(drop)
    }
}
