//! The life of a session's task: it loads the session when a command needs it, outlasts a failing
//! disk, and goes away when its mailbox is empty.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::runner::Runner;
use super::{Action, Command};
use crate::{ApiError, ErrorCode, Service};

/// Failures that are not the disk's will not pass by waiting, so few are retried.
const RELOADS: u32 = 2;
const DISK_CHECK_EVERY: Duration = Duration::from_millis(100);

pub(super) async fn own(
    service: Arc<Service>,
    id: String,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let (mut held, mut reloads) = (None, 0);
    while let Some(command) = held.take().or_else(|| next_or_retire(&service, &id, &mut commands)) {
        let (unfinished, error) = match command.action {
            Action::Delete => {
                let deletion = async { service.store.delete(&id).await };
                let deleted = service.hub.feed(&id).remove(deletion).await;
                command.reply.send(deleted.map_err(Into::into)).ok();
                continue;
            }
            Action::Cancel { .. } => {
                command.reply.send(service.check_exists(&id).await).ok();
                continue;
            }
            _ => match Runner::load(&service, &id, &mut commands).await {
                Ok(mut runner) => {
                    let outcome = runner.work(command).await;
                    held = runner.deletion.take();
                    let Err(error) = outcome else { continue };
                    (runner.is_driving(), error)
                }
                Err(error) => {
                    command.reply.send(Err(error.clone())).ok();
                    (matches!(command.action, Action::Resume), error)
                }
            },
        };
        reloads += u32::from(error.code != ErrorCode::StorageUnavailable);
        if unfinished && held.is_none() {
            tracing::warn!(session = id, code = ?error.code, "a turn was cut short, as the store refused it");
            held = wait_for_disk(&service, &mut commands, &error)
                .await
                .filter(|next| reloads <= RELOADS || matches!(next.action, Action::Delete));
        }
    }
}

/// Leaves the registry under its lock, so that no command can slip into a mailbox nobody reads.
fn next_or_retire(
    service: &Service,
    id: &str,
    commands: &mut mpsc::UnboundedReceiver<Command>,
) -> Option<Command> {
    let mut mailboxes = service.agents.0.lock();
    commands.try_recv().inspect_err(|_| drop(mailboxes.remove(id))).ok()
}

/// Refuses commands until the store takes writes again, and returns what to do then.
async fn wait_for_disk(
    service: &Service,
    commands: &mut mpsc::UnboundedReceiver<Command>,
    error: &ApiError,
) -> Option<Command> {
    let mut checks =
        tokio::time::interval_at(tokio::time::Instant::now() + DISK_CHECK_EVERY, DISK_CHECK_EVERY);
    loop {
        tokio::select! {
            Some(command) = commands.recv() => match command.action {
                Action::Delete => return Some(command),
                Action::Cancel { .. } => drop(command.reply.send(Ok(()))),
                // The runner that it starts closes the cut turn first.
                _ if service.store.fault().is_none() => return Some(command),
                _ => drop(command.reply.send(Err(error.clone()))),
            },
            _ = checks.tick() => if service.store.fault().is_none() {
                return Some(Command { action: Action::Resume, reply: oneshot::channel().0 });
            },
            () = service.stopping.cancelled() => return None,
        }
    }
}
