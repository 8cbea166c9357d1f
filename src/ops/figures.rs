//! Attempts across sessions: one row for each, or figures for each group of them.

use std::collections::BTreeMap;

use dsh_storage::log::{AttemptOutcome, SessionKind};
use dsh_storage::store::Wanted;
use dsh_storage::view::{Name, Pace, Samples, Tally, Timing, day_of};
use dsh_storage::{SessionInfo, Store, StoreError};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::usage::date_of;
use super::{Context, Filter, Method, Scope};
use crate::{ApiError, limits};

/// The attempts that a filter asks for. Its model and its times are held against each attempt.
struct Asked {
    sessions: Wanted,
    filter: Filter,
}

/// One attempt, with what is needed to name it.
struct Found<'a> {
    session: &'a SessionInfo,
    tally: &'a Tally,
    timing: &'a Timing,
}

impl Found<'_> {
    fn text(&self, name: Option<Name>) -> Option<&str> {
        name.map(|name| self.tally.stopwatch.text(name))
    }

    fn provider(&self) -> Option<&str> {
        self.text(self.timing.route.map(|(provider, _)| provider))
    }

    fn model(&self) -> Option<&str> {
        self.text(self.timing.route.map(|(_, model)| model))
    }
}

struct Read {
    next_cursor: Option<String>,
    damaged_sessions: u64,
}

impl Asked {
    async fn new(context: &Context, filter: Filter, id: Option<String>) -> Result<Self, ApiError> {
        filter.check()?;
        let of_sessions = Filter { updated_before: None, model: None, ..filter.clone() };
        Ok(Self { sessions: context.wanted(of_sessions, id).await?, filter })
    }

    /// Visits the attempts of one page of sessions.
    fn read(
        &self,
        store: &Store,
        cursor: Option<&str>,
        limit: usize,
        mut visit: impl FnMut(Found<'_>),
    ) -> Result<Read, StoreError> {
        let listing = store.list_wanted(&self.sessions, cursor, limit, |_| true)?;
        let ids = Vec::from_iter(listing.sessions.into_iter().map(|info| info.id));
        let damaged_sessions = store.for_each_tally(&ids, |session, tally| {
            let all = tally.calls().map(|timing| Found { session: session.info(), tally, timing });
            let is_asked = |found: &Found<'_>| {
                self.filter.spans(found.timing.started_at)
                    && self.filter.model.as_deref().is_none_or(|model| found.model() == Some(model))
            };
            if (self.sessions.is_reachable)(session.info()) {
                all.filter(is_asked).for_each(&mut visit);
            }
        })?;
        Ok(Read { next_cursor: listing.next_cursor, damaged_sessions })
    }
}

/// Gives one flat row for each attempt and each summary, without those that a fork inherited. `model`,
/// `updatedAfter` and `updatedBefore` are held against each attempt.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ListAttempts {
    pub session_id: Option<String>,
    /// The `nextCursor` of the previous page.
    pub cursor: Option<String>,
    /// How many sessions a page covers: 100 unless given, and at most 1,000.
    pub limit: Option<usize>,
    #[serde(flatten)]
    pub filter: Filter,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptListing {
    /// The most recently updated session first, and each in order.
    pub items: Vec<AttemptRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next_cursor: Option<String>,
    /// How many were left out.
    pub damaged_sessions: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    #[default]
    Answer,
    Summary,
}

/// What is not known is null.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptRow {
    pub session_id: String,
    pub seq: u64,
    pub turn: u64,
    pub step: u64,
    pub purpose: Purpose,
    pub kind: SessionKind,
    pub user: Option<String>,
    pub project: Option<String>,
    pub provider: Option<String>,
    pub model: Option<String>,
    /// The model that the provider named.
    pub answered_by: Option<String>,
    pub outcome: AttemptOutcome,
    /// Its code.
    pub failure: Option<String>,
    /// When the request was made, in ISO 8601. The times that follow count from then.
    pub started_at: Option<String>,
    pub first_token_ms: Option<u64>,
    pub duration_ms: u64,
    /// Of the waits for a token, and for the end after the last.
    pub longest_gap_ms: Option<u64>,
    /// How many of those waits were half a second or more.
    pub stalls: u64,
    pub tokens_per_second: Option<f64>,
    pub deltas: u64,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cache_read_tokens: Option<u64>,
    pub cache_write_tokens: Option<u64>,
}

impl From<Found<'_>> for AttemptRow {
    fn from(found: Found<'_>) -> Self {
        let Found { session, timing, .. } = found;
        let [input_tokens, output_tokens, cache_read_tokens, cache_write_tokens] = timing.tokens;
        let started_at = Timestamp::from_millisecond(timing.started_at).ok();
        Self {
            session_id: session.id.clone(),
            seq: timing.seq,
            turn: timing.turn,
            step: timing.step,
            purpose: if timing.is_summary { Purpose::Summary } else { Purpose::Answer },
            kind: session.kind,
            user: session.labels.user.clone(),
            project: session.cwd.clone(),
            provider: found.provider().map(str::to_owned),
            model: found.model().map(str::to_owned),
            answered_by: found.text(timing.answered_by).map(str::to_owned),
            outcome: timing.outcome,
            failure: found.text(timing.failure).map(str::to_owned),
            started_at: started_at.map(|time| format!("{time:.3}")),
            first_token_ms: timing.first_token_ms,
            duration_ms: timing.duration_ms,
            longest_gap_ms: timing.longest_gap_ms,
            stalls: timing.stalls,
            tokens_per_second: timing.tokens_per_second(),
            deltas: timing.deltas,
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
        }
    }
}

impl Method for ListAttempts {
    const NAME: &str = "attempt.list";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = AttemptListing;

    async fn run(self, context: Context) -> Result<AttemptListing, ApiError> {
        let limit = self.limit.unwrap_or(100).clamp(1, limits::LIST_ITEMS);
        let asked = Asked::new(&context, self.filter, self.session_id).await?;
        let list = move |store: &Store| {
            let mut items = Vec::new();
            let Read { next_cursor, damaged_sessions } =
                asked
                    .read(store, self.cursor.as_deref(), limit, |found| items.push(found.into()))?;
            Ok(AttemptListing { items, next_cursor, damaged_sessions })
        };
        context.ops.store.survey(list).await
    }
}

/// Gives figures for the attempts that `attempt.list` would list.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CompareAttempts {
    pub session_id: Option<String>,
    /// There is an item for each combination of these. With none, there is one for them all.
    pub by: Option<Vec<AttemptKey>>,
    #[serde(flatten)]
    pub filter: Filter,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum AttemptKey {
    Model,
    Provider,
    /// In UTC
    Day,
    User,
    Project,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub items: Vec<GroupFigures>,
    /// How many were left out.
    pub damaged_sessions: u64,
}

/// It has the keys that were asked for, where they have a value.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct AttemptGroup {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub day: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub model: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupFigures {
    #[serde(flatten)]
    pub group: AttemptGroup,
    #[serde(flatten)]
    pub pace: Pace,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl AttemptGroup {
    fn of(found: &Found<'_>, by: &[AttemptKey]) -> Self {
        let if_asked =
            |key, value: Option<&str>| value.filter(|_| by.contains(&key)).map(str::to_owned);
        Self {
            day: by.contains(&AttemptKey::Day).then(|| date_of(day_of(found.timing.started_at))),
            user: if_asked(AttemptKey::User, found.session.labels.user.as_deref()),
            project: if_asked(AttemptKey::Project, found.session.cwd.as_deref()),
            provider: if_asked(AttemptKey::Provider, found.provider()),
            model: if_asked(AttemptKey::Model, found.model()),
        }
    }
}

impl Method for CompareAttempts {
    const NAME: &str = "attempt.stats";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Comparison;

    async fn run(self, context: Context) -> Result<Comparison, ApiError> {
        let asked = Asked::new(&context, self.filter, self.session_id).await?;
        let by = self.by.unwrap_or_default();
        let compare = move |store: &Store| {
            let mut groups = BTreeMap::<_, (Samples, [u64; 4])>::new();
            let read = asked.read(store, None, usize::MAX, |found| {
                let (samples, sums) = groups.entry(AttemptGroup::of(&found, &by)).or_default();
                samples.add(found.timing);
                for (sum, tokens) in sums.iter_mut().zip(found.timing.tokens) {
                    *sum = sum.saturating_add(tokens.unwrap_or(0));
                }
            })?;
            let items = groups.into_iter().map(|(group, (samples, sums))| {
                let [input_tokens, output_tokens, cache_read_tokens, cache_write_tokens] = sums;
                GroupFigures {
                    group,
                    pace: samples.pace(),
                    input_tokens,
                    output_tokens,
                    cache_read_tokens,
                    cache_write_tokens,
                }
            });
            Ok(Comparison { items: items.collect(), damaged_sessions: read.damaged_sessions })
        };
        context.ops.store.survey(compare).await
    }
}
