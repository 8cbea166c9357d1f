//! A loaded session, which takes commands while its turns run.
//!
//! A command is answered at the next commit. That comes as soon as something must be durable: a reply,
//! a call to a provider or a tool, or going idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dsh_storage::StoreError;
use dsh_storage::view::{Claim, Inbox, Labels, TurnProgress};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::admission::Permits;
use super::tools::PendingCall;
use super::witness::LastRequest;
use super::{Action, Agents, Command, Models, Receipt, Reply, Settings, SettingsChange};
use crate::session::{Recorder, Status};
use crate::{ApiError, ErrorCode};

/// A shorter log is read again in less time than a commit takes.
const LONG_LOG_EVENTS: u64 = 256;

pub(super) struct Runner<'a> {
    pub agents: &'a Agents,
    pub recorder: Recorder,
    pub settings: Settings,
    /// Stops the current turn, or the current summary.
    pub cancel: CancellationToken,
    /// A user has cancelled the current turn, which therefore never goes on after a restart.
    pub is_cancelled: bool,
    pub calls: Vec<PendingCall>,
    /// Of the open turn. Its calls, and its time if that is 0, are filled in at each commit.
    pub progress: TurnProgress,
    /// A delete that waits for the turn to stop.
    pub deletion: Option<Command>,
    /// Whoever has asked for the summary that is about to be made, or being made.
    pub awaits_summary: Option<Reply>,
    /// Work taken up after a restart needs none.
    pub permits: Option<Permits>,
    pub last_request: Option<LastRequest>,
    /// The settings of an open turn that ends with its first answer, and runs none of its calls.
    pub one_step: Option<Settings>,
    commands: &'a mut UnboundedReceiver<Command>,
    /// Of the commands that have been carried out since the last commit.
    unanswered: Vec<(Reply, Receipt)>,
}

pub(super) fn has_work() -> ApiError {
    ErrorCode::Conflict.because("the session is running; wait for it, or cancel its turn")
}

impl<'a> Runner<'a> {
    pub async fn load(
        agents: &'a Agents,
        session_id: &str,
        claim: Option<Claim>,
        commands: &'a mut UnboundedReceiver<Command>,
    ) -> Result<Self, ApiError> {
        let may_resume = agents.found_active.lock().remove(session_id)
            || (claim.is_some() && agents.carries_turns_over.load(Ordering::Relaxed));
        let (recorder, found) = Recorder::take(&agents.hub, session_id, claim, may_resume).await?;
        let state = recorder.state();
        let settings =
            Settings::stored(found.settings.as_deref()).unwrap_or_else(|| Settings::logged(state));
        let is_resumed = found.resumed.is_some();
        let mut progress = found.resumed.unwrap_or_default();
        // A command that runs no turn leaves this one as it found it.
        if agents.models.is_some() {
            progress.was_resumed = is_resumed && state.step_open && !state.step_answered;
            progress.saved_at = 0;
        }
        Ok(Self {
            agents,
            settings,
            cancel: CancellationToken::new(),
            is_cancelled: false,
            calls: PendingCall::restore(state, &progress.held_calls),
            progress: TurnProgress { is_attempting: false, ..progress },
            deletion: None,
            awaits_summary: None,
            permits: None,
            last_request: agents.last_requests.take(&recorder.session_number()),
            one_step: None,
            commands,
            unanswered: Vec::new(),
            recorder,
        })
    }

    /// Runs until no command and no prompt is waiting. An error means that a commit failed.
    pub async fn work(&mut self, first: Command) -> Result<(), ApiError> {
        self.handle(first);
        loop {
            while self.deletion.is_none()
                && let Ok(command) = self.commands.try_recv()
            {
                self.handle(command);
            }
            if self.awaits_summary.is_some() {
                self.summarise_on_request().await?;
            }
            if let Some(models) = self.models_for_next_turn() {
                self.turn(&models).await?;
                continue;
            }
            // Given up first, so that a client who sees the turn end can start another.
            self.permits = None;
            self.commit().await?;
            if self.commands.is_empty() || self.deletion.is_some() {
                return Ok(());
            }
        }
    }

    /// Keeps what would save the next holder work. It is for after [`Self::work`] has succeeded.
    pub fn leave(self) {
        let Self { agents, recorder, last_request, .. } = self;
        if let Some(last) = last_request {
            agents.last_requests.put(recorder.session_number(), last.pieces.len() as u64, last);
        }
        if recorder.state().next_seq >= LONG_LOG_EVENTS {
            recorder.leave();
        }
    }

    /// Whether a turn is open, or a prompt is waiting for one.
    pub fn has_turns(&self) -> bool {
        let state = self.recorder.state();
        self.recorder.is_driven() && (state.turn_open || state.waiting_prompts() > 0)
    }

    /// `None` unless there is a turn that may run.
    fn models_for_next_turn(&self) -> Option<Arc<Models>> {
        let is_ending = self.agents.is_draining() || self.deletion.is_some();
        if self.has_turns() && !is_ending { self.agents.models.clone() } else { None }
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
        self.commit().await.map(|()| None)
    }

    fn handle(&mut self, Command { caller, action, reply, bounce }: Command) {
        let id = self.recorder.session_id();
        if self.deletion.is_some() || !caller.reaches(id, self.recorder.user()) {
            reply.send(Err(StoreError::NotFound(id.to_owned()).into())).ok();
            return;
        }
        let in_this_turn =
            Receipt { prompt_id: None, first_seq: self.recorder.state().turn_started_at };
        let done = |()| in_this_turn.clone();
        let outcome = match action {
            Action::Delete => {
                self.cancel.cancel();
                self.deletion = Some(Command { caller, action, reply, bounce });
                return;
            }
            Action::DeleteIfIdle(_) => Err(has_work()),
            Action::Prompt { message, attachments, mode, stops_turn } => {
                let before = self.recorder.state().next_seq;
                let outcome = self.accept(&caller, *message, attachments, mode);
                let state = self.recorder.state();
                if stops_turn && state.turn_open && state.next_seq > before {
                    self.cancel_turn(None);
                }
                outcome
            }
            Action::Retry(retry) => self.retry(&caller, retry),
            Action::Summarise => match self.check_idle().and(self.check_can_call_model()) {
                Ok(()) => return self.awaits_summary = Some(reply),
                refused => refused.map(done),
            },
            Action::Resume => Ok(in_this_turn),
            Action::Cancel { turn } => {
                self.cancel_turn(turn);
                Ok(in_this_turn)
            }
            Action::ToolResult { call_id, content, is_error } => {
                self.take_result(&caller, &call_id, content, is_error).map(done)
            }
            Action::Approve { call_id, approved, reason } => {
                self.take_approval(&caller, &call_id, approved, reason).map(done)
            }
            Action::Withdraw { prompt_id } => self.withdraw(&prompt_id).map(done),
            Action::Rename { title } => {
                self.recorder.journal().title(&title, None);
                Ok(in_this_turn)
            }
            Action::Configure { settings, metadata } => {
                self.configure(settings, metadata).map(done)
            }
        };
        match outcome {
            Ok(receipt) => self.answer_at_commit(reply, receipt),
            refused => drop(reply.send(refused)),
        }
    }

    fn cancel_turn(&mut self, turn: Option<u64>) {
        // While a turn waits for its tools to connect, the log still ends on the one before.
        let state = self.recorder.state();
        let current = if state.turn_open { state.at.turn } else { state.at.turn + 1 };
        if turn.is_none_or(|turn| turn == current) {
            self.is_cancelled = true;
            self.cancel.cancel();
        }
    }

    fn configure(
        &mut self,
        change: SettingsChange,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<(), ApiError> {
        let labels = Labels { user: None, metadata: metadata.clone().unwrap_or_default() };
        labels.check().map_err(|cause| ErrorCode::BadRequest.because(cause))?;
        if metadata.is_none() || !change.is_empty() {
            let settings = self.settings.changed_by(change)?;
            self.recorder.journal().unsaved().settings = Some(self.agents.checked(&settings)?);
            self.settings = settings;
        }
        if let Some(metadata) = metadata {
            self.recorder.set_metadata(metadata);
        }
        Ok(())
    }

    fn withdraw(&mut self, prompt_id: &str) -> Result<(), ApiError> {
        for inbox in [Inbox::NextTurn, Inbox::NextStep] {
            if let Some(at) =
                self.recorder.state().inbox(inbox).iter().position(|prompt| prompt.id == prompt_id)
            {
                self.recorder.journal().withdraw(inbox, at..at + 1);
                return Ok(());
            }
        }
        Err(ErrorCode::PromptNotWaiting
            .because("that prompt is not waiting; the model may have seen it already"))
    }

    /// Whether the open turn is to go on if this process stops now. A provider that was lent to it
    /// would be gone by then.
    pub fn is_resumable(&self) -> bool {
        self.agents.carries_turns_over.load(Ordering::Relaxed)
            && (self.recorder.state().turn_open && !self.is_cancelled && self.deletion.is_none())
            && self.one_step.is_none()
            && !self.agents.providers.is_lent_to(self.recorder.session_id())
    }

    pub fn status(&self) -> Status {
        let held_calls = self.calls.iter().filter_map(PendingCall::held).collect();
        Status {
            has_next_turn: self.models_for_next_turn().is_some(),
            calls: self.calls.iter().filter_map(PendingCall::waiting).collect(),
            progress: self
                .is_resumable()
                .then(|| TurnProgress { held_calls, ..self.progress.clone() }),
        }
    }

    pub async fn commit(&mut self) -> Result<(), ApiError> {
        let outcome = self.recorder.commit(self.status()).await;
        self.answer_commands(outcome)
    }

    pub fn answer_at_commit(&mut self, reply: Reply, receipt: Receipt) {
        self.unanswered.push((reply, receipt));
    }

    /// Passes the outcome of a commit on to the commands that it covered.
    pub fn answer_commands<T>(&mut self, outcome: Result<T, ApiError>) -> Result<T, ApiError> {
        for (reply, receipt) in self.unanswered.drain(..) {
            reply.send(outcome.as_ref().map(|_| receipt).map_err(ApiError::clone)).ok();
        }
        outcome
    }
}
