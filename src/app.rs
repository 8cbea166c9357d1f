//! The wiring: makes each part, and hands it the others that it uses.

use std::sync::Arc;

use dsh_storage::{Store, StoreError};

use crate::ApiError;
use crate::agent::{Agents, Models};
use crate::config::Config;
use crate::mcp::McpServers;
use crate::metrics::Metrics;
use crate::ops::{Context, Method, Operations};
use crate::provider::Providers;
use crate::provider::middleware::{Chain, Middleware};
use crate::proxy::Proxy;
use crate::redact::Redactor;
use crate::session::Hub;
use crate::shared_store::SharedStore;
use crate::threads::TokenRuntimes;
use crate::users::{Caller, Users};

pub struct Service {
    pub(crate) ops: Arc<Operations>,
    pub(crate) config: Config,
    pub(crate) redactor: Arc<Redactor>,
}

impl Service {
    /// `middleware` wraps every call to a provider, the first outermost. All of the service's async
    /// work runs on the caller's runtime. Turns that a crash left open are closed before this returns.
    pub fn new(
        store: Store,
        config: Config,
        middleware: Vec<Box<dyn Middleware>>,
    ) -> anyhow::Result<Arc<Self>> {
        store.close_abandoned_turns();
        Self::with_token_runtimes(store, config, middleware, TokenRuntimes::default())
    }

    pub(crate) fn with_token_runtimes(
        store: Store,
        config: Config,
        middleware: Vec<Box<dyn Middleware>>,
        runtimes: TokenRuntimes,
    ) -> anyhow::Result<Arc<Self>> {
        let (store, redactor) = (SharedStore::new(store), Arc::<Redactor>::default());
        let providers = Arc::new(Providers::new(&config, redactor.clone())?);
        let idle = config.timeouts.provider_idle;
        let models = Models {
            chain: Chain::new(middleware, providers.clone(), Arc::clone(&store), idle),
            mcp: McpServers::new(&config.mcp, &redactor)?,
        };
        let ops = operations(store, &config, providers, Some(models), runtimes);
        Ok(Arc::new(Self { ops, config, redactor }))
    }

    /// For commands that call no model, and so should not depend on how one is configured.
    pub(crate) fn without_providers(store: Store) -> Arc<Self> {
        let (store, config) = (SharedStore::new(store), Config::default());
        let ops = operations(store, &config, Arc::default(), None, TokenRuntimes::default());
        Arc::new(Self { ops, config, redactor: Arc::default() })
    }

    pub fn store(&self) -> &Store {
        &self.ops.store
    }

    /// Runs a method in this process.
    pub async fn call<M: Method>(&self, method: M) -> Result<M::Value, ApiError> {
        method.run(Context::new(self.ops.clone(), Caller::Operator)).await
    }

    /// Closes the turns that were cut when the service last stopped, and starts the prompts that
    /// were waiting.
    pub async fn resume(&self) -> Result<(), StoreError> {
        self.ops.agents.resume().await
    }

    /// Ends every running turn as interrupted, with all of its tokens saved. Prompts that are
    /// waiting stay so. MCP servers that are child processes are then ended.
    pub async fn stop(&self) {
        self.ops.agents.stop().await;
        self.ops.mcp.stop().await;
    }
}

fn operations(
    store: SharedStore,
    config: &Config,
    providers: Arc<Providers>,
    models: Option<Models>,
    runtimes: TokenRuntimes,
) -> Arc<Operations> {
    let metrics = Arc::new(Metrics::default());
    let hub = Arc::new(Hub::new(store.clone(), metrics.clone(), runtimes));
    let mcp = models.as_ref().map(|models| models.mcp.clone()).unwrap_or_default();
    let agents =
        Agents::new(hub.clone(), providers.clone(), models, config.limits, config.timeouts);
    let proxy = Arc::new(Proxy::new(
        hub.clone(),
        agents.clone(),
        providers.clone(),
        config.timeouts.attempt,
    ));
    let owner_key = uuid::Uuid::new_v4().to_string();
    let users = Arc::new(Users::new(store.clone(), config.limits));
    Arc::new(Operations {
        store,
        hub,
        agents,
        providers,
        proxy,
        mcp,
        users,
        reloads: Default::default(),
        metrics,
        owner_key,
    })
}
