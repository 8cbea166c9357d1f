//! Slow work on blocking threads, of which no one kind may take them all.

use std::any::Any;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::ApiError;

/// Reading this much takes under a millisecond, and a client would notice a change of threads.
const IN_PLACE_BYTES: usize = 128 << 10;

/// Runs a few jobs at a time on blocking threads, in order of arrival.
#[derive(Clone)]
pub(crate) struct Lane(Arc<Semaphore>);

impl Lane {
    pub fn new(jobs_at_once: usize) -> Self {
        Self(Arc::new(Semaphore::new(jobs_at_once)))
    }

    /// If the future is dropped while it waits for its turn, `job` never runs.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let place = self.0.clone().acquire_owned().await.expect("the semaphore is never closed");
        // A job that has started cannot be stopped, so it keeps its place even if its caller leaves.
        let running = apart(move || {
            let _place = place;
            job()
        });
        running.await
    }
}

/// Runs `job` on a blocking thread. Its type is hidden, as the runtime's code is compiled again for each.
pub(crate) async fn apart<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let job: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(job()));
    Ok(*tokio::task::spawn_blocking(job).await?.downcast().expect("it is what the job gave"))
}

/// The same for a job that reads so many bytes, unless it is too small to hold up the thread.
pub(crate) async fn apart_if_large<T: Send + 'static>(
    bytes: usize,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    if bytes <= IN_PLACE_BYTES { Ok(job()) } else { apart(job).await }
}
