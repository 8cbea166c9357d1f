//! Taking part in a conversation.

use dsh_storage::codec::Streams;
use dsh_storage::model::Message;
use dsh_storage::view::Event;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ContentPart, Context, Method, Mode, Prompted, Scope, Waiting};
use crate::agent::{self, Action, Receipt, Target};
use crate::content::Content;
use crate::lane::apart;
use crate::session::frames::waiting_prompts;
use crate::{ApiError, ErrorCode};

/// The call's effect is on disk.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    pub accepted: bool,
}

impl Context {
    pub(super) async fn act(&self, session_id: &str, action: Action) -> Result<Accepted, ApiError> {
        self.submit(session_id, action).await.map(|_| Accepted { accepted: true })
    }

    pub(super) async fn submit(
        &self,
        session_id: &str,
        action: Action,
    ) -> Result<Receipt, ApiError> {
        // The holder checks again. This keeps a stranger from making it load the session.
        if self.caller.token().is_some() {
            self.caller.session(&self.ops.store, session_id)?;
        }
        self.ops.agents.act(self.caller.clone(), session_id, action).await
    }
}

/// Images take milliseconds to decode and hash, which streams on this thread must not wait for.
pub(super) async fn checked(
    parts: Vec<ContentPart>,
    check: fn(Vec<ContentPart>) -> Result<Content, ApiError>,
) -> Result<Content, ApiError> {
    if parts.iter().all(|part| matches!(part, ContentPart::Text { .. })) {
        return check(parts);
    }
    apart(move || check(parts)).await?
}

/// Sends a prompt. The answer comes on `events.mux`, or with `wait` here. Repeated with the same `rpcId`, it runs once.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Prompt {
    pub session_id: String,
    pub content: Vec<ContentPart>,
    pub mode: Option<Mode>,
    /// An IANA name, such as `Asia/Shanghai`. It is kept with the prompt.
    pub client_time_zone: Option<String>,
    /// Answer only once the turn has ended, or waits for a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
}

impl Method for Prompt {
    const NAME: &str = "session.prompt";
    const SCOPE: Scope = Scope::Write;
    type Value = Prompted;

    async fn run(self, context: Context) -> Result<Prompted, ApiError> {
        if let Some(zone) = self
            .client_time_zone
            .as_ref()
            .filter(|zone| jiff::tz::db().get(zone).ok().is_none_or(|zone| zone.is_unknown()))
        {
            return Err(ErrorCode::BadRequest.because(format!(
                "clientTimeZone {zone:.64} is not an IANA time zone, such as Europe/Paris"
            )));
        }
        let Content { blocks, attachments } = checked(self.content, Content::of_prompt).await?;
        let mut message = Box::new(Message::user(blocks));
        (message.source.rpc_id, message.source.client_time_zone) =
            (context.rpc_id.clone(), self.client_time_zone);
        let action = Action::Prompt {
            message,
            attachments,
            mode: self.mode.unwrap_or_default(),
            stops_turn: false,
        };
        context.prompt(self.session_id, action, self.wait).await
    }
}

/// Regenerates, edits or tries again, in a new turn. What it takes back stays in the log.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = RetryTurn)]
pub struct Retry {
    pub session_id: String,
    /// A prompt to go back to, or an answer whose step is to run again. The last step unless given.
    pub seq: Option<u64>,
    /// Takes the place of that prompt's content.
    pub content: Option<Vec<ContentPart>>,
    /// Answer only once the turn has ended, or waits for a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
}

impl Method for Retry {
    const NAME: &str = "session.retry";
    const SCOPE: Scope = Scope::Write;
    type Value = Prompted;

    async fn run(self, context: Context) -> Result<Prompted, ApiError> {
        let (id, caller, seq) = (self.session_id.clone(), context.caller.clone(), self.seq);
        let event = context.ops.store.read(move |store| {
            let (session, mut found) = (caller.session(store, &id)?, None);
            if let Some(seq) = seq {
                session.entries(seq..seq.saturating_add(1), Streams::Omit, |it| {
                    found = Some(it.event)
                })?;
            }
            Ok(found)
        });
        let bad = |message: &str| Err(ErrorCode::BadRequest.because(message));
        let target = match (seq, event.await?, self.content) {
            (Some(seq), Some(Event::UserMessage(user)), content) if user.0.is_prompt() => {
                match content {
                    Some(parts) => {
                        Target::Prompt(seq, Some(checked(parts, Content::of_prompt).await?))
                    }
                    None => Target::Prompt(seq, None),
                }
            }
            (_, _, Some(_)) => {
                return bad("content needs the seq of a prompt's user/message event");
            }
            (None, ..) => Target::LastStep,
            (Some(seq), Some(Event::AssistantMessage(_)), _) => Target::Answer(seq),
            (Some(seq), Some(Event::AssistantAttempt(_)), _) => Target::FailedAttempt(seq),
            _ => return bad("seq must be that of a prompt's user/message event, or of an answer"),
        };
        let retry = agent::Retry { target, rpc_id: context.rpc_id.clone() };
        context.prompt(self.session_id, Action::Retry(retry), self.wait).await
    }
}

/// Has the model summarise all but the last turn, and answers once the summary is on disk.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Summarise {
    pub session_id: String,
}

impl Method for Summarise {
    const NAME: &str = "session.summarise";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context.act(&self.session_id, Action::Summarise).await
    }
}

/// Stops the running turn, if there is one. Prompts that are waiting then run.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Cancel {
    pub session_id: String,
    /// Stop only this turn, so that a late cancel cannot hit the next one.
    pub turn: Option<u64>,
}

impl Method for Cancel {
    const NAME: &str = "session.cancel";
    const SCOPE: Scope = Scope::Write;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context.act(&self.session_id, Action::Cancel { turn: self.turn }).await
    }
}

/// Answers a call to one of the session's own tools.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ToolResult {
    pub session_id: String,
    pub call_id: String,
    pub content: Vec<ContentPart>,
    pub is_error: Option<bool>,
    /// Answer only once the turn has ended, or waits for a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
}

impl Method for ToolResult {
    const NAME: &str = "session.toolResult";
    const SCOPE: Scope = Scope::Write;
    type Value = Prompted;

    async fn run(self, context: Context) -> Result<Prompted, ApiError> {
        let (content, is_error) =
            (checked(self.content, Content::of_result).await?, self.is_error == Some(true));
        let action = Action::ToolResult { call_id: self.call_id, content, is_error };
        context.prompt(self.session_id, action, self.wait).await
    }
}

/// Allows or denies a call to an MCP server's tool.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Approve {
    pub session_id: String,
    pub call_id: String,
    pub approved: bool,
    /// Answer only once the turn has ended, or waits for a client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
}

impl Method for Approve {
    const NAME: &str = "session.approve";
    const SCOPE: Scope = Scope::Write;
    type Value = Prompted;

    async fn run(self, context: Context) -> Result<Prompted, ApiError> {
        let action =
            Action::Approve { call_id: self.call_id, approved: self.approved, reason: None };
        context.prompt(self.session_id, action, self.wait).await
    }
}

/// Lists the prompts and the tool calls that are waiting.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pending {
    pub session_id: String,
}

impl Method for Pending {
    const NAME: &str = "session.pending";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Waiting;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<Waiting, ApiError> {
        if let Some(waiting) = ops.hub.waiting(&self.session_id).await {
            caller.session(&ops.store, &self.session_id)?;
            return Ok(waiting);
        }
        let calls = ops.hub.calls_waiting_in(&self.session_id);
        let outline = move |store: &dsh_storage::Store| {
            let session = caller.session(store, &self.session_id)?;
            session.outline_at(session.info().events)
        };
        let state = ops.store.read(outline).await?;
        Ok(Waiting { calls, prompts: waiting_prompts(&state) })
    }
}

/// Takes back a prompt that the model has not seen yet.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Withdraw {
    pub session_id: String,
    /// From `session.pending`.
    pub prompt_id: String,
}

impl Method for Withdraw {
    const NAME: &str = "session.withdraw";
    const SCOPE: Scope = Scope::Write;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context.act(&self.session_id, Action::Withdraw { prompt_id: self.prompt_id }).await
    }
}
