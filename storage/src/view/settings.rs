//! The settings that a turn writes into the log, read back.

use serde_json::{Map, Value};

use super::State;
use crate::log::RequestHeader;

/// Starts the name of each tool that an MCP server runs. Those are not among a session's settings.
pub const MCP_TOOL_PREFIX: &str = "mcp__";

pub(crate) type Members = Map<String, Value>;

/// The settings that a log shows: those of its latest turn.
pub fn logged_settings(state: &State) -> Members {
    // Only a log of ours says what was chosen, and has clients that would answer its tools.
    let (mut settings, mut tools) = match &state.request_header {
        Some(RequestHeader { chosen: Some(chosen), header, .. }) => {
            (chosen.clone(), header.tools.clone())
        }
        _ => (Members::new(), Vec::new()),
    };
    tools.retain(|tool| !tool["name"].as_str().is_some_and(is_host_tool));
    settings.insert("tools".to_owned(), tools.into());
    settings.insert("system".to_owned(), state.system_prompt().into());
    without_blanks(settings)
}

pub(crate) fn is_host_tool(name: &str) -> bool {
    name.starts_with(MCP_TOOL_PREFIX)
}

/// An empty system prompt or tool list is the same as none.
pub(crate) fn without_blanks(mut settings: Members) -> Members {
    settings.retain(|name, value| match value {
        Value::Null => false,
        // With no list at all, a session has every server.
        _ if name == "mcpServers" => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    });
    settings
}
