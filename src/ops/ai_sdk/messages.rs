//! A session's transcript as the AI SDK's `UIMessage`s.

use std::collections::HashMap;

use dsh_storage::codec::Streams;
use dsh_storage::log::ToolResult;
use dsh_storage::model::{Block, Message, Role};
use dsh_storage::view::{Entry, Event, Transcript};
use dsh_storage::{Session, StoreError, json};
use serde_json::{Value, json};

use crate::agent::TOOL_DENIED;
use crate::ops::{Needs, Waiting};
use crate::users::Caller;

/// A file part's URL is this and the attachment's id.
pub const ATTACHMENT_URL: &str = "/api/attachment?id=";

/// The id of the message that answers the prompt at this seq.
pub(super) fn answer_id(prompt_seq: u64) -> String {
    format!("answer-{prompt_seq}")
}

pub(super) fn moved_on() -> StoreError {
    StoreError::Conflict("the chat has moved on; load its messages again".to_owned())
}

/// Arguments that are not JSON are shown as the text that they are.
pub(super) fn input_of(arguments: &str) -> Value {
    json::parse(arguments).unwrap_or_else(|_| arguments.into())
}

pub(super) enum CallOutcome {
    Output(Value),
    Error(String),
    Denied,
}

impl CallOutcome {
    /// A result is text. One that is a JSON object or list was most likely given as such.
    pub fn of(ToolResult { message, error, .. }: &ToolResult) -> Self {
        let text = message.text();
        match json::parse(&text) {
            _ if error.as_ref().is_some_and(|error| error.code == TOOL_DENIED) => Self::Denied,
            _ if message.is_error == Some(true) => Self::Error(text),
            Ok(value @ (Value::Object(_) | Value::Array(_))) => Self::Output(value),
            _ => Self::Output(text.into()),
        }
    }
}

pub(super) struct Conversation {
    entries: Vec<Entry>,
    /// By seq. A prompt has the id that its client gave it, and keeps that when it is edited.
    prompt_ids: HashMap<u64, String>,
    /// By id, every text that a prompt has had, the latest last.
    versions: HashMap<String, Vec<String>>,
}

pub(super) struct FoundPrompt {
    pub seq: u64,
    pub text: String,
    /// What it said before it was edited.
    pub earlier_texts: Vec<String>,
}

impl Conversation {
    pub fn read(session: &Session<'_>) -> Result<Self, StoreError> {
        let (mut transcript, mut prompt_ids) = (Transcript::default(), HashMap::new());
        let mut versions = HashMap::<_, Vec<_>>::new();
        session.entries(0..u64::MAX, Streams::Omit, |entry| {
            if let Some(prompt) = entry.said().filter(|message| message.is_prompt()) {
                let earlier = entry.rewinds_to().and_then(|seq| prompt_ids.get(&seq));
                let id = earlier.or(prompt.source.rpc_id.as_ref()).unwrap_or(&prompt.id).clone();
                versions.entry(id.clone()).or_default().push(prompt.text());
                prompt_ids.insert(entry.seq, id);
            }
            if entry.event.message().is_some() {
                transcript.push(entry);
            }
        })?;
        Ok(Self { entries: transcript.entries, prompt_ids, versions })
    }

    /// Its seq.
    pub fn last_prompt(&self) -> Option<u64> {
        self.entries.iter().map(|entry| entry.seq).rfind(|seq| self.prompt_ids.contains_key(seq))
    }

    /// It fails if a retry has taken the prompt back.
    pub fn find(mut self, prompt_id: &str) -> Result<Option<FoundPrompt>, StoreError> {
        let mut earlier_texts = self.versions.remove(prompt_id).unwrap_or_default();
        let Some(text) = earlier_texts.pop() else { return Ok(None) };
        let is_meant = |seq: &u64| self.prompt_ids.get(seq).is_some_and(|id| id == prompt_id);
        let seq =
            self.entries.iter().map(|entry| entry.seq).rfind(is_meant).ok_or_else(moved_on)?;
        Ok(Some(FoundPrompt { seq, text, earlier_texts }))
    }

    /// The system prompt, injected context and summaries are not among them.
    pub fn into_messages(self, caller: &Caller, waiting: &Waiting) -> Vec<Value> {
        let mut results = HashMap::new();
        for entry in self.entries.iter().filter(|entry| entry.said().is_some()) {
            if let Event::ToolResult(result) = &entry.event {
                results.extend(result.message.tool_call_id.as_ref().map(|id| (id, result)));
            }
        }
        let call_part = |call: &dsh_storage::model::ToolCall| {
            let is_to_approve = caller.may_answer(&call.name)
                && waiting
                    .calls
                    .iter()
                    .any(|it| it.call_id == call.id && it.needs == Needs::Approval);
            let mut part = match results.get(&call.id).map(|result| CallOutcome::of(result)) {
                Some(CallOutcome::Output(output)) => {
                    json!({"state": "output-available", "output": output})
                }
                Some(CallOutcome::Error(text)) => {
                    json!({"state": "output-error", "errorText": text})
                }
                Some(CallOutcome::Denied) => {
                    json!({"state": "output-denied", "approval": {"id": call.id, "approved": false}})
                }
                None if is_to_approve => {
                    json!({"state": "approval-requested", "approval": {"id": call.id}})
                }
                None => json!({"state": "input-available"}),
            };
            part["type"] = format!("tool-{}", call.name).into();
            part["toolCallId"] = call.id.clone().into();
            part["input"] = input_of(&call.arguments);
            part
        };
        let parts = |message: &Message| -> Vec<Value> {
            let part = |block: &Block| match block {
                Block::ToolCall(call) => Some(call_part(call)),
                other => part_of(other, message.role),
            };
            message.content.iter().filter_map(part).collect()
        };

        let (mut messages, mut prompt_seq) = (Vec::<(String, Role, Vec<Value>)>::new(), 0);
        for (seq, message) in
            self.entries.iter().filter_map(|entry| Some((entry.seq, entry.said()?)))
        {
            if let Some(id) = self.prompt_ids.get(&seq) {
                messages.push((id.clone(), Role::User, parts(message)));
                prompt_seq = seq;
            } else if message.role == Role::Assistant {
                let earlier = messages.pop_if(|(_, role, _)| *role == Role::Assistant);
                let mut steps = earlier.map(|(.., parts)| parts).unwrap_or_default();
                steps.push(json!({"type": "step-start"}));
                steps.extend(parts(message));
                messages.push((answer_id(prompt_seq), Role::Assistant, steps));
            }
        }
        messages
            .into_iter()
            .map(|(id, role, parts)| json!({"id": id, "role": role, "parts": parts}))
            .collect()
    }
}

fn part_of(block: &Block, role: Role) -> Option<Value> {
    Some(match block {
        Block::Text { text } | Block::Reasoning { text } if text.is_empty() => return None,
        Block::Text { text } if role == Role::User => json!({"type": "text", "text": text}),
        Block::Text { text } => json!({"type": "text", "text": text, "state": "done"}),
        Block::Reasoning { text } => json!({"type": "reasoning", "text": text, "state": "done"}),
        Block::Image { attachment, .. } | Block::File { attachment } => {
            let media_type = attachment.media_type.as_deref().unwrap_or("application/octet-stream");
            let url = format!("{ATTACHMENT_URL}{}", attachment.attachment_id);
            let mut part = json!({"type": "file", "mediaType": media_type, "url": url});
            attachment.name.iter().for_each(|name| part["filename"] = name.clone().into());
            part
        }
        _ => return None,
    })
}
