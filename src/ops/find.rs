//! Finding sessions, and text in them.

use dsh_storage::SessionInfo;
pub use dsh_storage::store::Filter;
use dsh_storage::store::{self, Hits, Pattern, Wanted};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Context, Info, Method, Scope};
use crate::{ApiError, limits};

impl Context {
    /// The caller's sessions that meet a filter. `session_id` must be one that it reaches.
    pub(super) async fn wanted(
        &self,
        mut filter: Filter,
        mut session_id: Option<String>,
    ) -> Result<Wanted, ApiError> {
        filter.check()?;
        if let Some(id) = session_id.clone() {
            let caller = self.caller.clone();
            self.ops.store.blocking(move |store| caller.session(store, &id).map(drop)).await?;
        }
        // These only lead to an index. What the caller reaches is checked for each session.
        match self.caller.token().map(|token| (token.user(), &token.grant.session)) {
            Some((_, Some(only))) => session_id = Some(only.id.clone()),
            Some((user, None)) => drop(filter.user.get_or_insert_with(|| user.to_owned())),
            None => {}
        }
        let caller = self.caller.clone();
        let is_reachable = Box::new(move |info: &SessionInfo| caller.reaches_info(Some(info)));
        Ok(Wanted { filter, id: session_id, is_reachable })
    }
}

/// Lists sessions, most recently updated first.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct List {
    /// The `nextCursor` of the previous page.
    pub cursor: Option<String>,
    /// 100 unless given, and at most 1,000.
    pub limit: Option<usize>,
    /// Only sessions whose title or id holds this, in any case.
    pub query: Option<String>,
    /// Only sessions whose id starts with this, in order of id.
    pub id_prefix: Option<String>,
    #[serde(flatten)]
    pub filter: Filter,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    pub items: Vec<Info>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next_cursor: Option<String>,
}

impl Method for List {
    const NAME: &str = "session.list";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Listing;

    async fn run(self, context: Context) -> Result<Listing, ApiError> {
        let limit = self.limit.unwrap_or(100).clamp(1, limits::LIST_ITEMS);
        let by_user = Filter { user: self.filter.user.clone(), ..Filter::default() };
        let is_quick = self.query.is_none() && self.filter == by_user;
        let (wanted, ops) = (context.wanted(self.filter, None).await?, context.ops);
        let list = move |store: &store::Store| {
            let (cursor, query) =
                (self.cursor.as_deref(), self.query.unwrap_or_default().to_lowercase());
            let holds = |text: &String| query.is_empty() || text.to_lowercase().contains(&query);
            let is_named = |info: &SessionInfo| info.title.iter().chain([&info.id]).any(holds);
            match &self.id_prefix {
                Some(prefix) => store.list_starting_with(prefix, cursor, limit, |info| {
                    wanted.has(info) && is_named(info)
                }),
                None => store.list_wanted(&wanted, cursor, limit, is_named),
            }
        };
        let store::Listing { sessions, next_cursor } =
            if is_quick { ops.store.blocking(list).await } else { ops.store.read(list).await }?;
        let running = ops.hub.running()?;
        let describe = |info: SessionInfo| {
            let is_running = running.contains(&info.id);
            Info::new(info, is_running)
        };
        Ok(Listing { items: sessions.into_iter().map(describe).collect(), next_cursor })
    }
}

/// Finds text in prompts, answers, reasoning, and tools' arguments and results. There is one item for
/// each event that has it, newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Search {
    /// Any piece of text, in any case.
    #[serde(default)]
    #[schema(required)]
    pub query: String,
    /// The query is a regular expression, with no look-around or back-references.
    pub regex: Option<bool>,
    /// Only in this session, with what it inherited.
    pub session_id: Option<String>,
    /// The `nextCursor` of the previous page.
    pub cursor: Option<String>,
    /// 50 unless given, and at most 1,000.
    pub limit: Option<usize>,
    #[serde(flatten)]
    pub filter: Filter,
}

impl Method for Search {
    const NAME: &str = "session.search";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Hits;

    async fn run(self, context: Context) -> Result<Hits, ApiError> {
        let limit = self.limit.unwrap_or(50).clamp(1, limits::LIST_ITEMS);
        let wanted = context.wanted(self.filter, self.session_id).await?;
        let search = move |store: &store::Store| {
            let pattern = Pattern::new(&self.query, self.regex == Some(true))?;
            store.search(&pattern, &wanted, self.cursor.as_deref(), limit)
        };
        context.ops.store.survey(search).await
    }
}
