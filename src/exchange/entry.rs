//! A history as a flat list, without what clients change as they send it again.

use dsh_storage::model::{Block, Message, Role, ToolCall};
use dsh_storage::{ContentId, json};
use serde_json::Value;

use crate::content::ContentPart;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    User(String),
    /// An image or a file, with the id that it has as an attachment.
    Media(String, Option<ContentPart>),
    Result {
        call_id: String,
        text: String,
        is_error: bool,
    },
    Assistant(String),
    Call(ToolCall),
    /// The id of an earlier response, or of one of its items, in place of what that said.
    Reference(String),
}

/// Whether an agent put this text in the user's place, as with `<system-reminder>`. It differs from one
/// run to the next. People write elements too, but mostly with names of one word.
pub fn is_context(text: &str) -> bool {
    let text = text.trim();
    let element = text.strip_prefix('<').and_then(|rest| rest.split_once('>'));
    element.is_some_and(|(name, rest)| {
        name.contains(['-', '_']) && rest.ends_with(&format!("</{name}>"))
    }) || text.starts_with("Current runtime context.")
}

/// The fingerprint of a list, from that of all but its last item.
pub fn chained(before: u128, last: &str) -> u128 {
    ContentId::of(&[&before.to_be_bytes(), last.as_bytes()].concat()).fingerprint()
}

impl Entry {
    /// Reasoning is left out, since clients drop it at will.
    pub fn of_text(role: Role, text: &str) -> Option<Self> {
        let thought = text.split_once("</think>").filter(|_| role == Role::Assistant);
        let text = thought.map_or(text, |(_, answer)| answer);
        let entry = if role == Role::Assistant { Self::Assistant } else { Self::User };
        (!text.trim().is_empty()).then(|| entry(text.to_owned()))
    }

    pub fn of_message(message: &Message) -> Vec<Self> {
        let of_block = |block: &Block| match block {
            Block::Text { text } => Self::of_text(message.role, text),
            Block::ToolCall(call) => Some(Self::Call(call.clone())),
            Block::Image { attachment, .. } | Block::File { attachment } => {
                Some(Self::Media(attachment.attachment_id.clone(), None))
            }
            _ => None,
        };
        match message.role {
            Role::System | Role::Developer => Vec::new(),
            Role::Tool => vec![Self::Result {
                call_id: message.tool_call_id.clone().unwrap_or_default(),
                text: message.text(),
                is_error: message.is_error == Some(true),
            }],
            Role::User | Role::Assistant => message.content.iter().filter_map(of_block).collect(),
        }
    }

    pub fn is_the_models(&self) -> bool {
        matches!(self, Self::Assistant(_) | Self::Call(_) | Self::Reference(_))
    }

    /// What it says, without the ids of calls or the output of tools.
    pub fn gist(&self) -> String {
        match self {
            Self::User(text) => format!("user: {}", text.trim()),
            Self::Assistant(text) => format!("assistant: {}", text.trim()),
            Self::Media(id, _) => format!("attachment: {id}"),
            Self::Result { .. } => "a tool's result".to_owned(),
            Self::Reference(id) => format!("reference: {id}"),
            Self::Call(ToolCall { name, arguments, .. }) => {
                let written = if arguments.trim().is_empty() { "{}" } else { arguments };
                let sorted = json::parse(written).map(|mut value: Value| {
                    value.sort_all_objects();
                    value.to_string()
                });
                format!("call: {name} {}", sorted.as_deref().unwrap_or(written))
            }
        }
    }

    /// The same with the ids, which tell apart conversations that have said the same so far.
    pub fn identity(&self) -> String {
        match self {
            Self::Call(ToolCall { id, .. }) | Self::Result { call_id: id, .. } => {
                format!("{id:?} {}", self.gist())
            }
            _ => self.gist(),
        }
    }
}
