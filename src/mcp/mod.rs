//! The tools that the service runs itself, from the MCP servers that the config file names.

mod bounded;
mod connect;
mod server;
mod thread;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;

pub use server::McpTool;

use crate::config::McpConfig;
use crate::redact::Redactor;
use server::Server;
use thread::PacedThread;

#[derive(Default)]
pub struct McpServers(Vec<(Arc<Server>, PacedThread)>);

impl McpServers {
    pub fn new(
        configs: &BTreeMap<String, McpConfig>,
        redactor: &Arc<Redactor>,
    ) -> std::io::Result<Self> {
        let start = |(name, config): (&String, _)| {
            let thread = PacedThread::start()?;
            Ok((Server::new(name, config, redactor, thread.runtime.clone()), thread))
        };
        configs.iter().map(start).collect::<Result<_, _>>().map(Self)
    }

    /// The tools to offer in a turn. A server that is slow to connect is left out.
    pub async fn tools(&self) -> Vec<Arc<McpTool>> {
        let mut tools = join_all(self.0.iter().map(|(server, _)| server.tools())).await.concat();
        // Providers refuse a list with two of one name, which shortening could cause.
        let mut names = HashSet::new();
        tools.retain(|tool| names.insert(tool.spec.name.clone()));
        tools
    }
}
