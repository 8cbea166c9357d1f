//! Lets something other than a holder write to a session for a while, as the proxy does.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::StoreError;
use dsh_storage::view::Claim;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::runner::has_work;
use super::{Action, Agents, Command, Receipt, holder};
use crate::node::{Holding, Node};

/// A node gives a session up a moment after it has finished with it.
const CLAIM_TRIES: u32 = 20;
const CLAIM_AGAIN_AFTER: Duration = Duration::from_millis(5);

/// The session's commands come here until this is dropped.
pub struct Tenancy {
    agents: Arc<Agents>,
    session_id: String,
    mailbox: Option<mpsc::UnboundedReceiver<Command>>,
    deletion: Option<Command>,
    holding: Option<Holding>,
    _delays_a_stop: [TaskTrackerToken; 2],
}

impl Agents {
    /// `None` if the session is held.
    pub async fn occupy(self: &Arc<Self>, session_id: &str) -> Option<Tenancy> {
        let mut tenancy = self.occupy_here(session_id)?;
        if let Some(node) = self.hub.node() {
            tenancy.holding = Some(self.claim_if_idle(node, session_id).await?);
        }
        Some(tenancy)
    }

    async fn claim_if_idle(&self, node: &Node, session_id: &str) -> Option<Holding> {
        for _ in 0..CLAIM_TRIES {
            match node.claim(session_id).await.ok()? {
                Ok(holding) => return Some(holding),
                Err(_) if self.hub.is_running(session_id) => break,
                Err(_) => tokio::time::sleep(CLAIM_AGAIN_AFTER).await,
            }
        }
        None
    }

    fn occupy_here(self: &Arc<Self>, session_id: &str) -> Option<Tenancy> {
        let mut mailboxes = self.mailboxes.lock();
        if mailboxes.get(session_id).is_some_and(|mailbox| !mailbox.is_closed()) {
            return None;
        }
        let (sender, mailbox) = mpsc::unbounded_channel();
        mailboxes.insert(session_id.to_owned(), sender);
        Some(Tenancy {
            agents: self.clone(),
            session_id: session_id.to_owned(),
            mailbox: Some(mailbox),
            deletion: None,
            holding: None,
            _delays_a_stop: [self.busy.token(), self.holders.token()],
        })
    }
}

impl Tenancy {
    pub fn claim(&self) -> Option<Claim> {
        self.holding.as_ref().map(|holding| holding.claim)
    }

    /// Refuses commands until one cancels or deletes the session, the service stops, or this node's
    /// lease runs out. `owner` is its user.
    pub async fn evicted(&mut self, owner: Option<&str>) {
        match self.holding.as_ref().map(|holding| holding.term.clone()) {
            Some(term) => drop(term.within(self.refuse_commands(owner)).await),
            None => self.refuse_commands(owner).await,
        }
    }

    async fn refuse_commands(&mut self, owner: Option<&str>) {
        let Some(mailbox) = &mut self.mailbox else { return };
        while let Some(Some(command)) =
            self.agents.stopping.run_until_cancelled(mailbox.recv()).await
        {
            let refusal = match command.action {
                _ if !command.caller.reaches(&self.session_id, owner) => {
                    StoreError::NotFound(self.session_id.clone()).into()
                }
                Action::Delete => return self.deletion = Some(command),
                Action::Cancel { .. } => return drop(command.reply.send(Ok(Receipt::default()))),
                _ => has_work(),
            };
            command.reply.send(Err(refusal)).ok();
        }
    }
}

impl Drop for Tenancy {
    /// What has come meanwhile goes to a holder.
    fn drop(&mut self) {
        let mut mailboxes = self.agents.mailboxes.lock();
        if let (Some(deletion), Some(sender)) =
            (self.deletion.take(), mailboxes.get(&self.session_id))
        {
            sender.send(deletion).ok();
        }
        match self.mailbox.take().filter(|mailbox| !mailbox.is_empty()) {
            Some(mailbox) => drop(self.agents.holders.spawn(holder::hold(
                self.agents.clone(),
                self.session_id.clone(),
                mailbox,
            ))),
            None => drop(mailboxes.remove(&self.session_id)),
        }
    }
}
