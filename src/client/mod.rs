//! A client of the HTTP and WebSocket API, as the command line uses it.

mod socket;

use anyhow::Context;
use dsh_storage::interchange::{EarlierParent, Fate, ImportOptions, Outcome, Selection};
use reqwest::{Body, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::json;

pub use socket::{Frame, Socket, StreamFrame};

use crate::http::{Envelope, Imported};
use crate::ops::{Accepted, Method};
use crate::outgoing::http_client;
use crate::{Address, ApiError, ErrorCode};

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    address: Address,
}

impl Client {
    pub fn new(address: Address) -> anyhow::Result<Self> {
        Ok(Self { http: http_client(&address.url.parse()?)?, address })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    fn post(&self, route: &str) -> RequestBuilder {
        self.http.post(format!("{}/api/{route}", self.address.url))
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.bearer_auth(&self.address.token).send().await;
        response
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach the dsh server at {}", self.address.url))
    }

    /// A failure that the server reports is an [`ApiError`].
    pub async fn call<M: Method>(&self, method: M) -> anyhow::Result<M::Value> {
        self.call_as(None, method).await
    }

    pub async fn call_as<M: Method>(
        &self,
        rpc_id: Option<&str>,
        method: M,
    ) -> anyhow::Result<M::Value> {
        let body = json!({"rpcId": rpc_id, "payload": method});
        value_of(self.send(self.post(M::NAME).json(&body)).await?).await
    }

    /// The response, whose body is a JSONL bundle. A session that cannot be read does not fail it,
    /// but is named in it.
    pub async fn export(&self, selection: &Selection) -> anyhow::Result<Response> {
        let ids: Vec<_> = selection.ids.iter().map(|id| ("sessionId", id)).collect();
        let request = self
            .http
            .get(format!("{}/api/session.export", self.address.url))
            .query(&ids)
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

    pub async fn import(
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

    pub async fn supply_attachment(&self, content: Vec<u8>) -> anyhow::Result<()> {
        value_of::<Accepted>(self.send(self.post("attachment").body(content)).await?)
            .await
            .map(drop)
    }
}

async fn value_of<T: DeserializeOwned>(response: Response) -> anyhow::Result<T> {
    let Envelope { result, .. } =
        response.json::<Envelope<T>>().await.context("the server's response cannot be read")?;
    match result.error {
        Some(error) => Err(error.into()),
        None => result.value.context("the server's response has no value"),
    }
}
