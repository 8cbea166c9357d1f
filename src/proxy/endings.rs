//! Lets a client's next request wait until its last one is on disk.

use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// The exchanges that are over for their clients, but not yet on disk, each with its owner. A client's
/// next request must wait for those, or it would not find what it continues.
#[derive(Default)]
pub struct Endings(Mutex<Vec<(u128, CancellationToken)>>);

impl Endings {
    pub fn add(&self, owner: u128, stored: &CancellationToken) {
        let mut all = self.0.lock();
        all.retain(|(_, stored)| !stored.is_cancelled());
        all.push((owner, stored.clone()));
    }

    pub async fn wait(&self, owner: u128) {
        const PATIENCE: Duration = Duration::from_secs(2);
        let own: Vec<_> =
            self.0.lock().iter().filter(|it| it.0 == owner).map(|it| it.1.clone()).collect();
        if tokio::time::timeout(PATIENCE, join_all(own.iter().map(CancellationToken::cancelled)))
            .await
            .is_err()
        {
            // Those that were not ending after all are not waited for twice.
            own.iter().for_each(CancellationToken::cancel);
        }
    }
}
