//! Lets something other than a holder write to a session for a while, as the proxy does.

use std::sync::Arc;

use dsh_storage::StoreError;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::runner::has_work;
use super::{Action, Agents, Command, Receipt, holder};

/// The session's commands come here until this is dropped.
pub struct Tenancy {
    agents: Arc<Agents>,
    session_id: String,
    mailbox: Option<mpsc::UnboundedReceiver<Command>>,
    deletion: Option<Command>,
    _delays_a_stop: [TaskTrackerToken; 2],
}

impl Agents {
    /// `None` if the session is held.
    pub fn occupy(self: &Arc<Self>, session_id: &str) -> Option<Tenancy> {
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
            _delays_a_stop: [self.busy.token(), self.holders.token()],
        })
    }
}

impl Tenancy {
    /// Refuses commands until one cancels or deletes the session, or the service stops. `owner` is its user.
    pub async fn evicted(&mut self, owner: Option<&str>) {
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
