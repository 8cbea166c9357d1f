//! Messages and their content blocks.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// One part of a message.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Block {
    Text {
        text: String,
    },
    Reasoning {
        text: String,
    },
    ToolCall(ToolCall),
    Image {
        attachment: Attachment,
        /// Set once the image has been taken out of the model's view.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        offloaded: bool,
    },
    File {
        attachment: Attachment,
    },
    /// How formats up to v3 wrap a tool's answer inside a user message.
    ToolResult {
        tool_call_id: String,
        content: Vec<Block>,
        #[serde(default)]
        is_error: bool,
    },
    #[serde(untagged)]
    Other(Value),
}

impl Block {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// Meant to be JSON, but it is whatever the model wrote.
    pub arguments: String,
}

/// Names an image or file whose bytes are kept outside the log.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub attachment_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    #[serde(default)]
    pub bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub height: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Attachment {
    pub const PDF: &str = "application/pdf";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

/// Who or what produced a message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    #[serde(default)]
    #[schema(required)]
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The adapter's own data, such as signatures, which the same model wants back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay_state: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpc_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_time_zone: Option<String>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Source {
    /// The kind of a message that stands for older ones.
    pub const SUMMARY: &str = "compact-checkpoint";

    pub fn of_kind(kind: &str) -> Self {
        Self { kind: kind.to_owned(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Message {
    #[serde(default)]
    #[schema(required)]
    pub id: String,
    #[serde(default)]
    #[schema(required)]
    pub role: Role,
    pub content: Vec<Block>,
    #[serde(default)]
    #[schema(required)]
    pub source: Source,
    // The earliest logs spell it `callId`.
    #[serde(alias = "callId", skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_error: Option<bool>,
}

impl Message {
    pub fn new(role: Role, content: Vec<Block>, source: Source) -> Self {
        let id = uuid::Uuid::new_v4().to_string();
        Self { id, role, content, source, tool_call_id: None, is_error: None }
    }

    /// An empty `prompt` gives a message with no content, which keeps the prompt's place.
    pub fn system(prompt: &str) -> Self {
        let content = if prompt.is_empty() { Vec::new() } else { vec![Block::text(prompt)] };
        Self::new(Role::System, content, Source::of_kind("system-prompt"))
    }

    pub fn user(content: Vec<Block>) -> Self {
        Self::new(Role::User, content, Source::of_kind("user"))
    }

    /// Takes images out of the model's view. `indexes` counts only images, from 0.
    pub fn offload_images(&mut self, indexes: &[usize]) {
        let flags = self.content.iter_mut().filter_map(|block| match block {
            Block::Image { offloaded, .. } => Some(offloaded),
            _ => None,
        });
        flags.enumerate().for_each(|(index, flag)| *flag |= indexes.contains(&index));
    }

    pub fn assistant(
        content: Vec<Block>,
        provider: &str,
        model: &str,
        replay_state: Option<Value>,
    ) -> Self {
        let (provider, model) = (Some(provider.to_owned()), Some(model.to_owned()));
        let source = Source { provider, model, replay_state, ..Source::of_kind("model") };
        Self::new(Role::Assistant, content, source)
    }

    pub fn tool_result(call_id: &str, content: Vec<Block>, is_error: bool) -> Self {
        let source = Source { call_id: Some(call_id.to_owned()), ..Source::of_kind("tool") };
        Self {
            tool_call_id: Some(call_id.to_owned()),
            is_error: Some(is_error),
            ..Self::new(Role::Tool, content, source)
        }
    }

    /// True for what a person typed, as opposed to context that a program put in.
    pub fn is_prompt(&self) -> bool {
        self.role == Role::User && self.source.kind == "user"
    }

    /// True for the message with no content that marks a retry. No model is sent it.
    pub fn is_retry_mark(&self) -> bool {
        self.role == Role::Developer && self.content.is_empty()
    }

    pub fn is_summary(&self) -> bool {
        self.source.kind == Source::SUMMARY
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.content.iter().filter_map(|block| match block {
            Block::Text { text } => Some(text.as_str()),
            _ => None,
        })
    }

    /// The text blocks, one paragraph each.
    pub fn text(&self) -> String {
        self.texts().collect::<Vec<_>>().join("\n\n")
    }

    pub fn tool_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.content.iter().filter_map(|block| match block {
            Block::ToolCall(call) => Some(call),
            _ => None,
        })
    }

    /// A short title made of the opening words, if the message has any.
    pub fn title(&self) -> Option<String> {
        const CHARS: usize = 60;
        // It reads no further than it needs, since a message may hold megabytes.
        let characters = self.texts().flat_map(|text| text.chars().chain([' ']));
        let mut title = String::new();
        for character in characters {
            if !character.is_whitespace() && !character.is_control() {
                title.push(character);
            } else if title.is_empty() || title.ends_with(' ') {
                continue;
            } else {
                title.push(' ');
            }
            if title.len() >= CHARS && title.chars().count() == CHARS {
                break;
            }
        }
        Some(title.trim_end().to_owned()).filter(|title| !title.is_empty())
    }
}
