//! The task that holds a session. It loads the session when a command needs it, outlasts a failing
//! disk, and ends when its mailbox is empty.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::view::Claim;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, interval_at};

use super::forward::Fate;
use super::runner::{Runner, has_work};
use super::{Action, Agents, Command, Receipt};
use crate::node::Holding;
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

/// How often a cut turn is taken up again unasked after a failure that is not the disk's. Waiting does
/// not cure those.
const RESUMES_AFTER_OTHER_FAILURES: u32 = 2;
const DISK_CHECK_EVERY: Duration = Duration::from_millis(100);

struct Holder {
    agents: Arc<Agents>,
    session_id: String,
    mailbox: mpsc::UnboundedReceiver<Command>,
    other_failures: u32,
    /// In a cluster, once a command has needed it.
    holding: Option<Holding>,
}

/// How the work that a command started came to an end.
enum Ending {
    Idle,
    /// A delete stopped the turn, and can now be carried out.
    Deleting(Command),
    /// The store refused a commit, so the log may end in an open turn.
    TurnCut(ApiError),
}

pub(super) async fn hold(
    agents: Arc<Agents>,
    session_id: String,
    mailbox: mpsc::UnboundedReceiver<Command>,
) {
    let mut holder = Holder { agents, session_id, mailbox, other_failures: 0, holding: None };
    let mut next = holder.next_or_retire();
    while let Some(command) = next {
        next = match holder.carry_out_under_claim(command).await {
            Ending::Idle => holder.next_or_retire(),
            Ending::Deleting(delete) => Some(delete),
            Ending::TurnCut(error) => {
                holder.wait_for_store(error).await.or_else(|| holder.next_or_retire())
            }
        };
    }
}

impl Holder {
    /// An empty mailbox is removed under the lock that senders take, so no command can be left in it.
    fn next_or_retire(&mut self) -> Option<Command> {
        let mut mailboxes = self.agents.mailboxes.lock();
        let next = self.mailbox.try_recv().ok();
        if next.is_none() {
            mailboxes.remove(&self.session_id);
        }
        next
    }

    async fn carry_out_under_claim(&mut self, command: Command) -> Ending {
        let Some(node) = self.agents.hub.node().cloned() else {
            return self.carry_out(command).await;
        };
        let holding = match self.holding.take().filter(|holding| !holding.term.is_over()) {
            Some(holding) => holding,
            None => match node.claim(&self.session_id).await {
                Ok(Ok(holding)) => holding,
                Ok(Err(holder)) => {
                    command
                        .bounce
                        .map(|bounce| bounce.send(Fate::HeldBy(holder, command.action.into())));
                    return Ending::Idle;
                }
                Err(error) => {
                    command.reply.send(Err(error.into())).ok();
                    return Ending::Idle;
                }
            },
        };
        let term = self.holding.insert(holding).term.clone();
        // Dropping the work ends its calls to models and tools.
        match term.within(self.carry_out(command)).await {
            // Some node takes the turn up again as soon as it can.
            None | Some(Ending::TurnCut(_)) => {
                tracing::warn!(
                    session = self.session_id,
                    "a turn was cut short, as this node could not write"
                );
                self.holding = None;
                Ending::Idle
            }
            Some(ending) => ending,
        }
    }

    async fn carry_out(&mut self, command: Command) -> Ending {
        let (hub, id) = (&self.agents.hub, self.session_id.clone());
        let caller = command.caller.clone();
        let claim = self.holding.as_ref().map(|holding| holding.claim);
        let may_have_turn = match claim {
            Some(_) => hub.store.is_active(&id).unwrap_or(true),
            None => self.agents.found_active.lock().contains(&id),
        };
        // None of these loads the session, so they work on a damaged one too.
        let outcome = match command.action {
            Action::Delete => hub
                .delete(&id, claim, move |info| caller.reaches_info(info))
                .await
                .map_err(ApiError::from),
            Action::DeleteIfIdle(_) if may_have_turn => Err(has_work()),
            Action::DeleteIfIdle(is_due) => hub
                .delete(&id, claim, move |info| info.is_some_and(&is_due))
                .await
                .map_err(ApiError::from),
            Action::Cancel { .. } if !may_have_turn => {
                hub.store.blocking(move |store| caller.session(store, &id).map(drop)).await
            }
            _ => return self.load_and_run(command, claim).await,
        };
        command.reply.send(outcome.map(|()| Receipt::default())).ok();
        Ending::Idle
    }

    async fn load_and_run(&mut self, command: Command, claim: Option<Claim>) -> Ending {
        let mut runner =
            match Runner::load(&self.agents, &self.session_id, claim, &mut self.mailbox).await {
                Ok(runner) => runner,
                Err(error) => {
                    command.reply.send(Err(error.clone())).ok();
                    let had_cut_turn = matches!(command.action, Action::Resume);
                    return if had_cut_turn { Ending::TurnCut(error) } else { Ending::Idle };
                }
            };
        let outcome = runner.work(command).await;
        match (runner.deletion.take(), outcome) {
            (Some(delete), _) => Ending::Deleting(delete),
            (None, Err(error)) if runner.recorder.is_driven() => Ending::TurnCut(error),
            (None, Err(_)) => Ending::Idle,
            (None, Ok(())) => {
                runner.leave();
                Ending::Idle
            }
        }
    }

    /// Refuses commands with `error` until the store takes writes again. Gives the command to go on
    /// with, whose loading of the session closes the cut turn, or `None` to give up.
    async fn wait_for_store(&mut self, error: ApiError) -> Option<Command> {
        tracing::warn!(session = self.session_id, code = ?error.code, "a turn was cut short, as the store refused it");
        if error.code != ErrorCode::StorageUnavailable {
            self.other_failures += 1;
        }
        let is_writable = || self.agents.hub.store.fault().is_none();
        let mut checks = interval_at(Instant::now() + DISK_CHECK_EVERY, DISK_CHECK_EVERY);
        while self.other_failures <= RESUMES_AFTER_OTHER_FAILURES {
            tokio::select! {
                Some(command) = self.mailbox.recv() => {
                    let answer = match command.action {
                        Action::Delete => return Some(command),
                        Action::DeleteIfIdle(_) => Err(has_work()),
                        Action::Cancel { .. } => Ok(Receipt::default()),
                        _ if is_writable() => return Some(command),
                        _ => Err(error.clone()),
                    };
                    command.reply.send(answer).ok();
                }
                _ = checks.tick() => if is_writable() {
                    let (reply, _nobody) = oneshot::channel();
                    return Some(Command { caller: Caller::Operator, action: Action::Resume, reply, bounce: None });
                },
                () = self.agents.stopping.cancelled() => break,
            }
        }
        None
    }
}
