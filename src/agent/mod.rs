//! The agent loop, which decides what a session does next. One task holds a session while it has
//! work; an idle session costs nothing.

mod checks;
mod fit;
mod holder;
mod plan;
mod retry;
mod runner;
mod settings;
#[cfg(test)]
mod tests;
mod tools;
mod turn;

use std::collections::HashMap;
use std::sync::Arc;

use dsh_storage::StoreError;
use dsh_storage::model::Message;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use settings::{ContextRule, Fallback, Overflow, Settings, SettingsChange};

use crate::config::{Limits, Timeouts};
use crate::content::Content;
use crate::mcp::McpServers;
use crate::provider::Providers;
use crate::provider::middleware::Chain;
use crate::session::Hub;
use crate::session::frames::Mode;
use crate::{ApiError, ErrorCode};

/// Something that only a session's holder may do.
pub enum Action {
    Prompt {
        message: Box<Message>,
        attachments: Vec<Vec<u8>>,
        mode: Mode,
    },
    /// Takes up the work that a restart interrupted.
    Resume,
    /// Stops the running turn, provided that it is `turn` if one is named.
    Cancel {
        turn: Option<u64>,
    },
    ToolResult {
        call_id: String,
        content: Content,
        is_error: bool,
    },
    Approve {
        call_id: String,
        approved: bool,
    },
    Withdraw {
        prompt_id: String,
    },
    Rename {
        title: String,
    },
    Configure(SettingsChange),
    Delete,
}

/// Answered once the action's effect is on disk.
type Reply = oneshot::Sender<Result<(), ApiError>>;

struct Command {
    action: Action,
    reply: Reply,
}

/// What turns are run with.
pub(crate) struct Models {
    pub chain: Chain,
    pub mcp: McpServers,
}

/// The holders of all sessions that have work.
pub(crate) struct Agents {
    hub: Arc<Hub>,
    providers: Arc<Providers>,
    /// `None` in a command that only reads or edits, which must leave waiting prompts waiting.
    models: Option<Arc<Models>>,
    limits: Limits,
    timeouts: Timeouts,
    mailboxes: Mutex<HashMap<String, mpsc::UnboundedSender<Command>>>,
    holders: TaskTracker,
    running_turns: Arc<Semaphore>,
    stopping: CancellationToken,
}

fn shutting_down() -> ApiError {
    ErrorCode::ShuttingDown.because("the service is shutting down")
}

impl Agents {
    pub fn new(
        hub: Arc<Hub>,
        providers: Arc<Providers>,
        models: Option<Models>,
        limits: Limits,
        timeouts: Timeouts,
    ) -> Arc<Self> {
        Arc::new(Self {
            hub,
            providers,
            models: models.map(Arc::new),
            limits,
            timeouts,
            mailboxes: Mutex::default(),
            holders: TaskTracker::new(),
            running_turns: Semaphore::new(limits.running_turns.min(Semaphore::MAX_PERMITS)).into(),
            stopping: CancellationToken::new(),
        })
    }

    /// Has the session's holder carry out an action, starting a holder if there is none.
    pub async fn act(self: &Arc<Self>, session_id: &str, action: Action) -> Result<(), ApiError> {
        let (reply, outcome) = oneshot::channel();
        {
            let mut mailboxes = self.mailboxes.lock();
            if self.stopping.is_cancelled() {
                return Err(shutting_down());
            }
            // A mailbox is closed only if its holder panicked.
            if mailboxes.get(session_id).is_none_or(mpsc::UnboundedSender::is_closed) {
                let (mailbox, commands) = mpsc::unbounded_channel();
                mailboxes.insert(session_id.to_owned(), mailbox);
                self.holders.spawn(holder::hold(self.clone(), session_id.to_owned(), commands));
            }
            mailboxes[session_id].send(Command { action, reply }).ok();
        }
        outcome
            .await
            .unwrap_or_else(|_| Err(ErrorCode::Internal.because("the session's task failed")))
    }

    /// Takes up every session that had work at the last stop, and returns once each one's cut turn is
    /// closed. It also starts connecting to MCP servers, so that the first turn need not wait for them.
    pub async fn resume(self: &Arc<Self>) -> Result<(), StoreError> {
        if let Some(models) = self.models.clone() {
            tokio::spawn(async move { models.mcp.tools(None).await });
        }
        let sessions = match self.hub.store.active_sessions() {
            // The service must start all the same, or the file could not be compacted.
            Err(error @ StoreError::FileDamaged(_)) => {
                tracing::warn!(%error, "could not find the sessions that had work");
                Vec::new()
            }
            sessions => sessions?,
        };
        let outcomes = join_all(sessions.iter().map(|id| self.act(id, Action::Resume))).await;
        for (session, outcome) in sessions.iter().zip(outcomes) {
            // One damaged session, or a full disk, must not keep the others from being served.
            if let Err(error) = outcome {
                tracing::warn!(session, %error, "could not take a session up again");
            }
        }
        Ok(())
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.holders.close();
        self.holders.wait().await;
    }
}
