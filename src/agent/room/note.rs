//! What the model sees in place of the older messages.

use std::ops::Range;
use std::sync::Arc;

use dsh_storage::model::{Block, Message, Role};
use dsh_storage::view::State;

use super::pieces::shortened;

const STILL_WORKING: &str = "\n\nYou are still working on this message from the user:\n\n";
const MOST_QUOTED_BYTES: usize = 2000;

/// The prompt that the model is working on is repeated, if that is among what goes.
pub fn as_shown(state: &State, older: &Range<usize>, summary: &[Block]) -> String {
    let mut shown = "This note stands for the earlier part of the conversation.".to_owned();
    for block in summary {
        if let Block::Text { text } = block {
            shown.extend(["\n\n", text]);
        }
    }
    // A turn's first prompt may have been steered by later ones, or be in an earlier note by now.
    let task = |(at, (seq, message)): (usize, &(u64, Arc<Message>))| {
        let task = if message.is_prompt() { Some(message.text()) } else { task_in(message) };
        Some((at, *seq, task?))
    };
    let mut tasks: Vec<_> = state.surface().iter().enumerate().filter_map(task).collect();
    // A turn that tries a step again has no prompt of its own, so the latest always counts.
    let latest = tasks.last().map(|(at, ..)| *at);
    tasks.retain(|(at, seq, _)| {
        older.contains(at) && (*seq >= state.turn_started_at || Some(*at) == latest)
    });
    let tasks: Vec<_> = tasks.into_iter().map(|(.., task)| task).collect();
    if state.turn_open && !tasks.is_empty() {
        shown.extend([STILL_WORKING, &shortened(&tasks.join("\n\n"), MOST_QUOTED_BYTES)]);
    }
    shown
}

/// The prompt that a note repeats, if it was written in the middle of that prompt's turn.
pub fn task_in(note: &Message) -> Option<String> {
    let text = note.is_summary().then(|| note.text())?;
    text.rsplit_once(STILL_WORKING).map(|(_, task)| task.to_owned())
}

/// In place of a summary. If the newest results go too, the model must still learn that its calls
/// ran, or it would make them again.
pub fn of_dropped(state: &State, older: &Range<usize>) -> String {
    let mut note = "The earlier part of this conversation was left out to save room.".to_owned();
    let surface = state.surface();
    let last_answer = surface.iter().rposition(|(_, message)| message.role == Role::Assistant);
    let Some(at) = last_answer.filter(|_| older.end == surface.len()) else { return note };
    let calls: Vec<_> = surface[at].1.tool_calls().collect();
    let most = MOST_QUOTED_BYTES / 2 / calls.len().max(1);
    for call in calls {
        let mut results = surface[at..].iter().map(|(_, message)| message);
        let result = results.find(|it| it.tool_call_id.as_ref() == Some(&call.id));
        let result = shortened(&result.map(|it| it.text()).unwrap_or_default(), most);
        let arguments = shortened(&call.arguments, most / 2);
        note += &format!("\n\nYou have called {} with {arguments}. It gave:\n{result}", call.name);
    }
    note
}
