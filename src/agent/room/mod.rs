//! Making room in the model's window, by putting a summary in place of the older messages.

mod cut;
mod note;
mod pieces;
mod summariser;

use std::ops::Range;
use std::sync::Arc;

use dsh_storage::log::Summary;
use dsh_storage::model::{Block, Failure};
use dsh_storage::view::{State, estimate};
pub(super) use note::task_in;

use super::plan::Plan;
use super::runner::Runner;
use super::{Models, Overflow, Receipt, fit, shutting_down};
use crate::wire::failure;
use crate::{ApiError, ErrorCode};

/// How often one step makes room. Each time it keeps half as much, and the last time only the newest.
const MOST_ROUNDS: u32 = 4;
/// Taken for a window of which nothing is known, when a summary is asked for.
const USUAL_WINDOW: u64 = 100_000;

/// What one step has done to fit the window, and has learnt of it.
#[derive(Default)]
pub(super) struct Squeeze {
    rounds: u32,
    calls: usize,
    /// The provider has refused the step's own request.
    is_forced: bool,
    /// A request of this many tokens, as we estimate them, was too large.
    refused: Option<u64>,
}

impl Squeeze {
    pub fn has_begun(&self) -> bool {
        self.rounds > 0 || self.calls > 0
    }

    fn note_refusal(&mut self, tokens: u64) {
        self.refused = Some(self.refused.map_or(tokens, |earlier| earlier.min(tokens)));
    }

    /// The most that a request can hold, as far as is known.
    fn window(&self, plan: &Plan) -> u64 {
        plan.context.window_tokens.into_iter().chain(self.refused).min().unwrap_or(USUAL_WINDOW)
    }
}

/// Why there is no summary.
enum Miss {
    Stopped,
    Failed(Failure),
}

/// Whether it is this history that cannot be summarised. It is then dropped, since it must not fail
/// every later prompt. A vaguer failure counts only once the history itself has been refused.
fn is_the_historys(failure: &Failure, squeeze: &Squeeze) -> bool {
    match &failure.code[..] {
        failure::CONTENT_REFUSED | failure::CONTEXT_WINDOW_EXCEEDED => true,
        failure::EMPTY_RESPONSE | failure::INVALID_REQUEST => squeeze.is_forced,
        _ => false,
    }
}

/// Not if what would be kept is far past the window by itself, or if the history is tiny beside it.
fn may_help(state: &State, plan: &Plan, older: &Range<usize>) -> bool {
    const NEGLIGIBLE_SHARE: u64 = 100;
    // Both the estimate and the configured window may be off.
    const LEEWAY: u64 = 2;
    let kept = estimate::of_surface(&state.surface()[older.end..]);
    plan.context.window_tokens.is_none_or(|window| kept / LEEWAY < window)
        && estimate::of_surface(&state.surface()[older.clone()]) >= kept / NEGLIGIBLE_SHARE
}

impl Runner<'_> {
    /// If the window is known and nearly full. A failure here leaves the request to be tried as it is.
    pub async fn make_room_ahead(
        &mut self,
        models: &Arc<Models>,
        plan: &Plan,
        squeeze: &mut Squeeze,
    ) -> Result<(), ApiError> {
        let Some(window) = plan.context.window_tokens else { return Ok(()) };
        let for_answer = plan.request.max_tokens.unwrap_or(0).clamp(window / 5, window / 2);
        let (state, usable) = (self.recorder.state(), window - for_answer);
        if squeeze.has_begun()
            || plan.context.overflow == Overflow::Fail
            || state.estimated_prompt() <= usable
        {
            return Ok(());
        }
        let frees_enough = |older: &Range<usize>| {
            estimate::of_surface(&state.surface()[older.clone()]) >= window / 8
                && may_help(state, plan, older)
        };
        if let Some(older) = cut::older_part(state, usable).filter(frees_enough) {
            self.replace(models, plan, squeeze, older).await?.ok();
        }
        Ok(())
    }

    /// After the provider has said that the window is full. Gives a failure unless the step can go on.
    pub async fn make_room(
        &mut self,
        models: &Arc<Models>,
        plan: &Plan,
        squeeze: &mut Squeeze,
        refusal: Failure,
    ) -> Result<Result<(), Failure>, ApiError> {
        squeeze.is_forced = true;
        squeeze.note_refusal(self.recorder.state().estimated_prompt());
        while plan.context.overflow != Overflow::Fail && squeeze.rounds < MOST_ROUNDS {
            let is_last = squeeze.rounds + 1 == MOST_ROUNDS;
            let usable = if is_last { 0 } else { squeeze.window(plan) >> squeeze.rounds };
            let state = self.recorder.state();
            let Some(older) = cut::older_part(state, usable).filter(|it| may_help(state, plan, it))
            else {
                squeeze.rounds += 1;
                continue;
            };
            return Ok(match self.replace(models, plan, squeeze, older).await? {
                Err(Miss::Failed(failure)) => Err(failure),
                Ok(()) | Err(Miss::Stopped) => {
                    squeeze.rounds += 1;
                    Ok(())
                }
            });
        }
        Ok(Err(refusal))
    }

    /// For `session.summarise`. It keeps the last turn, unless there is no other.
    pub async fn summarise_on_request(&mut self) -> Result<(), ApiError> {
        self.cancel = self.agents.stopping.child_token();
        let outcome = match self.agents.models.clone() {
            Some(models) if self.deletion.is_none() => self.summarise_idle(&models).await,
            _ => Ok(Err(Miss::Stopped)),
        };
        let refusal = match &outcome {
            Ok(Ok(())) => None,
            Ok(Err(Miss::Failed(it))) => {
                Some(ErrorCode::ModelFailed.because(format!("{}: {}", it.code, it.message)))
            }
            Ok(Err(Miss::Stopped)) if self.agents.is_draining() => Some(shutting_down()),
            Ok(Err(Miss::Stopped)) => {
                Some(ErrorCode::Conflict.because("the summary was cancelled"))
            }
            Err(error) => Some(error.clone()),
        };
        match (self.awaits_summary.take(), refusal) {
            (Some(reply), None) => self.answer_at_commit(reply, Receipt::default()),
            (Some(reply), Some(refusal)) => drop(reply.send(Err(refusal))),
            (None, _) => {}
        }
        outcome.map(drop)
    }

    async fn summarise_idle(&mut self, models: &Arc<Models>) -> Result<Result<(), Miss>, ApiError> {
        if cut::before_last_turn(self.recorder.state()).is_none() {
            return Ok(Ok(()));
        }
        self.recorder.start_driving();
        let Some(older) = cut::before_last_turn(self.recorder.state()) else { return Ok(Ok(())) };
        let (id, providers) = (self.recorder.session_id(), &self.agents.providers);
        providers.start_turn(id, None);
        let plan = Plan::new(id, &self.settings, None, providers, Vec::new());
        self.recorder.journal().start_summary();
        let made = self.summarise(models, &plan, &mut Squeeze::default(), older.clone()).await?;
        Ok(self.end_summary(older, made))
    }

    async fn replace(
        &mut self,
        models: &Arc<Models>,
        plan: &Plan,
        squeeze: &mut Squeeze,
        older: Range<usize>,
    ) -> Result<Result<(), Miss>, ApiError> {
        let (provider, model) = (plan.request.provider.clone(), plan.request.model.clone());
        let summary = vec![Block::text(note::of_dropped(self.recorder.state(), &older))];
        let dropped = Summary { summary, provider, model, ..Summary::default() };
        self.recorder.journal().start_summary();
        if plan.context.overflow == Overflow::DropOldest {
            return Ok(self.end_summary(older, Ok(dropped)));
        }
        let made = match self.summarise(models, plan, squeeze, older.clone()).await? {
            Err(Miss::Failed(failure)) if is_the_historys(&failure, squeeze) => {
                let told = format!(
                    "The older messages are left out, since no summary could be made: {}",
                    failure.message
                );
                fit::write_notice(self.recorder.journal(), "LEFT_OUT", told, None);
                Ok(dropped)
            }
            made => made,
        };
        Ok(self.end_summary(older, made))
    }

    fn end_summary(
        &mut self,
        older: Range<usize>,
        made: Result<Summary, Miss>,
    ) -> Result<(), Miss> {
        let journal = self.recorder.journal();
        match &made {
            Ok(summary) => {
                let shown = note::as_shown(journal.state(), &older, &summary.summary);
                journal.finish_summary(older, summary.clone(), shown);
            }
            Err(Miss::Failed(failure)) => journal.abandon_summary(&failure.message),
            Err(Miss::Stopped) => journal.abandon_summary("it was stopped"),
        }
        made.map(drop)
    }
}
