//! One session's live state. A single lock covers changing it and sending the frame that says so,
//! so a viewer's snapshot and its first live frame always meet exactly.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::log::EventType;
use dsh_storage::model::TimedChunk;
use dsh_storage::view::Position;
use dsh_storage::{Store, StoreError};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::broadcast;

use super::Hub;
use super::catch_up::HeldPages;
use super::frames::{self, Frame, MuxFrame, Subscribed, Waiting};
use super::live::{AttemptName, Batch};
use super::tokens::Tokens;

/// How far a viewer may fall behind before it is caught up from the store instead.
const BACKLOG_ITEMS: usize = 512;
/// An item takes a further place in the backlog for each time that it has this size, which bounds the
/// memory that a stalled viewer pins. No item takes more than a quarter of the places.
const PLACE_BYTES: usize = 16 << 10;
/// A larger event is read from the store by each viewer, so a stalled one pins little memory.
const INLINE_EVENT_BYTES: usize = 128 << 10;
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
pub struct Saved {
    pub first_seq: u64,
    pub events: Vec<String>,
    /// The type and seq of the event among them that settles the attempt in flight.
    pub settled: Option<(EventType, u64)>,
    pub running: bool,
    pub waiting: Waiting,
}

struct InFlight {
    name: Arc<AttemptName>,
    /// The recorder's, which viewers who join are shown.
    tokens: Arc<Tokens>,
}

#[derive(Default)]
struct State {
    /// Made for the first viewer, as most feeds never have one.
    viewers: Option<broadcast::Sender<Item>>,
    /// Where the latest viewer runs.
    viewer_runtime: Option<Handle>,
    /// While the session has a recorder: the seq after the last event sent.
    next_seq: Option<u64>,
    attempt: Option<InFlight>,
    waiting: Waiting,
    /// `waiting` has changed since it was last sent, and a timer will send it.
    waiting_is_unsent: bool,
}

impl State {
    fn send(&self, item: impl FnOnce() -> Item) {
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
    hub: Arc<Hub>,
    session_id: String,
    state: Mutex<State>,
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
            held_pages: HeldPages::default(),
            is_removed: Default::default(),
        }
    }

    pub(super) fn session_id(&self) -> &str {
        &self.session_id
    }

    /// A recorder calls this before it writes, and [`Self::release`] when it is done.
    pub fn claim(&self, next_seq: u64) {
        self.state.lock().next_seq = Some(next_seq);
    }

    /// An attempt that is still in flight could not be saved, and is abandoned.
    pub fn release(&self) {
        let mut state = self.state.lock();
        state.end_attempt(None);
        if !state.waiting.calls.is_empty() {
            self.hub.calls_changed(&self.session_id, &[]);
        }
        if std::mem::take(&mut state.waiting) != Waiting::default() {
            self.send_waiting(&mut state);
        }
        self.hub.set_running(&self.session_id, false);
        state.next_seq = None;
    }

    pub fn start_attempt(&self, at: Position, tokens: Arc<Tokens>) {
        let mut state = self.state.lock();
        let name = Arc::new(AttemptName::new(&self.session_id, state.next_seq.unwrap_or(0), at));
        state.send(|| Item::Frame(name.start()));
        state.attempt = Some(InFlight { name, tokens });
    }

    /// `keep` adds the chunks to the attempt's tokens, and gives the index of the first. It runs under
    /// the feed's lock, so a viewer who joins gets them in its snapshot or as frames, and never both.
    pub fn show_chunks(&self, chunks: Vec<TimedChunk>, keep: impl FnOnce(&[TimedChunk]) -> u64) {
        let state = self.state.lock();
        let first_index = keep(&chunks);
        if let Some(InFlight { name, .. }) = &state.attempt {
            state.send(|| Item::Chunks(Batch::new(name.clone(), first_index, chunks).into()));
        }
    }

    pub fn note_viewer_runtime(&self) {
        self.state.lock().viewer_runtime = Some(Handle::current());
    }

    pub fn viewer_runtime(&self) -> Option<Handle> {
        self.state.lock().viewer_runtime.clone()
    }

    pub fn publish(
        self: &Arc<Self>,
        Saved { first_seq, events, settled, running, waiting }: Saved,
    ) {
        let mut state = self.state.lock();
        // First, so that a client who sees the turn end never finds the session still running.
        self.hub.set_running(&self.session_id, running);
        state.next_seq = Some(first_seq + events.len() as u64);
        for (seq, event) in (first_seq..).zip(&events) {
            let has_stream = settled.is_some_and(|(_, settled)| settled == seq);
            let frame = || {
                (event.len() <= INLINE_EVENT_BYTES).then(|| frames::event(&self.session_id, event))
            };
            state.send(|| Item::Event { seq, frame: frame(), has_stream });
            if has_stream {
                state.end_attempt(settled);
            }
        }
        self.set_waiting(&mut state, waiting);
    }

    fn set_waiting(self: &Arc<Self>, state: &mut State, waiting: Waiting) {
        if state.waiting == waiting {
            return;
        }
        let calls_differ = waiting.calls != state.waiting.calls;
        if calls_differ {
            self.hub.calls_changed(&self.session_id, &waiting.calls);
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

    /// Awaits the session's deletion and, if that succeeds, ends every subscription to it.
    pub async fn remove<E>(&self, deletion: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        let mut is_removed = self.is_removed.lock().await;
        deletion.await?;
        *is_removed = true;
        self.state.lock().send(|| Item::Closed);
        Ok(())
    }

    pub(super) async fn is_removed(&self) -> bool {
        *self.is_removed.lock().await
    }

    /// The seq after the last event that viewers may be shown.
    pub(super) fn next_seq(&self, store: &Store) -> Result<u64, StoreError> {
        self.next_seq_in(&self.state.lock(), store)
    }

    fn next_seq_in(&self, state: &State, store: &Store) -> Result<u64, StoreError> {
        match state.next_seq {
            Some(published) => Ok(published),
            None => Ok(store.session(&self.session_id)?.info().events),
        }
    }

    /// Where the session stands, and everything that happens from then on.
    pub(super) fn join(
        &self,
        store: &Store,
    ) -> Result<(Subscribed, broadcast::Receiver<Item>), StoreError> {
        let mut state = self.state.lock();
        let next_seq = self.next_seq_in(&state, store)?;
        let active_attempt = state.attempt.as_ref().map(|InFlight { name, tokens }| {
            let (stream, next_index) = tokens.since(0);
            name.snapshot(next_index, stream)
        });
        let subscribed = Subscribed {
            session_id: self.session_id.clone(),
            last_seq: next_seq.cast_signed() - 1,
            running: self.hub.is_running(&self.session_id),
            waiting: state.waiting.clone(),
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
