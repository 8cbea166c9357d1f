//! Notices that a server has dropped the oldest messages. Ollama does so without a word, and the only
//! sign is that it counts fewer tokens than were sent.

use dsh_storage::log::Adjustment;
use dsh_storage::model::{Block, Message, Usage};
use dsh_storage::view::{Journal, State};

use super::write_notice;
use crate::agent::plan::Plan;

/// Below this, counts say more about the chat template than about the history.
const LEAST_TELLING_TOKENS: u64 = 256;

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

/// Tokenizers first split text into words, numbers and runs of marks, and never join two of those,
/// except that one mark may join the word after it. So no text has fewer tokens than this.
fn least_in_text(text: &str) -> u64 {
    /// Scripts from here on have no spaces, and at most about three characters in a token.
    const UNSPACED: char = '\u{2e80}';
    let runs = |text: &str, belongs: fn(char) -> bool, shortest: usize| {
        text.split(|c| !belongs(c)).filter(|run| run.len() >= shortest).count()
    };
    let in_word = |word: &str| {
        let pieces =
            runs(word, |c| c.is_alphanumeric(), 1) + runs(word, |c| c.is_ascii_punctuation(), 2);
        let ends_in_lone_mark =
            word.trim_end_matches(|c: char| c.is_ascii_punctuation()).len() + 1 == word.len();
        (pieces + usize::from(ends_in_lone_mark)).max(word.matches(|c| c >= UNSPACED).count() / 3)
    };
    text.split_whitespace().map(in_word).sum::<usize>() as u64
}

fn least_in_message(message: &Message) -> u64 {
    least_in_text(&message.text())
}

fn reasoning_bytes(message: &Message) -> u64 {
    let bytes = |block: &Block| if let Block::Reasoning { text } = block { text.len() } else { 0 };
    message.content.iter().map(bytes).sum::<usize>() as u64
}

/// The fewest tokens that the whole history can have.
fn least_tokens(plan: &Plan, state: &State) -> u64 {
    let surface = state.surface();
    let least_from =
        |start: usize| surface[start..].iter().map(|(_, it)| least_in_message(it)).sum::<u64>();
    // Templates write the schemas in their own ways, but all keep the descriptions.
    let in_tools: u64 =
        plan.request.tools.iter().map(|tool| least_in_text(&tool.description)).sum();
    let is_all_sent = !state
        .adjustments
        .iter()
        .any(|(_, it)| matches!(it, Adjustment::Messages { .. } | Adjustment::Tools { .. }));
    let whole = if is_all_sent { least_from(0) + in_tools } else { 0 };
    // A history that has only grown since the same model counted it is no smaller now.
    let since_last_count = state.counted_prompt.and_then(|(seq, tokens)| {
        let at =
            surface.iter().position(|(it, _)| *it == seq).filter(|_| seq > state.rewritten_at)?;
        (surface[at].1.source.model.as_ref() == Some(&plan.request.model)).then_some(())?;
        // Except that templates drop a turn's reasoning once the next turn begins.
        let same_turn = surface[..at].iter().rev().take_while(|(_, it)| !it.is_prompt());
        let dropped: u64 = same_turn.map(|(_, it)| reasoning_bytes(it)).sum();
        Some(tokens.saturating_sub(dropped).saturating_add(least_from(at)))
    });
    Some(whole.max(since_last_count.unwrap_or_default()))
        .filter(|least| *least >= LEAST_TELLING_TOKENS)
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_how_text_is_split() {
        for (text, least) in
            [("Hello,   wide world.", 5), (r#"{"a":"b"}"#, 5), ("今天天气很好", 2), ("a.b", 2)]
        {
            assert_eq!(least_in_text(text), least, "{text}");
        }
    }
}
