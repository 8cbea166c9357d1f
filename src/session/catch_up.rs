//! What a viewer reads from the store before, or instead of, live frames. All of it blocks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use dsh_storage::codec::Streams;
use dsh_storage::log::Version;
use dsh_storage::{Store, StoreError};
use parking_lot::Mutex;
use tokio::sync::broadcast::Receiver;

use super::budget::{Charge, Purse, ReadError};
use super::feed::{Feed, Item};
use super::frames::{self, Frame, MuxFrame};

/// Stored events are read this much at a time, as the viewer takes them.
const PAGE_BYTES: usize = 512 << 10;

/// Frames, and the seq after the last event among them.
pub struct Page {
    pub(super) frames: Vec<Frame>,
    pub(super) end: u64,
    _charge: Charge,
}

impl Page {
    fn new(frames: Vec<Frame>, end: u64, purse: Purse) -> Result<Arc<Self>, ReadError> {
        let _charge = purse.pay(frames.iter().map(|frame| frame.len()).sum())?;
        Ok(Arc::new(Self { frames, end, _charge }))
    }
}

/// The pages of one session that some viewer still holds, by first seq and by whether they include
/// streams. A crowd that falls behind together, as at one large event, then shares a single copy.
#[derive(Default)]
pub(super) struct HeldPages(Mutex<HashMap<(u64, bool), Weak<Page>>>);

/// One viewer's way of reading one session.
#[derive(Clone)]
pub(super) struct CatchUp {
    pub store: Arc<Store>,
    pub feed: Arc<Feed>,
    pub streams: Streams,
}

impl CatchUp {
    /// The first page of the events `seqs`.
    pub fn page(&self, seqs: Range<u64>, purse: Purse) -> Result<Arc<Page>, ReadError> {
        let (HeldPages(held), key) =
            (&self.feed.held_pages, (seqs.start, self.streams == Streams::Include));
        let shared = held.lock().get(&key).and_then(Weak::upgrade);
        if let Some(page) = shared.filter(|page| page.end <= seqs.end) {
            return Ok(page);
        }
        let (frames, end) = self.event_frames(seqs)?;
        let page = Page::new(frames, end, purse)?;
        let mut held = held.lock();
        held.retain(|_, page| page.strong_count() > 0);
        held.insert(key, Arc::downgrade(&page));
        Ok(page)
    }

    /// The events from `next_seq` on, then `session/subscribed`, and the live frames that follow.
    /// If those events fill more than a page, it gives that page and no live frames.
    pub fn join(
        &self,
        next_seq: Option<u64>,
        purse: Purse,
    ) -> Result<(Arc<Page>, Option<Receiver<Item>>), ReadError> {
        let (mut subscribed, live) = self.feed.join(&self.store)?;
        let mut present = (subscribed.last_seq + 1).cast_unsigned();
        // The viewer may come from a node that had heard more than this one has.
        if let Some(seen) = next_seq.filter(|seen| *seen > present && self.store.roster().is_some())
        {
            present = seen.min(self.store.session(self.feed.session_id())?.info().events);
            subscribed.last_seq = present.cast_signed() - 1;
        }
        let (mut frames, end) = match next_seq {
            Some(next_seq) if next_seq < present => self.event_frames(next_seq..present)?,
            _ => (Vec::new(), present),
        };
        if end < present {
            return Ok((Page::new(frames, end, purse)?, None));
        }
        frames.push(MuxFrame::Subscribed(subscribed).encode());
        Ok((Page::new(frames, end, purse)?, Some(live)))
    }

    fn event_frames(&self, seqs: Range<u64>) -> Result<(Vec<Frame>, u64), StoreError> {
        let id = self.feed.session_id();
        let session = self.store.session(id)?;
        let page = session.page_from(seqs, self.streams, PAGE_BYTES)?;
        // Only a session that was deleted and made again can be shorter than it was.
        if page.seqs.is_empty() {
            return Err(StoreError::NotFound(id.to_owned()));
        }
        let version = Version(session.info().version);
        let frames = page.events.iter().map(|event| frames::stored_event(id, version, event));
        Ok((frames.collect(), page.seqs.end))
    }
}
