//! Opens a connection to an MCP server, over HTTP or to a child process.

use std::process::Stdio;

use anyhow::{Context, bail};
use rmcp::ServiceExt;
use rmcp::service::{RoleClient, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};

use super::bounded::Bounded;
use crate::config::McpConfig;
use crate::config::variables::{self, from_environment};
use crate::outgoing::http_client;
use crate::redact::Redactor;

/// A child gets only these of our variables, so that it cannot hand a provider's key to a model.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "TERM"];

pub(super) type Connection = RunningService<RoleClient, ()>;

fn secret_variables(config: &McpConfig) -> impl Iterator<Item = &String> {
    config.token_env.iter().chain(config.headers_env.values())
}

/// Tells `redactor` every secret that the server will be given.
pub(super) fn register_secrets(config: &McpConfig, redactor: &Redactor) {
    for value in secret_variables(config).filter_map(|name| from_environment(name)) {
        redactor.add_header(&value);
    }
    if let Some(url) = &config.url {
        redactor.add_setting("url", url);
    }
    for (name, value) in &config.env {
        redactor.add_setting(name, value);
    }
    // An argument is `--name=value`, or the value of the option before it.
    let mut option = "";
    for argument in &config.args {
        if !argument.starts_with('-') {
            redactor.add_setting(std::mem::take(&mut option), argument);
        } else if let Some((name, value)) = argument.split_once('=') {
            redactor.add_setting(name, value);
            option = "";
        } else {
            option = argument;
        }
    }
}

pub(super) async fn connect(config: &McpConfig) -> anyhow::Result<Connection> {
    match &config.url {
        Some(url) => over_http(url, config).await,
        None => to_child(config).await,
    }
}

async fn over_http(url: &str, config: &McpConfig) -> anyhow::Result<Connection> {
    if let Some(missing) = secret_variables(config).find(|name| from_environment(name).is_none()) {
        bail!("{missing} is not set");
    }
    let headers = variables::headers(&config.headers_env, &from_environment)?;
    let mut options = StreamableHttpClientTransportConfig::with_uri(url).custom_headers(
        headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
    );
    options.auth_header = config.token_env.as_deref().and_then(from_environment);
    let transport =
        StreamableHttpClientTransport::with_client(http_client(&url.parse()?)?, options);
    Ok(().serve(Bounded::new(transport)).await?)
}

async fn to_child(config: &McpConfig) -> anyhow::Result<Connection> {
    let mut command = tokio::process::Command::new(config.command.as_deref().unwrap_or_default());
    let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    // In a group of its own, it is spared the Ctrl-C that only cancels an answer.
    command
        .args(&config.args)
        .env_clear()
        .envs(inherited)
        .envs(&config.env)
        .process_group(0)
        .kill_on_drop(true);
    // Its log may hold conversation text, which ours must not.
    let (child, _) = TokioChildProcess::builder(command)
        .stderr(Stdio::null())
        .spawn()
        .context("its command cannot be run")?;
    Ok(().serve(Bounded::new(child)).await?)
}
