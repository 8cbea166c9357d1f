//! Holds a session while it has work, and is the only thing that commits its events or publishes them.
//!
//! Events gather in the journal until [`Recorder::commit`], and viewers see them only after it. What the
//! session does next is decided elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsh_storage::log::EventType;
use dsh_storage::model::Record;
use dsh_storage::now_ms;
use dsh_storage::store::{Append, Lease};
use dsh_storage::view::{Claim, Fence, Journal, Labels, Settled, State, TurnProgress, token_times};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Hub;
use super::feed::{Feed, INLINE_EVENT_BYTES, Saved, Start, epoch_of};
use super::frames::{Waiting, WaitingCall, waiting_prompts};
use super::recording::{Annex, Recording};
use super::tokens::Tokens;
use crate::ApiError;
use crate::wire::{ChunkStream, LoggedIds};

/// Encoding more than this would hold up the other calls on the thread.
const ENCODE_IN_PLACE_BYTES: usize = 32 << 10;

pub struct Recorder {
    hub: Arc<Hub>,
    feed: Arc<Feed>,
    claim: Option<Claim>,
    journal: Journal,
    version: u8,
    session_number: u64,
    /// Whether this service runs the session's prompts. An imported log stays exactly as it came,
    /// open turn and all, until it is prompted.
    is_driven: bool,
    is_relayed: bool,
    /// The type and seq of the event, not yet committed, that settles the attempt in flight.
    settled: Option<(EventType, u64)>,
    /// When the latest attempt's request was made.
    asked_at: i64,
    /// The annex of the attempt in flight, once that is known.
    annex: Annex,
    /// The title as of the last commit.
    title: Option<String>,
    labels: Labels,
    /// As of the last commit, without its time.
    progress: Option<TurnProgress>,
}

/// What a new recorder finds besides the log.
pub struct Found {
    pub settings: Option<String>,
    /// Set if a cut turn has been left open, to go on.
    pub resumed: Option<TurnProgress>,
}

/// What a commit tells viewers, and the next holder, that the log does not say.
#[derive(Default)]
pub struct Status {
    /// Another turn is about to start, so the session counts as running between the two.
    pub has_next_turn: bool,
    pub calls: Vec<WaitingCall>,
    /// `None` if the open turn is not to go on after a restart.
    pub progress: Option<TurnProgress>,
}

/// An attempt that is being recorded. Dropping this abandons it.
pub struct AttemptInFlight {
    task: AbortOnDropHandle<Result<(), ApiError>>,
    tokens: Arc<Tokens>,
}

impl Recorder {
    /// Takes the session's lease, and so closes any turn that its last holder left open, unless it
    /// `may_resume`. The caller sees to it that a session has one recorder at a time.
    pub async fn take(
        hub: &Arc<Hub>,
        session_id: &str,
        claim: Option<Claim>,
        may_resume: bool,
    ) -> Result<(Self, Found), ApiError> {
        if let Some(journal) = hub.idle_journals.take(session_id)
            && let Some(lease) = hub.store.look_up(|store| store.take_lease_again(journal)).await?
        {
            return Ok(Self::of(hub, claim, lease));
        }
        let id = session_id.to_owned();
        let lease = hub.store.blocking(move |store| store.take_lease_resuming(&id, may_resume));
        Ok(Self::of(hub, claim, lease.await?))
    }

    /// Keeps the journal for the session's next recorder, unless it has events that are not on disk.
    pub fn leave(mut self) {
        let mut journal = std::mem::replace(&mut self.journal, Journal::new("", State::default()));
        if journal.unsaved().is_empty() {
            let bytes = journal.state().bytes_in_memory();
            self.hub.idle_journals.put(self.session_id().to_owned(), bytes, journal);
        }
    }

    fn of(
        hub: &Arc<Hub>,
        claim: Option<Claim>,
        Lease { mut journal, resumed, is_active, info, settings }: Lease,
    ) -> (Self, Found) {
        let feed = hub.feed(&info.id);
        let session_number = journal.unsaved().fence.map_or(0, Fence::session_number);
        let (user, running) = (info.labels.user.clone(), is_active && claim.is_some());
        hub.gossip.note_action();
        feed.claim(
            None,
            epoch_of(claim),
            Start { session_number, user, next_seq: info.events, running },
        );
        let recorder = Self {
            hub: hub.clone(),
            feed,
            version: info.version,
            session_number,
            claim,
            is_driven: is_active,
            is_relayed: false,
            settled: None,
            asked_at: 0,
            annex: Annex::default(),
            title: journal.state().title.clone(),
            labels: info.labels,
            progress: resumed.clone(),
            journal,
        };
        (recorder, Found { settings, resumed })
    }

    pub fn user(&self) -> Option<&str> {
        self.labels.user.as_deref()
    }

    /// The metadata must have passed [`Labels::check`].
    pub fn set_metadata(&mut self, metadata: BTreeMap<String, String>) {
        self.labels.metadata = metadata;
        self.journal.unsaved().labels = Some(self.labels.clone());
    }

    pub fn session_id(&self) -> &str {
        self.feed.session_id()
    }

    /// Unlike its id, no other session ever has it.
    pub fn session_number(&self) -> u64 {
        self.session_number
    }

    /// The format of the session's log.
    pub fn version(&self) -> u8 {
        self.version
    }

    /// Where the session stands, with the events that are not committed yet.
    pub fn state(&self) -> &State {
        self.journal.state()
    }

    /// For writing events, attachments and settings into the next commit.
    pub fn journal(&mut self) -> &mut Journal {
        &mut self.journal
    }

    pub fn is_driven(&self) -> bool {
        self.is_driven
    }

    /// From now on the session's prompts are ours to run, also after a restart. A turn that an
    /// imported log left open is closed.
    pub fn start_driving(&mut self) {
        self.journal.repair(&[]);
        self.is_driven = true;
    }

    /// The prompts that are waiting stay in the log, and run once the session is prompted again.
    pub fn stop_driving(&mut self) {
        self.is_driven = false;
        self.journal.unsaved().active = Some(false);
    }

    /// For a turn that another program drives. It is left open between that program's requests, and
    /// counts as running, and as cut by a crash, only during one.
    pub fn set_relaying(&mut self, is_relaying: bool) {
        (self.is_driven, self.is_relayed) = (is_relaying, true);
    }

    /// Puts what has been written on disk, and then tells viewers.
    pub async fn commit(&mut self, status: Status) -> Result<(), ApiError> {
        let state = self.journal.state();
        let running = self.is_driven && (state.turn_open || status.has_next_turn);
        let has_work = state.turn_open || state.waiting_prompts() > 0;
        let waiting = Waiting { calls: status.calls, prompts: waiting_prompts(state) };
        let active = match (self.is_driven, self.is_relayed) {
            (true, _) => Some(has_work),
            (false, true) => Some(false),
            (false, false) => self.journal.unsaved().active,
        };
        // The proxy keeps the state in memory, and a checkpoint would store the history twice.
        if !self.is_relayed {
            self.journal.checkpoint_if_due();
        }
        let mut progress = status.progress.clone();
        progress.iter_mut().filter(|it| it.saved_at == 0).for_each(|it| it.saved_at = now_ms());
        let mut append = Append { active, progress, claim: self.claim, ..self.journal.take() };
        let is_reconfigured = append.labels.is_some() || append.settings.is_some();
        if !append.is_empty() || active == Some(false) || self.progress != status.progress {
            append = self.store(append).await?;
            self.progress = status.progress;
        }
        let Append { first_seq, lines, .. } = append;
        let events = lines
            .into_iter()
            .map(|line| (line.len() <= INLINE_EVENT_BYTES).then_some(line))
            .collect();
        self.feed.publish(
            epoch_of(self.claim),
            Saved { first_seq, events, settled: self.settled.take(), running, waiting },
        );
        if is_reconfigured || self.title != self.journal.state().title {
            self.title.clone_from(&self.journal.state().title);
            self.hub.session_updated(self.feed.session_id());
        }
        Ok(())
    }

    async fn store(&self, append: Append) -> Result<Append, ApiError> {
        let (store, started) = (&self.hub.store, Instant::now());
        let is_small = append.attachments.is_empty()
            && append.checkpoint.is_none()
            && append.lines.iter().map(String::len).sum::<usize>() <= ENCODE_IN_PLACE_BYTES;
        let (commit, append) = if is_small {
            (store.append(&append), append)
        } else {
            store.blocking(move |store| Ok((store.append(&append), append))).await?
        };
        commit.await?;
        self.hub.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());
        Ok(append)
    }

    /// Commits, and only then polls `opening`: no provider is called for a request that a crash could
    /// leave unrecorded. The chunks are read by a task of their own, so no later commit delays them.
    pub async fn record(
        &mut self,
        status: Status,
        opening: impl Future<Output = ChunkStream> + Send + 'static,
        allowed: Duration,
        cancel: CancellationToken,
    ) -> Result<AttemptInFlight, ApiError> {
        self.commit(status).await?;
        (self.asked_at, self.annex) = (now_ms(), Annex::default());
        let (state, tokens) = (self.journal.state(), Arc::<Tokens>::default());
        let (hub, feed) = (self.hub.clone(), self.feed.clone());
        let recording = Recording {
            hub,
            feed,
            tokens: tokens.clone(),
            annex: self.annex.clone(),
            at: state.at,
            claim: self.claim,
        };
        let running =
            recording.run(opening, LoggedIds::new(state.call_ids().clone()), allowed, cancel);
        let runtime = self.hub.runtimes.near(self.feed.viewer_runtime());
        Ok(AttemptInFlight { task: AbortOnDropHandle::new(runtime.spawn(running)), tokens })
    }

    /// For setting what is to be kept with the attempt in flight. It outlasts a crash as its tokens do.
    pub fn annex(&self) -> Annex {
        self.annex.clone()
    }

    /// Writes the event that ends the attempt in flight, and its entry in the usage ledger. Gives its seq.
    pub fn settle(&mut self, attempt: &Settled<'_>) -> u64 {
        let request = self.journal.state().request_header.as_ref();
        if let Some((request, time)) = request.zip(token_times(attempt.stream).next()) {
            self.hub
                .metrics
                .observe_first_token(&request.header.config.model, time - self.asked_at);
        }
        self.journal.charge_attempt(attempt.stream);
        self.journal.set_annex(std::mem::take(&mut self.annex).get().cloned());
        let seq = self.journal.settle(attempt);
        self.settled = Some((attempt.event_type(), seq));
        seq
    }
}

impl AttemptInFlight {
    /// Every chunk, once there will be no more. If the future is dropped, this can be called again.
    pub async fn finished(&mut self) -> Result<Vec<Record>, ApiError> {
        (&mut self.task).await??;
        Ok(self.tokens.since(0).0)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.feed.release(epoch_of(self.claim));
        // In a cluster its turn may go on, but not here.
        self.hub.set_running(self.feed.session_id(), false);
    }
}
