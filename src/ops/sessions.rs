//! Finding, changing, forking and removing sessions.

use std::collections::BTreeMap;

use dsh_storage::log::{SessionKind, Version, short_id};
use dsh_storage::{SessionInfo, StoreError, limits::TITLE_CHARS, store};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{Accepted, Context, Method, Scope};
use crate::agent::{Action, Settings, SettingsChange};
use crate::{ApiError, ErrorCode};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionId {
    pub session_id: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    pub session_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub title: Option<String>,
    pub created_at: i64,
    /// The time of its last event.
    pub updated_at: i64,
    pub running: bool,
    /// -1 if it has no events.
    pub last_seq: i64,
    /// The format of its log.
    pub version: u8,
    /// Its log has an older format, so it is continued through a fork.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_fork: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub parent_session_id: Option<String>,
    #[serde(default)]
    #[schema(required)]
    pub kind: SessionKind,
    /// The folder of its project.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub cwd: Option<String>,
    /// Those that it has asked, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// Its info cannot be read. It can still be deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub damaged: bool,
}

impl Info {
    pub(super) fn new(info: SessionInfo, running: bool) -> Self {
        let SessionInfo {
            id,
            version,
            parent,
            title,
            created_at,
            updated_at,
            events,
            damaged,
            labels,
            kind,
            cwd,
            models,
            ..
        } = info;
        let last_seq = events.cast_signed() - 1;
        Self {
            session_id: id,
            title,
            created_at,
            updated_at,
            running,
            last_seq,
            version,
            needs_fork: !damaged && !Version(version).is_current(),
            parent_session_id: parent,
            kind,
            cwd,
            models,
            user: labels.user,
            metadata: labels.metadata,
            damaged,
        }
    }
}

/// Changes the settings that are given, from the next turn on. Null returns one to its default.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Configure {
    pub session_id: String,
    /// Replaces all of the session's metadata, at once.
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    #[schema(value_type = Settings)]
    pub change: SettingsChange,
}

fn null_as_empty<'de, D: Deserializer<'de>>(
    json: D,
) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    Ok(Some(Option::deserialize(json)?.unwrap_or_default()))
}

impl Method for Configure {
    const NAME: &str = "session.configure";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        context
            .act(
                &self.session_id,
                Action::Configure { settings: self.change, metadata: self.metadata },
            )
            .await
    }
}

/// Gives one session's info and settings.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Get {
    pub session_id: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Details {
    #[serde(flatten)]
    pub info: Info,
    pub settings: Settings,
}

impl Method for Get {
    const NAME: &str = "session.get";
    const SCOPE: Scope = Scope::Read;
    const NEEDS_CALLER: bool = true;
    type Value = Details;

    async fn run(self, Context { ops, caller, .. }: Context) -> Result<Details, ApiError> {
        let hub = ops.hub.clone();
        let details = ops.store.read(move |store| {
            let session = caller.session(store, &self.session_id)?;
            let settings = match Settings::stored(session.settings()?.as_deref()) {
                Some(settings) => settings,
                None => Settings::logged(&session.outline_at(session.info().events)?),
            };
            Ok(Details {
                info: Info::new(session.info().clone(), hub.is_running(&self.session_id)),
                settings,
            })
        });
        details.await
    }
}

/// Sets a session's title.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rename {
    pub session_id: String,
    /// Up to 200 characters.
    pub title: String,
}

impl Method for Rename {
    const NAME: &str = "session.rename";
    const SCOPE: Scope = Scope::Write;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        let title = checked_title(&self.title)?;
        context.act(&self.session_id, Action::Rename { title }).await
    }
}

pub(super) fn checked_title(title: &str) -> Result<String, ApiError> {
    let title = title.split_whitespace().collect::<Vec<_>>().join(" ");
    if !(1..=TITLE_CHARS).contains(&title.chars().count()) {
        return Err(ErrorCode::BadRequest
            .because(format!("a title must be 1 to {TITLE_CHARS} characters long")));
    }
    Ok(title)
}

/// Starts a new session from this one's events, sharing their storage.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Fork {
    pub session_id: String,
    /// The last event to inherit. All of them unless given.
    pub at_seq: Option<u64>,
}

impl Method for Fork {
    const NAME: &str = "session.fork";
    const SCOPE: Scope = Scope::Write;
    type Value = SessionId;

    async fn run(self, context: Context) -> Result<SessionId, ApiError> {
        let (caller, id) = (context.caller.clone(), short_id());
        let fork = move |store: &store::Store| {
            let parent = caller.session(store, &self.session_id)?;
            if !caller.reaches(&id, parent.info().labels.user.as_deref()) {
                return Ok(None);
            }
            store.fork_session(&parent, self.at_seq, &id).map(|()| Some(id))
        };
        let unreachable = || ErrorCode::Forbidden.because("a token for one session cannot fork it");
        context.announce(context.ops.store.read(fork).await?.ok_or_else(unreachable)?).await
    }
}

/// Deletes a session, first stopping its turn. Its forks keep what they inherited.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Delete {
    pub session_id: String,
    /// Also delete its forks and subagents, and theirs.
    pub descendants: Option<bool>,
}

impl Method for Delete {
    const NAME: &str = "session.delete";
    const SCOPE: Scope = Scope::Write;
    type Value = Accepted;

    async fn run(self, context: Context) -> Result<Accepted, ApiError> {
        if self.descendants == Some(true) {
            let (caller, id) = (context.caller.clone(), self.session_id.clone());
            let find = move |store: &store::Store| match caller.session(store, &id) {
                Err(missing @ StoreError::NotFound(_)) => Err(missing),
                _ => store.descendants(&id, |info| caller.reaches_info(Some(info))),
            };
            // Children first, so that a call that was cut short can be made again.
            for info in context.ops.store.read(find).await?.iter().rev() {
                match context.submit(&info.id, Action::Delete).await {
                    Err(error) if error.code != ErrorCode::SessionNotFound => return Err(error),
                    _ => {}
                }
            }
        }
        context.act(&self.session_id, Action::Delete).await
    }
}
