//! Mends whatever a log shows the model into a history that any provider accepts: it starts and
//! ends with the user, no turn is empty, and each call is answered once, right after it is made.

use dsh_storage::model::{Attachment, Block, Message, Role, ToolCall};
use dsh_storage::{ContentId, json};
use serde_json::{Map, Value};

use super::call_ids::SentIds;
use super::{Attachments, Facts, Request, portable_name};

pub(super) enum Turn<'a> {
    User(Vec<Part>),
    /// It has text, calls, or both.
    Assistant {
        message: &'a Message,
        /// What the adapter kept for the model, or null if another model or adapter wrote it.
        replay_state: &'a Value,
        calls: Vec<Call>,
    },
}

pub(super) enum Part {
    /// Never blank.
    Text(String),
    Image(Encoded),
    Pdf {
        name: String,
        file: Encoded,
    },
}

/// An attachment as it is to be sent.
pub enum Attached {
    Text(String),
    /// An image or a PDF.
    Binary(Encoded),
}

pub struct Encoded {
    pub media_type: &'static str,
    pub base64: String,
}

impl Encoded {
    pub(super) fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type, self.base64)
    }
}

/// The parts as one string, if all are text. Every server takes that.
pub(super) fn only_text(parts: &[Part]) -> Option<String> {
    let texts: Option<Vec<&str>> = parts
        .iter()
        .map(|part| if let Part::Text(text) = part { Some(&text[..]) } else { None })
        .collect();
    Some(texts?.join("\n\n"))
}

/// A tool call together with its result.
pub(super) struct Call {
    pub id: String,
    pub name: String,
    /// The text of a JSON object, and the same parsed.
    pub arguments: (String, Map<String, Value>),
    /// Never empty.
    pub result: Vec<Part>,
    pub is_error: bool,
}

pub(super) fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

/// The adapter's state for a message, provided that `model` wrote it through this kind of adapter.
/// Signatures mean nothing to any other model, which would refuse them.
fn replay_state<'a>(message: &'a Message, model: &str, kind: &str) -> &'a Value {
    let is_own = |state: &&Value| {
        message.source.model.as_deref() == Some(model) && state["response"]["kind"] == kind
    };
    message.source.replay_state.as_ref().filter(is_own).unwrap_or(&Value::Null)
}

/// Whether an answer's replay state has anything that the provider checks, and so may refuse.
pub(crate) fn is_signed(replay_state: &Value) -> bool {
    const SIGNED: [&str; 6] = [
        "redacted",
        "reasoningDetails",
        "reasoningSignature",
        "attached",
        "attachedToCalls",
        "items",
    ];
    let mut blocks = replay_state["blocks"].as_array().into_iter().flatten();
    SIGNED.iter().any(|member| !replay_state["response"][member].is_null())
        || blocks.any(|block| block["signature"].is_string())
}

pub(super) fn mend<'a>(
    Request { messages, model, .. }: &'a Request,
    replay_kind: &str,
    facts: &Facts,
    attachments: Attachments<'_>,
) -> Vec<Turn<'a>> {
    let (mut turns, mut ids) = (Vec::new(), SentIds::new(facts.call_ids));
    for (position, message) in messages.iter().enumerate() {
        match message.role {
            // A result goes with its call, and one without a call has no place.
            Role::System | Role::Tool => {}
            Role::User | Role::Developer => {
                let parts = parts(&message.content, attachments);
                if !parts.is_empty() {
                    turns.push(Turn::User(parts));
                }
            }
            Role::Assistant => {
                let later = messages[position + 1..]
                    .iter()
                    .take_while(|later| later.role != Role::Assistant);
                let mut results: Vec<_> = later.filter(|later| later.role == Role::Tool).collect();
                let replay_state = replay_state(message, model, replay_kind);
                let answered = |call: &ToolCall| {
                    let result = results
                        .iter()
                        .position(|result| result.tool_call_id.as_ref() == Some(&call.id));
                    let id = ids.for_call(replay_state, call);
                    mend_call(call, id, result.map(|at| &**results.remove(at)), attachments)
                };
                let calls: Vec<_> = message.tool_calls().map(answered).collect();
                let has_text = message
                    .content
                    .iter()
                    .any(|block| matches!(block, Block::Text { text } if !is_blank(text)));
                if has_text || !calls.is_empty() {
                    turns.push(Turn::Assistant { message, replay_state, calls });
                }
            }
        }
    }
    let filler = || Turn::User(vec![Part::Text("Continue.".to_owned())]);
    if !matches!(turns.first(), Some(Turn::User(_))) {
        turns.insert(0, filler());
    }
    if matches!(turns.last(), Some(Turn::Assistant { calls, .. }) if calls.is_empty()) {
        turns.push(filler());
    }
    turns
}

fn mend_call(
    call: &ToolCall,
    id: String,
    result: Option<&Message>,
    attachments: Attachments<'_>,
) -> Call {
    let text = json::well_formed(&call.arguments);
    let arguments = serde_json::from_str(&text)
        .map_or(("{}".to_owned(), Map::new()), |parsed| (text.into_owned(), parsed));
    let is_error = result.is_none_or(|result| result.is_error == Some(true));
    let mut parts = result.map(|result| parts(&result.content, attachments)).unwrap_or_default();
    if parts.is_empty() {
        let absence = if result.is_some() {
            "(empty result)"
        } else {
            "No result was recorded for this call."
        };
        parts.push(Part::Text(absence.to_owned()));
    }
    Call { id, name: portable_name(&call.name), arguments, result: parts, is_error }
}

fn parts(content: &[Block], attachments: Attachments<'_>) -> Vec<Part> {
    let load = |named: &Attachment| ContentId::parse(&named.attachment_id).and_then(attachments);
    let part = |block: &Block| match block {
        Block::Text { text } if !is_blank(text) => Some(Part::Text(text.clone())),
        Block::Image { attachment, offloaded } => Some(match load(attachment) {
            Some(Attached::Binary(image)) if !offloaded && image.media_type != Attachment::PDF => {
                Part::Image(image)
            }
            _ => Part::Text("[An image was here, and is no longer available.]".to_owned()),
        }),
        Block::File { attachment } => Some(file_part(attachment, load)),
        _ => None,
    };
    content.iter().filter_map(part).collect()
}

/// Upstream's files have no type. Its models get only their names, and read them with tools.
fn file_part(named: &Attachment, load: impl Fn(&Attachment) -> Option<Attached>) -> Part {
    let name = named.name.clone().unwrap_or_default();
    match named.media_type.as_ref().and_then(|_| load(named)) {
        Some(Attached::Text(text)) => Part::Text(format!("<file name={name:?}>\n{text}\n</file>")),
        Some(Attached::Binary(file)) if file.media_type == Attachment::PDF => {
            Part::Pdf { name, file }
        }
        _ => Part::Text(format!("[The file {name:?} was attached here.]")),
    }
}
