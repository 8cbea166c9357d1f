//! The config file. Every key is optional; `docs/configuration.md` describes them.

mod providers;
pub(crate) mod variables;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Deserializer};

pub use providers::{DEMO, ModelChoice, ProviderConfig};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The default provider.
    pub provider: Option<String>,
    /// The default provider's default model.
    pub model: Option<String>,
    /// New providers, and changes to presets.
    pub providers: BTreeMap<String, ProviderConfig>,
    pub mcp: BTreeMap<String, McpConfig>,
    pub access: Access,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub retention: Retention,
    pub cluster: Cluster,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// How long a node may be silent before the others take its sessions, in seconds.
    #[serde(deserialize_with = "lease")]
    pub lease: Duration,
}

impl Default for Cluster {
    fn default() -> Self {
        Self { lease: Duration::from_secs(10) }
    }
}

fn lease<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let lease = seconds(deserializer)?;
    if lease < Duration::from_millis(500) {
        return Err(serde::de::Error::custom("a lease must be at least 0.5 seconds"));
    }
    Ok(lease)
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Sessions that have been idle for this long are deleted. Unset, all are kept.
    pub days: Option<f64>,
}

/// An MCP server, reached by `command` or by `url`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpConfig {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub url: Option<String>,
    /// The variable that holds a bearer token for `url`.
    pub token_env: Option<String>,
    /// Further headers for `url`, each with the variable that holds its value.
    pub headers_env: BTreeMap<String, String>,
    /// The tools to offer, by the server's own names. Absent means all of them.
    pub tools: Option<Vec<String>>,
    /// Tools that run without approval; `"*"` is all of them.
    pub allow: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// Names, besides loopback's, that requests may be addressed to.
    pub hosts: Vec<String>,
    /// Origins, besides the service's own, whose pages may call it.
    pub origins: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub steps_per_turn: u64,
    pub retries: u32,
    pub running_turns: usize,
    pub queued_prompts: usize,
    pub sockets: usize,
    pub subscriptions: usize,
    /// Of those that are started, or opened, with one user's tokens.
    pub user_running_turns: usize,
    pub user_sockets: usize,
    /// The model's tokens, of every kind, in one user's sessions on one day in UTC.
    pub user_daily_tokens: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            steps_per_turn: 100,
            retries: 5,
            running_turns: 4096,
            queued_prompts: 1000,
            sockets: 8192,
            subscriptions: 2048,
            user_running_turns: 8,
            user_sockets: 64,
            user_daily_tokens: None,
        }
    }
}

/// In seconds in the file.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// Silence from a provider, before or after its headers.
    #[serde(deserialize_with = "seconds")]
    pub provider_idle: Duration,
    /// One call to a provider, from start to end, however lively it is.
    #[serde(deserialize_with = "seconds")]
    pub attempt: Duration,
    /// One run of an MCP tool.
    #[serde(deserialize_with = "seconds")]
    pub host_tool: Duration,
    /// The wait for a client's tool result or approval.
    #[serde(deserialize_with = "seconds")]
    pub client: Duration,
    /// Between heartbeats. A socket that is silent or stuck for four of them is closed.
    #[serde(deserialize_with = "seconds")]
    pub heartbeat: Duration,
    /// How long running answers and tools may take to finish after SIGTERM. It may be 0.
    #[serde(deserialize_with = "seconds_or_none")]
    pub drain: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [provider_idle, attempt, host_tool, client, heartbeat, drain] =
            [300, 7200, 120, 3600, 15, 25].map(Duration::from_secs);
        Self { provider_idle, attempt, host_tool, client, heartbeat, drain }
    }
}

fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    const YEAR: f64 = 365.0 * 86_400.0;
    match f64::deserialize(deserializer)? {
        seconds if (0.001..=YEAR).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(serde::de::Error::custom("expected seconds, from 0.001 up to a year")),
    }
}

fn seconds_or_none<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    match f64::deserialize(deserializer)? {
        0.0 => Ok(Duration::ZERO),
        other => seconds(serde::de::value::F64Deserializer::new(other)),
    }
}

impl Config {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut text = String::new();
            encoding_rs_io::DecodeReaderBytes::new(std::fs::File::open(path)?)
                .read_to_string(&mut text)?;
            Self::parse(&text)
        };
        read().with_context(|| format!("cannot use the config file {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let config: Self = toml::from_str(text).map_err(|error| {
            // The library's own report quotes the line, which may hold a key.
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow::anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        ensure!(
            config.retention.days.is_none_or(|days| days > 0.0),
            "retention.days must be more than 0; leave it out to keep every session"
        );
        for (name, server) in &config.mcp {
            ensure!(
                server.command.is_some() != server.url.is_some(),
                "[mcp.{name}] needs either `command` or `url`"
            );
            ensure!(
                server.url.is_some() || server.headers_env.is_empty(),
                "[mcp.{name}] has `headers_env`, which needs a `url`"
            );
        }
        Ok(config)
    }
}
