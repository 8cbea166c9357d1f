//! The agent loop, which decides what a session does next. One task holds a session while it has
//! work; an idle session costs nothing.

mod admission;
mod checks;
mod fit;
mod forward;
mod holder;
mod logged;
mod plan;
mod retry;
mod rewind;
mod room;
mod routes;
mod runner;
mod settings;
mod step;
mod tenancy;
#[cfg(test)]
mod tests;
mod tools;
mod turn;
mod witness;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsh_storage::model::Message;
use dsh_storage::{SessionInfo, StoreError};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use forward::Fate;
pub use forward::Forwarded;
pub use logged::request_of;
pub use rewind::{OneStep, Retry, Target};
pub use settings::{ContextRule, Fallback, Overflow, Settings, SettingsChange};
pub use tenancy::Tenancy;
pub use tools::TOOL_DENIED;

use crate::config::{Limits, Timeouts};
use crate::content::Content;
use crate::mcp::McpServers;
use crate::provider::Providers;
use crate::provider::middleware::Chain;
use crate::recent::Recent;
use crate::session::frames::Mode;
use crate::session::{Hub, Recorder, Status};
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

/// Something that only a session's holder may do.
#[derive(Serialize, Deserialize)]
pub enum Action {
    Prompt {
        message: Box<Message>,
        #[serde(with = "crate::content::in_base64")]
        attachments: Vec<Vec<u8>>,
        mode: Mode,
        /// Cancels the running turn, unless the prompt is a repeat.
        stops_turn: bool,
    },
    Retry(Retry),
    /// Answered once the summary is on disk.
    Summarise,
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
        /// For the model, if the call is denied.
        reason: Option<String>,
    },
    Withdraw {
        prompt_id: String,
    },
    Rename {
        title: String,
    },
    Configure {
        settings: SettingsChange,
        metadata: Option<BTreeMap<String, String>>,
    },
    Delete,
    /// Deletes the session if it has no work, and is as this says.
    #[serde(skip)]
    DeleteIfIdle(Box<dyn Fn(&SessionInfo) -> bool + Send + Sync>),
}

/// Where to look for what came of an action.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    /// Of the prompt, or of the message that marks the retry.
    pub prompt_id: Option<String>,
    /// That message, or else the start of the turn that was acted on, is here or later.
    pub first_seq: u64,
}

/// Answered once the action's effect is on disk.
type Reply = oneshot::Sender<Result<Receipt, ApiError>>;

struct Command {
    caller: Caller,
    action: Action,
    reply: Reply,
    /// Takes the action back if another node holds the session.
    bounce: Option<oneshot::Sender<Fate>>,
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
    /// Of sessions that have gone idle, by their numbers.
    last_requests: Recent<u64, witness::LastRequest>,
    /// Whether turns go on across a restart, as only `dsh serve` makes them.
    carries_turns_over: AtomicBool,
    /// The sessions that had work when this process started, until each is first loaded.
    found_active: Mutex<HashSet<String>>,
    /// Has a token for each answer, summary and set of tools that is running.
    busy: TaskTracker,
    /// From then on, no step starts.
    draining: CancellationToken,
    /// From then on, nothing runs.
    stopping: CancellationToken,
    pub stopped: CancellationToken,
}

pub fn shutting_down() -> ApiError {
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
            last_requests: Recent::new(crate::limits::REMEMBERED_PIECES),
            carries_turns_over: AtomicBool::new(false),
            found_active: Mutex::default(),
            busy: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        })
    }

    /// To be called before any action. The turns that the last stop cut will go on, and so will ours.
    pub fn carry_turns_over(&self) {
        self.carries_turns_over.store(true, Ordering::Relaxed);
        self.found_active.lock().extend(self.hub.store.active_sessions().unwrap_or_default());
    }

    pub fn is_holding(&self, session_id: &str) -> bool {
        self.mailboxes.lock().get(session_id).is_some_and(|mailbox| !mailbox.is_closed())
    }

    /// Whether a turn that may go no further here is to be left to another node at once.
    fn can_hand_over(&self) -> bool {
        self.hub.node().is_some_and(|node| node.has_successor())
    }

    /// Gives an action to the session's holder, starting one if this process has none.
    async fn act_here(self: &Arc<Self>, caller: Caller, session_id: &str, action: Action) -> Fate {
        let ((reply, outcome), (bounce, bounced)) = (oneshot::channel(), oneshot::channel());
        {
            let mut mailboxes = self.mailboxes.lock();
            if self.stopping.is_cancelled() {
                return Fate::Done(Err(shutting_down()));
            }
            // A mailbox is closed only if its holder panicked.
            if mailboxes.get(session_id).is_none_or(mpsc::UnboundedSender::is_closed) {
                let (mailbox, commands) = mpsc::unbounded_channel();
                mailboxes.insert(session_id.to_owned(), mailbox);
                self.holders.spawn(holder::hold(self.clone(), session_id.to_owned(), commands));
            }
            mailboxes[session_id]
                .send(Command { caller, action, reply, bounce: Some(bounce) })
                .ok();
        }
        if let Ok(outcome) = outcome.await {
            return Fate::Done(outcome);
        }
        bounced.await.unwrap_or_else(|_| {
            Fate::Done(Err(match self.hub.node() {
                Some(_) => ErrorCode::StorageUnavailable.because(
                    "this node lost its hold on the session, and may or may not have done this",
                ),
                None => ErrorCode::Internal.because("the session's task failed"),
            }))
        })
    }

    /// Takes up every session that had work at the last stop, and returns once each one's cut turn is
    /// closed or going on. It also starts connecting to MCP servers, so that the first turn need not wait for them.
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
        let outcomes =
            join_all(sessions.iter().map(|id| self.act(Caller::Operator, id, Action::Resume)))
                .await;
        for (session, outcome) in sessions.iter().zip(outcomes) {
            // One damaged session, or a full disk, must not keep the others from being served.
            if let Some(error) = outcome.err().filter(|error| error.code != ErrorCode::Conflict) {
                tracing::warn!(session, %error, "could not take a session up again");
            }
        }
        Ok(())
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Starts no more steps, and gives what is running `timeouts.drain` to finish. Then it stops,
    /// and leaves the open turns to the next process.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.busy.close();
        tokio::time::timeout(self.timeouts.drain, self.busy.wait()).await.ok();
        self.stop_holders().await;
        self.stopped.cancel();
    }

    /// Ends every open turn now, and leaves nothing that the next process would run unasked.
    pub async fn stop(&self) {
        let had_work_to_carry_over =
            !self.stopping.is_cancelled() && self.carries_turns_over.swap(false, Ordering::Relaxed);
        self.stop_holders().await;
        // In a cluster the others go on with what is waiting.
        if had_work_to_carry_over && !self.can_hand_over() {
            let sessions = self.hub.store.active_sessions().unwrap_or_default();
            join_all(sessions.iter().map(|session| async move {
                if let Err(error) = self.put_to_rest(session).await {
                    tracing::warn!(session, %error, "its waiting prompts will run at the next start");
                }
            }))
            .await;
        }
        self.stopped.cancel();
    }

    async fn put_to_rest(&self, session_id: &str) -> Result<(), ApiError> {
        let (mut recorder, _) = Recorder::take(&self.hub, session_id, None, false).await?;
        recorder.stop_driving();
        recorder.commit(Status::default()).await
    }

    async fn stop_holders(&self) {
        self.draining.cancel();
        self.stopping.cancel();
        self.holders.close();
        self.holders.wait().await;
    }
}
