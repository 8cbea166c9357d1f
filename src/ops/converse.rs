//! Taking part in a conversation.

use dsh_storage::model::Message;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ContentPart, Context, Method, Mode, Waiting};
use crate::agent::Action;
use crate::content::Content;
use crate::session::frames::waiting_prompts;
use crate::{ApiError, ErrorCode};

/// The call's effect is on disk.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    pub accepted: bool,
}

impl Context {
    pub(super) async fn act(&self, session_id: &str, action: Action) -> Result<Accepted, ApiError> {
        self.ops.agents.act(session_id, action).await.map(|()| Accepted { accepted: true })
    }
}

/// Images take milliseconds to decode and hash, which streams on this thread must not wait for.
async fn checked(
    parts: Vec<ContentPart>,
    check: fn(Vec<ContentPart>) -> Result<Content, ApiError>,
) -> Result<Content, ApiError> {
    if parts.iter().all(|part| matches!(part, ContentPart::Text { .. })) {
        return check(parts);
    }
    tokio::task::spawn_blocking(move || check(parts)).await?
}

/// Sends a prompt. The answer comes on `events.mux`. Repeated with the same `rpcId`, it runs once.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Prompt {
    pub session_id: String,
    pub content: Vec<ContentPart>,
    pub mode: Option<Mode>,
    /// An IANA name, such as `Asia/Shanghai`. It is kept with the prompt.
    pub client_time_zone: Option<String>,
}

impl Method for Prompt {
    const NAME: &str = "session.prompt";
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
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
        context
            .act(
                &self.session_id,
                Action::Prompt { message, attachments, mode: self.mode.unwrap_or_default() },
            )
            .await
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
}

impl Method for ToolResult {
    const NAME: &str = "session.toolResult";
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        let (content, is_error) =
            (checked(self.content, Content::of_result).await?, self.is_error == Some(true));
        context
            .act(&self.session_id, Action::ToolResult { call_id: self.call_id, content, is_error })
            .await
    }
}

/// Allows or denies a call to an MCP server's tool.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Approve {
    pub session_id: String,
    pub call_id: String,
    pub approved: bool,
}

impl Method for Approve {
    const NAME: &str = "session.approve";
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context
            .act(
                &self.session_id,
                Action::Approve { call_id: self.call_id, approved: self.approved },
            )
            .await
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
    const NEEDS_CALLER: bool = true;
    type Value = Waiting;

    async fn run(self, Context { ops, .. }: Context) -> Result<Waiting, ApiError> {
        if let Some(waiting) = ops.hub.waiting(&self.session_id) {
            return Ok(waiting);
        }
        let outline = move |store: &dsh_storage::Store| {
            store
                .session(&self.session_id)
                .and_then(|session| session.outline_at(session.info().events))
        };
        let state = ops.store.read(outline).await?;
        Ok(Waiting { calls: Vec::new(), prompts: waiting_prompts(&state) })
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
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context.act(&self.session_id, Action::Withdraw { prompt_id: self.prompt_id }).await
    }
}
