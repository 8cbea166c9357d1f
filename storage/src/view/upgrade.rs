//! Continues a session of an older format, by telling its model-visible history again as v4.

use super::{Journal, Settled, State, TurnEnd};
use crate::model::{Block, Message, Role, Source};

/// Writes what the model sees in `old` into an empty journal.
pub(crate) fn retell(old: &State, journal: &mut Journal) {
    journal.freeze_time(Some(old.last_time));
    let said =
        old.surface().iter().filter(|(_, it)| !matches!(it.role, Role::System | Role::Developer));
    tell(&old.system_prompt(), said.map(|(_, message)| in_v4_shape(message)), journal);
    if let Some(title) = &old.title {
        journal.title(title, None);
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
