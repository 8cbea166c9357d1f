//! Turns, and the steps that they are made of.

use std::sync::Arc;

use dsh_storage::model::{Failure, FinishReason, Message, Record, ToolCall, assemble};
use dsh_storage::view::{Inbox, Settled, TurnEnd};
use tokio_util::task::AbortOnDropHandle;

use super::attempt;
use super::request::Plan;
use super::retry::Retries;
use super::runner::Runner;
use crate::ApiError;
use crate::provider::{LoggedIds, Request, failure};
use crate::runtime::Checkpoint;

const OVERFLOW_ADVICE: &str = "The conversation no longer fits the model's context window. Start a new \
    session, fork this one at an earlier turn, or choose a model with a larger window.";

/// What comes after a call to the model.
enum Next {
    RunTools(Vec<ToolCall>),
    End(TurnEnd),
}

impl Runner<'_> {
    /// Runs one turn to its end, which is left in the journal for the next save.
    pub async fn turn(&mut self) -> Result<(), ApiError> {
        self.cancel = self.service.stopping.child_token();
        let (service, cancel) = (self.service.clone(), self.cancel.clone());
        // Connecting to tool servers may take seconds, which an acknowledgement must not wait for.
        let mut connecting =
            Box::pin(async move { cancel.run_until_cancelled(service.mcp.tools()).await });
        let host_tools = match futures_util::FutureExt::now_or_never(&mut connecting) {
            Some(tools) => tools,
            None => {
                self.save().await?;
                self.serving(connecting).await?
            }
        };
        if self.service.stopping.is_cancelled() || self.journal.state().waiting_prompts() == 0 {
            return Ok(());
        }
        let prompt = self.journal.state().inbox(Inbox::NextTurn).first();
        let rpc_id = prompt.and_then(|prompt| prompt.source.rpc_id.as_deref());
        self.service.runtime.start_turn(&self.id, rpc_id);
        let plan =
            Plan::new(&self.service, &self.id, &self.settings, host_tools.unwrap_or_default());
        self.journal.start_turn();
        let end = self.steps(&plan).await?;
        let (reason, code) = match &end {
            TurnEnd::Completed => ("completed", None),
            TurnEnd::MaxTokens => ("max-tokens", None),
            TurnEnd::Error(failure) => ("error", Some(&failure.code)),
            TurnEnd::Cancelled => ("aborted", None),
            TurnEnd::Interrupted | TurnEnd::Forked => ("interrupted", None),
        };
        let at = self.journal.state().at;
        tracing::info!(
            session = self.id,
            turn = at.turn,
            steps = at.step,
            reason,
            code,
            "turn ended"
        );
        self.service.metrics.turns.get_or_create(&[("reason", reason)]).inc();
        self.journal.end_turn(&end);
        Ok(())
    }

    async fn steps(&mut self, plan: &Plan) -> Result<TurnEnd, ApiError> {
        let limit = self.service.config.limits.steps_per_turn;
        for step in 1..=limit {
            self.begin_step(plan, step == 1);
            match self.call_model(plan).await? {
                Next::RunTools(calls) => self.run_tools(plan, calls).await?,
                Next::End(TurnEnd::Completed)
                    if !self.journal.state().inbox(Inbox::NextStep).is_empty() => {}
                Next::End(end) => return Ok(end),
            }
            if self.cancel.is_cancelled() {
                return Ok(self.stopped());
            }
            self.journal.end_step();
        }
        let message = format!(
            "the turn reached its limit of {limit} steps; send another prompt to go on, or raise limits.steps_per_turn"
        );
        Ok(TurnEnd::Error(Failure::new(failure::STEP_LIMIT, message)))
    }

    fn stopped(&self) -> TurnEnd {
        if self.service.stopping.is_cancelled() { TurnEnd::Interrupted } else { TurnEnd::Cancelled }
    }

    fn begin_step(&mut self, plan: &Plan, is_first: bool) {
        let journal = &mut self.journal;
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
        let title = prompts
            .iter()
            .zip(seqs)
            .find_map(|(prompt, seq)| Some((prompt.title().filter(|_| prompt.is_prompt())?, seq)));
        if let (None, Some((title, seq))) = (&journal.state().title, title) {
            journal.title(&title, Some(seq));
            self.retitled = true;
        }
    }

    /// Makes attempts until one gives an answer, or it is no use trying again.
    async fn call_model(&mut self, plan: &Plan) -> Result<Next, ApiError> {
        let mut retries = Retries::new(self.service.config.limits.retries);
        loop {
            let stream = self.attempt(plan).await?;
            let mut failure = match self.settle(plan, &stream) {
                Ok(next) => return Ok(next),
                Err(failure) => failure,
            };
            tracing::info!(
                session = self.id,
                code = failure.code,
                status = failure.status,
                request_id = failure.request_id,
                "attempt failed"
            );
            let Some(delay) = retries.schedule(&mut self.journal, &plan.request.provider, &failure)
            else {
                if failure.code == failure::CONTEXT_WINDOW_EXCEEDED {
                    failure.message =
                        format!("{OVERFLOW_ADVICE} The provider said: {}", failure.message);
                }
                return Ok(Next::End(TurnEnd::Error(failure)));
            };
            self.save().await?;
            let cancel = self.cancel.clone();
            if self.serving(cancel.run_until_cancelled(tokio::time::sleep(delay))).await?.is_none()
            {
                return Ok(Next::End(self.stopped()));
            }
            retries.start(&mut self.journal);
        }
    }

    /// The stream is read by a task of its own, so no command or commit can delay a token.
    async fn attempt(&mut self, plan: &Plan) -> Result<Vec<Record>, ApiError> {
        let (checkpoint, state) = (self.save(), self.journal.state());
        let request = Request {
            session_id: self.id.clone(),
            messages: state.surface().iter().map(|(_, message)| Arc::clone(message)).collect(),
            checkpoint: Checkpoint(Some(checkpoint.clone())),
            ..plan.request.clone()
        };
        let streaming = attempt::run(
            self.service.clone(),
            self.feed.clone(),
            request,
            state.at,
            LoggedIds::new(state.call_ids().clone()),
            self.cancel.clone(),
        );
        let mut task = AbortOnDropHandle::new(self.service.token_runtime().spawn(streaming));
        let outcome = match checkpoint.await {
            Ok(()) => self.serving(&mut task).await,
            Err(error) => Err(error),
        };
        match outcome {
            Ok(streamed) => streamed?.map(|()| self.feed.stream_from(0).0),
            // It must have stopped before viewers are told that it is abandoned.
            Err(error) => {
                self.cancel.cancel();
                task.await.ok();
                Err(error)
            }
        }
    }

    fn settle(&mut self, plan: &Plan, stream: &[Record]) -> Result<Next, Failure> {
        // Assembling from the records gives the same message as doing so live, at no cost a token.
        let assembler = assemble(stream);
        let Request { provider, model, .. } = &plan.request;
        let answer =
            |blocks, replay_state| Message::assistant(blocks, provider, model, replay_state);
        let (message, next) = match assembler.finish() {
            None => {
                let end = self.stopped();
                // Only what the user chose to stop becomes history. A shutdown cuts an answer.
                let visible = Some(assembler.visible_blocks())
                    .filter(|blocks| end == TurnEnd::Cancelled && !blocks.is_empty());
                (visible.map(|blocks| answer(blocks, None)), Ok(Next::End(end)))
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
        let interrupted = message.is_some() && assembler.finish().is_none();
        let usage = assembler.usage().filter(|_| message.is_some());
        let seq =
            self.journal.settle(&Settled { message: message.as_ref(), interrupted, usage, stream });
        self.settled =
            Some((if message.is_some() { "assistant/message" } else { "assistant/attempt" }, seq));
        let outcome = if next.is_err() {
            "failed"
        } else if assembler.finish().is_none() {
            "stopped"
        } else {
            "answered"
        };
        self.service.metrics.attempts.get_or_create(&[("outcome", outcome)]).inc();
        next
    }
}
