//! One MCP server and its list of tools. It is connected to in the background, so one that hangs
//! delays only the turns that start in its first seconds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rmcp::ServiceError;
use rmcp::model::{PaginatedRequestParams, Tool};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::connect::{
    ANSWER_WITHIN, Connection, RefreshTrigger, connect, register_secrets, watch_tool_list,
};
use super::http::is_connection_lost;
use super::thread::{PacedThread, Shutdown};
use super::tool::{McpTool, is_among};
use crate::config::McpConfig;
use crate::redact::Redactor;

/// A server that is down is left alone for this long, and for twice as long after each failure.
const FIRST_RETRY_AFTER: Duration = Duration::from_secs(2);
const LAST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// How long turns wait for the first connection, a later one and a new list, from the start of each.
const FIRST_WAIT: Duration = Duration::from_millis(4500);
const LATER_WAIT: Duration = Duration::from_millis(100);
const REFRESH_WAIT: Duration = Duration::from_millis(200);
/// Bounds what a flood of changes, or of new sessions, costs the server.
const BETWEEN_REFRESHES: Duration = Duration::from_millis(100);
/// A list that goes stale this soon after it was read is asked for ever more slowly, until a turn
/// needs it. Some servers announce a change after every list.
const SETTLES_WITHIN: Duration = Duration::from_secs(1);
const LONGEST_REFRESH_DELAY: Duration = Duration::from_secs(60);
const MOST_PAGES: usize = 1000;
const LOGGED_ERROR_CHARS: usize = 2000;

pub(super) struct Server {
    pub name: String,
    pub config: McpConfig,
    pub redactor: Arc<Redactor>,
    /// Where its connection runs.
    runtime: Handle,
    shutdown: Shutdown,
    link: watch::Sender<Link>,
}

#[derive(Default)]
struct Link {
    stage: Stage,
    /// Still offered while a server that exited starts again. A call then waits for it.
    tools: Vec<Arc<McpTool>>,
    /// The list may have changed since it was last asked for.
    is_stale: bool,
    /// A turn has found the list stale since it was last asked for.
    is_needed: bool,
    /// A turn gave up waiting for a list, and none has come since. Later turns do not wait.
    is_slow: bool,
    /// Set while a list is on its way.
    turns_wait_until: Option<Instant>,
    /// Zero unless the last try to connect failed.
    retry_after: Duration,
}

#[derive(Default)]
enum Stage {
    #[default]
    Unused,
    Connecting,
    Up(Arc<Connection>),
    Down {
        since: Instant,
    },
}

impl Server {
    pub fn new(
        name: &str,
        config: &McpConfig,
        redactor: &Arc<Redactor>,
        thread: &PacedThread,
    ) -> Arc<Self> {
        register_secrets(config, redactor);
        Arc::new(Self {
            name: name.to_owned(),
            config: config.clone(),
            redactor: redactor.clone(),
            runtime: thread.runtime.clone(),
            shutdown: thread.shutdown.clone(),
            link: Default::default(),
        })
    }

    pub async fn tools(self: &Arc<Self>) -> Vec<Arc<McpTool>> {
        self.connect_if_due();
        self.link.send_if_modified(|link| {
            let is_first_need =
                link.is_stale && !link.is_needed && matches!(link.stage, Stage::Up(_));
            if is_first_need {
                link.is_needed = true;
                link.turns_wait_until = Some(Instant::now() + REFRESH_WAIT);
            }
            is_first_need
        });
        let mut changes = self.link.subscribe();
        let deadline = Some(changes.borrow()).filter(|link| !link.is_slow);
        let deadline = deadline.and_then(|link| link.turns_wait_until);
        if let Some(until) = deadline.filter(|until| Instant::now() < *until) {
            let listed = changes.wait_for(|link| link.turns_wait_until.is_none());
            if timeout_at(until, listed).await.is_err() {
                self.note_slowness();
            }
        }
        self.link.borrow().tools.clone()
    }

    fn note_slowness(&self) {
        self.link.send_modify(|link| {
            link.is_slow = link.turns_wait_until.is_some();
            let task = if let Stage::Up(_) = link.stage { "list its tools" } else { "connect" };
            tracing::warn!(server = self.name, "an MCP server is slow to {task}; turns go on");
        });
    }

    /// Waits for a connection that is being made. `None` if the server is down.
    pub async fn connection(self: &Arc<Self>) -> Option<Arc<Connection>> {
        self.connect_if_due();
        let mut changes = self.link.subscribe();
        let link = changes.wait_for(|link| !matches!(link.stage, Stage::Connecting)).await.ok()?;
        if let Stage::Up(connection) = &link.stage { Some(connection.clone()) } else { None }
    }

    /// Asks for the list of tools again, which also shows whether the server is still there.
    pub fn refresh(&self) {
        self.link.send_if_modified(|link| {
            if let Stage::Up(_) = link.stage {
                link.turns_wait_until.get_or_insert_with(|| Instant::now() + REFRESH_WAIT);
            }
            !std::mem::replace(&mut link.is_stale, true)
        });
    }

    fn connect_if_due(self: &Arc<Self>) {
        let is_due = self.link.send_if_modified(|link| {
            let wait = match &link.stage {
                _ if self.shutdown.begun.is_cancelled() => return false,
                Stage::Unused => FIRST_WAIT,
                Stage::Up(connection) if connection.is_transport_closed() => LATER_WAIT,
                Stage::Down { since } if since.elapsed() > link.retry_after => LATER_WAIT,
                _ => return false,
            };
            link.stage = Stage::Connecting;
            link.turns_wait_until = Some(Instant::now() + wait);
            true
        });
        if is_due {
            self.runtime.spawn(self.clone().stay_connected());
        }
    }

    /// Ends when the server is down, or when another task has taken over after its exit.
    async fn stay_connected(self: Arc<Self>) {
        loop {
            let connection = match self.connect().await {
                Ok(connection) => connection,
                Err(error) => return self.give_up(&error),
            };
            tokio::select! {
                () = self.refresh_until_lost(&connection) => {}
                () = watch_tool_list(&connection) => {}
            }
            let is_ours = self.link.send_if_modified(|link| {
                let is_ours = link.uses(&connection);
                if is_ours {
                    link.stage = Stage::Connecting;
                }
                is_ours
            });
            if !is_ours {
                return;
            }
        }
    }

    async fn connect(self: &Arc<Self>) -> anyhow::Result<Arc<Connection>> {
        let server = Arc::downgrade(self);
        let refresh =
            RefreshTrigger::new(move || server.upgrade().iter().for_each(|it| it.refresh()));
        let connection = Arc::new(connect(&self.config, refresh, &self.shutdown).await?);
        let listing = timeout(ANSWER_WITHIN, self.list(&connection));
        let listed = listing.await.context("it did not list its tools")??;
        for name in self.config.tools.iter().flatten() {
            if name != "*" && listed.iter().all(|tool| tool.name != *name) {
                tracing::warn!(
                    server = self.name,
                    tool = name,
                    "an MCP server lacks a chosen tool"
                );
            }
        }
        let tools = self.offered(listed);
        self.link.send_modify(|link| {
            link.stage = Stage::Up(connection.clone());
            link.tools = tools;
            link.is_slow = false;
            link.turns_wait_until = None;
            link.retry_after = Duration::ZERO;
        });
        Ok(connection)
    }

    /// Returns when the connection has failed, or has been replaced.
    async fn refresh_until_lost(self: &Arc<Self>, connection: &Arc<Connection>) {
        let mut changes = self.link.subscribe();
        let mut delay = Duration::ZERO;
        loop {
            let listed_at = Instant::now();
            changes.wait_for(|link| link.is_stale || !link.uses(connection)).await.ok();
            delay = if listed_at.elapsed() < SETTLES_WITHIN {
                (delay * 2).clamp(BETWEEN_REFRESHES, LONGEST_REFRESH_DELAY)
            } else {
                Duration::ZERO
            };
            timeout(delay, changes.wait_for(|link| link.is_needed || !link.uses(connection)))
                .await
                .ok();
            let was_needed = changes.borrow().is_needed;
            if !changes.borrow().uses(connection) {
                return;
            }
            let tools = match timeout(ANSWER_WITHIN, self.list(connection)).await {
                Ok(Ok(listed)) => Some(self.offered(listed)),
                Ok(Err(error)) if is_connection_lost(&error) => {
                    return self.warn("the connection to an MCP server was lost", &error.into());
                }
                // The server may be busy with a long call, which a new connection would end.
                Ok(Err(_)) | Err(_) => {
                    tracing::warn!(
                        server = self.name,
                        "an MCP server did not list its tools again"
                    );
                    None
                }
            };
            self.link.send_modify(|link| {
                if !link.uses(connection) {
                    return;
                }
                if let Some(tools) = tools {
                    (link.tools, link.is_slow) = (tools, false);
                }
                if !link.is_stale || (was_needed && !link.is_needed) {
                    link.turns_wait_until = None;
                }
            });
            sleep(BETWEEN_REFRESHES).await;
        }
    }

    async fn list(&self, connection: &Connection) -> Result<Vec<Tool>, ServiceError> {
        self.link.send_modify(|link| {
            link.is_stale = false;
            link.is_needed = false;
        });
        let (mut tools, mut cursors, mut params) = (Vec::new(), HashSet::new(), None);
        for _ in 0..MOST_PAGES {
            let page = connection.list_tools(params).await?;
            tools.extend(page.tools);
            // Some servers give the same cursor for ever.
            let Some(cursor) = page.next_cursor.filter(|it| cursors.insert(it.clone())) else {
                break;
            };
            params = Some(PaginatedRequestParams::default().with_cursor(Some(cursor)));
        }
        Ok(tools)
    }

    fn offered(self: &Arc<Self>, mut listed: Vec<Tool>) -> Vec<Arc<McpTool>> {
        if let Some(chosen) = &self.config.tools {
            listed.retain(|tool| is_among(chosen, &tool.name));
        }
        let mut seen = HashSet::new();
        listed.retain(|tool| seen.insert(tool.name.clone()));
        listed.into_iter().map(|tool| Arc::new(McpTool::new(self, tool))).collect()
    }

    fn warn(&self, what: &str, error: &anyhow::Error) {
        if !self.shutdown.begun.is_cancelled() {
            let error = self.redactor.error(&format!("{error:#}"));
            let error = format!("{error:.LOGGED_ERROR_CHARS$}");
            tracing::warn!(server = self.name, error, "{what}");
        }
    }

    fn give_up(&self, error: &anyhow::Error) {
        self.warn("an MCP server is unavailable", error);
        self.link.send_modify(|link| {
            *link = Link {
                stage: Stage::Down { since: Instant::now() },
                retry_after: (link.retry_after * 2).clamp(FIRST_RETRY_AFTER, LAST_RETRY_AFTER),
                ..Link::default()
            }
        });
    }
}

impl Link {
    fn uses(&self, connection: &Arc<Connection>) -> bool {
        matches!(&self.stage, Stage::Up(current) if Arc::ptr_eq(current, connection))
    }
}
