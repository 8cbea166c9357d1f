//! Recording sessions, and showing them to viewers as they happen. The recorder alone commits a
//! session's events and publishes them, and nothing here ever waits for a viewer.

mod budget;
mod catch_up;
mod feed;
mod follow;
pub mod frames;
mod live;
mod recorder;
mod recording;
mod tokens;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Instant;

use dsh_storage::StoreError;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use feed::Feed;
pub use follow::{Delivery, PageSlot, Subscription, follow};
use frames::{Frame, ListFrame};
pub use recorder::{Recorder, Status};

use crate::metrics::Metrics;
use crate::shared_store::SharedStore;
use crate::threads::TokenRuntimes;

/// The feed of each session that is running or watched, and the news of sessions as a whole.
pub struct Hub {
    pub store: SharedStore,
    pub metrics: Arc<Metrics>,
    pub runtimes: TokenRuntimes,
    /// Attempts save their tokens at fixed times after this, so that they share commits.
    started: Instant,
    pub budget: budget::Budget,
    feeds: Mutex<HashMap<String, Weak<Feed>>>,
    running: Mutex<HashSet<String>>,
    list_frames: broadcast::Sender<Frame>,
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
            running: Mutex::default(),
            list_frames: broadcast::Sender::new(4096),
        }
    }

    /// Deletes a session that has no recorder, and ends every subscription to it.
    pub async fn delete(self: &Arc<Self>, session_id: &str) -> Result<(), StoreError> {
        self.feed(session_id).remove(async { self.store.delete(session_id).await }).await
    }

    /// What a session is waiting on. `None` unless it has a recorder.
    pub fn waiting(self: &Arc<Self>, session_id: &str) -> Option<frames::Waiting> {
        self.feed(session_id).waiting()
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

    pub fn is_running(&self, session_id: &str) -> bool {
        self.running.lock().contains(session_id)
    }

    pub fn running_count(&self) -> usize {
        self.running.lock().len()
    }

    pub fn list_frames(&self) -> broadcast::Receiver<Frame> {
        self.list_frames.subscribe()
    }

    fn set_running(&self, session_id: &str, running: bool) {
        let mut all = self.running.lock();
        let has_changed =
            if running { all.insert(session_id.to_owned()) } else { all.remove(session_id) };
        if has_changed {
            self.tell(&ListFrame::Status { session_id, running });
        }
    }

    pub fn session_added(&self, session_id: &str) {
        self.tell(&ListFrame::Added { session_id });
    }

    /// Its title has changed, or an import has added to it.
    pub fn session_updated(self: &Arc<Self>, session_id: &str, gained_events: bool) {
        if gained_events {
            self.feed(session_id).resynchronise();
        }
        self.tell(&ListFrame::Updated { session_id });
    }

    /// A later session with the same id gets a feed of its own.
    fn session_removed(&self, session_id: &str) {
        self.feeds.lock().remove(session_id);
        self.tell(&ListFrame::Removed { session_id });
    }

    fn tell(&self, frame: &ListFrame<'_>) {
        self.list_frames.send(frame.encode()).ok();
    }
}
