//! The thread on which one MCP server is spoken to. It rests after each spell of work, so a server that
//! floods us with anything at all gets a small share of one core, and its own writes block.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const CHECK_EVERY: Duration = Duration::from_millis(20);
/// A thread that has had little to do is checked less often, so that an idle service stays idle.
const CHECK_IDLE_EVERY: Duration = Duration::from_millis(250);
/// The thread earns one part of work for this many of time.
const TIME_PER_WORK: u32 = 10;
/// What it can save up, so that a large result now and then is read at full speed.
const BURST: Duration = Duration::from_millis(200);
/// Bounds how long stopping waits for the thread.
const LONGEST_REST: Duration = Duration::from_millis(500);

/// Shared by all servers, so that their children are ended side by side.
#[derive(Clone, Default)]
pub(super) struct Shutdown {
    pub begun: CancellationToken,
    /// The tasks that end child processes.
    pub children: TaskTracker,
}

impl Shutdown {
    pub async fn finished(&self) {
        self.children.close();
        self.children.wait().await;
    }
}

/// Dropping it begins the shutdown, and waits for the end of it.
pub(super) struct PacedThread {
    pub runtime: Handle,
    pub shutdown: Shutdown,
    thread: Option<JoinHandle<()>>,
}

impl PacedThread {
    pub fn start(shutdown: Shutdown) -> io::Result<Self> {
        // Looking at the timers after each task keeps a flood from putting the checks off.
        let runtime = Builder::new_current_thread().enable_all().event_interval(1).build()?;
        let (handle, ending) = (runtime.handle().clone(), shutdown.clone());
        let thread = std::thread::Builder::new().name("dsh-mcp".to_owned());
        let thread = thread.spawn(move || {
            runtime.block_on(ending.begun.run_until_cancelled(keep_pace()));
            runtime.block_on(ending.finished());
        })?;
        Ok(Self { runtime: handle, shutdown, thread: Some(thread) })
    }
}

impl Drop for PacedThread {
    fn drop(&mut self) {
        self.shutdown.begun.cancel();
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}

fn work_done() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

async fn keep_pace() {
    // The work done that time has not yet made up for.
    let mut debt = Duration::ZERO;
    loop {
        let (started, work_before) = (Instant::now(), work_done());
        // This blocks on purpose: it is every other task of the thread that must rest.
        std::thread::sleep((debt.saturating_sub(BURST) * TIME_PER_WORK).min(LONGEST_REST));
        sleep(if debt.is_zero() { CHECK_IDLE_EVERY } else { CHECK_EVERY }).await;
        debt += work_done() - work_before;
        debt = debt.saturating_sub(started.elapsed() / TIME_PER_WORK);
    }
}
