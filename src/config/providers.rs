//! Presets, and how they, the config file and the command line add up to a set of providers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Config;
use super::variables::from_environment;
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
}

/// The command line's choice of model.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelChoice {
    /// A preset (deepseek, anthropic, openai, openrouter, ollama, llamacpp, vllm, demo) or a
    /// provider from the config file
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

fn presets() -> BTreeMap<String, ProviderConfig> {
    use Dialect::{Anthropic, DeepSeek, Generic, Local, OpenAi, OpenRouter};
    use Protocol::{Chat, Messages};
    let table: [(_, _, _, _, _, &[&str]); 7] = [
        (
            "deepseek",
            "https://api.deepseek.com",
            Chat,
            DeepSeek,
            Some("DEEPSEEK_API_KEY"),
            &["deepseek-flash", "deepseek-v4-pro"],
        ),
        (
            "anthropic",
            "https://api.anthropic.com",
            Messages,
            Anthropic,
            Some("ANTHROPIC_API_KEY"),
            &[],
        ),
        ("openai", "https://api.openai.com/v1", Chat, OpenAi, Some("OPENAI_API_KEY"), &[]),
        (
            "openrouter",
            "https://openrouter.ai/api/v1",
            Chat,
            OpenRouter,
            Some("OPENROUTER_API_KEY"),
            &[],
        ),
        ("ollama", "http://localhost:11434/v1", Chat, Generic, None, &[]),
        ("llamacpp", "http://localhost:8080/v1", Chat, Local, None, &["default"]),
        ("vllm", "http://localhost:8000/v1", Chat, Local, None, &[]),
    ];
    let preset =
        |(name, url, protocol, dialect, key, models): (&str, &str, _, _, Option<&str>, &[&str])| {
            let config = ProviderConfig {
                base_url: Some(url.to_owned()),
                protocol: Some(protocol),
                dialect: Some(dialect),
                api_key_env: key.map(str::to_owned),
                models: models.iter().map(|model| (*model).to_owned()).collect(),
                ..ProviderConfig::default()
            };
            (name.to_owned(), config)
        };
    table.into_iter().map(preset).collect()
}

impl ProviderConfig {
    fn or(self, preset: Self) -> Self {
        Self {
            base_url: self.base_url.or(preset.base_url),
            protocol: self.protocol.or(preset.protocol),
            dialect: self.dialect.or(preset.dialect),
            api_key_env: self.api_key_env.or(preset.api_key_env),
            headers_env: self.headers_env,
            models: if self.models.is_empty() { preset.models } else { self.models },
            max_tokens: self.max_tokens.or(preset.max_tokens),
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
        let mut all = presets();
        for (name, config) in &self.providers {
            let preset = all.remove(name).unwrap_or_default();
            all.insert(name.clone(), config.clone().or(preset));
        }
        if let (Some(default), Some(model)) = (all.get_mut(self.default_provider()), &self.model) {
            default.models.retain(|listed| listed != model);
            default.models.insert(0, model.clone());
        }
        all
    }
}
