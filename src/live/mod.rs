//! What viewers see as it happens. Nothing here writes to the store or waits for a viewer.

mod budget;
mod catch_up;
mod feed;
mod follow;
pub mod frames;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::broadcast;

pub use feed::{Feed, Saved};
pub use follow::{Delivery, PageSlot, Subscription, follow};
use frames::Frame;

/// The feed of each session that is running or watched, and the news of sessions as a whole.
pub struct Hub {
    pub budget: budget::Budget,
    feeds: Mutex<HashMap<String, Weak<Feed>>>,
    running: Mutex<HashSet<String>>,
    host: broadcast::Sender<Frame>,
}

impl Default for Hub {
    fn default() -> Self {
        Self {
            budget: budget::Budget::default(),
            feeds: Mutex::default(),
            running: Mutex::default(),
            host: broadcast::Sender::new(4096),
        }
    }
}

impl Hub {
    /// A session's feed, which lasts for as long as someone holds it.
    pub fn feed(self: &Arc<Self>, session_id: &str) -> Arc<Feed> {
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

    pub fn host_frames(&self) -> broadcast::Receiver<Frame> {
        self.host.subscribe()
    }

    fn set_running(&self, session_id: &str, running: bool) {
        let mut all = self.running.lock();
        if if running { all.insert(session_id.to_owned()) } else { all.remove(session_id) } {
            self.tell(
                json!({"type": "host/session-status", "sessionId": session_id, "running": running}),
            );
        }
    }

    pub fn session_added(&self, session_id: &str) {
        self.tell(json!({"type": "host/session-added", "sessionId": session_id}));
    }

    /// Its title has changed, or an import has added to it.
    pub fn session_updated(self: &Arc<Self>, session_id: &str, gained_events: bool) {
        if gained_events {
            self.feed(session_id).resynchronise();
        }
        self.tell(json!({"type": "host/session-updated", "sessionId": session_id}));
    }

    /// A later session with the same id gets a feed of its own.
    fn session_removed(&self, session_id: &str) {
        self.feeds.lock().remove(session_id);
        self.tell(json!({"type": "host/session-removed", "sessionId": session_id}));
    }

    fn tell(&self, frame: serde_json::Value) {
        self.host.send(frame.to_string().into()).ok();
    }
}
