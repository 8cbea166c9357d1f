//! Getting one step its answer: attempts, and what is changed between them.

use std::sync::Arc;

use dsh_storage::json;
use dsh_storage::log::AttemptOutcome;
use dsh_storage::model::{Failure, FinishReason, Message, Record, assemble};
use dsh_storage::view::{Settled, TurnEnd};
use serde::de::IgnoredAny;
use tokio::sync::oneshot;

use super::fit::{self, Trials};
use super::plan::Plan;
use super::room::Squeeze;
use super::routes::Routes;
use super::runner::Runner;
use super::witness::LastRequest;
use super::{Models, retry};
use crate::ApiError;
use crate::exchange::PieceIds;
use crate::wire::{Request, failure, unknown_word};

const OVERFLOW_ADVICE: &str = "The conversation no longer fits the model's context window. Start a new \
    session, fork this one at an earlier turn, or choose a model with a larger window.";

/// What comes after a call to the model.
pub(super) enum Next {
    RunTools,
    End(TurnEnd),
}

impl Runner<'_> {
    /// Makes attempts until one gives an answer, or it is no use trying again. Every route gets its
    /// chance before there is any waiting.
    pub async fn call_model(
        &mut self,
        models: &Arc<Models>,
        routes: &mut Routes,
    ) -> Result<Next, ApiError> {
        if let Err(refusal) = self.agents.check_daily_tokens(self.recorder.user()) {
            return Ok(Next::End(TurnEnd::Error(Failure::new(
                failure::USAGE_LIMIT,
                refusal.message,
            ))));
        }
        let (mut squeeze, most_retries) = (Squeeze::default(), self.agents.limits.retries);
        routes.start_step();
        loop {
            let has_alternative = routes.has_untried();
            let mut failure = match self
                .call_route(models, routes.current(), has_alternative, &mut squeeze)
                .await?
            {
                Ok(next) => return Ok(next),
                Err(failure) => failure,
            };
            let journal = self.recorder.journal();
            if fit::withhold_what_was_blocked(routes.current(), journal, &failure) {
                return Ok(Next::End(TurnEnd::Error(failure)));
            }
            if routes.fall_back(&failure, journal) {
                continue;
            }
            let retried =
                retry::has_left(journal.state(), most_retries).then(|| routes.start_round(journal));
            let Some(cause) = retried.flatten() else {
                if failure.code == failure::CONTEXT_WINDOW_EXCEEDED {
                    failure.message =
                        format!("{OVERFLOW_ADVICE} The provider said: {}", failure.message);
                }
                return Ok(Next::End(TurnEnd::Error(failure)));
            };
            let provider = &routes.current().request.provider;
            let delay = retry::schedule(journal, provider, &cause, most_retries);
            self.commit().await?;
            let cancel = self.cancel.clone();
            if self.serving(cancel.run_until_cancelled(tokio::time::sleep(delay))).await?.is_none()
            {
                return Ok(Next::End(self.stopped()));
            }
            retry::start(self.recorder.journal(), provider);
        }
    }

    /// Calls one model, for as long as something in the request can be changed to suit it.
    async fn call_route(
        &mut self,
        models: &Arc<Models>,
        plan: &Plan,
        has_alternative: bool,
        squeeze: &mut Squeeze,
    ) -> Result<Result<Next, Failure>, ApiError> {
        let mut trials = Trials::default();
        fit::keep_known_limits(plan, self.recorder.journal());
        self.make_room_ahead(models, plan, squeeze).await?;
        loop {
            if self.agents.is_draining() {
                return Ok(Ok(Next::End(self.wait_for_stop().await?)));
            }
            if self.cancel.is_cancelled() && squeeze.has_begun() {
                return Ok(Ok(Next::End(self.stopped())));
            }
            let (stream, pieces) =
                self.attempt(models, trials.request(plan, self.recorder.state())).await?;
            let failure = match self.settle(plan, &stream, pieces, &mut trials) {
                Ok(next) => return Ok(Ok(next)),
                Err(failure) => failure,
            };
            tracing::info!(
                session = self.recorder.session_id(),
                code = failure.code,
                status = failure.status,
                request_id = failure.request_id,
                "attempt failed"
            );
            if failure.code == failure::CONTEXT_WINDOW_EXCEEDED {
                match self.make_room(models, plan, squeeze, failure).await? {
                    Ok(()) => continue,
                    Err(failure) => return Ok(Err(failure)),
                }
            }
            let state = self.recorder.state();
            let can_wait = has_alternative || retry::has_left(state, self.agents.limits.retries);
            if (can_wait && retry::may_pass(&failure)) || !trials.try_another(plan, state, &failure)
            {
                return Ok(Err(failure));
            }
        }
    }

    /// Also gives the pieces of its request, if that is to be kept with it.
    async fn attempt(
        &mut self,
        models: &Arc<Models>,
        request: Request,
    ) -> Result<(Vec<Record>, Option<PieceIds>), ApiError> {
        let (models, _busy) = (models.clone(), self.agents.busy.token());
        let (witness, sent) = oneshot::channel();
        let opening = async move { models.chain.open(request, Some(witness)).await };
        self.progress.is_attempting = true;
        let (status, allowed) = (self.status(), self.agents.timeouts.attempt);
        let started = self.recorder.record(status, opening, allowed, self.cancel.clone()).await;
        let mut attempt = self.answer_commands(started)?;
        let describing = self.describe_request(sent);
        let outcome = self.serving(attempt.finished()).await;
        self.progress.is_attempting = false;
        match outcome {
            Ok(stream) => Ok((stream?, describing.finish().await)),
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
        pieces: Option<PieceIds>,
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
                let next = match message.tool_calls().next() {
                    _ if *reason == FinishReason::MaxTokens => Next::End(TurnEnd::MaxTokens),
                    None => Next::End(TurnEnd::Completed),
                    Some(_) => Next::RunTools,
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
            let is_final = matches!(next, Ok(Next::End(TurnEnd::Completed)));
            if is_final
                && plan.request.response_format.is_some()
                && json::parse::<IgnoredAny>(&message.text()).is_err()
            {
                let told = "This answer is not JSON. The provider may ignore responseFormat on this protocol.";
                fit::write_notice(journal, "NOT_JSON", told.to_owned(), None);
            }
        }
        let seq = self.recorder.settle(&Settled {
            message: message.as_ref(),
            interrupted,
            usage,
            stream,
        });
        if let Some(pieces) = pieces {
            self.last_request = Some(LastRequest { seq, pieces: pieces.into() });
        }
        let outcome = AttemptOutcome::of(message.is_some(), was_stopped).name();
        self.agents.hub.metrics.attempts.get_or_create(&[("outcome", outcome)]).inc();
        next
    }
}
