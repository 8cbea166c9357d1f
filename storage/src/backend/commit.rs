//! The outcome of a write, for callers with or without an async runtime.

use std::future::IntoFuture;
use std::pin::Pin;

use super::{Result, StoreError};

/// A write on its way to disk. Wait for it, or await it; dropping it does not stop the write.
#[must_use = "a write may fail, and is not durable until it is waited for"]
pub struct Commit<T>(oneshot::Receiver<Result<T>>);

fn stopped<T>(_: oneshot::RecvError) -> Result<T> {
    Err(StoreError::Unavailable("the store is not open for writing".to_owned()))
}

impl<T> Commit<T> {
    pub fn wait(self) -> Result<T> {
        self.0.recv().unwrap_or_else(stopped)
    }

    /// A commit, and the way to tell it how the write went.
    pub(crate) fn pending() -> (oneshot::Sender<Result<T>>, Self) {
        let (reply, outcome) = oneshot::channel();
        (reply, Self(outcome))
    }

    pub(crate) fn ready(result: Result<T>) -> Self {
        let (reply, commit) = Self::pending();
        reply.send(result).ok();
        commit
    }

    pub(crate) fn refused(error: StoreError) -> Self {
        Self::ready(Err(error))
    }
}

impl<T: Send + 'static> IntoFuture for Commit<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.0.await.unwrap_or_else(stopped) })
    }
}
