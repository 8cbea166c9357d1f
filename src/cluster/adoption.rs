//! Takes up the turns and prompts that no node holds. Every node tries, and the claim decides.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::ErrorCode;
use crate::agent::Action;
use crate::node::Node;
use crate::ops::Operations;
use crate::users::Caller;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const AT_ONCE: usize = 16;
/// A damaged session is not loaded again and again.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);

pub(super) async fn keep_adopting(ops: Arc<Operations>, node: Arc<Node>) {
    let mut failed = HashMap::<String, Instant>::new();
    loop {
        sleep(LOOK_EVERY).await;
        if node.is_temporary || ops.agents.is_draining() {
            return;
        }
        let id = node.id();
        let found = ops
            .store
            .blocking(move |store| store.roster().map_or(Ok(Vec::new()), |it| it.unattended(id)));
        let mut sessions = found.await.unwrap_or_default();
        failed.retain(|_, at| at.elapsed() < REST_AFTER_FAILURE);
        sessions.retain(|id| !ops.agents.is_holding(id) && !failed.contains_key(id));
        // Nodes that go through them in different orders share them out.
        fastrand::shuffle(&mut sessions);
        let adopt =
            async |id: String| (ops.agents.act(Caller::Operator, &id, Action::Resume).await, id);
        for (outcome, session) in
            stream::iter(sessions).map(adopt).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await
        {
            if let Some(error) = outcome
                .err()
                .filter(|it| matches!(it.code, ErrorCode::SessionDamaged | ErrorCode::Internal))
            {
                tracing::warn!(session, %error, "could not take a session up");
                failed.insert(session, Instant::now());
            }
        }
    }
}
