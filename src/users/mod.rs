//! Users' tokens: minting, checking and revoking them.

mod caller;

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use dsh_storage::store::GrantKey;
use dsh_storage::{ContentId, StoreError, json, now_ms};
use parking_lot::Mutex;

use caller::User;
pub use caller::{Caller, Grant, OneSession, Scope, UserSlot, UserToken};

use crate::config::Limits;
use crate::shared_store::SharedStore;

pub const PREFIX: &str = "dshu.";
const SWEEP_EVERY_MS: i64 = 10 * 60 * 1000;

pub(crate) struct Users {
    store: SharedStore,
    limits: Limits,
    /// Those with a call, a socket or a turn under way, and some that have gone.
    present: Mutex<HashMap<String, Weak<User>>>,
    swept_at: AtomicI64,
}

/// A token spells out its user and its expiry, which lead to its grant. The digest covers both.
fn key_of(token: &str) -> Option<GrantKey> {
    let mut parts = token.strip_prefix(PREFIX)?.split('.');
    let user = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(parts.next()?).ok()?).ok()?;
    let expires_at = parts.next()?.parse().ok()?;
    Some(GrantKey { user, expires_at, digest: ContentId::of(token.as_bytes()) })
}

impl Users {
    pub fn new(store: SharedStore, limits: Limits) -> Self {
        Self { store, limits, present: Mutex::default(), swept_at: AtomicI64::new(0) }
    }

    pub async fn mint(
        &self,
        user: &str,
        expires_at: i64,
        grant: &Grant,
    ) -> Result<String, StoreError> {
        if now_ms() - self.swept_at.load(Ordering::Relaxed) > SWEEP_EVERY_MS {
            self.swept_at.store(now_ms(), Ordering::Relaxed);
            self.store.remove_expired_grants().await?;
        }
        let (name, secret) = (BASE64_URL_SAFE_NO_PAD.encode(user), uuid::Uuid::new_v4().simple());
        let token = format!("{PREFIX}{name}.{expires_at}.{secret}");
        let digest = ContentId::of(token.as_bytes());
        let key = GrantKey { user: user.to_owned(), expires_at, digest };
        self.store.add_grant(key, json::to_string(grant)).await?;
        Ok(token)
    }

    /// `None` unless the token was minted here, and has neither expired nor been revoked.
    pub fn authenticate(&self, token: &str) -> Option<Caller> {
        let key = key_of(token).filter(|key| now_ms() < key.expires_at)?;
        // Taken before the store is read, so that a revocation in between is not missed.
        let user = self.user(&key.user);
        let revoked = user.revoked.lock().clone();
        let grant = json::parse(&self.store.grant(&key).ok()??).ok()?;
        Some(Caller::User(Arc::new(UserToken { user, expires_at: key.expires_at, grant, revoked })))
    }

    /// Ends every token that the user has now, and closes what they have opened.
    pub async fn revoke(&self, user: &str) -> Result<(), StoreError> {
        self.store.remove_grants(user).await?;
        std::mem::take(&mut *self.user(user).revoked.lock()).cancel();
        Ok(())
    }

    fn user(&self, name: &str) -> Arc<User> {
        let mut present = self.present.lock();
        if let Some(user) = present.get(name).and_then(Weak::upgrade) {
            return user;
        }
        if present.len() == present.capacity() {
            present.retain(|_, user| user.strong_count() > 0);
        }
        let user = Arc::new(User::new(name, &self.limits));
        present.insert(name.to_owned(), Arc::downgrade(&user));
        user
    }
}
