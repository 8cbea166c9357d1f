//! Writes what a request adds to a conversation, as the turns and steps that our own agent would write.

use dsh_storage::log::{ModelConfig, RequestSetup};
use dsh_storage::model::{Block, Message, Role, Source};
use dsh_storage::view::{Journal, State, tell_next};
use serde_json::json;

use super::seat::Known;
use crate::content::Content;
use crate::exchange::{Asked, Entry, is_context};
use crate::wire::given_id;

/// Stands as the provider and the model of an answer that did not pass through here.
const UNSEEN: &str = "unknown";

/// Leaves a step open for the request's attempt. A provider that `is_configured` stays the session's if
/// it is continued here.
pub fn transcribe(
    asked: &Asked,
    known: Known,
    provider: &str,
    is_configured: bool,
    journal: &mut Journal,
) {
    let new = match known {
        Known::First(count) => asked.entries[count..].iter().collect(),
        Known::Rewritten => newest(asked, journal.state()),
    };
    let is_one_message = |a: &&Entry, b: &&Entry| {
        (a.is_the_models() && b.is_the_models()) || (is_typed(a) && is_typed(b))
    };
    for entries in new.chunk_by(is_one_message) {
        let Some(message) = message_of(entries, journal) else { continue };
        tell_next(&asked.system, &message, journal);
        if let Some(title) =
            message.title().filter(|_| message.is_prompt() && journal.state().title.is_none())
        {
            let seq = journal.state().next_seq - 1;
            journal.title(&title, Some(seq));
        }
    }
    journal.await_answer(&asked.system);
    journal.set_system_prompt(&asked.system);
    let config = ModelConfig {
        provider: provider.to_owned(),
        model: model_of(asked).to_owned(),
        ..ModelConfig::default()
    };
    let chosen = json!({"provider": provider, "model": config.model}).as_object().cloned();
    let setup = RequestSetup { config, tools: asked.tools.clone(), system: None };
    journal.set_request_header(setup, chosen.filter(|_| is_configured), false);
}

/// The log needs a name, which a request may lack.
pub fn model_of(asked: &Asked) -> &str {
    if asked.model.is_empty() { UNSEEN } else { &asked.model }
}

fn is_typed(entry: &Entry) -> bool {
    matches!(entry, Entry::Media(..)) || matches!(entry, Entry::User(text) if !is_context(text))
}

/// What follows the last answer, without the earlier prompts that a summary keeps.
fn newest<'a>(asked: &'a Asked, state: &State) -> Vec<&'a Entry> {
    let start = asked.entries.iter().rposition(Entry::is_the_models).map_or(0, |last| last + 1);
    let is_logged = |entry: &Entry| matches!(entry, Entry::User(text) if state.surface().iter().any(|(_, it)| it.texts().any(|it| it == text)));
    let Some((last, earlier)) = asked.entries[start..].split_last() else { return Vec::new() };
    earlier.iter().filter(|entry| !is_logged(entry)).chain([last]).collect()
}

fn message_of(entries: &[&Entry], journal: &mut Journal) -> Option<Message> {
    let mut blocks = Vec::new();
    for entry in entries {
        match entry {
            Entry::User(text) | Entry::Assistant(text) | Entry::Result { text, .. } => {
                blocks.push(Block::text(text))
            }
            Entry::Call(call) => blocks.push(Block::ToolCall(call.clone())),
            Entry::Media(_, part) => {
                let kept = part.clone().and_then(|part| Content::of_prompt(vec![part]).ok());
                let content =
                    kept.unwrap_or_else(|| Content::text("[An image or a file was here.]"));
                blocks.extend(content.blocks);
                journal.unsaved().attachments.extend(content.attachments);
            }
            Entry::Reference(_) => {}
        }
    }
    Some(match entries.first().filter(|_| !blocks.is_empty())? {
        Entry::Result { call_id, is_error, .. } => {
            Message::tool_result(logged_id(journal.state(), call_id), blocks, *is_error)
        }
        first if first.is_the_models() => Message::assistant(blocks, UNSEEN, UNSEEN, None),
        first if is_typed(first) => Message::user(blocks),
        _ => Message::new(Role::User, blocks, Source::of_kind("plugin:client")),
    })
}

/// The log gives a call another id if the provider has used that one before, or gave none.
fn logged_id<'a>(state: &'a State, given: &'a str) -> &'a str {
    let answer = state.surface().iter().map(|(_, it)| it).rfind(|it| it.role == Role::Assistant);
    let mut open = state.open_calls.iter().map(|open| &open.call);
    answer
        .and_then(|answer| open.find(|call| given.is_empty() || given_id(answer, call) == given))
        .map_or(given, |call| &call.id)
}
