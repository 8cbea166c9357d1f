//! A few bytes for each event, from which a viewer can lay out a whole session and read only what it shows.

use dsh_storage::codec::Streams;
use dsh_storage::log::{Event, Row, SurfaceOp};
use dsh_storage::model::{Message, Role};
use dsh_storage::view::{Entry, Reader};
use dsh_storage::{Session, StoreError};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Context, Method, Scope};
use crate::{ApiError, limits};

const LABEL_CHARS: usize = 80;

/// Gives a brief of each event, oldest first, leaving out those that hold only tokens.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ListBriefs {
    pub session_id: String,
    /// Start just after this event.
    pub after_seq: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BriefPage {
    pub briefs: Vec<Brief>,
    pub has_more: bool,
    /// The last seq that the page covers: the `afterSeq` to go on from.
    pub last_seq: i64,
}

/// Whose words a message holds. `context` is what a program put in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Voice {
    System,
    User,
    Context,
    Assistant,
    Tool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Brief {
    pub seq: u64,
    pub time: i64,
    #[serde(rename = "type")]
    pub kind: String,
    /// If it holds a message that is not empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub role: Option<Voice>,
    /// Of a turn's start or end.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub turn: Option<u64>,
    /// The first of the messages that it replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub replaces: Option<u64>,
    /// It is a retry's, and takes back everything from `replaces` on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rewinds: bool,
    /// The opening of a prompt, or the tool of a call.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub label: Option<String>,
    /// Of a prompt, or of a retry's mark.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub rpc_id: Option<String>,
    /// Of a call or its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub call_id: Option<String>,
    /// It is a tool's error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

fn label(text: &str) -> String {
    text.chars().take(LABEL_CHARS).collect()
}

impl Voice {
    fn of(message: &Message) -> Self {
        match message.role {
            Role::System => Self::System,
            // The earliest logs do not say where a prompt came from.
            Role::User if message.is_prompt() || message.source.kind.is_empty() => Self::User,
            Role::User | Role::Developer => Self::Context,
            Role::Assistant => Self::Assistant,
            Role::Tool => Self::Tool,
        }
    }
}

impl Brief {
    fn of(row: &Row<'_>) -> Self {
        let (seq, time, op) = (row.seq, row.time, row.surface_op.unwrap_or(SurfaceOp::Append));
        let entry = Entry { seq, time, op, event: Reader::new(Streams::Omit).event(row) };
        let rewinds = entry.rewinds_to().is_some();
        let mut brief = Self { seq, time, kind: label(&row.kind), rewinds, ..Self::default() };
        if let SurfaceOp::Replace { start, .. } = op {
            brief.replaces = Some(start);
        }
        match &entry.event {
            Event::TurnStart(started) => brief.turn = Some(started.turn),
            Event::TurnEnd(ended) => brief.turn = Some(ended.turn),
            Event::ToolCall(call) => {
                brief.call_id = Some(call.call_id.clone());
                brief.label = Some(label(&call.name));
            }
            _ => {}
        }
        if let Some(message) = entry.event.message() {
            let says_something = !message.content.is_empty() || message.role == Role::Tool;
            brief.role = says_something.then(|| Voice::of(message));
            brief.label = message.texts().next().filter(|_| message.is_prompt()).map(label);
            brief.rpc_id.clone_from(&message.source.rpc_id);
            brief.call_id.clone_from(&message.tool_call_id);
            brief.failed = message.is_error == Some(true);
        }
        brief
    }
}

impl BriefPage {
    pub(super) fn read(session: &Session<'_>, from: u64, most: usize) -> Result<Self, StoreError> {
        let (mut cursor, end) = (session.cursor(Streams::Omit), session.info().events);
        let (mut briefs, mut seq) = (Vec::new(), from.min(end));
        while seq < end && briefs.len() < most {
            let index = cursor.locate(seq)?;
            if !index.class.is_stream() {
                briefs.push(Brief::of(&cursor.row(seq)?));
            }
            seq = index.seqs.end;
        }
        Ok(Self { briefs, has_more: seq < end, last_seq: seq.cast_signed() - 1 })
    }
}

impl Method for ListBriefs {
    const NAME: &str = "session.briefs";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = BriefPage;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<BriefPage, ApiError> {
        let from = self.after_seq.map_or(0, |after| after.saturating_add(1).max(0).cast_unsigned());
        let page = ops.store.read(move |store| {
            BriefPage::read(&caller.session(store, &self.session_id)?, from, limits::PAGE_BRIEFS)
        });
        page.await
    }
}
