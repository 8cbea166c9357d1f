//! One budget of memory for all the viewers that are catching up.
//!
//! The size of a page is known only once it has been read. So a few are read at a time, and one that
//! does not fit is dropped, and read again when there is room for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::lane::Lane;
use crate::{ApiError, limits};

/// A socket holds one page at a time, and one this small is no more than its buffers.
const UNCOUNTED_BYTES: usize = 64 << 10;
const READS_AT_ONCE: usize = 2;

pub struct Budget {
    reads: Lane,
    bytes: Arc<Semaphore>,
    waiting_readers: AtomicUsize,
    fragment_turn: Mutex<()>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            reads: Lane::new(READS_AT_ONCE),
            bytes: Semaphore::new(limits::CATCH_UP_BYTES).into(),
            waiting_readers: AtomicUsize::new(0),
            fragment_turn: Mutex::default(),
        }
    }
}

/// A share of the budget, given back when this is dropped.
pub(super) struct Charge {
    _bytes: Option<OwnedSemaphorePermit>,
}

/// Pays for one page.
pub(super) struct Purse {
    budget: Arc<Semaphore>,
    /// What was waited for, after the page did not fit.
    reserved: Option<OwnedSemaphorePermit>,
}

pub(super) enum ReadError {
    /// The page needs this many bytes, and they are not free.
    NoRoom(u32),
    Failed(ApiError),
}

impl<E: Into<ApiError>> From<E> for ReadError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Purse {
    pub fn pay(self, bytes: usize) -> Result<Charge, ReadError> {
        if bytes <= UNCOUNTED_BYTES {
            return Ok(Charge { _bytes: None });
        }
        let bytes = bytes.min(limits::CATCH_UP_BYTES);
        let permit = match self.reserved {
            Some(reserved) if reserved.num_permits() >= bytes => Ok(reserved),
            _ => self.budget.try_acquire_many_owned(bytes as u32),
        };
        // The snapshot of an attempt in flight will have grown by the time that it is read again.
        let with_margin = (bytes + bytes / 8).min(limits::CATCH_UP_BYTES);
        let permit = permit.map_err(|_| ReadError::NoRoom(with_margin as u32))?;
        Ok(Charge { _bytes: Some(permit) })
    }
}

impl Budget {
    /// True while some viewer waits for others to take their pages.
    pub fn is_exhausted(&self) -> bool {
        self.waiting_readers.load(Ordering::Relaxed) > 0
    }

    /// Lets tokens go out before the next fragment of a large message. All sockets together send one
    /// fragment for each round of the runtime, however many of them are catching up.
    pub async fn pause_between_fragments(&self) {
        let _turn = self.fragment_turn.lock().await;
        tokio::task::yield_now().await;
    }

    /// Runs `read` on a blocking thread, and again after each time that it finds no room.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Purse) -> Result<T, ReadError> + Clone + Send + 'static,
    ) -> Result<T, ApiError> {
        let mut reserved = None;
        loop {
            let (read, purse) = (read.clone(), Purse { budget: self.bytes.clone(), reserved });
            let bytes = match self.reads.run(move || read(purse)).await? {
                Ok(value) => return Ok(value),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(ReadError::NoRoom(bytes)) => bytes,
            };
            let _waiting = Counted::new(&self.waiting_readers);
            reserved = self.bytes.clone().acquire_many_owned(bytes).await.ok();
        }
    }
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
