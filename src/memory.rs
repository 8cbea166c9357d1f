//! Gives freed memory back to the system. Left alone, the allocator does that only in the course of later
//! allocations, so a server that goes quiet after a burst would keep all of it.

use std::cell::Cell;
use std::time::{Duration, Instant};

const RELEASE_EVERY: Duration = Duration::from_secs(2);
/// How long an idle blocking thread stays. Each has a heap of its own, and jobs go to them in rotation,
/// so with a longer time a trickle of calls would keep all the threads of a burst.
pub const IDLE_THREAD_STAYS: Duration = Duration::from_millis(200);

/// For a runtime's threads to call when they run out of work. Each has a heap that only it can tidy.
pub fn release_now_and_then() {
    thread_local!(static LAST: Cell<Instant> = Cell::new(Instant::now()));
    if LAST.get().elapsed() >= RELEASE_EVERY {
        LAST.set(Instant::now());
        mimalloc::collect(true);
    }
}

/// Wakes the runtime that it runs on, so that this happens when nothing else does.
pub(crate) async fn keep_releasing() {
    loop {
        tokio::time::sleep(RELEASE_EVERY).await;
    }
}
