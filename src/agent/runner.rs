//! A loaded session, which takes commands while its turns run.
//!
//! A command is answered at the next commit. That comes as soon as something must be durable: a reply,
//! a call to a provider or a tool, or going idle.

use std::sync::Arc;

use dsh_storage::StoreError;
use dsh_storage::log::Version;
use dsh_storage::model::Message;
use dsh_storage::view::Inbox;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::tools::PendingCall;
use super::{Action, Agents, Command, Models, Reply, Settings, SettingsChange, shutting_down};
use crate::limits::WAITING_PROMPT_BYTES;
use crate::session::frames::Mode;
use crate::session::{Recorder, Status};
use crate::{ApiError, ErrorCode};

pub(super) struct Runner<'a> {
    pub agents: &'a Agents,
    pub recorder: Recorder,
    pub settings: Settings,
    /// Stops the current turn.
    pub cancel: CancellationToken,
    pub calls: Vec<PendingCall>,
    /// A delete that waits for the turn to stop.
    pub deletion: Option<Command>,
    commands: &'a mut UnboundedReceiver<Command>,
    /// Of the commands that have been carried out since the last commit.
    unanswered: Vec<Reply>,
    /// Counts towards the limit on running turns. Work taken up after a restart needs none.
    permit: Option<OwnedSemaphorePermit>,
}

impl<'a> Runner<'a> {
    pub async fn load(
        agents: &'a Agents,
        session_id: &str,
        commands: &'a mut UnboundedReceiver<Command>,
    ) -> Result<Self, ApiError> {
        let (recorder, stored) = Recorder::take(&agents.hub, session_id).await?;
        let settings = Settings::stored(stored.as_deref())
            .unwrap_or_else(|| Settings::logged(recorder.state()));
        Ok(Self {
            agents,
            recorder,
            settings,
            cancel: CancellationToken::new(),
            calls: Vec::new(),
            deletion: None,
            commands,
            unanswered: Vec::new(),
            permit: None,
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
            if let Some(models) = self.models_for_next_turn() {
                self.turn(&models).await?;
                continue;
            }
            self.commit().await?;
            if self.commands.is_empty() || self.deletion.is_some() {
                return Ok(());
            }
        }
    }

    /// `None` unless a prompt is waiting and may start.
    fn models_for_next_turn(&self) -> Option<Arc<Models>> {
        let has_prompt = self.recorder.is_driven() && self.recorder.state().waiting_prompts() > 0;
        let is_ending = self.agents.stopping.is_cancelled() || self.deletion.is_some();
        if has_prompt && !is_ending { self.agents.models.clone() } else { None }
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

    fn handle(&mut self, Command { action, reply }: Command) {
        let outcome = match action {
            _ if self.deletion.is_some() => {
                Err(StoreError::NotFound(self.recorder.session_id().to_owned()).into())
            }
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
                let state = self.recorder.state();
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
                self.recorder.journal().title(&title, None);
                Ok(())
            }
            Action::Configure(change) => self.configure(change),
        };
        match outcome {
            Ok(()) => self.unanswered.push(reply),
            refused => drop(reply.send(refused)),
        }
    }

    fn configure(&mut self, change: SettingsChange) -> Result<(), ApiError> {
        let settings = self.settings.changed_by(change)?;
        self.recorder.journal().unsaved().settings = Some(self.agents.checked(&settings)?);
        self.settings = settings;
        Ok(())
    }

    fn accept(
        &mut self,
        prompt: Message,
        attachments: Vec<Vec<u8>>,
        mode: Mode,
    ) -> Result<(), ApiError> {
        let (state, limits) = (self.recorder.state(), &self.agents.limits);
        let is_repeat = match state.earlier_use(prompt.source.rpc_id.as_ref()) {
            None => false,
            // A prompt that was waiting when its session was exported has yet to run here.
            Some(earlier) if earlier.is(mode.inbox(), &prompt) => {
                if self.recorder.is_driven() || state.waiting_prompts() == 0 {
                    return Ok(());
                }
                true
            }
            Some(_) => {
                return Err(ErrorCode::Conflict.because(
                    "this rpcId was used for a different prompt in this session; give each prompt its own",
                ));
            }
        };
        let needs_fork = |why: String| Err(ErrorCode::SessionNeedsFork.because(why));
        if !Version(self.recorder.version()).is_current() {
            return needs_fork(format!(
                "this session has format v{}; fork it, and continue the fork",
                self.recorder.version()
            ));
        }
        if let Some((seq, kind)) = &state.unreadable {
            return needs_fork(format!(
                "event {seq} ({kind}) changes the history in a way that dsh cannot read; fork before it"
            ));
        }
        if self.agents.stopping.is_cancelled() {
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
        if !self.recorder.is_driven() {
            let permit = self.agents.running_turns.clone().try_acquire_owned();
            let busy = |_| {
                ErrorCode::LimitReached
                    .because(format!("{} turns are running already", limits.running_turns))
            };
            self.permit = Some(permit.map_err(busy)?);
            self.recorder.start_driving();
        }
        if !is_repeat {
            self.recorder.journal().enqueue(mode.inbox(), prompt);
            self.recorder.journal().unsaved().attachments.extend(attachments);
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

    pub async fn commit(&mut self) -> Result<(), ApiError> {
        let status = Status {
            has_next_turn: self.models_for_next_turn().is_some(),
            calls: self.calls.iter().filter_map(PendingCall::waiting).collect(),
        };
        let outcome = self.recorder.commit(status).await;
        self.answer_commands(outcome)
    }

    /// Passes the outcome of a commit on to the commands that it covered.
    pub fn answer_commands<T>(&mut self, outcome: Result<T, ApiError>) -> Result<T, ApiError> {
        for reply in self.unanswered.drain(..) {
            reply.send(outcome.as_ref().map(drop).map_err(ApiError::clone)).ok();
        }
        outcome
    }
}
