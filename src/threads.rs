//! The threads that read providers' streams, stamp each token and send it to viewers.
//!
//! Any delay on one would be recorded as the model's, so requests, commits and tools run elsewhere.
//! Each has a runtime of its own: a token passes through three tasks, and waking another core for each
//! would cost more than the work.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;

use crate::memory;

/// How many more tasks than the idlest a runtime may have and still be given an attempt for the sake of
/// its viewers. Past that, spreading the work is worth waking another thread for each token.
const UNEVEN_TASKS: usize = 256;

/// Dropping it drops the tasks that are left, and waits until they are gone.
pub(crate) struct TokenThreads {
    runtimes: TokenRuntimes,
    stop: CancellationToken,
    threads: Vec<JoinHandle<()>>,
}

impl TokenThreads {
    pub fn start(count: NonZeroUsize) -> io::Result<Self> {
        let (stop, mut handles, mut threads) = (CancellationToken::new(), Vec::new(), Vec::new());
        for _ in 0..count.get() {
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
            handles.push(runtime.handle().clone());
            let stopped = stop.clone().cancelled_owned();
            let thread = std::thread::Builder::new().name("dsh-tokens".to_owned());
            threads.push(thread.spawn(move || runtime.block_on(stopped))?);
        }
        Ok(Self { runtimes: TokenRuntimes(handles.into()), stop, threads })
    }

    pub fn runtimes(&self) -> TokenRuntimes {
        self.runtimes.clone()
    }
}

impl Drop for TokenThreads {
    fn drop(&mut self) {
        self.stop.cancel();
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}

/// Where to run an attempt or a viewer. With none of its own, that is the caller's runtime.
#[derive(Clone, Default)]
pub(crate) struct TokenRuntimes(Arc<[Handle]>);

fn tasks_on(runtime: &Handle) -> usize {
    runtime.metrics().num_alive_tasks()
}

impl TokenRuntimes {
    pub fn idlest(&self) -> Handle {
        self.0
            .iter()
            .min_by_key(|runtime| tasks_on(runtime))
            .cloned()
            .unwrap_or_else(Handle::current)
    }

    /// The runtime for an attempt. On that of its viewers, a token never has to leave the thread.
    pub fn near(&self, viewers: Option<Handle>) -> Handle {
        let idlest = self.idlest();
        match viewers {
            Some(viewers)
                if !self.0.is_empty() && tasks_on(&viewers) <= tasks_on(&idlest) + UNEVEN_TASKS =>
            {
                viewers
            }
            _ => idlest,
        }
    }

    pub fn task_count(&self) -> usize {
        self.0.iter().map(tasks_on).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_runs_beside_its_viewers_until_their_thread_is_much_the_busiest() {
        let threads = TokenThreads::start(NonZeroUsize::new(2).unwrap()).unwrap();
        let runtimes = threads.runtimes();
        let viewers = runtimes.idlest();
        viewers.spawn(std::future::pending::<()>());
        assert_ne!(runtimes.near(None).id(), viewers.id());
        assert_eq!(runtimes.near(Some(viewers.clone())).id(), viewers.id());
        (0..UNEVEN_TASKS).for_each(|_| drop(viewers.spawn(std::future::pending::<()>())));
        assert_ne!(runtimes.near(Some(viewers.clone())).id(), viewers.id());
    }
}
