//! Reading what a session holds, in any log format.

use std::sync::Arc;

use dsh_storage::codec::Streams;
use dsh_storage::log::{LoggedEvent, Version, without_exchange};
use dsh_storage::model::{Message, Record};
use dsh_storage::store::{PageRequest, Usage};
use dsh_storage::view::{Pace, Stats, upgraded_message};
use dsh_storage::{Session, StoreError};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Context, Method, Scope};
use crate::{ApiError, limits};

/// Gives a page of events, oldest first: the newest page, unless `afterSeq` is given.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct History {
    pub session_id: String,
    /// Only events before this one.
    pub before_seq: Option<u64>,
    /// Read forwards from just after this event; -1 is the start. `maxMessages` does not apply.
    pub after_seq: Option<i64>,
    /// The most user and assistant messages; 50 unless given. A page also ends at 1 MiB.
    pub max_messages: Option<usize>,
    /// Include each attempt's token stream.
    pub streams: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HistoryPage {
    pub events: Vec<HistoryItem>,
    /// There are further events in the direction of reading.
    pub has_more: bool,
    /// The first seq that the page covers: the `beforeSeq` of the page before it.
    pub first_seq: u64,
    /// The last seq that it covers: the `afterSeq` to go on from, here or on `events.mux`.
    pub last_seq: i64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HistoryItem {
    /// An event as the log holds it: `type`, `seq`, `time`, `data`.
    #[schema(value_type = LoggedEvent)]
    pub event: Box<RawValue>,
    /// In a log of an older format, the event's message in the shape that v4 gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Message>, nullable = false)]
    pub message: Option<Arc<Message>>,
}

impl HistoryItem {
    pub(super) fn new(session: &Session<'_>, event: &str) -> Result<Self, StoreError> {
        let message = upgraded_message(Version(session.info().version), event);
        let event = RawValue::from_string(without_exchange(event).into_owned());
        Ok(Self { event: event.map_err(|error| StoreError::Invalid(error.to_string()))?, message })
    }
}

impl Method for History {
    const NAME: &str = "session.history";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = HistoryPage;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<HistoryPage, ApiError> {
        let streams = if self.streams == Some(true) { Streams::Include } else { Streams::Omit };
        let page = ops.store.read(move |store| {
            let session = caller.session(store, &self.session_id)?;
            let (before, max_bytes) = (self.before_seq, limits::PAGE_BYTES);
            let end = before.unwrap_or(u64::MAX).min(session.info().events);
            let page = match self.after_seq {
                Some(after) => session.page_from(
                    after.saturating_add(1).max(0).cast_unsigned().min(end)..end,
                    streams,
                    max_bytes,
                )?,
                None => session.page(PageRequest {
                    before,
                    max_messages: self.max_messages.unwrap_or(50).max(1),
                    max_bytes,
                    streams,
                })?,
            };
            let item = |event: &String| HistoryItem::new(&session, event);
            Ok(HistoryPage {
                events: page.events.iter().map(item).collect::<Result<_, _>>()?,
                has_more: if self.after_seq.is_some() {
                    page.seqs.end < end
                } else {
                    page.seqs.start > 0
                },
                first_seq: page.seqs.start,
                last_seq: page.seqs.end.cast_signed() - 1,
            })
        });
        page.await
    }
}

/// Gives one attempt with the boundary and time of every token.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Replay {
    pub session_id: String,
    /// The attempt's seq, as `session.stats` lists it.
    pub seq: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Replayed {
    pub turn: u64,
    pub step: u64,
    /// Compact records.
    pub stream: Vec<Record>,
}

impl Method for Replay {
    const NAME: &str = "session.replay";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Replayed;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<Replayed, ApiError> {
        let attempt = ops
            .store
            .read(move |store| caller.session(store, &self.session_id)?.attempt(self.seq))
            .await?;
        Ok(Replayed { turn: attempt.at.turn, step: attempt.at.step, stream: attempt.stream })
    }
}

/// Gives a session's timing, token and storage figures, and lists its attempts.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SessionStats {
    pub session_id: String,
    /// Count only events from this seq on, and leave `storage`, `own` and `inherited` out.
    pub from_seq: Option<u64>,
    /// Count only events before this one, and leave the same out.
    pub before_seq: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionFigures {
    pub session_id: String,
    /// The last event counted.
    pub last_seq: i64,
    #[serde(flatten)]
    pub stats: Stats,
    /// Of the same attempts.
    pub pace: Pace,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub storage: Option<Usage>,
}

impl SessionFigures {
    pub(super) fn new(session: &Session<'_>, stats: Stats, storage: Option<Usage>) -> Self {
        let (session_id, events) = (session.info().id.clone(), session.info().events);
        Self { session_id, last_seq: events.cast_signed() - 1, pace: stats.pace(), stats, storage }
    }
}

impl Method for SessionStats {
    const NAME: &str = "session.stats";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = SessionFigures;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<SessionFigures, ApiError> {
        let figures = ops.store.read(move |store| {
            let session = caller.session(store, &self.session_id)?;
            if self.from_seq.is_none() && self.before_seq.is_none() {
                let (stats, usage) = session.stats()?;
                return Ok(SessionFigures::new(&session, stats, Some(usage)));
            }
            let end = self.before_seq.unwrap_or(u64::MAX).min(session.info().events);
            let stats = session.stats_of(self.from_seq.unwrap_or(0)..end)?;
            Ok(SessionFigures {
                last_seq: end.cast_signed() - 1,
                ..SessionFigures::new(&session, stats, None)
            })
        });
        figures.await
    }
}
