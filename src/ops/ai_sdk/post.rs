//! What a post from `useChat` means: a prompt, an edit, a regeneration, or answers to tool calls.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::model::Message;
use dsh_storage::view::Event;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::ChatStream;
use super::messages::{ATTACHMENT_URL, Conversation, FoundPrompt, moved_on};
use super::reply::{Reply, SeenCall};
use crate::agent::{Action, Retry, Target};
use crate::content::{Content, ContentPart};
use crate::lane::apart_if_large;
use crate::ops::converse::checked;
use crate::ops::{Context, Create, Method, Mode, Needs, Scope};
use crate::{ApiError, ErrorCode};

const MESSAGE_ID_BYTES: usize = 256;
/// How long a turn that is in the way gets to stop.
const STOP_CHECKS: u32 = 500;
const STOP_CHECK_EVERY: Duration = Duration::from_millis(10);

/// What `DefaultChatTransport` posts. Other members are ignored.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChatPost {
    /// The session's id. The first prompt creates it.
    id: String,
    /// Only the last is read.
    #[schema(value_type = Vec<HashMap<String, Value>>)]
    messages: Vec<Box<serde_json::value::RawValue>>,
    /// `submit-message` or `regenerate-message`.
    trigger: Option<String>,
    message_id: Option<String>,
}

#[derive(Deserialize)]
struct UiMessage {
    id: String,
    role: String,
    parts: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Redo {
    Edit,
    NamedAnswer,
    /// It is also how a page tries again after an error, so tools that ran must not run twice.
    LastAnswer,
}

fn bad(message: impl ToString) -> ApiError {
    ErrorCode::BadRequest.because(message)
}

/// The action by which a tool part answers a call that `needs` it, if it does.
fn answer_in(part: &Value, call_id: String, needs: Needs) -> Result<Option<Action>, ApiError> {
    let (output, is_error) =
        match (needs, part["state"].as_str(), part["approval"]["approved"].as_bool()) {
            (Needs::Approval, Some("approval-responded"), Some(approved)) => {
                let reason = part["approval"]["reason"].as_str().map(str::to_owned);
                return Ok(Some(Action::Approve { call_id, approved, reason }));
            }
            (Needs::Result, Some("output-available"), _) => (&part["output"], false),
            (Needs::Result, Some("output-error"), _) => (&part["errorText"], true),
            _ => return Ok(None),
        };
    let text = output.as_str().map_or_else(|| output.to_string(), str::to_owned);
    let content = Content::of_result(vec![ContentPart::Text { text }])?;
    Ok(Some(Action::ToolResult { call_id, content, is_error }))
}

impl Context {
    pub(crate) async fn post_chat(self, post: ChatPost) -> Result<ChatStream, ApiError> {
        self.caller.check(Scope::Write)?;
        let ChatPost { id, mut messages, trigger, message_id } = post;
        let last = messages.pop().ok_or_else(|| bad("there is no message"))?;
        let last: UiMessage =
            apart_if_large(last.get().len(), move || dsh_storage::json::parse(last.get()))
                .await?
                .map_err(|error| bad(format!("in the last message: {error}")))?;
        let regenerates = trigger.as_deref() == Some("regenerate-message");
        match (&last.role[..], regenerates, message_id) {
            ("assistant", false, _) => self.answer_calls(id, &last.parts).await,
            ("user", false, None) => self.send(id, last).await,
            ("user", false, Some(_)) => self.redo(id, last, Redo::Edit).await,
            ("user", true, None) => self.redo(id, last, Redo::LastAnswer).await,
            ("user", true, Some(_)) => self.redo(id, last, Redo::NamedAnswer).await,
            _ => Err(bad("the last message must be the user's, or the answer that is under way")),
        }
    }

    async fn send(
        &self,
        id: String,
        UiMessage { id: message_id, parts, .. }: UiMessage,
    ) -> Result<ChatStream, ApiError> {
        if !(1..=MESSAGE_ID_BYTES).contains(&message_id.len()) {
            return Err(bad(format!("a message's id must be 1 to {MESSAGE_ID_BYTES} bytes long")));
        }
        let Content { blocks, attachments } = self.content_of(parts).await?;
        let is_new = self.create_if_missing(&id).await?;
        let mut message = Box::new(Message::user(blocks));
        message.source.rpc_id = Some(message_id);
        // `useChat` posts no prompt while it reads an answer, so any that is running has been left.
        let prompt = Action::Prompt { message, attachments, mode: Mode::Queue, stops_turn: true };
        let receipt = self.submit(&id, prompt).await;
        if receipt.is_err() && is_new {
            self.submit(&id, Action::DeleteIfIdle(Box::new(|info| info.events == 0))).await.ok();
        }
        let receipt = receipt?;
        Ok(self.stream_reply(
            id,
            receipt.first_seq,
            receipt.prompt_id,
            Reply::new(self.caller.clone()),
        ))
    }

    /// Says whether it was missing.
    async fn create_if_missing(&self, id: &str) -> Result<bool, ApiError> {
        let exists = || self.caller.session(&self.ops.store, id).is_ok();
        if exists() {
            return Ok(false);
        }
        let create = Create { session_id: Some(id.to_owned()), ..Create::default() };
        match create.run(Context::new(self.ops.clone(), self.caller.clone())).await {
            // Another tab may have made it meanwhile.
            Err(error) if !exists() => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    async fn content_of(&self, parts: Vec<Value>) -> Result<Content, ApiError> {
        let mut content = Vec::new();
        for mut part in parts {
            let mut take = |name: &str| match part.get_mut(name).map(Value::take) {
                Some(Value::String(text)) => Some(text),
                _ => None,
            };
            match take("type").as_deref() {
                Some("text") => content.extend(take("text").map(|text| ContentPart::Text { text })),
                Some("file") => content.push(ContentPart::File {
                    data: self.base64_at(&take("url").unwrap_or_default()).await?,
                    media_type: take("mediaType").unwrap_or_default(),
                    name: take("filename"),
                }),
                _ => {}
            }
        }
        checked(content, Content::of_prompt).await
    }

    /// A file is inline, or else one that the chat has already. No other URL is ever fetched.
    async fn base64_at(&self, url: &str) -> Result<String, ApiError> {
        if let Some((kind, data)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(','))
        {
            let plain = || {
                BASE64_STANDARD.encode(Vec::from_iter(percent_encoding::percent_decode_str(data)))
            };
            return Ok(if kind.ends_with(";base64") { data.to_owned() } else { plain() });
        }
        let (_, query) =
            url.split_once(ATTACHMENT_URL).ok_or_else(|| bad("a file must be a data: URL"))?;
        let id = query.split('&').next().unwrap_or_default();
        Ok(BASE64_STANDARD.encode(self.ops.attachment(self.caller.clone(), id).await?))
    }

    /// Edits a prompt, or answers it anew.
    async fn redo(
        &self,
        id: String,
        prompt: UiMessage,
        redo: Redo,
    ) -> Result<ChatStream, ApiError> {
        let (caller, session_id, prompt_id) = (self.caller.clone(), id.clone(), prompt.id.clone());
        let find = move |store: &_| {
            Conversation::read(&caller.session(store, &session_id)?)?.find(&prompt_id)
        };
        let FoundPrompt { seq, text: stored_text, earlier_texts } =
            match self.ops.store.read(find).await {
                Ok(Some(found)) => found,
                Err(error) if error.code != ErrorCode::SessionNotFound => return Err(error),
                // The post that should have brought it failed.
                _ => return self.send(id, prompt).await,
            };
        // So may that of an edit, which the page then shows as if it had been made.
        let texts = prompt
            .parts
            .iter()
            .filter(|part| part["type"] == "text")
            .filter_map(|it| it["text"].as_str());
        let text = texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n");
        let is_edited = text != stored_text;
        // Another tab has edited the prompt, and this one still shows it as it was.
        if redo != Redo::Edit && is_edited && earlier_texts.contains(&text) {
            return Err(moved_on().into());
        }
        let (exchange, _) = self.read_last_exchange(&id).await?;
        if redo == Redo::LastAnswer && exchange.first().is_none_or(|entry| entry.seq != seq) {
            return Err(moved_on().into());
        }
        let target = if redo == Redo::Edit || is_edited {
            Target::Prompt(seq, Some(self.content_of(prompt.parts).await?))
        } else {
            let has_run_tools =
                exchange.iter().any(|entry| matches!(entry.event, Event::ToolResult(_)));
            if redo == Redo::LastAnswer && has_run_tools {
                Target::LastStep
            } else {
                Target::Prompt(seq, None)
            }
        };
        self.stop_turn(&id).await?;
        self.submit(&id, Action::Retry(Retry { target, rpc_id: None })).await?;
        self.stream_last_exchange(id, &[]).await
    }

    async fn stop_turn(&self, id: &str) -> Result<(), ApiError> {
        for _ in 0..STOP_CHECKS {
            if !self.ops.hub.is_running(id) {
                break;
            }
            self.submit(id, Action::Cancel { turn: None }).await?;
            tokio::time::sleep(STOP_CHECK_EVERY).await;
        }
        Ok(())
    }

    async fn answer_calls(&self, id: String, parts: &[Value]) -> Result<ChatStream, ApiError> {
        self.caller.session(&self.ops.store, &id)?;
        for call in self.ops.hub.waiting(&id).await.unwrap_or_default().calls {
            let Some(part) = parts.iter().find(|part| part["toolCallId"] == call.call_id) else {
                continue;
            };
            let Some(answer) = answer_in(part, call.call_id, call.needs)? else { continue };
            match self.submit(&id, answer).await {
                Err(error) if error.code != ErrorCode::CallNotWaiting => return Err(error),
                _ => {}
            }
        }
        let seen = |part: &Value| {
            let has_result = part["state"].as_str()?.starts_with("output-");
            Some(SeenCall { id: part["toolCallId"].as_str()?.to_owned(), has_result })
        };
        let seen: Vec<_> = parts.iter().filter_map(seen).collect();
        if seen.is_empty() {
            return Err(bad(
                "the last message is an answer with no tool call, so there is nothing to go on with",
            ));
        }
        self.stream_last_exchange(id, &seen).await
    }

    async fn stream_last_exchange(
        &self,
        id: String,
        seen: &[SeenCall],
    ) -> Result<ChatStream, ApiError> {
        let (exchange, end) = self.read_last_exchange(&id).await?;
        let is_seen = |call_id: &String| seen.iter().any(|call| call.id == *call_id);
        if !seen.is_empty()
            && !exchange
                .iter()
                .any(|it| matches!(&it.event, Event::ToolCall(call) if is_seen(&call.call_id)))
        {
            return Err(moved_on().into());
        }
        let mut reply = Reply::new(self.caller.clone());
        reply.replay(exchange, seen);
        Ok(self.stream_reply(id, end, None, reply))
    }
}
