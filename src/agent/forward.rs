//! Takes an action to the node that holds its session.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::store::Member;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::runner::has_work;
use super::{Action, Agents, Receipt, Retry};
use crate::node::Unanswered;
use crate::users::{Caller, Credential};
use crate::{ApiError, ErrorCode};

/// Beyond a lease, in which a dead holder is replaced.
const EXTRA_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub struct Forwarded<A> {
    pub session_id: String,
    pub credential: Credential,
    pub action: A,
}

/// What a node did with an action.
pub(super) enum Fate {
    Done(Result<Receipt, ApiError>),
    HeldBy(Member, Box<Action>),
}

impl Action {
    /// Gives whether it now does no harm to carry it out a second time.
    fn make_repeatable(&mut self) -> bool {
        match self {
            Self::Prompt { message, .. } => {
                message.source.rpc_id.get_or_insert_with(|| message.id.clone());
            }
            Self::Retry(Retry { rpc_id, .. }) => {
                rpc_id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
            }
            Self::Cancel { turn: Some(_) } | Self::Rename { .. } | Self::Configure { .. } => {}
            _ => return false,
        }
        true
    }
}

impl Agents {
    /// Has the session's holder carry out an action, on this node if no other holds it.
    pub async fn act(
        self: &Arc<Self>,
        caller: Caller,
        session_id: &str,
        mut action: Action,
    ) -> Result<Receipt, ApiError> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        loop {
            let (holder, node) =
                match (self.act_here(caller.clone(), session_id, action).await, self.hub.node()) {
                    (Fate::Done(outcome), _) => return outcome,
                    (Fate::HeldBy(holder, back), Some(node))
                        if !matches!(*back, Action::DeleteIfIdle(_) | Action::Resume) =>
                    {
                        action = *back;
                        (holder, node)
                    }
                    (Fate::HeldBy(..), _) => return Err(has_work()),
                };
            // A command that is a node of its own has other providers, so the turn waits for the session.
            if (node.is_temporary || holder.is_temporary)
                && matches!(action, Action::Prompt { .. } | Action::Retry(_) | Action::Summarise)
            {
                if started.elapsed() > node.lease + EXTRA_PATIENCE {
                    return Err(ErrorCode::Conflict.because("this session is at work in a process with other providers; try again once it is idle"));
                }
                sleep(LONGEST_PAUSE).await;
                continue;
            }
            let is_repeatable = action.make_repeatable();
            let forwarded = Forwarded {
                session_id: session_id.to_owned(),
                credential: caller.credential(),
                action: &action,
            };
            let patience = match action {
                // It lasts as long as the model's answer.
                Action::Summarise => Duration::MAX,
                _ => node.lease + EXTRA_PATIENCE,
            };
            let calling = timeout(patience, node.call(&holder, "act", &forwarded));
            match calling.await.unwrap_or(Err(Unanswered::NoReply)) {
                Ok(Some(outcome)) => return outcome,
                Err(Unanswered::NoReply) if !is_repeatable => {
                    let cause = "the node that held this session went away, and may or may not have done this";
                    return Err(ErrorCode::StorageUnavailable.because(cause));
                }
                _ if started.elapsed() > node.lease + EXTRA_PATIENCE => {
                    let cause = format!(
                        "the node that holds this session, at {}, does not take calls",
                        holder.url
                    );
                    return Err(ErrorCode::StorageUnavailable.because(cause));
                }
                _ => sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// For an action that another node has sent. `None` if that node is to look for the holder again.
    pub async fn act_for_peer(
        self: &Arc<Self>,
        caller: Caller,
        session_id: &str,
        action: Action,
    ) -> Option<Result<Receipt, ApiError>> {
        if self.is_draining() && !self.is_holding(session_id) {
            return None;
        }
        match self.act_here(caller, session_id, action).await {
            Fate::Done(Err(error)) if error.code == ErrorCode::ShuttingDown => None,
            Fate::Done(outcome) => Some(outcome),
            Fate::HeldBy(..) => None,
        }
    }
}
