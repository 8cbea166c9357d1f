//! Regenerating, editing and trying again. Each opens a turn whose first message takes the place of
//! all that is to be done anew.

use std::sync::Arc;

use dsh_storage::json;
use dsh_storage::model::{Message, Role, Source};
use dsh_storage::view::State;
use serde::{Deserialize, Serialize};

use super::admission::rpc_id_is_taken;
use super::room::task_in;
use super::runner::Runner;
use super::{Receipt, Settings};
use crate::content::Content;
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

#[derive(Serialize, Deserialize)]
pub struct Retry {
    pub target: Target,
    pub rpc_id: Option<String>,
}

/// What is to be done again.
#[derive(Serialize, Deserialize)]
pub enum Target {
    LastStep,
    /// All from the prompt at this seq, with new content if there is any.
    Prompt(u64, Option<Content>),
    /// All from the answer at this seq.
    Answer(u64),
    /// The step whose attempt at this seq gave no answer.
    FailedAttempt(u64),
    /// The step that would come next, and no more: its calls are not run.
    OneStep(Box<OneStep>),
}

#[derive(Serialize, Deserialize)]
pub struct OneStep {
    /// They may name tools that nobody here can run.
    pub for_step: Settings,
    /// What the session goes on with. They have been checked.
    pub afterwards: Settings,
}

fn replaced(seq: u64) -> ApiError {
    ErrorCode::SessionNeedsFork.because(format!(
        "a summary or a retry has replaced event {seq}; fork at it, and retry in the fork"
    ))
}

/// The last answer, if nothing has followed it. Otherwise the step never got one, and nothing goes.
fn last_step(state: &State) -> Result<usize, ApiError> {
    let surface = state.surface();
    let is_input = |message: &Message| message.role != Role::System && !message.is_retry_mark();
    match surface.iter().rposition(|(_, message)| is_input(message)) {
        None => Err(ErrorCode::BadRequest.because("the session has no step to try again")),
        Some(last) if surface[last].1.role == Role::Assistant => Ok(last),
        Some(last) if surface[last].1.is_summary() && task_in(&surface[last].1).is_none() => {
            Err(ErrorCode::SessionNeedsFork
                .because("a summary has replaced the last step; fork before it"))
        }
        Some(_) => Ok(surface.len()),
    }
}

/// The first position of the surface to take back.
fn start_of(state: &State, target: &Target) -> Result<usize, ApiError> {
    let surface = state.surface();
    match *target {
        Target::LastStep => last_step(state),
        Target::OneStep(_) => Ok(surface.len()),
        Target::Answer(seq) => state.position_of(seq).ok_or_else(|| replaced(seq)),
        Target::Prompt(seq, _) => {
            let position = state.position_of(seq).filter(|at| surface[*at].1.is_prompt());
            position.ok_or_else(|| replaced(seq))
        }
        Target::FailedAttempt(seq) if state.was_taken_back(seq) => Err(replaced(seq)),
        Target::FailedAttempt(seq) => {
            let is_earlier =
                |(at, message): &(u64, Arc<Message>)| *at < seq && message.role != Role::System;
            surface.iter().rposition(is_earlier).map(|last| last + 1).ok_or_else(|| replaced(seq))
        }
    }
}

impl Runner<'_> {
    pub fn retry(
        &mut self,
        caller: &Caller,
        Retry { target, rpc_id }: Retry,
    ) -> Result<Receipt, ApiError> {
        if let Some(earlier) = self.recorder.state().earlier_use(rpc_id.as_ref()) {
            return if earlier.is_retry() { Ok(earlier.into()) } else { Err(rpc_id_is_taken()) };
        }
        self.check_idle()?;
        self.check_can_call_model()?;
        start_of(self.recorder.state(), &target)?;
        // This may close a turn that an imported log left open, which adds to the surface.
        self.admit(caller)?;
        let position = start_of(self.recorder.state(), &target)?;
        let journal = self.recorder.journal();
        if let Target::OneStep(step) = &target {
            (self.settings, self.one_step) = (step.afterwards.clone(), Some(step.for_step.clone()));
            journal.unsaved().settings = Some(json::to_string(&self.settings));
        }
        let mut message = match target {
            Target::Prompt(_, Some(Content { blocks, attachments })) => {
                journal.unsaved().attachments.extend(attachments);
                Message::user(blocks)
            }
            Target::Prompt(_, None) => {
                Message::user(journal.state().surface()[position].1.content.clone())
            }
            _ => Message::new(Role::Developer, Vec::new(), Source::of_kind("retry")),
        };
        message.source.rpc_id = rpc_id;
        let prompt_id = Some(message.id.clone());
        journal.start_turn();
        journal.start_step();
        let first_seq = journal.rewind(position, message);
        self.is_cancelled = false;
        Ok(Receipt { prompt_id, first_seq })
    }
}
