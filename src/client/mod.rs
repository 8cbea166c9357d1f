//! A client of the HTTP and WebSocket API, as the command line uses it.

mod socket;
mod transfer;

use anyhow::Context;
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::json;

pub use socket::{Frame, Socket, StreamFrame};

use crate::Address;
use crate::http::Envelope;
use crate::ops::Method;
use crate::outgoing::http_client;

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

    /// A failure that the server reports is an [`crate::ApiError`].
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
}

async fn value_of<T: DeserializeOwned>(response: Response) -> anyhow::Result<T> {
    let Envelope { result, .. } =
        response.json::<Envelope<T>>().await.context("the server's response cannot be read")?;
    match result.error {
        Some(error) => Err(error.into()),
        None => result.value.context("the server's response has no value"),
    }
}
