//! What a sync remembers: which imported sessions have been deleted, and which files it has read.
//! Both are kept as hashes, so that neither holds an id or a path.

use std::collections::BTreeMap;

use super::{Commit, Result, Store};
use crate::ContentId;

/// By the name of each file, any text that changes when the file does.
pub type Stamps = BTreeMap<String, String>;

pub(super) fn tombstone_of(id: &str, created_at: i64) -> u128 {
    ContentId::of(format!("{created_at} {id}").as_bytes()).fingerprint()
}

fn hash(text: &str) -> u64 {
    ContentId::of(text.as_bytes()).fingerprint() as u64
}

impl Store {
    /// Whether a session of this id and age was imported, and then deleted.
    pub(crate) fn was_deleted(&self, id: &str, created_at: i64) -> Result<bool> {
        self.backend.read(|txn| txn.has_tombstone(tombstone_of(id, created_at)))
    }

    /// The files whose stamps are not those that were last noted.
    pub fn changed_files(&self, stamps: &Stamps) -> Result<Vec<String>> {
        let files = Vec::from_iter(stamps.keys().map(|name| hash(name)));
        let noted = self.backend.read(|txn| txn.stamps(&files))?;
        let changed =
            stamps.iter().zip(noted).filter(|((_, now), noted)| *noted != Some(hash(now)));
        Ok(changed.map(|((name, _), _)| name.clone()).collect())
    }

    pub fn note_stamps(&self, stamps: &Stamps) -> Commit<()> {
        let hashes = Vec::from_iter(stamps.iter().map(|(name, stamp)| (hash(name), hash(stamp))));
        self.backend.submit(Box::new(move |txn| {
            hashes.iter().try_for_each(|&(file, stamp)| txn.put_stamp(file, stamp))
        }))
    }
}
