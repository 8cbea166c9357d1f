//! The agent loop. One task owns a session while it has work; an idle session costs nothing.

mod attempt;
mod content;
mod owner;
mod request;
mod retry;
mod runner;
mod settings;
mod tools;
mod turn;

use std::collections::HashMap;
use std::sync::Arc;

use dsh_storage::model::Message;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub use content::{Content, ContentPart};
pub use settings::{Settings, SettingsChange};

use crate::live::frames::Mode;
use crate::{ApiError, ErrorCode, Service};

/// Something that only a session's owner may do.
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

/// The mailbox of each session that has an owner.
#[derive(Default)]
pub struct Agents(Mutex<HashMap<String, mpsc::UnboundedSender<Command>>>);

fn shutting_down() -> ApiError {
    ErrorCode::ShuttingDown.because("the service is shutting down")
}

impl Service {
    /// Has the session's owner carry out an action, starting an owner if there is none.
    pub(crate) async fn act(
        self: &Arc<Self>,
        session_id: &str,
        action: Action,
    ) -> Result<(), ApiError> {
        let (reply, outcome) = oneshot::channel();
        {
            let mut mailboxes = self.agents.0.lock();
            if self.stopping.is_cancelled() {
                return Err(shutting_down());
            }
            // A mailbox is closed only if its owner panicked.
            if mailboxes.get(session_id).is_none_or(mpsc::UnboundedSender::is_closed) {
                let (mailbox, commands) = mpsc::unbounded_channel();
                mailboxes.insert(session_id.to_owned(), mailbox);
                self.owners.spawn(owner::own(self.clone(), session_id.to_owned(), commands));
            }
            mailboxes[session_id].send(Command { action, reply }).ok();
        }
        outcome
            .await
            .unwrap_or_else(|_| Err(ErrorCode::Internal.because("the session's task failed")))
    }
}
