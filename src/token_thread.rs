//! The thread that reads providers' streams, stamps each token and sends it to viewers.
//!
//! Any delay here would be recorded as the model's, so requests, commits and tools run elsewhere. It
//! is a single thread because a token passes through three tasks, and waking another core for each
//! costs more than the work.

use std::io;
use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use crate::memory;

/// Dropping it drops the tasks that are left, and waits until they are gone.
pub(crate) struct TokenThread {
    runtime: Handle,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl TokenThread {
    pub fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            // Taking a few sockets at a time, and finishing with them, keeps their state in the cache.
            .max_io_events_per_tick(32)
            .event_interval(512)
            // These encode requests and read for viewers. Each keeps memory of its own.
            .max_blocking_threads(8)
            .thread_keep_alive(memory::IDLE_THREAD_STAYS)
            .on_thread_park(memory::release_now_and_then)
            .build()?;
        runtime.spawn(memory::keep_releasing());
        let (handle, stop) = (runtime.handle().clone(), CancellationToken::new());
        let stopped = stop.clone().cancelled_owned();
        let thread = std::thread::Builder::new().name("dsh-tokens".to_owned());
        let thread = thread.spawn(move || runtime.block_on(stopped))?;
        Ok(Self { runtime: handle, stop, thread: Some(thread) })
    }

    pub fn runtime(&self) -> Handle {
        self.runtime.clone()
    }
}

impl Drop for TokenThread {
    fn drop(&mut self) {
        self.stop.cancel();
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}
