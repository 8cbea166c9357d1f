//! The tools that the service runs itself, from the MCP servers that the config file names.

mod bounded;
mod child;
mod connect;
mod events;
mod http;
mod messages;
mod names;
mod results;
mod server;
mod thread;
mod tool;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;

pub use tool::McpTool;

use crate::config::McpConfig;
use crate::redact::Redactor;
use server::Server;
use thread::{PacedThread, Shutdown};

#[derive(Clone, Default)]
pub struct McpServers {
    servers: Arc<[(Arc<Server>, PacedThread)]>,
    shutdown: Shutdown,
}

impl McpServers {
    pub fn new(
        configs: &BTreeMap<String, McpConfig>,
        redactor: &Arc<Redactor>,
    ) -> std::io::Result<Self> {
        let shutdown = Shutdown::default();
        let start = |(name, config): (&String, _)| {
            let thread = PacedThread::start(shutdown.clone())?;
            Ok((Server::new(name, config, redactor, &thread), thread))
        };
        let servers = configs.iter().map(start).collect::<std::io::Result<_>>()?;
        Ok(Self { servers, shutdown })
    }

    pub fn has(&self, name: &str) -> bool {
        self.servers.iter().any(|(server, _)| server.name == name)
    }

    /// The tools to offer in a turn, of the `chosen` servers or else of all. A server that is slow to
    /// connect is left out.
    pub async fn tools(&self, chosen: Option<&[String]>) -> Vec<Arc<McpTool>> {
        let servers = self.servers.iter().map(|(server, _)| server);
        let servers = servers.filter(|it| chosen.is_none_or(|chosen| chosen.contains(&it.name)));
        let lists = join_all(servers.map(Server::tools)).await;
        names::told_apart(lists.concat())
    }

    /// Waits until the servers of these tools are up or down, however slow they are.
    pub async fn finish_connecting(&self, tools: &[String]) {
        let is_needed =
            |server: &&Arc<Server>| tools.iter().any(|tool| names::may_be_of(tool, &server.name));
        let servers = self.servers.iter().map(|(server, _)| server);
        join_all(servers.filter(is_needed).map(Server::connection)).await;
    }

    /// Has each server list its tools again, in the background, since not all announce changes.
    pub fn refresh(&self) {
        for (server, _) in self.servers.iter() {
            server.refresh();
        }
    }

    /// Ends the connections for good, and waits until the child processes have gone.
    pub async fn stop(&self) {
        self.shutdown.begun.cancel();
        self.shutdown.finished().await;
    }
}
