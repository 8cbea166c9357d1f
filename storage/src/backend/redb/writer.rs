//! The only thread that writes. An `Ok` from here means that the change is on disk.
//!
//! A batch is whatever queued up during the previous commit, so many sessions share one sync and a
//! lone writer never waits on a timer.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::panics::guarded;
use super::room;
use super::tables::Tables;
use crate::backend::{Commit, Result, StoreError};

const MAX_BATCH: usize = 4096;
/// How often a failed disk is tried again, and an idle store's file is looked for.
const CHECK_EVERY: Duration = Duration::from_millis(500);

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
    /// Under the rules of [`crate::backend::Change`].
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
        let (reply, commit) = Commit::pending();
        self.queue.send(Job::Change(Change { apply, reply, frees_space })).ok();
        commit
    }

    pub fn submit_alone<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine) -> Result<T> + Send + 'static,
    ) -> Commit<T> {
        let (reply, commit) = Commit::pending();
        let job = move |engine: &Engine| {
            let outcome = guarded(|| work(engine));
            match &outcome {
                Err(damage @ StoreError::FileDamaged(_)) => fail(engine, damage),
                _ => check_handle(engine),
            }
            reply.send(outcome).ok();
        };
        self.queue.send(Job::Alone(Box::new(job))).ok();
        commit
    }

    pub fn stop_writer(&self) {
        self.queue.send(Job::Stop).ok();
    }
}

pub(super) fn run(engine: &Engine, jobs: &Receiver<Job>) {
    let mut held_back = None;
    let mut checked = Instant::now();
    loop {
        if checked.elapsed() >= CHECK_EVERY {
            check_disk(engine);
            checked = Instant::now();
        }
        match held_back.take().map_or_else(|| jobs.recv_timeout(CHECK_EVERY), Ok) {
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
            Ok(Job::Alone(work)) => work(engine),
            Ok(Job::CheckHandle) => check_handle(engine),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn commit_unless_faulty(engine: &Engine, mut batch: Vec<Change>) {
    if engine.fault.lock().is_none()
        && let Err(error) = engine.disk.check_in_place().and_then(|()| room::hold_reserve(engine))
    {
        engine.set_fault(&error);
    }
    let fault = engine.fault.lock().clone();
    if let Some(fault) = fault {
        for refused in batch.extract_if(.., |change| !change.frees_space) {
            refused.reply.send(Err(fault.clone())).ok();
        }
    }
    if batch.is_empty() {
        return;
    }
    match commit(engine, &mut batch) {
        Ok(outcomes) => {
            for (change, outcome) in batch.into_iter().zip(outcomes) {
                change.reply.send(outcome).ok();
            }
        }
        Err(error) => {
            let had_neighbours = batch.len() > 1;
            for mut change in batch {
                let outcome = match error {
                    StoreError::Unavailable(_) if change.frees_space => {
                        commit_removal(engine, &mut change)
                    }
                    // One session's damage, or a bug in one change, must not fail its neighbours.
                    StoreError::Damaged { .. } | StoreError::Internal(_) if had_neighbours => {
                        commit_one(engine, &mut change)
                    }
                    _ => Err(error.clone()),
                };
                change.reply.send(outcome).ok();
            }
        }
    }
}

/// Making room reads the whole file, so the room made for an earlier removal is tried first.
fn commit_removal(engine: &Engine, removal: &mut Change) -> Result<()> {
    match commit_one(engine, removal) {
        Err(StoreError::Unavailable(_)) => {
            room::make_room_for_removal(engine)?;
            commit_one(engine, removal)
        }
        outcome => outcome,
    }
}

fn commit_one(engine: &Engine, change: &mut Change) -> Result<()> {
    commit(engine, std::slice::from_mut(change))?.into_iter().collect()
}

/// The outcome of each change, or else the failure that has undone them all.
fn commit(engine: &Engine, batch: &mut [Change]) -> Result<Vec<Result<()>>> {
    let outcomes = engine.commit(|tables| {
        let apply = |change: &mut Change| match (change.apply)(tables) {
            Err(error) if error.is_failure() => Err(error),
            outcome => Ok(outcome),
        };
        batch.iter_mut().map(apply).collect::<Result<Vec<_>>>()
    });
    engine.note_freed_pages();
    match &outcomes {
        Ok(_) => {}
        Err(error @ (StoreError::Unavailable(_) | StoreError::FileDamaged(_))) => {
            fail(engine, error);
        }
        Err(error) => {
            tracing::error!(%error, "a write failed");
            check_handle(engine);
        }
    }
    outcomes
}

pub(super) fn fail(engine: &Engine, error: &StoreError) {
    engine.set_fault(error);
    // Lets reads go on.
    engine.reopen().ok();
}

fn check_handle(engine: &Engine) {
    if let Err(error) = engine.inspect(|_| Ok(())).or_else(|_| engine.reopen()) {
        fail(engine, &error);
    }
}

fn check_disk(engine: &Engine) {
    if let Err(error) = engine.disk.check_in_place() {
        return engine.set_fault(&error);
    }
    // Damage does not pass by waiting.
    if engine.fault.lock().is_none() || engine.damage().is_some() {
        return;
    }
    match room::probe(engine) {
        Ok(()) => {
            engine.fault.lock().take();
            tracing::info!("the disk has recovered; accepting writes");
        }
        Err(error) => fail(engine, &error),
    }
}
