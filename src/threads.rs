//! The threads that read providers' streams, stamp each token and send it to viewers.
//!
//! Any delay on one would be recorded as the model's, so requests, commits and tools run elsewhere.
//! Each has a runtime of its own: a token passes through three tasks, and waking another core for each
//! would cost more than the work.

use std::io;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;

use crate::memory;

/// How many more tasks than the idlest a runtime may have and still be given an attempt for the sake of
/// its viewers. Past that, spreading the work is worth waking another thread for each token.
const UNEVEN_TASKS: usize = 256;
/// Up to these, a runtime is given more work before the next gets any. Waking a thread costs more
/// than a token does, and streams that share one also share its wake-ups and its cache.
const LIGHT_TASKS: usize = 128;
const LIGHT_SHARE_OF_TIME: f64 = 0.25;
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);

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
            handles.push(TokenRuntime::new(runtime.handle().clone()));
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

struct TokenRuntime {
    handle: Handle,
    sample: Mutex<Sample>,
}

/// How long a runtime had worked in all at some moment.
struct Sample {
    taken: Instant,
    worked: Duration,
    /// Of the time since the sample before.
    share: f64,
}

impl TokenRuntime {
    fn new(handle: Handle) -> Self {
        let sample = Sample { taken: Instant::now(), worked: Duration::ZERO, share: 0.0 };
        Self { handle, sample: sample.into() }
    }

    fn tasks(&self) -> usize {
        self.handle.metrics().num_alive_tasks()
    }

    fn is_lightly_used(&self) -> bool {
        let mut sample = self.sample.lock();
        let elapsed = sample.taken.elapsed();
        if elapsed >= SHORTEST_SAMPLE {
            let worked = self.handle.metrics().worker_total_busy_duration(0);
            let share = worked.saturating_sub(sample.worked).div_duration_f64(elapsed);
            *sample = Sample { taken: Instant::now(), worked, share };
        }
        self.tasks() < LIGHT_TASKS && sample.share < LIGHT_SHARE_OF_TIME
    }
}

/// Where to run an attempt or a viewer. With none of its own, that is the caller's runtime.
#[derive(Clone, Default)]
pub(crate) struct TokenRuntimes(Arc<[TokenRuntime]>);

impl TokenRuntimes {
    pub fn choose(&self) -> Handle {
        let light = self.0.iter().find(|runtime| runtime.is_lightly_used());
        let chosen = light.or_else(|| self.0.iter().min_by_key(|runtime| runtime.tasks()));
        chosen.map_or_else(Handle::current, |runtime| runtime.handle.clone())
    }

    /// The runtime for an attempt. On that of its viewers, a token never has to leave the thread.
    pub fn near(&self, viewers: Option<Handle>) -> Handle {
        let fewest = self.0.iter().map(TokenRuntime::tasks).min().unwrap_or(0);
        let theirs =
            self.0.iter().find(|it| Some(it.handle.id()) == viewers.as_ref().map(Handle::id));
        let theirs = theirs.filter(|runtime| runtime.tasks() <= fewest + UNEVEN_TASKS);
        theirs.map_or_else(|| self.choose(), |runtime| runtime.handle.clone())
    }

    pub fn task_count(&self) -> usize {
        self.0.iter().map(TokenRuntime::tasks).sum()
    }
}

/// An extension of a response whose body is fed from a token thread. Its connection is served there
/// while that body exists, so that no token wakes a second thread.
#[derive(Clone)]
pub(crate) struct FedFrom {
    pub runtime: Handle,
    body: Weak<()>,
}

impl FedFrom {
    /// Also gives the body, made of what a task on `runtime` sends.
    pub fn with_body<T>(runtime: Handle, mut pieces: Receiver<T>) -> (Self, impl Stream<Item = T>) {
        let owned = Arc::new(());
        let fed_from = Self { runtime, body: Arc::downgrade(&owned) };
        let body = stream::poll_fn(move |context| {
            let _dropped_with_the_body = &owned;
            pieces.poll_recv(context)
        });
        (fed_from, body)
    }

    pub fn is_over(&self) -> bool {
        self.body.strong_count() == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_threads() -> (TokenThreads, TokenRuntimes) {
        let threads = TokenThreads::start(NonZeroUsize::new(2).unwrap()).unwrap();
        let runtimes = threads.runtimes();
        (threads, runtimes)
    }

    fn add_tasks(runtime: &Handle, count: usize) {
        (0..count).for_each(|_| drop(runtime.spawn(std::future::pending::<()>())));
    }

    #[test]
    fn an_attempt_runs_beside_its_viewers_until_their_thread_is_much_the_busiest() {
        let (_threads, runtimes) = two_threads();
        let viewers = runtimes.choose();
        add_tasks(&viewers, LIGHT_TASKS);
        assert_ne!(runtimes.near(None).id(), viewers.id());
        assert_eq!(runtimes.near(Some(viewers.clone())).id(), viewers.id());
        add_tasks(&viewers, UNEVEN_TASKS);
        assert_ne!(runtimes.near(Some(viewers.clone())).id(), viewers.id());
    }

    #[tokio::test]
    async fn an_attempt_does_not_follow_its_viewers_off_the_token_threads() {
        let (_threads, runtimes) = two_threads();
        assert_ne!(runtimes.near(Some(Handle::current())).id(), Handle::current().id());
    }

    #[test]
    fn a_thread_that_is_always_at_work_is_given_no_more() {
        let (_threads, runtimes) = two_threads();
        let first = runtimes.choose();
        first.spawn(async {
            loop {
                std::thread::sleep(Duration::from_millis(1));
                tokio::task::yield_now().await;
            }
        });
        let is_passed_over = |_| {
            std::thread::sleep(SHORTEST_SAMPLE);
            runtimes.choose().id() != first.id()
        };
        assert!((0..500).any(is_passed_over));
    }
}
