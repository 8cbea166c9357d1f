//! Deleting the sessions that have been idle for longer than the config keeps them.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::{SessionInfo, now_ms};
use futures_util::{StreamExt, stream};

use super::Operations;
use super::users::DELETES_AT_ONCE;
use crate::ApiError;
use crate::agent::Action;
use crate::users::Caller;

const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// How far the clock may have been set back since we wrote an event.
const CLOCK_SLACK_MS: i64 = 86_400_000;

/// An import counts from its arrival, even if its own times are in the far future.
fn idle_since(info: &SessionInfo, now: i64) -> i64 {
    let is_ours = info.updated_at <= now + CLOCK_SLACK_MS;
    if is_ours { info.updated_at.max(info.arrived_at) } else { info.arrived_at }
}

impl Operations {
    /// Runs until it is dropped.
    pub async fn enforce_retention(self: Arc<Self>, days: f64) {
        let kept_for = Duration::try_from_secs_f64(days * 86_400.0).unwrap_or(Duration::MAX);
        let pause = (kept_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        loop {
            match self.delete_idle(kept_for.as_millis().try_into().unwrap_or(i64::MAX), pause).await
            {
                Ok(0) => {}
                Ok(sessions) => {
                    tracing::info!(sessions, "deleted the sessions that were past retention")
                }
                Err(error) => {
                    tracing::warn!(%error, "could not look for sessions that are past retention")
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn delete_idle(&self, kept_ms: i64, pause: Duration) -> Result<usize, ApiError> {
        // One node of a cluster does it for all.
        if !self
            .store
            .blocking(move |store| {
                store.roster().map_or(Ok(true), |it| it.take_duty("retention", pause))
            })
            .await?
        {
            return Ok(0);
        }
        let now = now_ms();
        let is_due = move |info: &SessionInfo| {
            !info.damaged && idle_since(info, now) < now.saturating_sub(kept_ms)
        };
        let due = self.store.scan(move |store| store.list_where(None, usize::MAX, is_due)).await?;
        // The holder refuses if the session has work, and the commit if it has been prompted meanwhile.
        let delete = async |info: SessionInfo| {
            let action = Action::DeleteIfIdle(Box::new(is_due));
            usize::from(self.agents.act(Caller::Operator, &info.id, action).await.is_ok())
        };
        let deletes = stream::iter(due.sessions).map(delete).buffer_unordered(DELETES_AT_ONCE);
        Ok(deletes.collect::<Vec<_>>().await.into_iter().sum())
    }
}
