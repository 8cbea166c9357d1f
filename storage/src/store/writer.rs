//! The only thread that writes. An `Ok` from here means that the change is on disk.
//!
//! A batch is whatever queued up during the previous commit, so many sessions share one sync and a
//! lone writer never waits on a timer.

use std::future::IntoFuture;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::tables::{Tables, put_pieces, remove_pieces};
use super::{Result, StoreError};

const MAX_BATCH: usize = 4096;
const PROBE_EVERY: Duration = Duration::from_millis(500);
/// Writes resume once this much fits: enough that a model is not called only to lose its answer.
const PROBE_BYTES: usize = 512 << 10;

/// A write on its way to disk. Wait for it, or await it; dropping it does not stop the write.
#[must_use = "a write may fail, and is not durable until it is waited for"]
pub struct Commit<T>(oneshot::Receiver<Result<T>>);

fn stopped<T>(_: oneshot::RecvError) -> Result<T> {
    Err(StoreError::Unavailable("the store is not open for writing".to_owned()))
}

impl<T> Commit<T> {
    pub fn wait(self) -> Result<T> {
        self.0.recv().unwrap_or_else(stopped)
    }

    pub(super) fn ready(result: Result<T>) -> Self {
        let (reply, outcome) = oneshot::channel();
        reply.send(result).ok();
        Self(outcome)
    }

    pub(super) fn refused(error: StoreError) -> Self {
        Self::ready(Err(error))
    }
}

impl<T: Send + 'static> IntoFuture for Commit<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.0.await.unwrap_or_else(stopped) })
    }
}

pub(super) enum Job {
    Change(Change),
    /// Runs between batches, with no transaction open.
    Alone(Box<dyn FnOnce(&Engine) + Send>),
    /// A read failed, which may have left the database refusing all work.
    CheckHandle,
    Stop,
}

type Apply = Box<dyn FnMut(&mut Tables) -> Result<()> + Send>;

pub(super) struct Change {
    /// What it has written is committed even if it then refuses, so it checks first. It runs
    /// again if a neighbour spoils the batch.
    apply: Apply,
    reply: oneshot::Sender<Result<()>>,
    /// Tried even while the disk is full.
    frees_space: bool,
}

impl Engine {
    pub fn submit(
        &self,
        apply: impl FnMut(&mut Tables) -> Result<()> + Send + 'static,
    ) -> Commit<()> {
        self.enqueue(Box::new(apply), false)
    }

    pub fn submit_removal(
        &self,
        apply: impl FnMut(&mut Tables) -> Result<()> + Send + 'static,
    ) -> Commit<()> {
        self.enqueue(Box::new(apply), true)
    }

    fn enqueue(&self, apply: Apply, frees_space: bool) -> Commit<()> {
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Job::Change(Change { apply, reply, frees_space })).ok();
        Commit(outcome)
    }

    pub fn submit_alone<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine) -> Result<T> + Send + 'static,
    ) -> Commit<T> {
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Job::Alone(Box::new(move |engine| drop(reply.send(work(engine)))))).ok();
        Commit(outcome)
    }

    pub fn stop_writer(&self) {
        self.queue.send(Job::Stop).ok();
    }
}

pub(super) fn run(engine: &Engine, jobs: &Receiver<Job>) {
    let mut held_back = None;
    let mut probed = Instant::now();
    loop {
        let faulty = engine.fault.lock().is_some();
        if faulty && probed.elapsed() >= PROBE_EVERY {
            probe(engine);
            probed = Instant::now();
        }
        let patience = if faulty { PROBE_EVERY } else { Duration::MAX };
        match held_back.take().map_or_else(|| jobs.recv_timeout(patience), Ok) {
            Ok(Job::Change(first)) => {
                let mut batch = vec![first];
                for job in jobs.try_iter().take(MAX_BATCH) {
                    let Job::Change(change) = job else {
                        held_back = Some(job);
                        break;
                    };
                    batch.push(change);
                }
                commit_unless_faulty(engine, batch);
            }
            Ok(Job::Alone(work)) => {
                work(engine);
                check_handle(engine);
            }
            Ok(Job::CheckHandle) => check_handle(engine),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn commit_unless_faulty(engine: &Engine, mut batch: Vec<Change>) {
    let fault = engine.fault.lock().clone();
    if let Some(fault) = fault {
        for refused in batch.extract_if(.., |change| !change.frees_space) {
            refused.reply.send(Err(fault.clone())).ok();
        }
    }
    if !batch.is_empty() {
        commit(engine, batch);
    }
}

fn commit(engine: &Engine, mut batch: Vec<Change>) {
    let outcomes = engine.commit(|tables| {
        let apply = |change: &mut Change| match (change.apply)(tables) {
            Err(error @ (StoreError::Unavailable(_) | StoreError::Damaged { .. })) => Err(error),
            outcome => Ok(outcome),
        };
        batch.iter_mut().map(apply).collect::<Result<Vec<_>>>()
    });
    engine.backlog.lock().note_commit();
    match &outcomes {
        Err(error @ StoreError::Unavailable(_)) => fail(engine, error),
        Err(_) => {
            // Damage under one change must not fail its neighbours.
            check_handle(engine);
            if batch.len() > 1 {
                return batch.into_iter().for_each(|change| commit(engine, vec![change]));
            }
        }
        Ok(_) => {}
    }
    let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); batch.len()]);
    for (change, outcome) in batch.into_iter().zip(outcomes) {
        change.reply.send(outcome).ok();
    }
}

fn fail(engine: &Engine, error: &StoreError) {
    if engine.fault.lock().replace(error.clone()).is_none() {
        tracing::error!(%error, "refusing writes until the disk recovers");
    }
    // Lets reads go on.
    engine.reopen().ok();
}

fn check_handle(engine: &Engine) {
    if let Err(error) = engine.inspect(|_| Ok(())).or_else(|_| engine.reopen()) {
        fail(engine, &error);
    }
}

fn probe(engine: &Engine) {
    const NO_LOG: u64 = u64::MAX;
    let fill =
        |tables: &mut Tables| put_pieces(&mut tables.scratch, (NO_LOG, 0), &vec![1; PROBE_BYTES]);
    let clear = |tables: &mut Tables| remove_pieces(&mut tables.scratch, NO_LOG, 0..=0);
    match engine.commit(fill).and_then(|()| engine.commit(clear)) {
        Ok(()) => {
            engine.fault.lock().take();
            tracing::info!("the disk has recovered; accepting writes");
        }
        Err(error) => fail(engine, &error),
    }
}
