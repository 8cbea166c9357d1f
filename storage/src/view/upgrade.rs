//! Continues a session of an older format, by telling its model-visible history again as v4.

use super::{Journal, Settled, State, TurnEnd};
use crate::model::{Block, Message, Role, Source};

/// Writes what the model sees in `old` into an empty journal. `endings` are its turns', by seq.
pub(crate) fn retell(old: &State, endings: &[(u64, TurnEnd)], journal: &mut Journal) {
    journal.freeze_time(Some(old.last_time));
    let system = old.system_prompt();
    let said =
        old.surface().iter().filter(|(_, it)| !matches!(it.role, Role::System | Role::Developer));
    let ending_after = |seq: u64| endings.get(endings.partition_point(|(end, _)| *end < seq));
    let mut ending: Option<&(u64, TurnEnd)> = None;
    for (seq, message) in said {
        if let Some((_, end)) = ending.filter(|(end, _)| end < seq && message.is_prompt()) {
            journal.end_turn(&in_v4_terms(end));
        }
        tell_next(&system, &in_v4_shape(message), journal);
        ending = ending_after(*seq);
    }
    match ending {
        Some((_, end)) => journal.end_turn(&in_v4_terms(end)),
        None if old.turn_open => journal.end_turn(&TurnEnd::Forked),
        None => journal.end_turn(&TurnEnd::Completed),
    }
    if let Some(title) = &old.title {
        journal.title(title, None);
    }
}

/// A reason that we do not know may not be valid in v4. Such a turn did not complete, whatever ended it.
fn in_v4_terms(end: &TurnEnd) -> TurnEnd {
    match end {
        TurnEnd::Other(_) => TurnEnd::Interrupted,
        known => known.clone(),
    }
}

/// Writes messages as finished turns, with no token streams and no charges.
pub fn tell(system: &str, messages: impl IntoIterator<Item = Message>, journal: &mut Journal) {
    messages.into_iter().for_each(|message| tell_next(system, &message, journal));
    journal.end_turn(&TurnEnd::Completed);
}

/// Writes one such message, ending and opening whatever turn and step that takes.
pub fn tell_next(system: &str, message: &Message, journal: &mut Journal) {
    if message.role != Role::Tool {
        if message.is_prompt() && journal.state().step_answered {
            journal.end_turn(&TurnEnd::Completed);
        }
        journal.await_answer(system);
    }
    let open_calls = &journal.state().open_calls;
    match (message.role, &message.tool_call_id) {
        (Role::Assistant, _) => {
            journal.settle(&Settled { message: Some(message), ..Settled::failed(&[]) });
        }
        (Role::Tool, Some(id)) if open_calls.iter().any(|open| open.call.id == *id) => {
            journal.tool_result(message, None);
        }
        // A result whose call was replaced by a summary has nothing to answer.
        (Role::Tool, _) => {}
        _ => drop(journal.user_message(message)),
    }
}

/// Fills in what v4 requires, and takes out what it has retired.
fn in_v4_shape(old: &Message) -> Message {
    let mut content = old.content.clone();
    content.retain(|block| !matches!(block, Block::ToolResult { .. } | Block::Other(_)));
    let named = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
    let mut message = match (old.role, &old.tool_call_id) {
        (Role::Assistant, _) => {
            let [provider, model] = [&old.source.provider, &old.source.model]
                .map(|name| named(name).unwrap_or_else(|| "unknown".to_owned()));
            Message::assistant(content, &provider, &model, old.source.replay_state.clone())
        }
        (Role::Tool, Some(id)) => Message::tool_result(id, content, old.is_error == Some(true)),
        _ if old.source.kind == "plugin" => {
            let plugin = old.source.other.get("plugin").and_then(|name| name.as_str());
            let kind = format!("plugin:{}", plugin.unwrap_or("unknown"));
            Message::new(old.role, content, Source::of_kind(&kind))
        }
        _ if old.source.kind.is_empty() => Message::new(old.role, content, Source::of_kind("user")),
        _ => Message::new(old.role, content, old.source.clone()),
    };
    if !old.id.is_empty() {
        message.id.clone_from(&old.id);
    }
    message
}
