//! The providers that a service can call: those of its config, and those that commands have lent it.

use std::collections::{BTreeMap, HashMap};
use std::iter::once;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use dsh_storage::model::Failure;
use parking_lot::{Mutex, RwLock};
use reqwest::Url;

use super::endpoint::Credentials;
use super::{Endpoint, Provider, failure};
use crate::config::variables::{self, Variables, from_environment};
use crate::config::{Config, DEMO, ProviderConfig};
use crate::playback::Recordings;
use crate::redact::Redactor;
use crate::wire::Facts;
use crate::wire::known::Preset;

#[derive(Default)]
pub(crate) struct Providers {
    default_name: String,
    by_name: RwLock<BTreeMap<String, Arc<Provider>>>,
    /// By the `rpcId` of the prompt whose turn they are for.
    offered: Mutex<HashMap<String, Arc<Provider>>>,
    /// By session, for its present turn: its default provider, which also stands in for any other of
    /// the same name.
    lent: RwLock<HashMap<String, Arc<Provider>>>,
    redactor: Arc<Redactor>,
}

impl Providers {
    /// Fails unless the default provider can be called. `redactor` is told every secret.
    pub fn new(config: &Config, redactor: Arc<Redactor>) -> anyhow::Result<Self> {
        let name = config.default_provider();
        let providers = Self { default_name: name.to_owned(), redactor, ..Self::default() };
        providers.add(Provider::demo());
        for (name, config) in config.provider_configs() {
            providers.add(providers.build(&name, &config, &from_environment)?);
        }
        let Ok(default) = providers.get(name) else {
            let known: Vec<_> =
                once(DEMO.to_owned()).chain(config.provider_configs().into_keys()).collect();
            bail!(
                "there is no provider {name:?}; choose one of {}, or give --base-url",
                known.join(", ")
            );
        };
        default.check_key().map_err(|failure| anyhow::anyhow!(failure.message))?;
        ensure!(
            !default.models.is_empty(),
            "provider {name:?} has no default model; name one with --model"
        );
        Ok(providers)
    }

    /// Makes a provider without adding it, and has its secrets masked from now on.
    pub fn build(
        &self,
        name: &str,
        config: &ProviderConfig,
        variables: Variables<'_>,
    ) -> anyhow::Result<Provider> {
        if let Some(path) = &config.recording {
            let recordings = Recordings::load(path)?;
            let models = [&config.models[..], &recordings.models].concat();
            return Ok(Provider {
                name: name.to_owned(),
                models,
                recordings: Some(recordings),
                ..Provider::demo()
            });
        }
        let redactor = &self.redactor;
        let base_url = config.base_url.as_deref().with_context(|| {
            let variable = Preset::all().get(name).and_then(|preset| preset.origin.as_ref());
            let other_way = variable.map(|name| format!(", or {name} in the environment"));
            format!("provider {name:?} needs a base_url{}", other_way.unwrap_or_default())
        })?;
        let base_url =
            Url::parse(base_url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base_url = base_url.with_context(|| {
            format!("the base URL of provider {name:?} must start with http:// or https://")
        })?;
        redactor.add_url(&base_url);
        config
            .variables()
            .filter_map(|name| variables(name))
            .for_each(|value| redactor.add_header(&value));
        let protocol = config.protocol.unwrap_or_default();
        let (host, port) = (base_url.host_str().unwrap_or_default(), base_url.port());
        let at_host = || Preset::all().values().find(|preset| preset.serves(host, port));
        let dialect = config.dialect.or_else(|| Some(at_host()?.dialect)).unwrap_or_default();
        let credentials = Credentials {
            key_header: Facts::of(protocol, dialect, "", &[]).key_header,
            key: config.api_key_env.as_deref().and_then(variables).map(Into::into),
            headers: variables::headers(&config.headers_env, variables)
                .with_context(|| format!("provider {name:?} cannot be used"))?,
            missing_variable: config.variables().find(|name| variables(name).is_none()).cloned(),
        };
        let endpoint = Endpoint::new(&base_url, protocol, credentials, redactor.clone());
        Ok(Provider {
            name: name.to_owned(),
            dialect,
            models: config.models.clone(),
            max_tokens: config.max_tokens,
            window_tokens: config.window_tokens,
            endpoint: Some(endpoint),
            recordings: None,
        })
    }

    pub fn redactor(&self) -> &Arc<Redactor> {
        &self.redactor
    }

    pub fn add(&self, provider: Provider) {
        self.by_name.write().insert(provider.name.clone(), provider.into());
    }

    pub fn lend_to_prompt(&self, rpc_id: String, provider: Provider) {
        self.offered.lock().insert(rpc_id, provider.into());
    }

    /// Gives the session the provider that was lent to its new turn's prompt, or else none.
    pub fn start_turn(&self, session_id: &str, rpc_id: Option<&str>) {
        match rpc_id.and_then(|rpc_id| self.offered.lock().remove(rpc_id)) {
            Some(provider) => self.lent.write().insert(session_id.to_owned(), provider),
            None => self.lent.write().remove(session_id),
        };
    }

    pub fn is_lent_to(&self, session_id: &str) -> bool {
        self.lent.read().contains_key(session_id)
    }

    pub fn all(&self) -> Vec<Arc<Provider>> {
        self.by_name.read().values().cloned().collect()
    }

    pub fn default_name(&self) -> &str {
        &self.default_name
    }

    pub fn get(&self, name: &str) -> Result<Arc<Provider>, Failure> {
        self.by_name.read().get(name).cloned().ok_or_else(|| {
            let advice = "add it to the config file, or choose another";
            Failure::new(
                failure::NO_ADAPTER,
                format!("provider {name:?} is not configured here; {advice}"),
            )
        })
    }

    /// The name of the provider that a session uses if it has chosen none.
    pub fn default_for(&self, session_id: &str) -> String {
        self.lent.read().get(session_id).map_or(&self.default_name, |lent| &lent.name).clone()
    }

    /// The provider that this session means by `name`.
    pub fn get_for(&self, session_id: &str, name: &str) -> Result<Arc<Provider>, Failure> {
        match self.lent.read().get(session_id) {
            Some(lent) if lent.name == name => Ok(lent.clone()),
            _ => self.get(name),
        }
    }
}
