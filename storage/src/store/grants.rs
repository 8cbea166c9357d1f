//! What users' tokens allow. The store keeps each grant as the text that it is given.

use super::{Commit, GrantKey, Result, Store, StoreError};

impl Store {
    pub fn add_grant(&self, key: GrantKey, grant: String) -> Commit<()> {
        self.backend.submit(Box::new(move |txn| txn.put_grant(&key, grant.as_bytes())))
    }

    /// It may have expired: those stay until [`Self::remove_expired_grants`].
    pub fn grant(&self, key: &GrantKey) -> Result<Option<String>> {
        let bytes = self.backend.read(|txn| txn.grant(key))?;
        bytes.map(String::from_utf8).transpose().map_err(StoreError::damaged)
    }

    pub fn remove_grants(&self, user: &str) -> Commit<()> {
        let user = user.to_owned();
        self.backend.submit_removal(Box::new(move |txn| txn.remove_grants(&user)))
    }

    pub fn remove_expired_grants(&self) -> Commit<()> {
        self.backend.submit_removal(Box::new(|txn| txn.remove_expired_grants(crate::now_ms())))
    }
}
