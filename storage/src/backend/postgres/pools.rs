//! The connections, and whether the database answers. They run on a thread of their own, so that the
//! store can be called from any thread, with or without an async runtime.

use std::time::Duration;

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::address;
use crate::backend::{Result, StoreError};

const READERS: usize = 8;
pub(super) const WRITERS: usize = 4;
/// A link can die without a word, so the database is asked this often whether it is there.
const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBE_AGAIN_AFTER: Duration = Duration::from_millis(200);
const PROBE_WITHIN: Duration = Duration::from_secs(3);
/// For a connection that has died while the others live. Vacuuming a large store may take longer.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// Which connections to use. None can starve another.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Reading,
    Writing,
    Roster,
}

pub(super) struct Pools {
    pools: [Pool; 3],
    fault: watch::Receiver<Option<StoreError>>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

/// The driver's own message is only the kind of error.
pub(super) fn unavailable(error: &(dyn std::error::Error + 'static)) -> StoreError {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    StoreError::Unavailable(format!("Postgres: {cause}"))
}

fn silent() -> StoreError {
    StoreError::Unavailable("Postgres does not answer".to_owned())
}

async fn probe(pool: &Pool) -> Result<()> {
    let asking = async { Ok::<_, PoolError>(pool.get().await?.batch_execute("").await?) };
    timeout(PROBE_WITHIN, asking).await.map_err(|_| silent())?.map_err(|error| unavailable(&error))
}

async fn keep_probing(pools: [Pool; 3], fault: watch::Sender<Option<StoreError>>) {
    loop {
        let was_away = fault.borrow().is_some();
        sleep(if was_away { PROBE_AGAIN_AFTER } else { PROBE_EVERY }).await;
        let outcome = probe(&pools[Use::Roster as usize]).await;
        match (&outcome, was_away) {
            (Err(error), false) => {
                tracing::error!(%error, "refusing work until the database is back")
            }
            (Ok(()), true) => tracing::info!("the database is back"),
            _ => {}
        }
        if outcome.is_err() {
            pools.iter().for_each(|pool| drop(pool.retain(|_, _| false)));
        }
        fault.send_replace(outcome.err());
    }
}

impl Pools {
    pub fn new(url: &str) -> Result<Self> {
        let (config, tls) = address::parse(url)?;
        let pools = [READERS, WRITERS, 2].map(|size| {
            let pool = Pool::builder(Manager::new(config.clone(), tls.clone())).max_size(size);
            pool.build().expect("only timeouts could be refused")
        });
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("dsh-postgres")
            .enable_all()
            .build()?;
        let (sender, fault) = watch::channel(None);
        runtime.spawn(keep_probing(pools.clone(), sender));
        Ok(Self { pools, fault, runtime: Some(runtime) })
    }

    pub fn fault(&self) -> Option<StoreError> {
        self.fault.borrow().clone()
    }

    /// Blocks this thread until `work` ends, the database is found to be away, or `patience` runs out.
    pub fn wait<T>(&self, patience: Duration, work: impl Future<Output = T>) -> Result<T> {
        let (_context, mut fault) = (self.runtime.as_ref().map(Runtime::enter), self.fault.clone());
        let waiting = async {
            tokio::select! {
                biased;
                Ok(fault) = fault.wait_for(Option::is_some) => Err(fault.clone().unwrap_or_else(silent)),
                value = timeout(patience, work) => value.map_err(|_| silent()),
            }
        };
        // The caller may be a task of another runtime, whose budget would never be renewed here.
        pollster::block_on(tokio::task::unconstrained(waiting))
    }

    pub fn connection(&self, purpose: Use) -> Result<Object> {
        self.wait(PATIENCE, self.pools[purpose as usize].get())?
            .map_err(|error| unavailable(&error))
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        // Waiting for it is not allowed inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
