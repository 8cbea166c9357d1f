//! One tool of an MCP server, and calls to it.

use std::sync::{Arc, Weak};

use rmcp::model::{CallToolRequestParams, ContentBlock, Tool};
use serde_json::{Map, Value};

use super::http::describe;
use super::names::FullName;
use super::server::Server;
use crate::content::{Content, ContentPart};
use crate::wire::ToolSpec;

#[derive(Clone)]
pub struct McpTool {
    pub spec: ToolSpec,
    pub needs_approval: bool,
    pub(super) name: FullName,
    server: Weak<Server>,
}

/// Whether a list in the config file names `tool`.
pub(super) fn is_among(names: &[String], tool: &str) -> bool {
    names.iter().any(|name| name == "*" || name == tool)
}

impl McpTool {
    pub(super) fn new(server: &Arc<Server>, tool: Tool) -> Self {
        let name = FullName { server: server.name.clone(), tool: tool.name.into_owned() };
        let mut parameters = Value::Object(Arc::unwrap_or_clone(tool.input_schema));
        server.redactor.output_json(&mut parameters);
        Self {
            spec: ToolSpec {
                name: name.for_models(),
                description: server.redactor.output(&tool.description.unwrap_or_default()),
                parameters,
                strict: false,
            },
            needs_approval: !is_among(&server.config.allow, &name.tool),
            name,
            server: Arc::downgrade(server),
        }
    }

    /// Sends the call once, and returns its content and whether that reports an error.
    pub async fn call(
        &self,
        arguments: Map<String, Value>,
        meta: Map<String, Value>,
    ) -> Result<(Content, bool), String> {
        const DOWN: &str = "its MCP server is unavailable";
        let server = self.server.upgrade().ok_or(DOWN)?;
        let connection = server.connection().await.ok_or(DOWN)?;
        let mut request =
            CallToolRequestParams::new(self.name.tool.clone()).with_arguments(arguments);
        request.meta = serde_json::from_value(meta.into()).ok();
        let result = connection.call_tool(request).await.map_err(|error| {
            // The tool, or the whole server, may have gone.
            server.refresh();
            server.redactor.error(&describe(&error))
        })?;
        let is_error = result.is_error == Some(true);
        let redact = |text: &str| {
            if is_error { server.redactor.error(text) } else { server.redactor.output(text) }
        };
        let parts = result.content.into_iter().filter_map(|block| match block {
            ContentBlock::Text(text) => Some(ContentPart::Text { text: redact(&text.text) }),
            ContentBlock::Image(image) => Some(ContentPart::Image {
                media_type: image.mime_type,
                data: image.data,
                name: None,
            }),
            // `results` has turned every other kind into one of those.
            _ => None,
        });
        Ok((Content::of_any_result(parts.collect()), is_error))
    }
}
