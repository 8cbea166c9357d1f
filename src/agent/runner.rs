//! A loaded session: it takes commands, and saves what they and its turns write.
//!
//! Events gather in the journal until something must be durable: a reply, a call to a provider or a
//! tool, or going idle. Only then are they shown to viewers and commands answered.

use std::sync::Arc;
use std::time::Instant;

use dsh_storage::log::CURRENT_VERSION;
use dsh_storage::model::Message;
use dsh_storage::view::{Inbox, Journal, RpcIdUse};
use dsh_storage::{StoreError, store::Append};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::tools::PendingCall;
use super::{Action, Command, Reply, Settings, shutting_down};
use crate::limits::WAITING_PROMPT_BYTES;
use crate::live::frames::{Mode, Waiting, waiting_prompts};
use crate::live::{Feed, Saved};
use crate::{ApiError, ErrorCode, Service};

/// Encoding more than this would hold up the other streams on the thread.
const ENCODE_IN_PLACE_BYTES: usize = 32 << 10;

pub(super) struct Runner<'a> {
    pub service: Arc<Service>,
    pub id: String,
    pub feed: Arc<Feed>,
    pub journal: Journal,
    pub settings: Settings,
    /// Stops the current turn.
    pub cancel: CancellationToken,
    pub calls: Vec<PendingCall>,
    /// The event, not yet saved, that settles the attempt in flight.
    pub settled: Option<(&'static str, u64)>,
    /// A delete that waits for the turn to stop.
    pub deletion: Option<Command>,
    /// The title has changed since the last save.
    pub retitled: bool,
    commands: &'a mut UnboundedReceiver<Command>,
    unanswered: Vec<Reply>,
    version: u8,
    /// Counts towards the limit on running turns. Work taken up after a restart needs none.
    permit: Option<tokio::sync::OwnedSemaphorePermit>,
    /// Whether this service runs the session's prompts. An imported log stays exactly as it came,
    /// open turn and all, until it is prompted.
    driving: bool,
}

impl<'a> Runner<'a> {
    pub async fn load(
        service: &Arc<Service>,
        id: &str,
        commands: &'a mut UnboundedReceiver<Command>,
    ) -> Result<Self, ApiError> {
        let session_id = id.to_owned();
        let loaded = service.blocking(move |store| {
            let session = store.session(&session_id)?;
            let (mut journal, driving) = (session.journal()?, session.is_active()?);
            let settings =
                Settings::stored(&session)?.unwrap_or_else(|| Settings::logged(journal.state()));
            if driving {
                session.repair(&mut journal)?;
            }
            Ok((journal, settings, driving, session.info().version, session.info().events))
        });
        let (journal, settings, driving, version, events) = loaded.await?;
        let feed = service.hub.feed(id);
        feed.claim(events);
        Ok(Self {
            service: service.clone(),
            id: id.to_owned(),
            feed,
            journal,
            settings,
            cancel: CancellationToken::new(),
            calls: Vec::new(),
            settled: None,
            deletion: None,
            retitled: false,
            commands,
            unanswered: Vec::new(),
            version,
            permit: None,
            driving,
        })
    }

    pub fn is_driving(&self) -> bool {
        self.driving
    }

    /// Runs until no command and no prompt is waiting. An error means that a save failed.
    pub async fn work(&mut self, first: Command) -> Result<(), ApiError> {
        self.handle(first);
        loop {
            while self.deletion.is_none()
                && let Ok(command) = self.commands.try_recv()
            {
                self.handle(command);
            }
            if self.has_next_turn() {
                self.turn().await?;
                continue;
            }
            self.save().await?;
            if self.commands.is_empty() || self.deletion.is_some() {
                return Ok(());
            }
        }
    }

    fn has_next_turn(&self) -> bool {
        let Service { calls_models, stopping, .. } = &*self.service;
        let may_start = *calls_models && !stopping.is_cancelled() && self.deletion.is_none();
        self.driving && may_start && self.journal.state().waiting_prompts() > 0
    }

    /// Waits for `future`, taking commands meanwhile.
    pub async fn serving<T>(&mut self, future: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut future = std::pin::pin!(future);
        loop {
            if let Some(value) = self.serve_once(&mut future).await? {
                return Ok(value);
            }
        }
    }

    /// The same, but gives `None` as soon as some commands have been carried out.
    pub async fn serve_once<T>(
        &mut self,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>, ApiError> {
        let mut commands = Vec::new();
        tokio::select! {
            biased;
            value = future => return Ok(Some(value)),
            _ = self.commands.recv_many(&mut commands, 64), if self.deletion.is_none() => {}
        }
        commands.into_iter().for_each(|command| self.handle(command));
        self.save().await.map(|()| None)
    }

    fn handle(&mut self, Command { action, reply }: Command) {
        let outcome = match action {
            _ if self.deletion.is_some() => Err(StoreError::NotFound(self.id.clone()).into()),
            Action::Delete => {
                self.cancel.cancel();
                self.deletion = Some(Command { action, reply });
                return;
            }
            Action::Prompt { message, attachments, mode } => {
                self.accept(*message, attachments, mode)
            }
            Action::Resume => Ok(()),
            Action::Cancel { turn } => {
                // While a turn waits for its tools to connect, the log still ends on the one before.
                let state = self.journal.state();
                let current = if state.turn_open { state.at.turn } else { state.at.turn + 1 };
                if turn.is_none_or(|turn| turn == current) {
                    self.cancel.cancel();
                }
                Ok(())
            }
            Action::ToolResult { call_id, content, is_error } => {
                self.take_result(&call_id, content, is_error)
            }
            Action::Approve { call_id, approved } => self.take_approval(&call_id, approved),
            Action::Withdraw { prompt_id } => self.withdraw(&prompt_id),
            Action::Rename { title } => {
                self.journal.title(&title, None);
                self.retitled = true;
                Ok(())
            }
            Action::Configure(change) => self.settings.changed_by(change).and_then(|settings| {
                self.journal.unsaved().settings = Some(settings.checked(&self.service)?);
                self.settings = settings;
                Ok(())
            }),
        };
        match outcome {
            Ok(()) => self.unanswered.push(reply),
            refused => drop(reply.send(refused)),
        }
    }

    fn accept(
        &mut self,
        prompt: Message,
        attachments: Vec<Vec<u8>>,
        mode: Mode,
    ) -> Result<(), ApiError> {
        let (state, limits) = (self.journal.state(), &self.service.config.limits);
        let is_repeat = match state.earlier_use(mode.inbox(), &prompt) {
            RpcIdUse::Unused => false,
            // A prompt that was waiting when its session was exported has yet to run here.
            RpcIdUse::SamePrompt if !self.driving && state.waiting_prompts() > 0 => true,
            RpcIdUse::SamePrompt => return Ok(()),
            RpcIdUse::OtherPrompt => {
                return Err(ErrorCode::Conflict.because(
                    "this rpcId was used for a different prompt in this session; give each prompt its own",
                ));
            }
        };
        let needs_fork = |why: String| Err(ErrorCode::SessionNeedsFork.because(why));
        if self.version != CURRENT_VERSION {
            return needs_fork(format!(
                "this session has format v{}; fork it, and continue the fork",
                self.version
            ));
        }
        if let Some((seq, kind)) = &state.unreadable {
            return needs_fork(format!(
                "event {seq} ({kind}) changes the history in a way that dsh cannot read; fork before it"
            ));
        }
        if self.service.stopping.is_cancelled() {
            return Err(shutting_down());
        }
        if state.waiting_prompts() >= limits.queued_prompts {
            return Err(ErrorCode::LimitReached
                .because(format!("{} prompts are waiting already", limits.queued_prompts)));
        }
        let waiting =
            [Inbox::NextTurn, Inbox::NextStep].into_iter().flat_map(|inbox| state.inbox(inbox));
        let waiting_bytes: usize =
            waiting.chain([&prompt]).flat_map(Message::texts).map(str::len).sum();
        if waiting_bytes > WAITING_PROMPT_BYTES {
            return Err(ErrorCode::LimitReached.because(format!(
                "the prompts that are waiting may hold {} MiB of text",
                WAITING_PROMPT_BYTES >> 20
            )));
        }
        if !self.driving {
            let permit = self.service.running_turns.clone().try_acquire_owned();
            let busy = |_| {
                ErrorCode::LimitReached
                    .because(format!("{} turns are running already", limits.running_turns))
            };
            self.permit = Some(permit.map_err(busy)?);
            self.journal.repair(&[]);
            self.driving = true;
        }
        if !is_repeat {
            self.journal.enqueue(mode.inbox(), prompt);
            self.journal.unsaved().attachments.extend(attachments);
        }
        Ok(())
    }

    fn withdraw(&mut self, prompt_id: &str) -> Result<(), ApiError> {
        for inbox in [Inbox::NextTurn, Inbox::NextStep] {
            if let Some(at) =
                self.journal.state().inbox(inbox).iter().position(|prompt| prompt.id == prompt_id)
            {
                self.journal.withdraw(inbox, at..at + 1);
                return Ok(());
            }
        }
        Err(ErrorCode::PromptNotWaiting
            .because("that prompt is not waiting; the model may have seen it already"))
    }

    /// Commits what has been written, then tells viewers and answers commands. The runner must
    /// await the result before it writes again.
    pub fn save(&mut self) -> Shared<BoxFuture<'static, Result<(), ApiError>>> {
        let state = self.journal.state();
        let running = self.driving && (state.turn_open || self.has_next_turn());
        let active = self.driving && (state.turn_open || state.waiting_prompts() > 0);
        let waiting = Waiting {
            calls: self.calls.iter().filter_map(PendingCall::waiting).collect(),
            prompts: waiting_prompts(state),
        };
        let append = Append { active: self.driving.then_some(active), ..self.journal.take() };
        let (service, feed, replies) =
            (self.service.clone(), self.feed.clone(), std::mem::take(&mut self.unanswered));
        let (settled, retitled) = (self.settled.take(), std::mem::take(&mut self.retitled));
        let saving = async move {
            let outcome = commit(&service, append).await.map(|append| {
                feed.publish(Saved {
                    first_seq: append.first_seq,
                    events: append.lines,
                    settled,
                    running,
                    waiting,
                });
                if retitled {
                    service.hub.session_updated(&append.session_id, false);
                }
            });
            replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
            outcome
        };
        saving.boxed().shared()
    }
}

async fn commit(service: &Service, append: Append) -> Result<Append, ApiError> {
    if append.lines.is_empty() && append.settings.is_none() && append.active != Some(false) {
        return Ok(append);
    }
    let started = Instant::now();
    let is_small = append.attachments.is_empty()
        && append.lines.iter().map(String::len).sum::<usize>() <= ENCODE_IN_PLACE_BYTES;
    let (commit, append) = match is_small {
        true => (service.store.append(&append), append),
        false => service.blocking(move |store| Ok((store.append(&append), append))).await?,
    };
    commit.await?;
    service.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());
    Ok(append)
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        self.cancel.cancel();
        self.feed.release();
    }
}
