//! Recording sessions, and showing them to viewers as they happen. The recorder alone commits a
//! session's events and publishes them, and nothing here ever waits for a viewer.

mod budget;
mod catch_up;
mod feed;
mod follow;
pub mod frames;
pub mod gossip;
mod list_news;
mod live;
mod mirror;
mod news;
mod recorder;
mod recording;
mod tokens;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use dsh_storage::store::NodeId;
use dsh_storage::view::{Claim, Journal};
use dsh_storage::{SessionInfo, StoreError};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use feed::Feed;
pub use follow::{Delivery, PageSlot, Subscription, follow};
use frames::Frame;
use gossip::Gossip;
use list_news::{Change, ListNews};
pub use news::{News, news};
pub use recorder::{Recorder, Status};

use crate::limits;
use crate::metrics::Metrics;
use crate::node::Node;
use crate::recent::Recent;
use crate::shared_store::SharedStore;
use crate::threads::TokenRuntimes;

/// With the node that told it, unless that is this one.
type NewsFrom = (Option<NodeId>, Arc<ListNews>);

/// The feed of each session that is running or watched, and the news of sessions as a whole.
pub struct Hub {
    pub store: SharedStore,
    pub metrics: Arc<Metrics>,
    pub runtimes: TokenRuntimes,
    /// Attempts save their tokens at fixed times after this, so that they share commits.
    started: Instant,
    pub budget: budget::Budget,
    feeds: Mutex<HashMap<String, Weak<Feed>>>,
    /// What recorders have left, by session, so that the next need not read the log.
    idle_journals: Recent<String, Journal>,
    /// Those that run on this node.
    running: Mutex<HashSet<String>>,
    list_frames: broadcast::Sender<Arc<ListNews>>,
    /// The last news of each session that has any, and the node that it came from.
    waiting_calls: Mutex<HashMap<String, NewsFrom>>,
    node: OnceLock<Arc<Node>>,
    pub gossip: Gossip,
}

impl Hub {
    pub fn new(store: SharedStore, metrics: Arc<Metrics>, runtimes: TokenRuntimes) -> Self {
        Self {
            store,
            metrics,
            runtimes,
            started: Instant::now(),
            budget: budget::Budget::default(),
            feeds: Mutex::default(),
            idle_journals: Recent::new(limits::REMEMBERED_BYTES),
            running: Mutex::default(),
            list_frames: broadcast::Sender::new(4096),
            waiting_calls: Mutex::default(),
            node: OnceLock::new(),
            gossip: Gossip::default(),
        }
    }

    /// `None` unless this process is one of a cluster.
    pub fn node(&self) -> Option<&Arc<Node>> {
        self.node.get()
    }

    /// To be called before any session is held.
    pub fn set_node(&self, node: Arc<Node>) {
        self.node.set(node).ok();
    }

    /// Deletes a session that has no recorder, if it `is_meant`, and ends every subscription to it.
    pub async fn delete(
        self: &Arc<Self>,
        session_id: &str,
        claim: Option<Claim>,
        is_meant: impl Fn(Option<&SessionInfo>) -> bool + Send + 'static,
    ) -> Result<(), StoreError> {
        let news = self.news_of(session_id, Change::Removed);
        let deletion = async {
            self.store.delete_if(session_id, claim, is_meant).await?;
            self.take_feed(session_id);
            self.tell(news);
            Ok(())
        };
        self.feed(session_id).remove(deletion).await
    }

    /// What a session is waiting on. `None` unless it has a recorder, here or on another node.
    pub async fn waiting(self: &Arc<Self>, session_id: &str) -> Option<frames::Waiting> {
        let feed = self.feed(session_id);
        let _watch = feed.watch().await;
        feed.waiting()
    }

    fn existing_feed(&self, session_id: &str) -> Option<Arc<Feed>> {
        self.feeds.lock().get(session_id).and_then(Weak::upgrade)
    }

    /// For a session that has been deleted. A later one with the same id gets a feed of its own.
    fn take_feed(&self, session_id: &str) -> Option<Arc<Feed>> {
        self.feeds.lock().remove(session_id)?.upgrade()
    }

    /// A session's feed, which lasts for as long as someone holds it.
    fn feed(self: &Arc<Self>, session_id: &str) -> Arc<Feed> {
        let mut feeds = self.feeds.lock();
        feeds.get(session_id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let feed = Arc::new(Feed::new(self.clone(), session_id));
            feeds.insert(session_id.to_owned(), Arc::downgrade(&feed));
            feed
        })
    }

    fn forget_feed(&self, session_id: &str) {
        let mut feeds = self.feeds.lock();
        if feeds.get(session_id).is_some_and(|feed| feed.strong_count() == 0) {
            feeds.remove(session_id);
        }
    }

    /// In a cluster, work that its node has left is taken up by another, so it never stops running.
    pub fn is_running(&self, session_id: &str) -> bool {
        match self.store.roster() {
            Some(_) => self.store.is_active(session_id).unwrap_or(false),
            None => self.running.lock().contains(session_id),
        }
    }

    /// Every session for which [`Self::is_running`] holds.
    pub fn running(&self) -> Result<HashSet<String>, StoreError> {
        match self.store.roster() {
            Some(_) => self.store.active_sessions().map(HashSet::from_iter),
            None => Ok(self.running.lock().clone()),
        }
    }

    pub fn running_here(&self) -> usize {
        self.running.lock().len()
    }

    /// Says whether that is a change.
    fn set_running(&self, session_id: &str, running: bool) -> bool {
        let mut all = self.running.lock();
        if running { all.insert(session_id.to_owned()) } else { all.remove(session_id) }
    }
}
