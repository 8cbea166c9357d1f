//! The runs of `dsh record`. Each has a secret for its URLs, which lead only where it has said.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsh_storage::{ContentId, Store, StoreError};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::provider::Provider;

/// The command renews it well before this, so the URLs of one that was killed soon stop working.
const OPEN_FOR: Duration = Duration::from_secs(60);

pub struct Run {
    pub(super) secret: String,
    pub(super) providers: BTreeMap<String, Arc<Provider>>,
    pub(super) recording: TaskTracker,
    marked: Mutex<HashSet<String>>,
    renewed: Mutex<Instant>,
}

fn fingerprint_of(secret: &str) -> u128 {
    ContentId::of(secret.as_bytes()).fingerprint()
}

impl Run {
    /// What to index a session under, unless that has been done. The store outlasts a restart, and this does not.
    pub(super) fn mark(&self, session_id: &str) -> Option<u128> {
        self.marked.lock().insert(session_id.to_owned()).then(|| fingerprint_of(&self.secret))
    }
}

/// By the digest of their secrets, so that a lookup's time tells nothing.
#[derive(Default)]
pub struct Runs(Mutex<HashMap<ContentId, Arc<Run>>>);

impl Runs {
    pub(super) fn get(&self, secret: &str) -> Option<Arc<Run>> {
        let run = self.0.lock().get(&ContentId::of(secret.as_bytes())).cloned();
        run.filter(|run| run.renewed.lock().elapsed() < OPEN_FOR)
    }

    /// Opens or renews a run.
    pub fn open(&self, secret: String, providers: BTreeMap<String, Arc<Provider>>) {
        let (mut runs, id) = (self.0.lock(), ContentId::of(secret.as_bytes()));
        runs.retain(|other, run| *other == id || run.renewed.lock().elapsed() < OPEN_FOR);
        let new = || Run {
            secret,
            providers,
            recording: TaskTracker::new(),
            marked: Mutex::default(),
            renewed: Instant::now().into(),
        };
        let run = runs.entry(id).or_insert_with(|| new().into());
        *run.renewed.lock() = Instant::now();
    }

    /// Gives its sessions once they are on disk. A process that the program has left behind is not waited for long.
    pub async fn close(&self, secret: &str, store: &Store) -> Result<BTreeSet<String>, StoreError> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let run = self.0.lock().remove(&ContentId::of(secret.as_bytes()));
        if let Some(run) = run {
            run.recording.close();
            tokio::time::timeout(PATIENCE, run.recording.wait()).await.ok();
        }
        Ok(store.fingerprinted(fingerprint_of(secret))?.into_iter().map(|(id, _)| id).collect())
    }
}
