//! What a reader of a transcript is shown for each event.

use dsh_storage::log::SurfaceOp;
use dsh_storage::model::{Attachment, Message, Role};
use dsh_storage::view::{Entry, Event, TurnEnd};

pub enum Passage<'a> {
    Message(&'a Message),
    Remark(String),
}

impl<'a> Passage<'a> {
    pub fn of(entry: &'a Entry) -> Option<Self> {
        if let Some(message) = entry.said().filter(|message| !message.is_retry_mark()) {
            return Some(Self::Message(message));
        }
        let seq = entry.seq;
        Some(Self::Remark(match &entry.event {
            Event::AssistantAttempt(_) if entry.op == SurfaceOp::Append => {
                format!("an attempt gave no answer; replay it with --seq {seq}")
            }
            Event::Notice(notice) => notice.message.clone(),
            Event::Unreadable { kind } => {
                format!("event {seq} ({kind}) cannot be read here; an export has it")
            }
            Event::TurnEnd(ended) => ending(&ended.reason)?,
            _ => return None,
        }))
    }
}

pub fn speaker(message: &Message) -> &'static str {
    match message.role {
        Role::User if message.is_prompt() => "user",
        Role::Assistant => "assistant",
        Role::Tool if message.is_error == Some(true) => "tool error",
        Role::Tool => "tool",
        Role::System => "system",
        Role::User | Role::Developer => "context",
    }
}

/// System prompts and injected context can run to pages, and are not the conversation.
pub fn is_background(message: &Message) -> bool {
    matches!(speaker(message), "system" | "context")
}

pub fn mention(attachment: &Attachment) -> String {
    format!("attachment {}", attachment.name.as_ref().unwrap_or(&attachment.attachment_id))
}

/// A turn's end in plain words, unless it simply completed.
pub fn ending(reason: &TurnEnd) -> Option<String> {
    Some(match reason {
        TurnEnd::Completed => return None,
        TurnEnd::Error(failure) => format!("{}: {}", failure.code, failure.message),
        TurnEnd::MaxTokens => "the answer was cut off at the output cap".to_owned(),
        TurnEnd::Cancelled => "stopped".to_owned(),
        TurnEnd::Interrupted => "interrupted before it finished".to_owned(),
        TurnEnd::Forked | TurnEnd::Other(_) => format!("the turn ended: {}", reason.kind()),
    })
}
