//! The methods that go with the proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dsh_storage::codec::Streams;
use dsh_storage::log::Event;
use dsh_storage::{StoreError, json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Accepted, Context, Method, Scope};
use crate::config::ProviderConfig;
use crate::exchange::SentRequests;
use crate::{ApiError, ErrorCode};

const LEAST_SECRET_BYTES: usize = 32;

/// Gives the request of an attempt that came through the proxy, as it was sent, with keys masked.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GetRequest {
    pub session_id: String,
    /// The attempt's seq, as `session.stats` lists it.
    pub seq: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SentRequest {
    pub protocol: String,
    pub url: String,
    /// A body that is not JSON is given as a string.
    #[schema(value_type = serde_json::Value)]
    pub body: Box<RawValue>,
}

impl Method for GetRequest {
    const NAME: &str = "session.request";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = SentRequest;

    async fn run(self, Context { ops, .. }: Context) -> Result<SentRequest, ApiError> {
        let read = move |store: &dsh_storage::Store| {
            let session = store.session(&self.session_id)?;
            session.attempt(self.seq)?;
            let (mut requests, mut last) = (SentRequests::default(), None);
            session.entries(0..self.seq, Streams::Omit, |entry| {
                requests.follow(&entry);
                last = Some(entry.event);
            })?;
            let (Some(Event::RequestSent(sent)), Some(body)) = (last, requests.latest_body())
            else {
                return Err(StoreError::Invalid(
                    "the request of this attempt was not kept".to_owned(),
                ));
            };
            Ok((sent, String::from_utf8_lossy(&body).into_owned()))
        };
        let (sent, text) = ops.store.read(read).await?;
        let body =
            serde_json::from_str(&text).or_else(|_| RawValue::from_string(json::to_string(&text)));
        Ok(SentRequest {
            protocol: sent.protocol,
            url: sent.url,
            body: body.map_err(|error| ErrorCode::Internal.because(error))?,
        })
    }
}

/// For `dsh record`. For a minute, `/record/SECRET/NAME` records what it passes on to that base URL.
/// Calling it again renews that. Like `provider.lend`, it needs a key from the data directory.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OpenRun {
    pub owner_key: String,
    /// At least 32 random characters.
    pub secret: String,
    /// By name.
    pub base_urls: BTreeMap<String, String>,
}

/// Ends what `proxy.open` began, and answers once all is on disk.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CloseRun {
    pub secret: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecordedSessions {
    pub session_ids: BTreeSet<String>,
}

impl Method for OpenRun {
    const NAME: &str = "proxy.open";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Accepted, ApiError> {
        ops.check_owner(&self.owner_key)?;
        if self.secret.len() < LEAST_SECRET_BYTES {
            return Err(ErrorCode::BadRequest.because("the secret is too short"));
        }
        let mut providers = BTreeMap::new();
        for (name, base_url) in self.base_urls {
            let config = ProviderConfig { base_url: Some(base_url), ..ProviderConfig::default() };
            let provider = ops.providers.build(&name, &config, &|_| None);
            providers.insert(
                name,
                Arc::new(provider.map_err(|error| ErrorCode::BadRequest.because(error))?),
            );
        }
        ops.proxy.runs.open(self.secret, providers);
        Ok(Accepted { accepted: true })
    }
}

impl Method for CloseRun {
    const NAME: &str = "proxy.close";
    const SCOPE: Scope = Scope::Operator;
    type Value = RecordedSessions;

    async fn run(self, Context { ops, .. }: Context) -> Result<RecordedSessions, ApiError> {
        Ok(RecordedSessions { session_ids: ops.proxy.runs.close(&self.secret, &ops.store).await? })
    }
}
