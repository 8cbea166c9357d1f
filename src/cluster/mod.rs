//! What a node does in the background: it keeps a link to each of the others, and takes up the work
//! that nobody holds. `docs/cluster.md` has the design.

mod adoption;
mod linking;
mod reporting;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use reporting::report_to;

use crate::lane::apart;
use crate::node::Node;
use crate::ops::Operations;
use crate::session::gossip::Report;

/// A node that cannot reach every other starts all the same.
const LINKED_WITHIN: Duration = Duration::from_secs(1);
/// Each side of a link says something this often, and gives up after five times as long.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub(crate) struct Membership {
    ops: Arc<Operations>,
    pub node: Arc<Node>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Membership {
    /// The others reach this node at `url`.
    pub async fn join(
        ops: Arc<Operations>,
        url: String,
        lease: Duration,
        is_temporary: bool,
    ) -> anyhow::Result<Self> {
        let store = Arc::clone(&ops.store);
        let node = Arc::new(apart(move || Node::join(store, url, lease, is_temporary)).await??);
        ops.hub.set_node(node.clone());
        let _tasks = [
            tokio::spawn(linking::keep_linked(ops.clone(), node.clone())),
            tokio::spawn(adoption::keep_adopting(ops.clone(), node.clone())),
        ];
        Ok(Self { ops, node, _tasks: _tasks.map(AbortOnDropHandle::new) })
    }

    /// Waits for links both ways, so that nobody misses this node's first news.
    pub async fn linked(&self) {
        let (gossip, started) = (&self.ops.hub.gossip, Instant::now());
        let is_linked =
            || gossip.link_count().min(gossip.listener_count()) >= self.node.peers().borrow().len();
        while !is_linked() && started.elapsed() < LINKED_WITHIN {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// For a node that has stopped its turns.
    pub async fn leave(self) {
        self.ops.hub.gossip.tell_all(|| Report::Farewell);
        apart(move || self.node.leave()).await.ok();
    }
}
