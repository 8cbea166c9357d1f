//! Which messages of the surface a summary is to replace. A call and its result stay on one side.

use std::ops::Range;

use dsh_storage::model::Role;
use dsh_storage::view::{State, estimate};

/// The positions after the system prompt and before `end`, if there is more there than a summary.
fn up_to(state: &State, end: usize) -> Option<Range<usize>> {
    let surface = state.surface();
    let start = usize::from(surface.first()?.1.role == Role::System);
    let mut older = surface.get(start..end)?.iter();
    older.any(|(_, it)| !it.is_summary() && !it.is_retry_mark()).then_some(start..end)
}

/// The positions at which the kept messages may begin, last first, each with the size of those.
fn beginnings(state: &State) -> Vec<(usize, u64)> {
    let (mut found, mut tokens, mut awaits_call) = (Vec::new(), 0_u64, false);
    for (position, (_, message)) in state.surface().iter().enumerate().rev() {
        tokens = tokens.saturating_add(estimate::of_message(message));
        match message.role {
            Role::Tool => awaits_call = true,
            Role::Assistant => awaits_call = false,
            _ => {}
        }
        if !awaits_call && message.role != Role::System && !message.is_retry_mark() {
            found.push((position, tokens));
        }
    }
    found
}

/// Leaves about a third of `usable` tokens, from a prompt on if it can. The newest prompt is always
/// left, since the model is to answer it; the newest results only if they fit.
pub fn older_part(state: &State, usable: u64) -> Option<Range<usize>> {
    let (surface, beginnings) = (state.surface(), beginnings(state));
    let &(newest, newest_tokens) = beginnings.first()?;
    if surface[newest].1.role == Role::Assistant && newest_tokens > usable / 4 * 3 {
        return up_to(state, surface.len());
    }
    let fitting =
        || beginnings.iter().take_while(|(_, tokens)| *tokens <= usable / 3).map(|it| it.0);
    let at_prompt = fitting().filter(|at| surface[*at].1.is_prompt()).last();
    at_prompt.into_iter().chain(fitting().last()).chain([newest]).find_map(|end| up_to(state, end))
}

pub fn before_last_turn(state: &State) -> Option<Range<usize>> {
    let surface = state.surface();
    let last_prompt = beginnings(state).into_iter().find(|(at, _)| surface[*at].1.is_prompt());
    let is_answered = surface.last()?.1.role == Role::Assistant;
    let whole = || up_to(state, surface.len()).filter(|_| is_answered);
    last_prompt.and_then(|(at, _)| up_to(state, at)).or_else(whole)
}
