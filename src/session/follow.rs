//! One viewer's view of one session, with no gap and no repeat. Joining late and falling behind are
//! the same case: stored events, a snapshot of the attempt in flight, then live frames.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::codec::Streams;
use futures_util::{Stream, stream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::task::AbortOnDropHandle;

use super::Hub;
use super::budget::{Purse, ReadError};
use super::catch_up::{CatchUp, Page};
use super::feed::Item;
use super::frames::{self, Frame, MuxFrame};
use super::live::Batch;
use super::mirror::Watch;
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

const STORE_RETRY: Duration = Duration::from_millis(250);

/// What a `subscribe` message asks for.
pub struct Subscription {
    pub session_id: String,
    pub after_seq: Option<i64>,
    pub packed: bool,
    pub streams: Option<bool>,
}

/// Lets one subscription of a socket hold a page at a time. The socket could send no more.
#[derive(Clone, Default)]
pub struct PageSlot(Arc<Mutex<()>>);

impl PageSlot {
    pub fn is_taken(&self) -> bool {
        self.0.try_lock().is_err()
    }
}

/// Frames to send.
pub enum Delivery {
    Chunks { batch: Arc<Batch>, packed: bool },
    Page { page: Arc<Page>, _slot: OwnedMutexGuard<()> },
    Frame(Frame),
}

impl Delivery {
    pub fn frames(&self) -> &[Frame] {
        match self {
            Self::Chunks { batch, packed } => batch.frames(*packed),
            Self::Page { page, .. } => &page.frames,
            Self::Frame(frame) => std::slice::from_ref(frame),
        }
    }
}

/// Why a subscription is over.
enum Ending {
    Removed,
    Failed(ApiError),
}

struct Follower {
    hub: Arc<Hub>,
    caller: Caller,
    catch_up: CatchUp,
    slot: PageSlot,
    packed: bool,
    /// The next event that the viewer is due. `None` before joining, if it wants only what is new.
    next_seq: Option<u64>,
    /// Events before this are sent from the store before anything else.
    stored_until: u64,
    stage: Stage,
    watch: Option<Arc<Watch>>,
}

enum Stage {
    /// The viewer is behind by an unknown number of events.
    Behind,
    /// Once it has the events up to `stored_until`, it joins the feed.
    CatchingUp,
    Live(Receiver<Item>),
}

/// Ends only if the session is deleted or cannot be read, after a frame that says so.
pub fn follow(
    hub: Arc<Hub>,
    caller: Caller,
    subscription: Subscription,
    slot: PageSlot,
) -> impl Stream<Item = Delivery> {
    let Subscription { session_id, after_seq, packed, streams } = subscription;
    let follower = Follower {
        catch_up: CatchUp {
            store: Arc::clone(&hub.store),
            feed: hub.feed(&session_id),
            streams: if streams == Some(false) { Streams::Omit } else { Streams::Include },
        },
        hub,
        caller,
        slot,
        packed,
        next_seq: after_seq.map(|after| after.saturating_add(1).max(0).cast_unsigned()),
        stored_until: 0,
        watch: None,
        stage: if after_seq.is_some() { Stage::Behind } else { Stage::CatchingUp },
    };
    follower.catch_up.feed.note_viewer_runtime();
    stream::unfold(Some(Box::new(follower)), async |follower| {
        let mut follower = follower?;
        let last = match follower.next_despite_outages().await {
            Ok(delivery) => return Some((delivery, Some(follower))),
            Err(Ending::Removed) => {
                MuxFrame::Removed { session_id: follower.catch_up.feed.session_id() }.encode()
            }
            Err(Ending::Failed(error)) => {
                frames::error(Some(follower.catch_up.feed.session_id()), &error)
            }
        };
        Some((Delivery::Frame(last), None))
    })
}

impl Follower {
    /// A cluster's turns outlast an outage of its database, and so do their viewers.
    async fn next_despite_outages(&mut self) -> Result<Delivery, Ending> {
        if self.watch.is_none() && self.hub.node().is_some() {
            self.watch = self.catch_up.feed.watch().await;
        }
        loop {
            match self.next().await {
                Err(Ending::Failed(error))
                    if error.code == ErrorCode::StorageUnavailable && self.watch.is_some() =>
                {
                    tokio::time::sleep(STORE_RETRY).await
                }
                // The stream is about to be closed, with the reason.
                Ok(_) if self.caller.token().is_some_and(|token| token.is_revoked()) => {
                    std::future::pending().await
                }
                outcome => return outcome,
            }
        }
    }

    async fn next(&mut self) -> Result<Delivery, Ending> {
        loop {
            if let Some(from) = self.next_seq.filter(|next| *next < self.stored_until) {
                let seqs = from..self.stored_until;
                let (page, _slot) =
                    self.read(move |reader, purse| reader.page(seqs, purse)).await?;
                self.next_seq = Some(page.end);
                return Ok(Delivery::Page { page, _slot });
            }
            let item = match &mut self.stage {
                Stage::Live(live) => live.recv().await,
                Stage::CatchingUp => return self.join().await,
                Stage::Behind => {
                    let present = |reader: &CatchUp, _| Ok(reader.feed.next_seq(&reader.store)?);
                    self.stored_until = self.read(present).await?.0;
                    self.stage = Stage::CatchingUp;
                    continue;
                }
            };
            match item {
                Ok(Item::Chunks(batch)) => {
                    return Ok(Delivery::Chunks { batch, packed: self.packed });
                }
                Ok(Item::Frame(frame)) => return Ok(Delivery::Frame(frame)),
                Ok(Item::Event { seq, frame: Some(frame), has_stream })
                    if self.next_seq == Some(seq)
                        && (!has_stream || self.catch_up.streams == Streams::Include) =>
                {
                    self.next_seq = Some(seq + 1);
                    return Ok(Delivery::Frame(frame));
                }
                Ok(Item::Event { seq, .. }) => self.stored_until = seq + 1,
                Ok(Item::Padding) => {}
                Ok(Item::Closed) => return Err(Ending::Removed),
                Ok(Item::Replaced) => {
                    let cause = "a sync has replaced some of this session's events; load it again";
                    return Err(Ending::Failed(ErrorCode::Conflict.because(cause)));
                }
                Ok(Item::Resynchronise) => self.stage = Stage::Behind,
                Err(_) => {
                    self.hub.metrics.catch_ups.inc();
                    self.stage = Stage::Behind;
                }
            }
        }
    }

    async fn join(&mut self) -> Result<Delivery, Ending> {
        let next_seq = self.next_seq;
        let ((page, live), _slot) =
            self.read(move |reader, purse| reader.join(next_seq, purse)).await?;
        self.next_seq = Some(page.end);
        self.stage = live.map_or(Stage::Behind, Stage::Live);
        Ok(Delivery::Page { page, _slot })
    }

    /// Reads the store within the socket's slot and the service's budget.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&CatchUp, Purse) -> Result<T, ReadError> + Clone + Send + 'static,
    ) -> Result<(T, OwnedMutexGuard<()>), Ending> {
        let (hub, reader) = (self.hub.clone(), self.catch_up.clone());
        let (PageSlot(slot), caller) = (self.slot.clone(), self.caller.clone());
        // The feed belongs to one session, so a check that passes holds for all its live frames.
        let read = move |reader: &CatchUp, purse| {
            caller.session(&reader.store, reader.feed.session_id())?;
            let value = read(reader, purse)?;
            caller.token().map(|token| token.is_revoked_in(&reader.store)).transpose()?;
            Ok(value)
        };
        // A socket that is stuck in a write polls nothing else. In a task of its own, this never sits
        // at the head of a queue that other sockets wait in.
        let reading = tokio::spawn(async move {
            let (slot, feed) = (slot.lock_owned().await, reader.feed.clone());
            let outcome = hub.budget.read(move |purse| read(&reader, purse)).await;
            if feed.is_removed().await {
                return Err(Ending::Removed);
            }
            Ok((outcome.map_err(Ending::Failed)?, slot))
        });
        AbortOnDropHandle::new(reading).await.map_err(|error| Ending::Failed(error.into()))?
    }
}
