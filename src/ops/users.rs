//! Users: their tokens, and erasing them.

use std::collections::BTreeSet;

use dsh_storage::view::{Label, Labels};
use dsh_storage::{Store, StoreError, now_ms};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Accepted, Context, Method, Operations, Scope};
use crate::agent::{Action, Settings, SettingsChange};
use crate::session::gossip::Report;
use crate::users::{Caller, Grant, OneSession};
use crate::{ApiError, ErrorCode, limits};

const USUAL_TTL_SECONDS: u64 = 3600;
/// Deletes that are made together share a commit.
pub(super) const DELETES_AT_ONCE: usize = 64;

pub(super) fn check_user(user: &str) -> Result<(), ApiError> {
    let labels = Labels { user: Some(user.to_owned()), ..Labels::default() };
    labels.check().map_err(|cause| ErrorCode::BadRequest.because(cause))
}

/// Mints a token that reaches only one user's sessions, for that user's browser.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateToken {
    pub user: String,
    /// It reaches only this session, which need not exist yet. It must not be another user's.
    pub session_id: Option<String>,
    pub read_only: Option<bool>,
    /// An hour unless given, and at most 30 days.
    pub ttl_seconds: Option<u64>,
    /// Those of the sessions that it creates. They get no MCP server unless `mcpServers` names it.
    #[schema(value_type = Option<Settings>)]
    pub settings: Option<SettingsChange>,
    /// The tools whose calls it may answer or approve.
    pub tools: Option<Vec<String>>,
    /// The providers that it may call through the proxy. Not with `sessionId` or `readOnly`.
    pub proxy: Option<Vec<String>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Minted {
    pub token: String,
    /// In Unix milliseconds.
    pub expires_at: i64,
}

fn one_session(store: &Store, id: String, user: &str) -> Result<OneSession, ApiError> {
    let owner = match store.session(&id) {
        Err(StoreError::NotFound(_)) => return Ok(OneSession { id, has_no_user: false }),
        found => found?.info().labels.user.clone(),
    };
    if owner.as_ref().is_some_and(|owner| owner != user) {
        return Err(ErrorCode::BadRequest.because(format!("session {id:?} is another user's")));
    }
    Ok(OneSession { id, has_no_user: owner.is_none() })
}

impl Method for CreateToken {
    const NAME: &str = "token.create";
    const SCOPE: Scope = Scope::Operator;
    type Value = Minted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Minted, ApiError> {
        check_user(&self.user)?;
        let (seconds, most) =
            (self.ttl_seconds.unwrap_or(USUAL_TTL_SECONDS), limits::TOKEN_SECONDS);
        if !(1..=most).contains(&seconds) {
            return Err(
                ErrorCode::BadRequest.because(format!("ttlSeconds must be from 1 to {most}"))
            );
        }
        let mut settings = Settings::default().changed_by(self.settings.unwrap_or_default())?;
        settings.mcp_servers.get_or_insert_default();
        let proxy = self.proxy.unwrap_or_default();
        if !proxy.is_empty() && (self.session_id.is_some() || self.read_only == Some(true)) {
            return Err(ErrorCode::BadRequest
                .because("proxy makes sessions, so it cannot go with sessionId or readOnly"));
        }
        for name in &proxy {
            ops.providers.get(name).map_err(|it| ErrorCode::BadRequest.because(it.message))?;
        }
        let grant = Grant {
            proxy,
            session: self
                .session_id
                .map(|id| one_session(&ops.store, id, &self.user))
                .transpose()?,
            is_read_only: self.read_only == Some(true),
            settings: ops.agents.checked(&settings)?,
            tools: self.tools.unwrap_or_default(),
        };
        let expires_at = now_ms() + seconds.cast_signed() * 1000;
        Ok(Minted { token: ops.users.mint(&self.user, expires_at, &grant).await?, expires_at })
    }
}

/// Ends all of a user's tokens, and closes their sockets.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeTokens {
    pub user: String,
}

impl Operations {
    async fn revoke(&self, user: &str) -> Result<(), StoreError> {
        self.users.revoke(user).await?;
        self.hub.gossip.tell_all(|| Report::Revoked { user: user.to_owned() });
        Ok(())
    }
}

impl Method for RevokeTokens {
    const NAME: &str = "token.revoke";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Accepted, ApiError> {
        check_user(&self.user)?;
        ops.revoke(&self.user).await?;
        Ok(Accepted { accepted: true })
    }
}

/// Removes a user's sessions, forks and tokens, and leaves their usage under no name.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EraseUser {
    pub user: String,
}

/// The user's own, and the descendants that an import gave no user, since they hold the same text.
fn sessions_of(store: &Store, user: &str) -> Result<BTreeSet<String>, StoreError> {
    let (mut found, mut next) = (BTreeSet::new(), store.labelled(Label::User(user))?);
    while let Some(id) = next.pop() {
        if found.insert(id.clone()) {
            let is_nobodys =
                |id: &String| store.session(id).is_ok_and(|it| it.info().labels.user.is_none());
            next.extend(store.children(&id)?.into_iter().filter(is_nobodys));
        }
    }
    Ok(found)
}

/// Says whether the session was still there.
async fn delete(ops: &Operations, id: String) -> Result<bool, ApiError> {
    match ops.agents.act(Caller::Operator, &id, Action::Delete).await {
        Err(error) if error.code == ErrorCode::SessionNotFound => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

impl Method for EraseUser {
    const NAME: &str = "user.erase";
    const SCOPE: Scope = Scope::Operator;
    type Value = Accepted;

    async fn run(self, Context { ops, .. }: Context) -> Result<Accepted, ApiError> {
        check_user(&self.user)?;
        ops.revoke(&self.user).await?;
        // A fork may be made while its parent is being deleted.
        loop {
            let user = self.user.clone();
            let ids = ops.store.read(move |store| sessions_of(store, &user)).await?;
            let deletes =
                stream::iter(ids).map(|id| delete(&ops, id)).buffer_unordered(DELETES_AT_ONCE);
            if !deletes.try_collect::<Vec<_>>().await?.contains(&true) {
                break;
            }
        }
        // Last, since deleting a running session charges its last attempt.
        ops.store.anonymise_usage(&self.user).await?;
        Ok(Accepted { accepted: true })
    }
}
