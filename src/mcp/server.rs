//! One MCP server and its tools. It is connected to in the background, so one that hangs delays only
//! the turns that start in its first seconds.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use rmcp::model::{CallToolRequestParams, ContentBlock, Tool};
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::connect::{Connection, connect, register_secrets};
use crate::config::McpConfig;
use crate::content::{Content, ContentPart};
use crate::redact::Redactor;
use crate::wire::{ToolSpec, portable_name};
use dsh_storage::view::settings::MCP_TOOL_PREFIX;

const CONNECT_WITHIN: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// How long turns wait for the first connection, and for a later one, counted from its start.
const FIRST_WAIT: Duration = Duration::from_millis(4500);
const LATER_WAIT: Duration = Duration::from_millis(100);
const LOGGED_ERROR_CHARS: usize = 2000;

pub(super) struct Server {
    name: String,
    config: McpConfig,
    redactor: Arc<Redactor>,
    /// Where its connection runs.
    runtime: Handle,
    link: watch::Sender<Link>,
}

#[derive(Default)]
struct Link {
    stage: Stage,
    /// Still offered while a server that exited starts again. A call then waits for it.
    tools: Vec<Arc<McpTool>>,
}

#[derive(Clone, Default)]
enum Stage {
    #[default]
    Unused,
    Connecting {
        turns_wait_until: Instant,
    },
    Up(Arc<Connection>),
    Down {
        since: Instant,
    },
}

pub struct McpTool {
    pub spec: ToolSpec,
    pub needs_approval: bool,
    own_name: String,
    server: Weak<Server>,
}

impl Server {
    pub fn new(
        name: &str,
        config: &McpConfig,
        redactor: &Arc<Redactor>,
        runtime: Handle,
    ) -> Arc<Self> {
        register_secrets(config, redactor);
        Arc::new(Self {
            name: name.to_owned(),
            config: config.clone(),
            redactor: redactor.clone(),
            runtime,
            link: Default::default(),
        })
    }

    pub async fn tools(self: &Arc<Self>) -> Vec<Arc<McpTool>> {
        self.connect_if_due();
        let stage = self.link.borrow().stage.clone();
        if let Stage::Connecting { turns_wait_until } = stage
            && Instant::now() < turns_wait_until
            && timeout_at(turns_wait_until, self.connection()).await.is_err()
        {
            tracing::warn!(
                server = self.name,
                "an MCP server is slow to connect; turns go on meanwhile"
            );
        }
        self.link.borrow().tools.clone()
    }

    /// Waits for a connection that is being made. `None` if the server is down.
    async fn connection(&self) -> Option<Arc<Connection>> {
        let mut changes = self.link.subscribe();
        let link =
            changes.wait_for(|link| !matches!(link.stage, Stage::Connecting { .. })).await.ok()?;
        if let Stage::Up(connection) = &link.stage { Some(connection.clone()) } else { None }
    }

    fn connect_if_due(self: &Arc<Self>) {
        let is_due = self.link.send_if_modified(|link| {
            let wait = match &link.stage {
                Stage::Unused => FIRST_WAIT,
                Stage::Up(connection) if connection.is_transport_closed() => LATER_WAIT,
                Stage::Down { since } if since.elapsed() > RETRY_AFTER => LATER_WAIT,
                _ => return false,
            };
            link.stage = Stage::Connecting { turns_wait_until: Instant::now() + wait };
            true
        });
        if is_due {
            self.runtime.spawn(self.clone().connect());
        }
    }

    async fn connect(self: Arc<Self>) {
        let connecting = async {
            let connection = connect(&self.config).await?;
            let tools = connection.list_all_tools().await?.into_iter();
            let tools = tools.map(|tool| Arc::new(self.mcp_tool(tool))).collect();
            anyhow::Ok(Link { stage: Stage::Up(connection.into()), tools })
        };
        let outcome =
            timeout(CONNECT_WITHIN, connecting).await.context("it did not answer").flatten();
        self.link.send_replace(outcome.unwrap_or_else(|error| {
            let error = self.redactor.error(&format!("{error:#}"));
            let error = format!("{error:.LOGGED_ERROR_CHARS$}");
            tracing::warn!(server = self.name, error, "an MCP server is unavailable");
            Link { stage: Stage::Down { since: Instant::now() }, tools: Vec::new() }
        }));
    }

    fn mcp_tool(self: &Arc<Self>, tool: Tool) -> McpTool {
        let is_allowed =
            self.config.allow.iter().any(|allowed| allowed == "*" || *allowed == tool.name);
        let mut parameters = Value::Object(Arc::unwrap_or_clone(tool.input_schema));
        self.redactor.output_json(&mut parameters);
        McpTool {
            spec: ToolSpec {
                name: portable_name(&format!("{MCP_TOOL_PREFIX}{}__{}", self.name, tool.name)),
                description: self.redactor.output(&tool.description.unwrap_or_default()),
                parameters,
            },
            needs_approval: !is_allowed,
            own_name: tool.name.into_owned(),
            server: Arc::downgrade(self),
        }
    }
}

impl McpTool {
    /// Sends the call once, and returns its content and whether that reports an error.
    pub async fn call(&self, arguments: Map<String, Value>) -> Result<(Content, bool), String> {
        const DOWN: &str = "its MCP server is unavailable";
        let server = self.server.upgrade().ok_or(DOWN)?;
        server.connect_if_due();
        let connection = server.connection().await.ok_or(DOWN)?;
        let request = CallToolRequestParams::new(self.own_name.clone()).with_arguments(arguments);
        let result = connection
            .peer()
            .call_tool(request)
            .await
            .map_err(|error| server.redactor.error(&error.to_string()))?;
        let is_error = result.is_error == Some(true);
        let mut parts: Vec<_> = result.content.iter().map(content_part).collect();
        if let (true, Some(structured)) = (parts.is_empty(), &result.structured_content) {
            parts.push(ContentPart::Text { text: structured.to_string() });
        }
        for part in &mut parts {
            if let ContentPart::Text { text } = part {
                *text = if is_error {
                    server.redactor.error(text)
                } else {
                    server.redactor.output(text)
                };
            }
        }
        Ok((
            Content::of_result(parts).map_err(|error| server.redactor.error(&error.message))?,
            is_error,
        ))
    }
}

fn content_part(block: &ContentBlock) -> ContentPart {
    let block = serde_json::to_value(block).unwrap_or_default();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let kind = block["type"].as_str().unwrap_or("unknown");
    if let ("image", Some(media_type), Some(data)) =
        (kind, text(&block["mimeType"]), text(&block["data"]))
    {
        return ContentPart::Image { media_type, data, name: None };
    }
    let readable =
        [&block["text"], &block["resource"]["text"], &block["uri"]].into_iter().find_map(text);
    ContentPart::Text {
        text: readable.unwrap_or_else(|| format!("[{kind} content, which cannot be shown]")),
    }
}
