//! Who is calling, and what they may reach.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dsh_storage::store::GrantKey;
use dsh_storage::{Session, SessionInfo, Store, StoreError, now_ms};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::config::Limits;
use crate::{ApiError, ErrorCode};

/// Who may call a method. A user's token also reaches only that user's sessions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Only the service's own token.
    Operator,
    /// Also a user's token, unless that is read-only.
    Write,
    /// Any token.
    Read,
}

#[derive(Clone)]
pub enum Caller {
    /// Has the service's own token, or is in its process.
    Operator,
    User(Arc<UserToken>),
}

/// A caller, as one node names it to another.
#[derive(Serialize, Deserialize)]
pub enum Credential {
    Operator,
    User(GrantKey),
}

/// What a token was minted with.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub session: Option<OneSession>,
    pub is_read_only: bool,
    /// Those of the sessions that it creates, as they are stored.
    pub settings: String,
    /// The tools whose calls it may answer or approve.
    pub tools: Vec<String>,
    /// The providers that it may call through the proxy.
    #[serde(default)]
    pub proxy: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct OneSession {
    pub id: String,
    /// It belonged to nobody when the token was minted.
    pub has_no_user: bool,
}

pub struct UserToken {
    pub(super) user: Arc<User>,
    pub(super) key: GrantKey,
    pub(super) revoked: CancellationToken,
    pub grant: Grant,
}

/// What all of one user's tokens share.
pub(super) struct User {
    name: String,
    pub revoked: Mutex<CancellationToken>,
    /// Those that are in use, and some that were.
    pub tokens: Mutex<Vec<Weak<UserToken>>>,
    turns: Allowance,
    sockets: Allowance,
}

struct Allowance {
    most: usize,
    free: Arc<Semaphore>,
}

/// One of a user's running turns or sockets, for as long as it is held.
pub struct UserSlot {
    _permit: OwnedSemaphorePermit,
    _keeps_the_count: Arc<User>,
}

impl User {
    pub fn new(name: &str, limits: &Limits) -> Self {
        let [turns, sockets] = [limits.user_running_turns, limits.user_sockets].map(|most| {
            Allowance { most, free: Semaphore::new(most.min(Semaphore::MAX_PERMITS)).into() }
        });
        Self {
            name: name.to_owned(),
            revoked: Mutex::default(),
            tokens: Mutex::default(),
            turns,
            sockets,
        }
    }

    fn take(self: &Arc<Self>, allowance: &Allowance, things: &str) -> Result<UserSlot, ApiError> {
        let permit = allowance.free.clone().try_acquire_owned().map_err(|_| {
            ErrorCode::LimitReached.because(format!("a user may have {} {things}", allowance.most))
        })?;
        Ok(UserSlot { _permit: permit, _keeps_the_count: self.clone() })
    }
}

impl UserToken {
    pub fn user(&self) -> &str {
        &self.user.name
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.is_cancelled()
    }

    /// Asks the store, since news of a revocation on another node may not have come yet. It blocks.
    pub fn is_revoked_in(&self, store: &Store) -> Result<bool, StoreError> {
        if store.roster().is_some() && store.grant(&self.key)?.is_none() {
            self.revoked.cancel();
        }
        Ok(self.is_revoked())
    }
}

impl Caller {
    pub fn token(&self) -> Option<&UserToken> {
        if let Self::User(token) = self { Some(token) } else { None }
    }

    pub fn credential(&self) -> Credential {
        self.token().map_or(Credential::Operator, |token| Credential::User(token.key.clone()))
    }

    pub fn check(&self, scope: Scope) -> Result<(), ApiError> {
        match (self.token(), scope) {
            (Some(_), Scope::Operator) => {
                Err(ErrorCode::Forbidden.because("a user's token cannot do this"))
            }
            (Some(token), Scope::Write) if token.grant.is_read_only => {
                Err(ErrorCode::Forbidden.because("this token can only read"))
            }
            _ => Ok(()),
        }
    }

    /// `owner` is the session's user.
    pub fn reaches(&self, session_id: &str, owner: Option<&str>) -> bool {
        let Some(token) = self.token() else { return true };
        let is_own = owner == Some(token.user());
        match &token.grant.session {
            None => is_own,
            Some(only) => {
                only.id == session_id && (is_own || (only.has_no_user && owner.is_none()))
            }
        }
    }

    /// `None` stands for a session whose info is damaged, and which is therefore no user's.
    pub fn reaches_info(&self, info: Option<&SessionInfo>) -> bool {
        match info {
            Some(info) => self.reaches(&info.id, info.labels.user.as_deref()),
            None => self.token().is_none(),
        }
    }

    /// Looks a session up. One that the caller does not reach looks like none.
    pub fn session<'s>(&self, store: &'s Store, id: &str) -> Result<Session<'s>, StoreError> {
        let found = store.session(id);
        let is_hidden = match &found {
            Ok(session) => !self.reaches_info(Some(session.info())),
            Err(StoreError::Damaged { .. }) => !self.reaches_info(None),
            Err(_) => false,
        };
        if is_hidden { Err(StoreError::NotFound(id.to_owned())) } else { found }
    }

    pub fn may_answer(&self, tool: &str) -> bool {
        self.token().is_none_or(|token| {
            !token.grant.is_read_only && token.grant.tools.iter().any(|name| name == tool)
        })
    }

    pub fn turn_slot(&self) -> Result<Option<UserSlot>, ApiError> {
        self.token().map(|it| it.user.take(&it.user.turns, "turns running")).transpose()
    }

    pub fn socket_slot(&self) -> Result<Option<UserSlot>, ApiError> {
        self.token().map(|it| it.user.take(&it.user.sockets, "sockets and streams")).transpose()
    }

    /// Resolves when the token expires or is revoked, with the error that says so.
    pub async fn lapse(self) -> ApiError {
        let Some(token) = self.token() else { return std::future::pending().await };
        let left = Duration::from_millis((token.key.expires_at - now_ms()).max(0).cast_unsigned());
        match tokio::time::timeout(left, token.revoked.cancelled()).await {
            Ok(()) => ErrorCode::Unauthorized.because("the token has been revoked"),
            Err(_) => ErrorCode::Unauthorized.because("the token has expired"),
        }
    }
}
