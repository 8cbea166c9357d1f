//! What nodes tell each other, and who is to be told. Each node links to every other, says which
//! sessions it has viewers of, and is sent what the other does. `src/cluster` carries the lines.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use dsh_storage::json;
use dsh_storage::store::NodeId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::feed::Feed;
use super::list_news::ListNews;
use super::mirror::Update;

/// A node that falls further behind is cut off, and links again.
const BACKLOG_LINES: usize = 16 << 10;

/// From the node that has linked.
#[derive(Serialize, Deserialize)]
pub enum Wish {
    Watch {
        number: u64,
        session_id: String,
    },
    Unwatch {
        number: u64,
    },
    /// To be answered with [`Report::Synced`], which then follows all that has happened so far.
    Sync,
}

/// From the node that is linked to.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// It comes first. A node that has done nothing yet has left nobody out of date.
    Hello {
        has_acted: bool,
    },
    Feed {
        number: u64,
        epoch: u64,
        update: Update,
    },
    List(ListNews),
    Revoked {
        user: String,
    },
    /// A page has loaded a chat's messages.
    Loaded {
        session_id: String,
        prompt: Option<u64>,
        was_running: bool,
    },
    /// It has then asked for the answer under way.
    FollowedUp {
        session_id: String,
        prompt: Option<u64>,
    },
    Synced,
    Heartbeat,
    /// The node is stopping, and has told all.
    Farewell,
}

/// A node that has linked to this one.
#[derive(Clone)]
pub struct Listener {
    lines: mpsc::Sender<String>,
    pub is_behind: CancellationToken,
}

impl Listener {
    pub fn tell(&self, report: &Report) {
        if self.lines.try_send(json::to_string(report)).is_err() {
            self.is_behind.cancel();
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        self.lines.is_closed()
    }
}

/// This node's link to another.
struct Link {
    wishes: mpsc::UnboundedSender<Wish>,
    syncs: VecDeque<oneshot::Sender<()>>,
}

#[derive(Default)]
struct Watching {
    links: HashMap<NodeId, Link>,
    feeds: HashMap<u64, (String, Weak<Feed>)>,
}

#[derive(Default)]
pub struct Gossip {
    listeners: Mutex<Vec<Listener>>,
    watching: Mutex<Watching>,
    last_number: AtomicU64,
    has_acted: AtomicBool,
}

impl Gossip {
    pub fn tell_all(&self, report: impl FnOnce() -> Report) {
        let listeners = self.listeners.lock();
        self.has_acted.store(true, Ordering::Relaxed);
        if !listeners.is_empty() {
            let report = report();
            listeners.iter().for_each(|listener| listener.tell(&report));
        }
    }

    pub(super) fn note_action(&self) {
        self.has_acted.store(true, Ordering::Relaxed);
    }

    pub fn listener_count(&self) -> usize {
        self.listeners.lock().iter().filter(|listener| !listener.is_gone()).count()
    }

    /// Gives the lines to send to it.
    pub fn add_listener(&self) -> (Listener, mpsc::Receiver<String>) {
        let (lines, unsent) = mpsc::channel(BACKLOG_LINES);
        let listener = Listener { lines, is_behind: CancellationToken::new() };
        let mut listeners = self.listeners.lock();
        listener.tell(&Report::Hello { has_acted: self.has_acted.load(Ordering::Relaxed) });
        listeners.retain(|listener| !listener.is_gone());
        listeners.push(listener.clone());
        (listener, unsent)
    }

    pub fn link_count(&self) -> usize {
        self.watching.lock().links.len()
    }

    /// Gives the wishes to send on it, starting with all that are in force.
    pub fn add_link(&self, peer: NodeId) -> mpsc::UnboundedReceiver<Wish> {
        let (mut watching, (wishes, unsent)) = (self.watching.lock(), mpsc::unbounded_channel());
        for (&number, (session_id, _)) in &watching.feeds {
            wishes.send(Wish::Watch { number, session_id: session_id.clone() }).ok();
        }
        watching.links.insert(peer, Link { wishes, syncs: VecDeque::new() });
        unsent
    }

    pub fn remove_link(&self, peer: NodeId) {
        self.watching.lock().links.remove(&peer);
        self.watched().iter().for_each(|feed| feed.lose_touch_with(peer));
    }

    pub(super) fn watch(&self, feed: &Arc<Feed>) -> u64 {
        let (number, session_id) =
            (self.last_number.fetch_add(1, Ordering::Relaxed), feed.session_id());
        let mut watching = self.watching.lock();
        watching.feeds.insert(number, (session_id.to_owned(), Arc::downgrade(feed)));
        for link in watching.links.values() {
            link.wishes.send(Wish::Watch { number, session_id: session_id.to_owned() }).ok();
        }
        number
    }

    pub(super) fn unwatch(&self, number: u64) {
        let mut watching = self.watching.lock();
        watching.feeds.remove(&number);
        for link in watching.links.values() {
            link.wishes.send(Wish::Unwatch { number }).ok();
        }
    }

    fn watched(&self) -> Vec<Arc<Feed>> {
        self.watching.lock().feeds.values().filter_map(|(_, feed)| feed.upgrade()).collect()
    }

    /// Resolves once all that the linked nodes have done so far has been heard, or their links have broken.
    pub fn sync(&self) -> impl Future<Output = ()> + use<> {
        let ask = |link: &mut Link| {
            let (reply, synced) = oneshot::channel();
            link.syncs.push_back(reply);
            link.wishes.send(Wish::Sync).ok();
            synced
        };
        let all = join_all(Vec::from_iter(self.watching.lock().links.values_mut().map(ask)));
        async { drop(all.await) }
    }

    pub fn hear_synced(&self, peer: NodeId) {
        let waiting =
            self.watching.lock().links.get_mut(&peer).and_then(|link| link.syncs.pop_front());
        waiting.map(|reply| reply.send(()));
    }

    pub fn hear_update(&self, peer: NodeId, number: u64, epoch: u64, update: Update) {
        let feed = self.watching.lock().feeds.get(&number).and_then(|(_, feed)| feed.upgrade());
        if let Some(feed) = feed {
            feed.mirror(peer, epoch, update);
        }
    }

    /// Shows viewers what has been stored without a report of it. It blocks.
    pub fn look_in_store(&self) {
        self.watched().iter().for_each(|feed| feed.look_in_store());
    }

    /// Some node's reports may have been missed, so viewers are caught up from the store.
    pub(super) fn doubt_feeds(&self) {
        self.watched().iter().for_each(|feed| feed.doubt());
    }
}
