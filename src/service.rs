//! The parts of a running service, which the API and the command line both work through.

use std::sync::Arc;
use std::time::Instant;

use dsh_storage::{Store, StoreError};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::agent::{Action, Agents};
use crate::config::Config;
use crate::lane::Lane;
use crate::live::Hub;
use crate::mcp::McpServers;
use crate::metrics::Metrics;
use crate::provider::Provider;
use crate::redact::Redactor;
use crate::runtime::{Middleware, Runtime};
use crate::token_thread::TokenThread;
use crate::{ApiError, limits};

pub struct Service {
    pub(crate) store: Arc<Store>,
    pub(crate) config: Config,
    pub(crate) default_provider: String,
    pub(crate) runtime: Runtime,
    /// False in a command that only reads or edits, which must leave waiting prompts waiting.
    pub(crate) calls_models: bool,
    pub(crate) mcp: McpServers,
    pub(crate) redactor: Arc<Redactor>,
    pub(crate) hub: Arc<Hub>,
    pub(crate) metrics: Metrics,
    /// For callers' work that grows with one session, or with its input.
    pub(crate) reads: Lane,
    /// For work that reads the whole store.
    scans: Lane,
    /// Where tokens are read and sent on. With `None`, that is the caller's own runtime.
    token_runtime: Option<Handle>,
    pub(crate) agents: Agents,
    pub(crate) owners: TaskTracker,
    pub(crate) running_turns: Arc<Semaphore>,
    pub(crate) stopping: CancellationToken,
    pub(crate) started: Instant,
    /// Known only to those who can read the data directory; see `provider.lend`.
    pub(crate) owner_key: String,
}

impl Service {
    /// `middleware` wraps every call to a provider, the first outermost.
    pub fn new(
        store: Store,
        config: Config,
        middleware: Vec<Box<dyn Middleware>>,
    ) -> anyhow::Result<Arc<Self>> {
        Self::with_providers(store, config, middleware).map(Arc::new)
    }

    /// As [`Self::new`], but with the work on each token kept apart from all the rest.
    pub(crate) fn with_token_thread(
        store: Store,
        config: Config,
        thread: &TokenThread,
    ) -> anyhow::Result<Arc<Self>> {
        let service = Self::with_providers(store, config, Vec::new())?;
        Ok(Arc::new(Self { token_runtime: Some(thread.runtime()), ..service }))
    }

    fn with_providers(
        store: Store,
        config: Config,
        middleware: Vec<Box<dyn Middleware>>,
    ) -> anyhow::Result<Self> {
        let redactor = Arc::default();
        let providers = config.build_providers(&redactor)?;
        let mcp = McpServers::new(&config.mcp, &redactor)?;
        Ok(Self { mcp, ..Self::assemble(store, config, redactor, providers, middleware) })
    }

    /// For commands that call no model, and so should not depend on how one is configured.
    pub(crate) fn without_providers(store: Store) -> Arc<Self> {
        Self::assemble(store, Config::default(), Arc::default(), Vec::new(), Vec::new()).into()
    }

    fn assemble(
        store: Store,
        config: Config,
        redactor: Arc<Redactor>,
        providers: Vec<Provider>,
        middleware: Vec<Box<dyn Middleware>>,
    ) -> Self {
        let store = Arc::new(store);
        Self {
            token_runtime: None,
            calls_models: !providers.is_empty(),
            runtime: Runtime::new(
                store.clone(),
                config.timeouts.provider_idle,
                providers,
                middleware,
            ),
            default_provider: config.default_provider().to_owned(),
            mcp: McpServers::default(),
            redactor,
            hub: Arc::default(),
            metrics: Metrics::default(),
            reads: Lane::new(limits::READS_AT_ONCE),
            scans: Lane::new(limits::SCANS_AT_ONCE),
            agents: Agents::default(),
            owners: TaskTracker::new(),
            running_turns: Arc::new(Semaphore::new(
                config.limits.running_turns.min(Semaphore::MAX_PERMITS),
            )),
            stopping: CancellationToken::new(),
            started: Instant::now(),
            owner_key: uuid::Uuid::new_v4().to_string(),
            store,
            config,
        }
    }

    pub(crate) fn token_runtime(&self) -> Handle {
        self.token_runtime.clone().unwrap_or_else(Handle::current)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Runs the prompts that were waiting when the service last stopped.
    pub fn resume(self: &Arc<Self>) -> Result<(), StoreError> {
        for id in self.store.active_sessions()? {
            let service = self.clone();
            tokio::spawn(async move { service.act(&id, Action::Resume).await });
        }
        Ok(())
    }

    /// Ends every running turn as interrupted, with all of its tokens saved. Prompts that are
    /// waiting stay so.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.owners.close();
        self.owners.wait().await;
    }

    /// Reads a session, in turn with other callers who do.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(self.reads.run(move || work(&store)).await??)
    }

    /// Reads the whole store, in turn with other callers who do.
    pub(crate) async fn scan<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(self.scans.run(move || work(&store)).await??)
    }

    /// Works on the store at once: for what is quick, and for what a turn is waiting on.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await??)
    }

    pub(crate) async fn check_exists(&self, session_id: &str) -> Result<(), ApiError> {
        let id = session_id.to_owned();
        self.blocking(move |store| store.session(&id).map(drop)).await
    }
}
