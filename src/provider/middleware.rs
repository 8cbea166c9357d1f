//! Runs a request through a chain of middleware to a provider. Whatever goes wrong on the way
//! becomes one final `finish` chunk, so the agent has no second path for errors.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use dsh_storage::Store;
use dsh_storage::model::{Chunk, Failure};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;

use super::{AttachmentSource, Providers, Request, Witness, failure};
use crate::wire::ChunkStream;

/// A link in the chain. It may change the request, wrap the stream, or answer by itself.
pub trait Middleware: Send + Sync + 'static {
    fn call<'a>(
        &'a self,
        request: Request,
        next: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>>;
}

/// The rest of the chain.
#[derive(Clone, Copy)]
pub struct Next<'a> {
    chain: &'a Chain,
    links: &'a [Box<dyn Middleware>],
    /// The first call to reach a provider takes it.
    witness: &'a Mutex<Option<Witness>>,
}

impl Next<'_> {
    /// The provider is called when the stream is first polled.
    pub async fn run(self, request: Request) -> Result<ChunkStream, Failure> {
        if let Some((first, links)) = self.links.split_first() {
            return first.call(request, Next { links, ..self }).await;
        }
        let Chain { providers, images, idle, .. } = self.chain;
        let provider = providers.get_for(&request.session_id, &request.provider)?;
        Ok(provider.stream(request, images.clone(), *idle, self.witness.lock().take()))
    }
}

/// The middleware, with the providers at its end.
pub(crate) struct Chain {
    links: Vec<Box<dyn Middleware>>,
    providers: Arc<Providers>,
    images: Arc<AttachmentSource>,
    /// How long a provider may stay silent.
    idle: Duration,
}

impl Chain {
    pub fn new(
        links: Vec<Box<dyn Middleware>>,
        providers: Arc<Providers>,
        store: Arc<Store>,
        idle: Duration,
    ) -> Self {
        Self { links, providers, images: AttachmentSource::new(store).into(), idle }
    }

    /// The stream always ends with exactly one `finish`.
    pub async fn open(&self, request: Request, witness: Option<Witness>) -> ChunkStream {
        let witness = &Mutex::new(witness);
        let panicked = |_| Failure::new(failure::UNKNOWN, "a middleware or adapter panicked");
        let opened =
            AssertUnwindSafe(Next { chain: self, links: &self.links, witness }.run(request))
                .catch_unwind()
                .await;
        let chunks = opened.map_err(panicked).flatten().unwrap_or_else(failed);
        let mut unfinished = Some(AssertUnwindSafe(chunks).catch_unwind());
        let finishing = stream::poll_fn(move |context| {
            let Some(chunks) = &mut unfinished else { return Poll::Ready(None) };
            let next = ready!(chunks.poll_next_unpin(context));
            let chunk = next
                .map_or_else(|| Err(failure::closed()), |chunk| chunk.map_err(panicked))
                .unwrap_or_else(Chunk::failed);
            if matches!(chunk, Chunk::Finish { .. }) {
                unfinished = None;
            }
            Poll::Ready(Some(chunk))
        });
        finishing.boxed()
    }
}

/// The stream of an attempt that failed before it began.
pub fn failed(failure: Failure) -> ChunkStream {
    stream::iter([Chunk::failed(failure)]).boxed()
}
