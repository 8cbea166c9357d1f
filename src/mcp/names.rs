//! The names under which models see MCP tools. Providers limit their length and alphabet, and refuse
//! two tools of one name.

use std::collections::HashMap;
use std::sync::Arc;

use dsh_storage::ContentId;
use dsh_storage::view::settings::MCP_TOOL_PREFIX;

use super::McpTool;
use crate::wire::portable_name;

#[derive(Clone)]
pub(super) struct FullName {
    pub server: String,
    /// As the server spells it.
    pub tool: String,
}

impl FullName {
    fn joined(&self) -> String {
        format!("{MCP_TOOL_PREFIX}{}__{}", self.server, self.tool)
    }

    /// A name that is cut short is always marked, so that it does not depend on the other tools.
    pub fn for_models(&self) -> String {
        let joined = self.joined();
        let portable = portable_name(&joined);
        if portable.len() < joined.chars().count() { self.marked() } else { portable }
    }

    /// Ends in a hash of the whole name, and has at most 64 characters.
    fn marked(&self) -> String {
        let hash = ContentId::of(format!("{}\0{}", self.server, self.tool).as_bytes());
        let hash = hash.to_string();
        format!("{:.55}_{}", portable_name(&self.joined()), &hash[hash.len() - 8..])
    }
}

pub(super) fn may_be_of(name_for_models: &str, server: &str) -> bool {
    let start = portable_name(&format!("{MCP_TOOL_PREFIX}{server}__"));
    name_for_models.starts_with(&format!("{start:.55}"))
}

/// Marks the tools that share a name, except one whose name needed no change.
pub(super) fn told_apart(mut tools: Vec<Arc<McpTool>>) -> Vec<Arc<McpTool>> {
    let mut namesakes = HashMap::<String, Vec<usize>>::new();
    for (index, tool) in tools.iter().enumerate() {
        namesakes.entry(tool.spec.name.clone()).or_default().push(index);
    }
    for (name, indexes) in namesakes.into_iter().filter(|(_, indexes)| indexes.len() > 1) {
        let keeper = indexes.iter().copied().find(|index| tools[*index].name.joined() == name);
        for index in indexes.into_iter().filter(|index| Some(*index) != keeper) {
            let tool = Arc::make_mut(&mut tools[index]);
            tool.spec.name = tool.name.marked();
        }
    }
    tools
}
