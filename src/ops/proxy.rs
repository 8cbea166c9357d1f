//! The methods that go with the proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Accepted, Context, Method, Scope};
use crate::config::ProviderConfig;
use crate::{ApiError, ErrorCode};

const LEAST_SECRET_BYTES: usize = 32;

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
