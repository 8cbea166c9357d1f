//! The connections that have not yet shown the token. Anyone can open one, so they may take only a
//! share of the process's descriptors, and the oldest makes way for a newcomer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

/// Bounds their memory where descriptors are plentiful.
const MOST: usize = 1024;
/// A caller sends its request a moment after it connects. However fast a crowd arrives, each
/// connection is left open this long.
const GRACE: Duration = Duration::from_millis(20);

/// Whether a connection has carried a request with the token.
#[derive(Clone, Default)]
pub struct Trust(Arc<AtomicBool>);

impl Trust {
    pub fn grant(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_granted(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

struct Connection {
    accepted: Instant,
    trust: Trust,
    /// Owns the socket.
    task: JoinHandle<()>,
}

/// Oldest first.
#[derive(Default)]
pub struct Strangers(VecDeque<Connection>);

impl Strangers {
    pub fn add(&mut self, trust: Trust, task: JoinHandle<()>) {
        self.0.push_back(Connection { accepted: Instant::now(), trust, task });
    }

    /// Returns once there is room for one more.
    pub async fn make_room(&mut self) {
        self.forget_former();
        while self.0.len() >= capacity() {
            self.close_oldest().await;
        }
    }

    /// Frees one place, if any is taken. The connection that had it may have left by itself.
    pub async fn close_oldest(&mut self) {
        self.forget_former();
        let Some(oldest) = self.0.pop_front() else { return };
        if oldest.accepted.elapsed() < GRACE {
            sleep_until(oldest.accepted + GRACE).await;
        }
        // Its request may have arrived while this thread was busy, so let that be read first.
        tokio::task::yield_now().await;
        if !oldest.trust.is_granted() {
            oldest.task.abort();
            // The descriptor is free only once the task has been dropped.
            oldest.task.await.ok();
        }
    }

    /// Forgets those that have shown the token or closed.
    fn forget_former(&mut self) {
        self.0.retain(|stranger| !stranger.trust.is_granted() && !stranger.task.is_finished());
    }
}

/// A quarter of the descriptors, which leaves the rest to callers, providers and the store. The
/// limit is read each time, as it can be changed while the process runs.
fn capacity() -> usize {
    let descriptors = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    usize::try_from(descriptors / 4).unwrap_or(MOST).clamp(1, MOST)
}
