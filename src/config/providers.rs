//! How the presets, the config file and the command line add up to a set of providers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use reqwest::Url;
use serde::{Deserialize, Serialize};

use super::Config;
use super::variables::from_environment;
use crate::wire::known::Preset;
use crate::wire::{Dialect, Protocol};

/// The built-in provider that is not a model.
pub const DEMO: &str = "demo";
/// The provider that `--base-url` defines.
const CUSTOM: &str = "custom";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderConfig {
    pub base_url: Option<String>,
    pub protocol: Option<Protocol>,
    pub dialect: Option<Dialect>,
    /// The variable that holds the key. Keys themselves stay out of files.
    pub api_key_env: Option<String>,
    /// Further headers, each with the variable that holds its value.
    pub headers_env: BTreeMap<String, String>,
    /// The first is the default.
    pub models: Vec<String>,
    pub max_tokens: Option<u64>,
    /// The context window of its models, for sessions that state none.
    pub window_tokens: Option<u64>,
    /// An export, whose answers are given in place of a model's.
    pub recording: Option<PathBuf>,
}

/// The command line's choice of model.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelChoice {
    /// A preset (deepseek, anthropic, openai, azure, gemini, mistral, groq, openrouter, ollama,
    /// lmstudio, llamacpp, vllm, demo) or a provider from the config file
    #[arg(long, value_name = "NAME", conflicts_with = "base_url")]
    pub provider: Option<String>,
    /// The model's name, passed on unchecked
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Any endpoint. It gets DSH_API_KEY if that is set, and never a preset's key
    #[arg(long, value_name = "URL")]
    pub base_url: Option<String>,
    /// The protocol of --base-url [default: chat]
    #[arg(long, requires = "base_url")]
    pub protocol: Option<Protocol>,
}

/// A preset's base URL, unless that depends on a variable which is not set.
fn base_url_of(preset: &Preset) -> Option<String> {
    let Some(variable) = &preset.origin else { return Some(preset.base_url.clone()) };
    let mut url = Url::parse(&from_environment(variable)?).ok().filter(Url::has_host)?;
    url.set_path(preset.base_url.splitn(4, '/').last()?);
    Some(url.into())
}

impl ProviderConfig {
    fn or(self, preset: &Preset) -> Self {
        let host = self.base_url.as_ref().and_then(|url| Url::parse(url.trim()).ok());
        let is_elsewhere =
            host.is_some_and(|url| !preset.serves(url.host_str().unwrap_or_default(), url.port()));
        let protocol =
            preset.protocol_elsewhere.filter(|_| is_elsewhere).unwrap_or(preset.protocol);
        Self {
            base_url: self.base_url.or_else(|| base_url_of(preset)),
            protocol: self.protocol.or(Some(protocol)),
            dialect: self.dialect.or(Some(preset.dialect)),
            api_key_env: self.api_key_env.or_else(|| preset.key.clone()),
            headers_env: self.headers_env,
            models: if self.models.is_empty() { preset.models.clone() } else { self.models },
            max_tokens: self.max_tokens,
            window_tokens: self.window_tokens,
            recording: self.recording,
        }
    }

    /// The names of the variables that it needs.
    pub(crate) fn variables(&self) -> impl Iterator<Item = &String> {
        self.api_key_env.iter().chain(self.headers_env.values())
    }

    /// Those of its variables that are set in this process, for lending it to another.
    pub(crate) fn values_in_environment(&self) -> BTreeMap<String, String> {
        self.variables().filter_map(|name| Some((name.clone(), from_environment(name)?))).collect()
    }
}

impl Config {
    /// Makes the command line's choice the default.
    pub fn choose(&mut self, choice: &ModelChoice) {
        let mut provider = choice.provider.clone();
        if let Some(base_url) = &choice.base_url {
            let custom = ProviderConfig {
                base_url: Some(base_url.clone()),
                protocol: choice.protocol,
                api_key_env: from_environment("DSH_API_KEY").map(|_| "DSH_API_KEY".to_owned()),
                // A server with one model takes any name.
                models: vec![choice.model.clone().unwrap_or_else(|| "default".to_owned())],
                ..ProviderConfig::default()
            };
            self.providers.insert(CUSTOM.to_owned(), custom);
            provider = Some(CUSTOM.to_owned());
        }
        if provider.is_some() && provider != self.provider {
            self.provider = provider;
            self.model = None;
        }
        self.model = choice.model.clone().or(self.model.take());
    }

    pub fn default_provider(&self) -> &str {
        self.provider.as_deref().unwrap_or_else(|| {
            if from_environment("DEEPSEEK_API_KEY").is_some() { "deepseek" } else { DEMO }
        })
    }

    /// The presets and the file's providers, with the default model first in its list.
    pub fn provider_configs(&self) -> BTreeMap<String, ProviderConfig> {
        let mut all = self.providers.clone();
        for (name, preset) in Preset::all() {
            let is_named = all.contains_key(name) || name == self.default_provider();
            let config = all.remove(name).unwrap_or_default().or(preset);
            if is_named || config.base_url.is_some() {
                all.insert(name.clone(), config);
            }
        }
        if let (Some(default), Some(model)) = (all.get_mut(self.default_provider()), &self.model) {
            default.models.retain(|listed| listed != model);
            default.models.insert(0, model.clone());
        }
        all
    }
}
