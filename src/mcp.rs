//! The tools that the host runs itself, from the MCP servers that the config file names.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::join_all;
use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use rmcp::service::{RoleClient, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use crate::agent::{Content, ContentPart};
use crate::client::http_client;
use crate::config::McpConfig;
use crate::provider::{ToolSpec, portable_name};

/// Starts the name of every host tool, and of no client's.
pub const PREFIX: &str = "mcp__";
const CONNECT_WITHIN: Duration = Duration::from_secs(30);
/// A server that is down holds up one turn in this time, not every turn.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// A child gets only these of our variables, so that it cannot hand a provider's key to a model.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TMPDIR", "TERM"];

type Connection = Arc<RunningService<RoleClient, ()>>;

pub struct HostTool {
    pub spec: ToolSpec,
    pub needs_approval: bool,
    own_name: String,
    connection: Connection,
}

#[derive(Default)]
struct Link {
    connected: Option<(Connection, Vec<Arc<HostTool>>)>,
    failed_at: Option<Instant>,
}

pub struct McpServers(Vec<(String, McpConfig, Mutex<Link>)>);

impl McpServers {
    pub fn new(configs: &BTreeMap<String, McpConfig>) -> Self {
        Self(
            configs
                .iter()
                .map(|(name, config)| (name.clone(), config.clone(), Mutex::default()))
                .collect(),
        )
    }

    /// The tools of every server that can be reached, connecting again to any that has gone.
    pub async fn tools(&self) -> Vec<Arc<HostTool>> {
        let of_server = async |(name, config, link): &(String, McpConfig, Mutex<Link>)| {
            let mut link = link.lock().await;
            link.connected.take_if(|(connection, _)| connection.is_transport_closed());
            if link.connected.is_none()
                && link.failed_at.is_none_or(|failed| failed.elapsed() > RETRY_AFTER)
            {
                match tokio::time::timeout(CONNECT_WITHIN, connect(name, config))
                    .await
                    .context("it did not answer")
                    .flatten()
                {
                    Ok(connected) => link.connected = Some(connected),
                    Err(error) => {
                        tracing::warn!(
                            server = name,
                            error = format!("{error:#}"),
                            "an MCP server is unavailable"
                        );
                        link.failed_at = Some(Instant::now());
                    }
                }
            }
            link.connected.as_ref().map(|(_, tools)| tools.clone()).unwrap_or_default()
        };
        let mut tools = join_all(self.0.iter().map(of_server)).await.concat();
        // Providers refuse a list with two of one name, which shortening could cause.
        let mut names = std::collections::HashSet::new();
        tools.retain(|tool| names.insert(tool.spec.name.clone()));
        tools
    }
}

async fn connect(
    server: &str,
    config: &McpConfig,
) -> anyhow::Result<(Connection, Vec<Arc<HostTool>>)> {
    let connection = Arc::new(if let Some(url) = &config.url {
        let mut transport = StreamableHttpClientTransportConfig::with_uri(url.as_str());
        if let Some(variable) = &config.token_env {
            transport = transport.auth_header(
                std::env::var(variable).with_context(|| format!("{variable} is not set"))?,
            );
        }
        ().serve(StreamableHttpClientTransport::with_client(http_client(&url.parse()?)?, transport))
            .await?
    } else {
        let mut command =
            tokio::process::Command::new(config.command.as_deref().unwrap_or_default());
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
        ().serve(child).await?
    });
    let host_tool = |tool: rmcp::model::Tool| HostTool {
        spec: ToolSpec {
            name: portable_name(&format!("{PREFIX}{server}__{}", tool.name)),
            description: tool.description.unwrap_or_default().into_owned(),
            parameters: Value::Object(Arc::unwrap_or_clone(tool.input_schema)),
        },
        needs_approval: !config.allow.iter().any(|allowed| allowed == "*" || *allowed == tool.name),
        own_name: tool.name.into_owned(),
        connection: connection.clone(),
    };
    let tools =
        connection.list_all_tools().await?.into_iter().map(host_tool).map(Arc::new).collect();
    Ok((connection, tools))
}

impl HostTool {
    /// Sends the call once, and returns its content and whether that reports an error.
    pub async fn call(&self, arguments: Map<String, Value>) -> Result<(Content, bool), String> {
        let request = CallToolRequestParams::new(self.own_name.clone()).with_arguments(arguments);
        let result =
            self.connection.peer().call_tool(request).await.map_err(|error| error.to_string())?;
        let part = |block: &rmcp::model::ContentBlock| {
            let block = serde_json::to_value(block).unwrap_or_default();
            let text = |value: &Value| value.as_str().map(str::to_owned);
            match (block["type"].as_str(), text(&block["mimeType"]), text(&block["data"])) {
                (Some("image"), Some(media_type), Some(data)) => {
                    ContentPart::Image { media_type, data, name: None }
                }
                (kind, ..) => ContentPart::Text {
                    text: [&block["text"], &block["resource"]["text"], &block["uri"]]
                        .into_iter()
                        .find_map(text)
                        .unwrap_or_else(|| {
                            format!(
                                "[{} content, which cannot be shown]",
                                kind.unwrap_or("unknown")
                            )
                        }),
                },
            }
        };
        let mut parts: Vec<_> = result.content.iter().map(part).collect();
        if let (true, Some(structured)) = (parts.is_empty(), &result.structured_content) {
            parts.push(ContentPart::Text { text: structured.to_string() });
        }
        Ok((
            Content::of_result(parts).map_err(|error| error.message)?,
            result.is_error == Some(true),
        ))
    }
}
