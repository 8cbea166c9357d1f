//! One viewer's view of one session, with no gap and no repeat. Joining late and falling behind are
//! the same case: stored events, a snapshot of the attempt in flight, then live frames.

use std::sync::Arc;

use axum::extract::ws::Utf8Bytes;
use dsh_storage::codec::Streams;
use dsh_storage::json;
use futures_util::{Stream, stream};
use serde::Deserialize;
use tokio::sync::broadcast::Receiver;

use super::feed::{Feed, Item};
use super::frames::{self, Batch};
use crate::{ApiError, Service};

/// Stored events are read this much at a time, as the viewer takes them.
const PAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Subscription {
    pub session_id: String,
    /// -1 for all events; absent for only what is new.
    pub after_seq: Option<i64>,
    #[serde(default)]
    pub packed: bool,
    /// False leaves the token streams out of events.
    pub streams: Option<bool>,
}

/// Frames to send.
pub enum Delivery {
    Chunks { batch: Arc<Batch>, packed: bool },
    Frames(Vec<Utf8Bytes>),
}

impl Delivery {
    pub fn frames(&self) -> &[Utf8Bytes] {
        match self {
            Self::Chunks { batch, packed } => batch.frames(*packed),
            Self::Frames(frames) => frames,
        }
    }
}

struct Follower {
    service: Arc<Service>,
    subscription: Subscription,
    feed: Arc<Feed>,
    /// The next event that the viewer is due. `None` before joining, if it wants only what is new.
    next_seq: Option<u64>,
    /// Events before this are sent from the store before anything else.
    stored_until: u64,
    /// Sent once the stored events have been.
    subscribed: Option<Utf8Bytes>,
    live: Option<Receiver<Item>>,
}

/// Ends only if the session is deleted or cannot be read, after a frame that says so.
pub fn follow(service: Arc<Service>, subscription: Subscription) -> impl Stream<Item = Delivery> {
    let follower = Follower {
        feed: service.hub.feed(&subscription.session_id),
        next_seq: subscription
            .after_seq
            .map(|after| after.saturating_add(1).max(0).cast_unsigned()),
        stored_until: 0,
        subscribed: None,
        live: None,
        service,
        subscription,
    };
    stream::unfold(Some(Box::new(follower)), async |follower| {
        let mut follower = follower?;
        let last = match follower.next().await {
            Ok(Some(delivery)) => return Some((delivery, Some(follower))),
            Ok(None) => frames::removed(&follower.subscription.session_id),
            Err(error) => frames::error(Some(&follower.subscription.session_id), &error),
        };
        Some((Delivery::Frames(vec![last]), None))
    })
}

impl Follower {
    async fn next(&mut self) -> Result<Option<Delivery>, ApiError> {
        let one = |frame| Ok(Some(Delivery::Frames(vec![frame])));
        loop {
            if let Some(from) = self.next_seq.filter(|next| *next < self.stored_until) {
                return self.read_stored(from).await.map(Some);
            }
            if let Some(frame) = self.subscribed.take() {
                return one(frame);
            }
            let Some(live) = &mut self.live else {
                self.join().await?;
                continue;
            };
            match live.recv().await {
                Ok(Item::Chunks(batch)) => {
                    return Ok(Some(Delivery::Chunks { batch, packed: self.subscription.packed }));
                }
                Ok(Item::Frame(frame)) => return one(frame),
                Ok(Item::Event { seq, frame: Some(frame), has_stream })
                    if self.next_seq == Some(seq)
                        && (!has_stream || self.streams() == Streams::Include) =>
                {
                    self.next_seq = Some(seq + 1);
                    return one(frame);
                }
                Ok(Item::Event { seq, .. }) => self.stored_until = seq + 1,
                Ok(Item::Closed) => return Ok(None),
                Ok(Item::Resynchronise) => self.live = None,
                Err(_) => {
                    self.service.metrics.catch_ups.inc();
                    self.live = None;
                }
            }
        }
    }

    fn streams(&self) -> Streams {
        if self.subscription.streams == Some(false) { Streams::Omit } else { Streams::Include }
    }

    async fn join(&mut self) -> Result<(), ApiError> {
        let feed = self.feed.clone();
        let joining = self.service.blocking(move |store| {
            let (subscribed, live) = feed.join(store)?;
            Ok(((subscribed.last_seq + 1).cast_unsigned(), json::to_string(&subscribed), live))
        });
        let (end, frame, live) = joining.await?;
        self.next_seq = Some(self.next_seq.map_or(end, |next| next.min(end)));
        (self.stored_until, self.subscribed, self.live) = (end, Some(frame.into()), Some(live));
        Ok(())
    }

    async fn read_stored(&mut self, from: u64) -> Result<Delivery, ApiError> {
        let (id, seqs, streams) =
            (self.subscription.session_id.clone(), from..self.stored_until, self.streams());
        let reading = self.service.blocking(move |store| {
            let page = store.session(&id)?.page_from(seqs, streams, PAGE_BYTES)?;
            Ok((page.seqs.end, page.events.iter().map(|event| frames::event(&id, event)).collect()))
        });
        match reading.await? {
            // Only a session that was deleted and made again can be shorter than it was.
            (end, _) if end == from => {
                Err(dsh_storage::StoreError::NotFound(self.subscription.session_id.clone()).into())
            }
            (end, frames) => {
                self.next_seq = Some(end);
                Ok(Delivery::Frames(frames))
            }
        }
    }
}
