//! Recording sessions, and showing them to viewers as they happen. The recorder alone commits a
//! session's events and publishes them, and nothing here ever waits for a viewer.

mod budget;
mod catch_up;
mod feed;
mod follow;
pub mod frames;
mod live;
mod news;
mod recorder;
mod recording;
mod tokens;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Instant;

use dsh_storage::{SessionInfo, StoreError};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use feed::Feed;
pub use follow::{Delivery, PageSlot, Subscription, follow};
use frames::{Frame, ListFrame, WaitingCall};
pub use news::{News, news};
pub use recorder::{Recorder, Status};

use crate::metrics::Metrics;
use crate::shared_store::SharedStore;
use crate::threads::TokenRuntimes;
use crate::users::Caller;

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
    list_frames: broadcast::Sender<Arc<ListNews>>,
}

/// A frame of `events.host`, with what decides who may see it.
pub struct ListNews {
    session_id: String,
    user: Option<String>,
    frame: Frame,
}

impl ListNews {
    pub fn for_caller(&self, caller: &Caller) -> Option<Frame> {
        caller.reaches(&self.session_id, self.user.as_deref()).then(|| self.frame.clone())
    }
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

    /// Deletes a session that has no recorder, if it `is_meant`, and ends every subscription to it.
    pub async fn delete(
        self: &Arc<Self>,
        session_id: &str,
        is_meant: impl Fn(Option<&SessionInfo>) -> bool + Send + 'static,
    ) -> Result<(), StoreError> {
        let news = self.news(session_id, &ListFrame::Removed { session_id });
        let deletion = async {
            self.store.delete_if(session_id, is_meant).await?;
            // A later session with the same id gets a feed of its own.
            self.feeds.lock().remove(session_id);
            self.list_frames.send(news).ok();
            Ok(())
        };
        self.feed(session_id).remove(deletion).await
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

    /// The calls that are waiting now, and then all later news.
    pub fn list_news(self: &Arc<Self>) -> (Vec<Arc<ListNews>>, broadcast::Receiver<Arc<ListNews>>) {
        let later = self.list_frames.subscribe();
        let running: Vec<_> = self.running.lock().iter().cloned().collect();
        let waiting = |session_id: &String| {
            let calls = self.waiting(session_id)?.calls;
            (!calls.is_empty()).then(|| self.news_of_calls(session_id, &calls))
        };
        (running.iter().filter_map(waiting).collect(), later)
    }

    fn set_running(&self, session_id: &str, running: bool) {
        let mut all = self.running.lock();
        let has_changed =
            if running { all.insert(session_id.to_owned()) } else { all.remove(session_id) };
        if has_changed {
            self.tell(session_id, &ListFrame::Status { session_id, running });
        }
    }

    pub fn session_added(&self, session_id: &str) {
        self.tell(session_id, &ListFrame::Added { session_id });
    }

    /// Its title, metadata or settings have changed, or an import has added to it.
    pub fn session_updated(self: &Arc<Self>, session_id: &str, gained_events: bool) {
        if gained_events {
            self.feed(session_id).resynchronise();
        }
        self.tell(session_id, &ListFrame::Updated { session_id });
    }

    /// A sync has put other events under seqs that viewers may have seen.
    pub fn session_replaced(self: &Arc<Self>, session_id: &str) {
        self.feed(session_id).end_subscriptions();
        self.tell(session_id, &ListFrame::Updated { session_id });
    }

    fn calls_changed(&self, session_id: &str, calls: &[WaitingCall]) {
        self.list_frames.send(self.news_of_calls(session_id, calls)).ok();
    }

    fn tell(&self, session_id: &str, frame: &ListFrame<'_>) {
        if self.list_frames.receiver_count() > 0 {
            self.list_frames.send(self.news(session_id, frame)).ok();
        }
    }

    fn news_of_calls(&self, session_id: &str, calls: &[WaitingCall]) -> Arc<ListNews> {
        let user = self.user_of(session_id);
        self.news(session_id, &ListFrame::Waiting { session_id, user: user.as_deref(), calls })
    }

    fn news(&self, session_id: &str, frame: &ListFrame<'_>) -> Arc<ListNews> {
        let user = self.user_of(session_id);
        Arc::new(ListNews { session_id: session_id.to_owned(), user, frame: frame.encode() })
    }

    fn user_of(&self, session_id: &str) -> Option<String> {
        self.store.session(session_id).ok()?.info().labels.user.clone()
    }
}
