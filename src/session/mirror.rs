//! A session's feed on a node that does not hold it. The holder sends each change once to each node
//! that has viewers, and there it is made again, so viewers are served the same way everywhere.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::model::{Record, expand};
use dsh_storage::store::NodeId;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use super::Hub;
use super::feed::{Feed, InFlight, Item, Saved, Start};
use super::frames::Waiting;
use super::gossip::{Listener, Report};
use super::live::AttemptName;
use super::tokens::Tokens;

/// A node that is paused must not keep viewers of the others' sessions waiting.
const SYNC_WITHIN: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub enum Update {
    Claimed(Start),
    /// Follows `Claimed` for a node that starts to watch later.
    Snapshot {
        waiting: Waiting,
        attempt: Option<(AttemptName, Vec<Record>)>,
    },
    Started(AttemptName),
    Chunks(Vec<Record>),
    Saved(Saved),
    Released,
}

/// Has the other nodes report on a session, for as long as it is kept.
pub(super) struct Watch {
    feed: Arc<Feed>,
    number: u64,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.feed.hub.gossip.unwatch(self.number);
    }
}

/// Has this node report on a session to another, for as long as it is kept.
pub struct Reporting {
    feed: Arc<Feed>,
    id: Arc<()>,
}

pub(super) struct Watcher {
    listener: Listener,
    number: u64,
    id: Arc<()>,
}

impl Watcher {
    pub fn tell(&self, epoch: u64, update: Update) {
        self.listener.tell(&Report::Feed { number: self.number, epoch, update });
    }
}

impl Drop for Reporting {
    fn drop(&mut self) {
        self.feed.state.lock().watchers.retain(|watcher| !Arc::ptr_eq(&watcher.id, &self.id));
    }
}

impl Hub {
    pub fn report_on(
        self: &Arc<Self>,
        session_id: &str,
        listener: Listener,
        number: u64,
    ) -> Reporting {
        let (feed, id) = (self.feed(session_id), Arc::new(()));
        let (watcher, mut state) =
            (Watcher { listener, number, id: id.clone() }, feed.state.lock());
        if let Some(start) = state.own_start() {
            let attempt =
                state.attempt.as_ref().map(|it| ((*it.name).clone(), it.tokens.since(0).0));
            watcher.tell(state.epoch, Update::Claimed(start));
            watcher.tell(state.epoch, Update::Snapshot { waiting: state.waiting.clone(), attempt });
        }
        state.watchers.push(watcher);
        drop(state);
        Reporting { feed, id }
    }
}

impl Feed {
    /// Brings the feed up to date with whichever node holds the session. `None` outside a cluster.
    pub(super) async fn watch(self: &Arc<Self>) -> Option<Arc<Watch>> {
        self.hub.node()?;
        let watch = {
            let mut current = self.watch.lock();
            current.upgrade().unwrap_or_else(|| {
                // Nothing has kept an earlier watch's picture up to date.
                self.state.lock().forget_unless_own();
                let watch =
                    Arc::new(Watch { feed: self.clone(), number: self.hub.gossip.watch(self) });
                *current = Arc::downgrade(&watch);
                watch
            })
        };
        let mut synced = self.hub.gossip.sync().boxed();
        if tokio::time::timeout(SYNC_WITHIN, &mut synced).await.is_err() {
            let feed = Arc::downgrade(self);
            tokio::spawn(synced.map(move |()| feed.upgrade().map(|feed| feed.doubt())));
        }
        Some(watch)
    }

    pub(super) fn mirror(self: &Arc<Self>, peer: NodeId, epoch: u64, update: Update) {
        match update {
            Update::Claimed(start) => self.claim(Some(peer), epoch, start),
            Update::Snapshot { waiting, attempt } => {
                let Some(mut state) = self.state_under(epoch) else { return };
                state.attempt = attempt.map(|(name, stream)| {
                    let tokens = Arc::<Tokens>::default();
                    tokens.add(&expand(&stream));
                    InFlight { name: name.into(), tokens }
                });
                (state.waiting, state.has_changed_hands) = (waiting, false);
                state.send(|| Item::Resynchronise);
            }
            Update::Started(name) => self.start_named(epoch, name, Arc::default()),
            Update::Chunks(stream) => self.show_chunks(epoch, expand(&stream), None),
            Update::Saved(saved) => self.publish(epoch, saved),
            Update::Released => self.release(epoch),
        }
    }

    pub(super) fn lose_touch_with(&self, peer: NodeId) {
        let mut state = self.state.lock();
        if state.holder == Some(peer) {
            state.is_live = false;
        }
    }

    /// For when the holder may be a node that cannot be heard. It blocks.
    pub(super) fn look_in_store(&self) {
        let Ok(session) = self.hub.store.session(self.session_id()) else { return };
        let (end, state) = (session.info().events, self.state.lock());
        match (state.next_seq, end.checked_sub(1)) {
            _ if state.is_live => {}
            (None, Some(seq)) => state.send(|| Item::Event { seq, frame: None, has_stream: false }),
            (Some(heard), _) if heard < end => {
                drop(state);
                self.doubt();
            }
            _ => {}
        }
    }

    pub(super) fn doubt(&self) {
        let mut state = self.state.lock();
        if !state.is_live {
            state.forget_holder();
            state.send(|| Item::Resynchronise);
        }
    }
}
