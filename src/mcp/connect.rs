//! Opens a connection to an MCP server, over HTTP or to a child process.

use std::process::Stdio;

use anyhow::Context;
use rmcp::ServiceExt;
use rmcp::service::{RoleClient, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};

use super::paced::Paced;
use crate::client::http_client;
use crate::config::McpConfig;

/// A child gets only these of our variables, so that it cannot hand a provider's key to a model.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "TERM"];

pub(super) type Connection = RunningService<RoleClient, ()>;

pub(super) async fn connect(config: &McpConfig) -> anyhow::Result<Connection> {
    match &config.url {
        Some(url) => over_http(url, config).await,
        None => to_child(config).await,
    }
}

async fn over_http(url: &str, config: &McpConfig) -> anyhow::Result<Connection> {
    let mut options = StreamableHttpClientTransportConfig::with_uri(url);
    if let Some(variable) = &config.token_env {
        options = options.auth_header(
            std::env::var(variable).with_context(|| format!("{variable} is not set"))?,
        );
    }
    let transport =
        StreamableHttpClientTransport::with_client(http_client(&url.parse()?)?, options);
    Ok(().serve(Paced::new(transport)).await?)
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
    Ok(().serve(Paced::new(child)).await?)
}
