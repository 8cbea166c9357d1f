//! How long a viewer that has stopped reading is waited for.

use std::time::Duration;

use futures_util::future::poll_immediate;
use tokio::time::{Instant, timeout};

use crate::session::{Hub, PageSlot};

/// A viewer that stays silent or stuck for this many heartbeats is dead.
pub(super) const MISSED_HEARTBEATS: u32 = 4;
/// How long a stuck viewer may keep a page while others wait for that memory.
const PATIENCE_WHEN_SHORT: Duration = Duration::from_secs(2);

pub(super) struct Patience<'a> {
    pub longest: Duration,
    pub hub: &'a Hub,
    pub page_slot: PageSlot,
}

impl Patience<'_> {
    /// `None` if the write fails, or has been stuck for too long.
    pub async fn wait_for<E>(
        &self,
        mut write: impl Future<Output = Result<(), E>> + Unpin,
    ) -> Option<()> {
        // Most writes finish at once, and need no timer.
        match poll_immediate(&mut write).await {
            Some(written) => written.ok(),
            None => Box::pin(self.wait_for_stuck(write)).await,
        }
    }

    async fn wait_for_stuck<E>(
        &self,
        mut write: impl Future<Output = Result<(), E>> + Unpin,
    ) -> Option<()> {
        let started = Instant::now();
        loop {
            if let Ok(written) = timeout(PATIENCE_WHEN_SHORT.min(self.longest), &mut write).await {
                return written.ok();
            }
            let is_in_the_way = self.page_slot.is_taken() && self.hub.budget.is_exhausted();
            if is_in_the_way || started.elapsed() >= self.longest {
                return None;
            }
        }
    }
}
