//! The two threads of an open store. Sealing has its own, so that a long rewrite does not hold it up.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::upkeep::Schedule;
use super::{Result, Store};

const TICK: Duration = Duration::from_millis(500);
/// Where several processes share the store, one may die at any time.
const CHORES_EVERY: Duration = Duration::from_secs(60);

/// A thread that stops when this is dropped.
pub(super) struct Worker {
    /// Closing the channel wakes the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Worker {
    fn start(name: &str, mut tick: impl FnMut() + Send + 'static) -> Result<Self> {
        let (stop, stopped): (_, Receiver<()>) = channel();
        let run = move || {
            // On Linux this lowers one thread's priority, so that tokens come first on a busy machine.
            #[cfg(target_os = "linux")]
            rustix::process::nice(10).ok();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(run)?;
        Ok(Self { running: Some((stop, thread)) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl Store {
    pub(crate) fn start_workers(&mut self) -> Result<()> {
        let (store, mut chores_due) = (self.without_workers(), Instant::now());
        self.workers.push(Worker::start("dsh-sealer", move || {
            if let Some(roster) = store.roster().filter(|_| Instant::now() >= chores_due) {
                chores_due = Instant::now() + CHORES_EVERY;
                if roster.take_duty("chores", CHORES_EVERY) == Ok(true) {
                    store.do_chores().ok();
                }
            }
            store.seal_what_is_due();
            store.open_packs.forget_unused();
        })?);
        let (store, mut schedule) = (self.without_workers(), Schedule::new());
        self.workers.push(Worker::start("dsh-upkeep", move || schedule.run_if_due(&store))?);
        Ok(())
    }

    fn without_workers(&self) -> Self {
        Self {
            backend: self.backend.clone(),
            backlog: self.backlog.clone(),
            open_packs: self.open_packs.clone(),
            upkeep: self.upkeep.clone(),
            last_epoch: self.last_epoch.clone(),
            closing: self.closing.clone(),
            workers: Vec::new(),
        }
    }
}
