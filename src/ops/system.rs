//! The service and its store as a whole.

use std::collections::BTreeMap;

use dsh_storage::codec::Effort;
use dsh_storage::{ContentId, json, store};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use utoipa::ToSchema;

use super::markdown::{self, Rendered};
use super::{Context, Method, Scope};
use crate::config::ProviderConfig;
use crate::provider::{Protocol, Provider};
use crate::{ApiError, ErrorCode};

/// Lists the configured providers and their models.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ListProviders {}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Providers {
    pub default_provider: String,
    pub providers: Vec<ProviderInfo>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ProviderInfo {
    pub name: String,
    pub protocol: Protocol,
    /// The first is the default. Other names are passed on too.
    pub models: Vec<String>,
    /// False if it needs a key that the service does not have.
    pub ready: bool,
}

impl Method for ListProviders {
    const NAME: &str = "provider.list";
    const SCOPE: Scope = Scope::Operator;
    type Value = Providers;

    async fn run(self, Context { ops, .. }: Context) -> Result<Providers, ApiError> {
        let providers = ops.providers.all().into_iter().map(|provider| ProviderInfo {
            name: provider.name.clone(),
            protocol: provider.protocol(),
            models: provider.models.clone(),
            ready: provider.check_key().is_ok(),
        });
        Ok(Providers {
            default_provider: ops.providers.default_name().to_owned(),
            providers: providers.collect(),
        })
    }
}

/// Adds a provider until the service stops. It is how `dsh chat --base-url` works beside a running
/// server, and needs a key from the data directory: the token alone cannot point the service at a URL.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LendProvider {
    pub owner_key: String,
    /// As a provider's table in the config file. Absent for the demo.
    #[schema(value_type = Option<BTreeMap<String, serde_json::Value>>)]
    pub config: Option<ProviderConfig>,
    /// The values of the variables that `config` names.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
    /// Lends it to one prompt's turn alone, as the session's default.
    pub to: Option<Borrower>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Borrower {
    pub rpc_id: String,
    /// What the session calls the provider.
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Lent {
    pub provider: String,
}

impl super::Operations {
    pub(super) fn check_owner(&self, key: &str) -> Result<(), ApiError> {
        if bool::from(key.as_bytes().ct_eq(self.owner_key.as_bytes())) {
            return Ok(());
        }
        Err(ErrorCode::Forbidden.because("only the owner of the data directory may add a provider"))
    }
}

impl Method for LendProvider {
    const NAME: &str = "provider.lend";
    const SCOPE: Scope = Scope::Operator;
    type Value = Lent;

    async fn run(self, Context { ops, .. }: Context) -> Result<Lent, ApiError> {
        ops.check_owner(&self.owner_key)?;
        let name = match &self.to {
            Some(borrower) => borrower.name.clone(),
            None => {
                // The same endpoint and keys get the same name, and never a configured provider's.
                // The owner key is hashed too, so the name says nothing of the others.
                let digest = ContentId::of(json::to_string(&self).as_bytes()).to_string();
                format!("lent-{}", &digest[digest.len() - 8..])
            }
        };
        let provider = match &self.config {
            Some(config) => ops
                .providers
                .build(&name, config, &|variable| self.variables.get(variable).cloned())
                .map_err(|error| ErrorCode::BadRequest.because(format!("{error:#}")))?,
            None => Provider { name: name.clone(), ..Provider::demo() },
        };
        match self.to {
            Some(borrower) => ops.providers.lend_to_prompt(borrower.rpc_id, provider),
            None => ops.providers.add(provider),
        }
        Ok(Lent { provider: name })
    }
}

/// Gives figures for the whole store.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StoreStats {}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StoreFigures(pub store::StoreStats);

impl Method for StoreStats {
    const NAME: &str = "store.stats";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = StoreFigures;

    async fn run(self, Context { ops, .. }: Context) -> Result<StoreFigures, ApiError> {
        ops.store.survey(|store| store.stats()).await.map(StoreFigures)
    }
}

/// Checks every record, and lists the faults found.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Verify {}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Verified(pub store::Verification);

impl Method for Verify {
    const NAME: &str = "store.verify";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = Verified;

    async fn run(self, Context { ops, .. }: Context) -> Result<Verified, ApiError> {
        ops.store.scan(|store| store.verify()).await.map(Verified)
    }
}

/// Compresses everything, gives free space back, and removes deleted text from the file.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Compact {
    /// Smaller still, but much slower to read.
    #[serde(default)]
    pub archive: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Compacted(pub store::Compaction);

impl Method for Compact {
    const NAME: &str = "store.compact";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = Compacted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Compacted, ApiError> {
        let effort = if self.archive { Effort::Archive } else { Effort::Strong };
        ops.store.scan(move |store| store.compact(effort)).await.map(Compacted)
    }
}

/// Renders Markdown as HTML that is safe to insert: no raw HTML, script links or remote images.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RenderMarkdown {
    pub texts: Vec<String>,
    /// The texts are still growing, so each one's last block is left out.
    #[serde(default)]
    pub partial: bool,
    /// False leaves code as it is, which is much faster.
    pub highlight: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Documents {
    pub documents: Vec<Rendered>,
}

impl Method for RenderMarkdown {
    const NAME: &str = "markdown.render";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = Documents;

    async fn run(self, Context { ops, .. }: Context) -> Result<Documents, ApiError> {
        let render =
            move || markdown::render_all(&self.texts, self.partial, self.highlight != Some(false));
        Ok(Documents { documents: ops.store.reads.run(render).await?? })
    }
}
