//! Runs a request through a chain of middleware to a provider. Whatever goes wrong on the way
//! becomes one final `finish` chunk, so the agent has no second path for errors.

use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use dsh_storage::Store;
use dsh_storage::model::{Chunk, Failure};
use futures_util::future::{BoxFuture, Shared};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::{Mutex, RwLock};

use crate::ApiError;
use crate::provider::{ImageSource, Provider, Request, failure};

/// An attempt's chunks. The last is a `finish`, which also reports any failure.
pub type ChunkStream = BoxStream<'static, Chunk>;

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
    runtime: &'a Runtime,
    chain: &'a [Box<dyn Middleware>],
}

impl Next<'_> {
    /// The provider is called when the stream is first polled.
    pub async fn run(self, request: Request) -> Result<ChunkStream, Failure> {
        let Runtime { images, idle, .. } = self.runtime;
        if let Some((first, chain)) = self.chain.split_first() {
            return first.call(request, Next { chain, ..self }).await;
        }
        Ok(self.runtime.provider_for(&request.session_id, &request.provider)?.stream(
            request,
            images.clone(),
            *idle,
        ))
    }
}

/// The commit of the events that a request was derived from. The default has nothing to wait for.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint(pub(crate) Option<Shared<BoxFuture<'static, Result<(), ApiError>>>>);

/// First in every chain: no call is made for a request that a crash could leave unrecorded.
struct AwaitCheckpoint;

impl Middleware for AwaitCheckpoint {
    fn call<'a>(
        &'a self,
        mut request: Request,
        next: Next<'a>,
    ) -> BoxFuture<'a, Result<ChunkStream, Failure>> {
        Box::pin(async move {
            if let Some(commit) = request.checkpoint.0.take() {
                commit.await.map_err(|error| Failure::new(failure::STORAGE, error.message))?;
            }
            next.run(request).await
        })
    }
}

pub(crate) struct Runtime {
    chain: Vec<Box<dyn Middleware>>,
    providers: RwLock<BTreeMap<String, Arc<Provider>>>,
    /// By the `rpcId` of the prompt whose turn they are for.
    offered: Mutex<HashMap<String, Arc<Provider>>>,
    /// By session, for its present turn: its default provider, which also stands in for any other of the same name.
    lent: RwLock<HashMap<String, Arc<Provider>>>,
    images: Arc<ImageSource>,
    idle: Duration,
}

impl Runtime {
    pub fn new(
        store: Arc<Store>,
        idle: Duration,
        providers: Vec<Provider>,
        middleware: Vec<Box<dyn Middleware>>,
    ) -> Self {
        let chain = std::iter::once(Box::new(AwaitCheckpoint) as Box<dyn Middleware>)
            .chain(middleware)
            .collect();
        let runtime = Self {
            chain,
            providers: RwLock::default(),
            offered: Mutex::default(),
            lent: RwLock::default(),
            images: ImageSource::new(store).into(),
            idle,
        };
        providers.into_iter().for_each(|provider| runtime.add_provider(provider));
        runtime
    }

    pub fn add_provider(&self, provider: Provider) {
        self.providers.write().insert(provider.name.clone(), provider.into());
    }

    pub fn providers(&self) -> Vec<Arc<Provider>> {
        self.providers.read().values().cloned().collect()
    }

    pub fn provider(&self, name: &str) -> Result<Arc<Provider>, Failure> {
        self.providers.read().get(name).cloned().ok_or_else(|| {
            Failure::new(failure::NO_ADAPTER, format!("provider {name:?} is not configured here; add it to the config file, or choose another"))
        })
    }

    pub fn lend_to_prompt(&self, rpc_id: String, provider: Provider) {
        self.offered.lock().insert(rpc_id, provider.into());
    }

    /// Gives the session the provider that was lent to its new turn's prompt, or else none.
    pub fn start_turn(&self, session_id: &str, rpc_id: Option<&str>) {
        match rpc_id.and_then(|rpc_id| self.offered.lock().remove(rpc_id)) {
            Some(provider) => self.lent.write().insert(session_id.to_owned(), provider),
            None => self.lent.write().remove(session_id),
        };
    }

    pub fn lent_to(&self, session_id: &str) -> Option<Arc<Provider>> {
        self.lent.read().get(session_id).cloned()
    }

    /// The provider that this session means by `name`.
    pub fn provider_for(&self, session_id: &str, name: &str) -> Result<Arc<Provider>, Failure> {
        match self.lent_to(session_id) {
            Some(lent) if lent.name == name => Ok(lent),
            _ => self.provider(name),
        }
    }

    /// The stream always ends with exactly one `finish`.
    pub async fn open(&self, request: Request) -> ChunkStream {
        let panicked = |_| Failure::new(failure::UNKNOWN, "a middleware or adapter panicked");
        let opened = AssertUnwindSafe(Next { runtime: self, chain: &self.chain }.run(request))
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
