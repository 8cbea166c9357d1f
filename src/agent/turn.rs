//! Turns, and the steps that they are made of.

use std::sync::Arc;

use dsh_storage::log::AttemptOutcome;
use dsh_storage::model::{Failure, FinishReason, Message, Record, ToolCall, assemble};
use dsh_storage::view::{Inbox, Settled, TurnEnd};
use futures_util::FutureExt;

use super::Models;
use super::fit::{self, Trials};
use super::plan::Plan;
use super::retry::Retries;
use super::runner::Runner;
use crate::ApiError;
use crate::wire::{Request, failure, unknown_word};

const OVERFLOW_ADVICE: &str = "The conversation no longer fits the model's context window. Start a new \
    session, fork this one at an earlier turn, or choose a model with a larger window.";

/// What comes after a call to the model.
enum Next {
    RunTools(Vec<ToolCall>),
    End(TurnEnd),
}

impl Runner<'_> {
    /// Runs one turn to its end, which is left in the journal for the next commit.
    pub async fn turn(&mut self, models: &Arc<Models>) -> Result<(), ApiError> {
        self.cancel = self.agents.stopping.child_token();
        let cancel = self.cancel.clone();
        // Connecting to tool servers may take seconds, which an acknowledgement must not wait for.
        let servers = self.settings.mcp_servers.clone();
        let mut connecting =
            Box::pin(cancel.run_until_cancelled(models.mcp.tools(servers.as_deref())));
        let mcp_tools = match (&mut connecting).now_or_never() {
            Some(tools) => tools,
            None => {
                self.commit().await?;
                self.serving(connecting).await?
            }
        };
        if self.agents.stopping.is_cancelled() || self.recorder.state().waiting_prompts() == 0 {
            return Ok(());
        }
        let prompt = self.recorder.state().inbox(Inbox::NextTurn).first();
        let rpc_id = prompt.and_then(|prompt| prompt.source.rpc_id.as_deref());
        self.agents.providers.start_turn(self.recorder.session_id(), rpc_id);
        let plan = Plan::new(
            self.recorder.session_id(),
            &self.settings,
            &self.agents.providers,
            mcp_tools.unwrap_or_default(),
        );
        self.recorder.journal().start_turn();
        let end = self.steps(models, &plan).await?;
        let (reason, code) = match &end {
            TurnEnd::Completed => ("completed", None),
            TurnEnd::MaxTokens => ("max-tokens", None),
            TurnEnd::Error(failure) => ("error", Some(&failure.code)),
            TurnEnd::Cancelled => ("aborted", None),
            TurnEnd::Interrupted | TurnEnd::Forked | TurnEnd::Other(_) => ("interrupted", None),
        };
        let at = self.recorder.state().at;
        tracing::info!(
            session = self.recorder.session_id(),
            turn = at.turn,
            steps = at.step,
            reason,
            code,
            "turn ended"
        );
        self.agents.hub.metrics.turns.get_or_create(&[("reason", reason)]).inc();
        self.recorder.journal().end_turn(&end);
        Ok(())
    }

    async fn steps(&mut self, models: &Arc<Models>, plan: &Plan) -> Result<TurnEnd, ApiError> {
        let limit = self.agents.limits.steps_per_turn;
        for step in 1..=limit {
            self.begin_step(plan, step == 1);
            match self.call_model(models, plan).await? {
                Next::RunTools(calls) => self.run_tools(plan, calls).await?,
                Next::End(TurnEnd::Completed)
                    if !self.recorder.state().inbox(Inbox::NextStep).is_empty() => {}
                Next::End(end) => return Ok(end),
            }
            if self.cancel.is_cancelled() {
                return Ok(self.stopped());
            }
            self.recorder.journal().end_step();
        }
        let message = format!(
            "the turn reached its limit of {limit} steps; send another prompt to go on, or raise limits.steps_per_turn"
        );
        Ok(TurnEnd::Error(Failure::new(failure::STEP_LIMIT, message)))
    }

    fn stopped(&self) -> TurnEnd {
        if self.agents.stopping.is_cancelled() { TurnEnd::Interrupted } else { TurnEnd::Cancelled }
    }

    fn begin_step(&mut self, plan: &Plan, is_first: bool) {
        let journal = self.recorder.journal();
        let mut prompts = journal.dequeue(Inbox::NextStep, usize::MAX);
        if is_first {
            prompts.extend(journal.dequeue(Inbox::NextTurn, 1));
        }
        journal.start_step();
        let before = journal.state().next_seq;
        journal.set_system_prompt(&plan.request.system);
        let system_changed = journal.state().next_seq > before;
        let seqs: Vec<_> = prompts.iter().map(|prompt| journal.user_message(prompt)).collect();
        if is_first {
            plan.log(journal, system_changed);
        }
        if journal.state().title.is_none() {
            let mut typed = prompts.iter().zip(seqs).filter(|(prompt, _)| prompt.is_prompt());
            if let Some((title, seq)) = typed.find_map(|(prompt, seq)| Some((prompt.title()?, seq)))
            {
                journal.title(&title, Some(seq));
            }
        }
    }

    /// Makes attempts until one gives an answer, or it is no use trying again.
    async fn call_model(&mut self, models: &Arc<Models>, plan: &Plan) -> Result<Next, ApiError> {
        let mut retries = Retries::new(self.agents.limits.retries);
        let mut trials = Trials::default();
        fit::keep_known_limits(plan, self.recorder.journal());
        loop {
            let stream = self.attempt(models, trials.request(plan, self.recorder.state())).await?;
            let mut failure = match self.settle(plan, &stream, &mut trials) {
                Ok(next) => return Ok(next),
                Err(failure) => failure,
            };
            tracing::info!(
                session = self.recorder.session_id(),
                code = failure.code,
                status = failure.status,
                request_id = failure.request_id,
                "attempt failed"
            );
            let Some(delay) =
                retries.schedule(self.recorder.journal(), &plan.request.provider, &failure)
            else {
                if trials.try_another(plan, self.recorder.state(), &failure) {
                    continue;
                }
                fit::withhold_what_was_blocked(plan, self.recorder.journal(), &failure);
                if failure.code == failure::CONTEXT_WINDOW_EXCEEDED {
                    failure.message =
                        format!("{OVERFLOW_ADVICE} The provider said: {}", failure.message);
                }
                return Ok(Next::End(TurnEnd::Error(failure)));
            };
            self.commit().await?;
            let cancel = self.cancel.clone();
            if self.serving(cancel.run_until_cancelled(tokio::time::sleep(delay))).await?.is_none()
            {
                return Ok(Next::End(self.stopped()));
            }
            retries.start(self.recorder.journal());
        }
    }

    async fn attempt(
        &mut self,
        models: &Arc<Models>,
        request: Request,
    ) -> Result<Vec<Record>, ApiError> {
        let models = models.clone();
        let opening = async move { models.chain.open(request).await };
        let started =
            self.recorder.record(opening, self.agents.timeouts.attempt, self.cancel.clone()).await;
        let mut attempt = self.answer_commands(started)?;
        match self.serving(attempt.finished()).await {
            Ok(stream) => stream,
            // The attempt must have stopped before viewers are told that it is abandoned.
            Err(error) => {
                self.cancel.cancel();
                attempt.finished().await.ok();
                Err(error)
            }
        }
    }

    fn settle(
        &mut self,
        plan: &Plan,
        stream: &[Record],
        trials: &mut Trials,
    ) -> Result<Next, Failure> {
        // Assembling from the records gives the same message as doing so live, at no cost a token.
        let assembler = assemble(stream);
        let Request { provider, model, .. } = &plan.request;
        let answer =
            |blocks, replay_state| Message::assistant(blocks, provider, model, replay_state);
        let (message, next) = match assembler.finish() {
            None => {
                let end = self.stopped();
                // Only what the user chose to stop becomes history. A shutdown cuts an answer.
                let visible = assembler.visible_blocks();
                let is_kept = end == TurnEnd::Cancelled && !visible.is_empty();
                (is_kept.then(|| answer(visible, None)), Ok(Next::End(end)))
            }
            Some(FinishReason::Error { failure } | FinishReason::Aborted { failure }) => {
                (None, Err(Failure::clone(failure)))
            }
            Some(reason) => {
                let message = answer(assembler.blocks(), assembler.replay_state());
                let next = match message.tool_calls().cloned().collect::<Vec<_>>() {
                    _ if *reason == FinishReason::MaxTokens => Next::End(TurnEnd::MaxTokens),
                    calls if calls.is_empty() => Next::End(TurnEnd::Completed),
                    calls => Next::RunTools(calls),
                };
                (Some(message), Ok(next))
            }
        };
        let was_stopped = assembler.finish().is_none();
        let interrupted = was_stopped && message.is_some();
        let usage = assembler.usage().filter(|_| message.is_some());
        if let Some(message) = &message {
            let journal = self.recorder.journal();
            trials.log(journal);
            fit::tell_of_truncation(plan, journal, usage);
            if let Some(word) = message.source.replay_state.as_ref().and_then(unknown_word) {
                let told = format!(
                    "The provider ended this answer with {word:?}, so it may not be whole."
                );
                fit::write_notice(journal, "UNKNOWN_FINISH", told, None);
            }
        }
        self.recorder.settle(&Settled { message: message.as_ref(), interrupted, usage, stream });
        let outcome = AttemptOutcome::of(message.is_some(), was_stopped).name();
        self.agents.hub.metrics.attempts.get_or_create(&[("outcome", outcome)]).inc();
        next
    }
}
