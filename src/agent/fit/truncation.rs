//! Notices that a server has dropped the oldest messages. Ollama does so without a word, and the only
//! sign is that it counts fewer tokens than were sent.

use dsh_storage::model::{Block, Message, Usage};
use dsh_storage::view::{Journal, State};

use super::write_notice;
use crate::agent::plan::Plan;

/// Prose has about 4 bytes in a token, and no ordinary text has more than this.
const MOST_BYTES_A_TOKEN: u64 = 7;
/// Below this, counts say more about the chat template than about the history.
const LEAST_TELLING_BYTES: u64 = 2048;

/// To be called before the answer that `usage` belongs to is logged.
pub fn tell_of_truncation(plan: &Plan, journal: &mut Journal, usage: Option<&Usage>) {
    let counted = usage.and_then(Usage::prompt_tokens).filter(|tokens| *tokens > 0);
    if let (Some(advice), Some(counted)) = (&plan.facts.truncation_advice, counted)
        && counted < least_tokens(plan, journal.state())
    {
        let message = format!(
            "The model saw only {counted} tokens of this conversation: its server drops the oldest \
             messages that do not fit its window. {advice}"
        );
        write_notice(journal, "CONTEXT_TRUNCATED", message, None);
    }
}

/// Runs of white space make long tokens, so they count as one byte.
fn said_bytes(message: &Message) -> u64 {
    message.text().split_whitespace().map(|word| word.len() as u64 + 1).sum()
}

fn reasoning_bytes(message: &Message) -> u64 {
    let bytes = |block: &Block| if let Block::Reasoning { text } = block { text.len() } else { 0 };
    message.content.iter().map(bytes).sum::<usize>() as u64
}

/// The fewest tokens that the whole history can have.
fn least_tokens(plan: &Plan, state: &State) -> u64 {
    let surface = state.surface();
    let bytes_from =
        |start: usize| surface[start..].iter().map(|(_, it)| said_bytes(it)).sum::<u64>();
    if bytes_from(0) < LEAST_TELLING_BYTES {
        return 0;
    }
    // A history that has only grown since the same model counted it is no smaller now.
    let since_last_count = state.counted_prompt.and_then(|(seq, tokens)| {
        let at =
            surface.iter().position(|(it, _)| *it == seq).filter(|_| seq > state.rewritten_at)?;
        (surface[at].1.source.model.as_ref() == Some(&plan.request.model)).then_some(())?;
        // Except that templates drop a turn's reasoning once the next turn begins.
        let same_turn = surface[..at].iter().rev().take_while(|(_, it)| !it.is_prompt());
        let dropped: u64 = same_turn.map(|(_, it)| reasoning_bytes(it)).sum();
        Some(tokens.saturating_sub(dropped).saturating_add(bytes_from(at) / MOST_BYTES_A_TOKEN))
    });
    (bytes_from(0) / MOST_BYTES_A_TOKEN).max(since_last_count.unwrap_or_default())
}
