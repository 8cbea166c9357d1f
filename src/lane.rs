//! Keeps one kind of slow work from taking every blocking thread.

use std::any::Any;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::ApiError;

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
