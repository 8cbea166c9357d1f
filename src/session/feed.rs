//! One session's live state. A single lock covers changing it and sending the frame that says so,
//! so a viewer's snapshot and its first live frame always meet exactly.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dsh_storage::log::EventType;
use dsh_storage::model::{TimedChunk, pack};
use dsh_storage::store::NodeId;
use dsh_storage::view::{Claim, Position};
use dsh_storage::{Store, StoreError};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::broadcast;

use super::Hub;
use super::catch_up::HeldPages;
use super::frames::{self, Frame, MuxFrame, Subscribed, Waiting};
use super::list_news::{Change, ListNews};
use super::live::{AttemptName, Batch};
use super::mirror::{Update, Watch, Watcher};
use super::tokens::Tokens;

/// How far a viewer may fall behind before it is caught up from the store instead.
const BACKLOG_ITEMS: usize = 512;
/// An item takes a further place in the backlog for each time that it has this size, which bounds the
/// memory that a stalled viewer pins. No item takes more than a quarter of the places.
const PLACE_BYTES: usize = 16 << 10;
/// A larger event is read from the store by each viewer, so a stalled one pins little memory.
pub(super) const INLINE_EVENT_BYTES: usize = 128 << 10;
/// `session/waiting` holds the whole queue, so sending it for each change to a long one would take
/// quadratic bandwidth. Past this many prompts, such changes are gathered for a while.
const SHORT_QUEUE: usize = 16;
const GATHER_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Item {
    Chunks(Arc<Batch>),
    Event {
        seq: u64,
        frame: Option<Frame>,
        has_stream: bool,
    },
    Frame(Frame),
    /// The store has events that were never sent.
    Resynchronise,
    Closed,
    /// Some of its events are no longer the ones that were sent.
    Replaced,
    /// Takes a place in the backlog on behalf of a large item.
    Padding,
}

impl Item {
    fn bytes(&self) -> usize {
        match self {
            Self::Chunks(batch) => batch.bytes(),
            Self::Event { frame: Some(frame), .. } | Self::Frame(frame) => frame.len(),
            _ => 0,
        }
    }
}

/// A commit that has reached the disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    pub first_seq: u64,
    /// `None` for one that viewers are to read from the store.
    pub events: Vec<Option<String>>,
    /// The type and seq of the event among them that settles the attempt in flight.
    pub settled: Option<(EventType, u64)>,
    pub running: bool,
    pub waiting: Waiting,
}

/// Where a session stands as a recorder takes it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Start {
    pub session_number: u64,
    pub user: Option<String>,
    pub next_seq: u64,
    pub running: bool,
}

pub(super) struct InFlight {
    pub name: Arc<AttemptName>,
    /// The recorder's, which viewers who join are shown.
    pub tokens: Arc<Tokens>,
}

#[derive(Default)]
pub(super) struct State {
    /// Made for the first viewer, as most feeds never have one.
    viewers: Option<broadcast::Sender<Item>>,
    /// Where the latest viewer runs.
    viewer_runtime: Option<Handle>,
    /// The other nodes that have viewers.
    pub watchers: Vec<Watcher>,
    /// That of the latest claim, or 0 outside a cluster. What is done under an earlier one is ignored.
    pub epoch: u64,
    /// The node that made that claim, unless it is this one.
    pub holder: Option<NodeId>,
    /// The holder is at work, and is heard. If it is lost in mid-turn, all else stays as it was until
    /// the next has spoken, so that viewers see a pause and no end.
    pub is_live: bool,
    /// Viewers need a new snapshot, once the new holder has said where the session stands.
    pub has_changed_hands: bool,
    session_number: Option<u64>,
    user: Option<String>,
    /// While the session has a recorder: the seq after the last event sent.
    pub next_seq: Option<u64>,
    running: bool,
    pub attempt: Option<InFlight>,
    pub waiting: Waiting,
    /// `waiting` has changed since it was last sent, and a timer will send it.
    waiting_is_unsent: bool,
}

impl State {
    fn is_own(&self) -> bool {
        self.is_live && self.holder.is_none()
    }

    /// `None` unless this node holds the session.
    pub fn own_start(&self) -> Option<Start> {
        let (session_number, next_seq) =
            self.session_number.zip(self.next_seq).filter(|_| self.is_own())?;
        Some(Start { session_number, user: self.user.clone(), next_seq, running: self.running })
    }

    pub fn forget_holder(&mut self) {
        (self.is_live, self.running, self.next_seq, self.attempt) = (false, false, None, None);
        self.waiting = Waiting::default();
    }

    pub fn forget_unless_own(&mut self) {
        if !self.is_own() {
            self.forget_holder();
        }
    }

    fn report(&self, update: impl Fn() -> Update) {
        if self.is_own() {
            self.watchers.iter().for_each(|watcher| watcher.tell(self.epoch, update()));
        }
    }

    pub fn send(&self, item: impl FnOnce() -> Item) {
        if let Some(viewers) = self.viewers.as_ref().filter(|viewers| viewers.receiver_count() > 0)
        {
            let item = item();
            let padding = (item.bytes() / PLACE_BYTES).min(BACKLOG_ITEMS / 4);
            for item in std::iter::once(item).chain(std::iter::repeat_n(Item::Padding, padding)) {
                viewers.send(item).ok();
            }
        }
    }

    fn end_attempt(&mut self, settled: Option<(EventType, u64)>) {
        if let Some(InFlight { name, tokens }) = self.attempt.take() {
            self.send(|| Item::Frame(name.end(tokens.count(), settled)));
        }
    }
}

pub struct Feed {
    pub(super) hub: Arc<Hub>,
    session_id: String,
    pub(super) state: Mutex<State>,
    pub(super) watch: Mutex<Weak<Watch>>,
    pub(super) held_pages: HeldPages,
    /// Locked for the whole of a delete. A viewer that reads the store and then finds this false has
    /// read its own session, and not a later one with the same id.
    is_removed: tokio::sync::Mutex<bool>,
}

impl Feed {
    pub(super) fn new(hub: Arc<Hub>, session_id: &str) -> Self {
        Self {
            hub,
            session_id: session_id.to_owned(),
            state: Mutex::default(),
            watch: Mutex::default(),
            held_pages: HeldPages::default(),
            is_removed: Default::default(),
        }
    }

    pub(super) fn session_id(&self) -> &str {
        &self.session_id
    }

    /// `None` if another claim has come since that one.
    pub(super) fn state_under(&self, epoch: u64) -> Option<MutexGuard<'_, State>> {
        Some(self.state.lock()).filter(|state| state.epoch == epoch && state.is_live)
    }

    /// News of the list comes from the holder's own node.
    fn announce(&self, state: &State, change: Change) {
        if state.holder.is_none() {
            self.hub.tell(ListNews {
                session_id: self.session_id.clone(),
                user: state.user.clone(),
                change,
            });
        }
    }

    fn set_running(&self, state: &mut State, running: bool) {
        state.running = running;
        let has_changed = state.holder.is_none() && self.hub.set_running(&self.session_id, running);
        if has_changed || state.has_changed_hands {
            self.announce(state, Change::Running(running));
        }
    }

    /// A recorder calls this before it writes, and [`Self::release`] when it is done.
    pub fn claim(&self, holder: Option<NodeId>, epoch: u64, start: Start) {
        let mut state = self.state.lock();
        if epoch < state.epoch {
            return;
        }
        // Its viewers have not heard that their session was deleted, and this is another.
        if state
            .session_number
            .replace(start.session_number)
            .is_some_and(|it| it != start.session_number)
        {
            state.send(|| Item::Closed);
        }
        state.has_changed_hands = state.next_seq.is_some() || start.running;
        (state.epoch, state.holder, state.is_live, state.attempt) = (epoch, holder, true, None);
        (state.next_seq, state.running) = (Some(start.next_seq), start.running);
        state.user.clone_from(&start.user);
        // The last holder's last events may not have been heard of.
        if let Some(seq) = start.next_seq.checked_sub(1).filter(|_| epoch > 0) {
            state.send(|| Item::Event { seq, frame: None, has_stream: false });
        }
        state.report(|| Update::Claimed(start.clone()));
    }

    /// An attempt that is still in flight could not be saved. Outside a cluster it is abandoned.
    pub fn release(&self, epoch: u64) {
        let Some(mut state) = self.state_under(epoch) else { return };
        state.report(|| Update::Released);
        if !state.waiting.calls.is_empty() {
            self.announce(&state, Change::Calls(Vec::new()));
        }
        if state.running && self.hub.node().is_some() {
            state.is_live = false;
            return;
        }
        state.end_attempt(None);
        if std::mem::take(&mut state.waiting) != Waiting::default() {
            self.send_waiting(&mut state);
        }
        self.set_running(&mut state, false);
        state.forget_holder();
    }

    pub fn start_attempt(&self, epoch: u64, at: Position, tokens: Arc<Tokens>) {
        let revision = self.state.lock().next_seq.unwrap_or(0);
        self.start_named(epoch, AttemptName::new(&self.session_id, revision, at), tokens);
    }

    pub(super) fn start_named(&self, epoch: u64, name: AttemptName, tokens: Arc<Tokens>) {
        let Some(mut state) = self.state_under(epoch) else { return };
        state.report(|| Update::Started(name.clone()));
        state.send(|| Item::Frame(name.start()));
        state.attempt = Some(InFlight { name: name.into(), tokens });
    }

    /// Adds the chunks to the attempt's tokens under the feed's lock, so a viewer who joins gets them in
    /// its snapshot or as frames, and never both. A recorder gives its `own`, which must get them in any case.
    pub fn show_chunks(&self, epoch: u64, chunks: Vec<TimedChunk>, own: Option<&Tokens>) {
        let state = self.state_under(epoch);
        let Some((state, InFlight { name, tokens })) =
            state.as_ref().and_then(|it| Some((it, it.attempt.as_ref()?)))
        else {
            own.map(|own| own.add(&chunks));
            return;
        };
        let first_index = tokens.add(&chunks);
        state.report(|| Update::Chunks(pack(&chunks)));
        state.send(|| Item::Chunks(Batch::new(name.clone(), first_index, chunks).into()));
    }

    pub fn note_viewer_runtime(&self) {
        self.state.lock().viewer_runtime = Some(Handle::current());
    }

    pub fn viewer_runtime(&self) -> Option<Handle> {
        self.state.lock().viewer_runtime.clone()
    }

    pub fn publish(self: &Arc<Self>, epoch: u64, saved: Saved) {
        let Some(mut state) = self.state_under(epoch) else { return };
        state.report(|| Update::Saved(saved.clone()));
        let Saved { first_seq, events, settled, running, waiting } = saved;
        // First, so that a client who sees the turn end never finds the session still running.
        self.set_running(&mut state, running);
        state.next_seq = Some(first_seq + events.len() as u64);
        for (seq, event) in (first_seq..).zip(&events) {
            let has_stream = settled.is_some_and(|(_, settled)| settled == seq);
            let frame = || event.as_ref().map(|event| frames::event(&self.session_id, event));
            state.send(|| Item::Event { seq, frame: frame(), has_stream });
            if has_stream {
                state.end_attempt(settled);
            }
        }
        if std::mem::take(&mut state.has_changed_hands) {
            state.waiting = Waiting::default();
            state.send(|| Item::Resynchronise);
        }
        self.set_waiting(&mut state, waiting);
    }

    fn set_waiting(self: &Arc<Self>, state: &mut State, waiting: Waiting) {
        if state.waiting == waiting {
            return;
        }
        let calls_differ = waiting.calls != state.waiting.calls;
        if calls_differ {
            self.announce(state, Change::Calls(waiting.calls.clone()));
        }
        let is_urgent = waiting.prompts.len() <= SHORT_QUEUE || calls_differ;
        state.waiting = waiting;
        if is_urgent {
            self.send_waiting(state);
        } else if !state.waiting_is_unsent {
            state.waiting_is_unsent = true;
            tokio::spawn(self.clone().send_waiting_later());
        }
    }

    async fn send_waiting_later(self: Arc<Self>) {
        tokio::time::sleep(GATHER_FOR).await;
        let mut state = self.state.lock();
        if state.waiting_is_unsent {
            self.send_waiting(&mut state);
        }
    }

    fn send_waiting(&self, state: &mut State) {
        state.waiting_is_unsent = false;
        let frame = MuxFrame::Waiting { session_id: &self.session_id, waiting: &state.waiting };
        state.send(|| Item::Frame(frame.encode()));
    }

    /// `None` unless the session has a recorder.
    pub fn waiting(&self) -> Option<Waiting> {
        let state = self.state.lock();
        state.next_seq.map(|_| state.waiting.clone())
    }

    pub(super) fn resynchronise(&self) {
        self.state.lock().send(|| Item::Resynchronise);
    }

    pub(super) fn end_subscriptions(&self) {
        self.state.lock().send(|| Item::Replaced);
    }

    /// For a session that another node has deleted.
    pub(super) fn close(&self) {
        self.state.lock().send(|| Item::Closed);
    }

    /// Awaits the session's deletion and, if that succeeds, ends every subscription to it.
    pub async fn remove<E>(&self, deletion: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        let mut is_removed = self.is_removed.lock().await;
        deletion.await?;
        *is_removed = true;
        self.close();
        Ok(())
    }

    pub(super) async fn is_removed(&self) -> bool {
        *self.is_removed.lock().await
    }

    /// The seq after the last event that viewers may be shown.
    pub(super) fn next_seq(&self, store: &Store) -> Result<u64, StoreError> {
        self.next_seq_in(&mut self.state.lock(), store)
    }

    fn next_seq_in(&self, state: &mut State, store: &Store) -> Result<u64, StoreError> {
        if let Some(published) = state.next_seq {
            return Ok(published);
        }
        let session = store.session(&self.session_id)?;
        if state.session_number.replace(session.number()).is_some_and(|it| it != session.number()) {
            state.send(|| Item::Closed);
        }
        Ok(session.info().events)
    }

    /// Where the session stands, and everything that happens from then on.
    pub(super) fn join(
        &self,
        store: &Store,
    ) -> Result<(Subscribed, broadcast::Receiver<Item>), StoreError> {
        let mut state = self.state.lock();
        // Asked first: a turn that ends in between is then seen to end.
        let running = if state.next_seq.is_some() {
            state.running
        } else {
            self.hub.is_running(&self.session_id)
        };
        let next_seq = self.next_seq_in(&mut state, store)?;
        let active_attempt = state.attempt.as_ref().map(|InFlight { name, tokens }| {
            let (stream, next_index) = tokens.since(0);
            name.snapshot(next_index, stream)
        });
        let mut waiting = state.waiting.clone();
        if state.next_seq.is_none() {
            waiting.calls = self.hub.calls_waiting_in(&self.session_id);
        }
        let subscribed = Subscribed {
            session_id: self.session_id.clone(),
            last_seq: next_seq.cast_signed() - 1,
            running,
            waiting,
            active_attempt,
        };
        Ok((
            subscribed,
            state.viewers.get_or_insert_with(|| broadcast::Sender::new(BACKLOG_ITEMS)).subscribe(),
        ))
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.hub.forget_feed(&self.session_id);
    }
}

pub(super) fn epoch_of(claim: Option<Claim>) -> u64 {
    claim.map_or(0, |claim| claim.epoch)
}
