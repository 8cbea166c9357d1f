//! Finds the server that a prompt or a recording goes through, or starts one in this process.
//!
//! Commands that start meanwhile go through that one too, so it stays until they have finished.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use crate::cli::Global;
use crate::cli::backend::{Access, Found, find_store_or_server};
use crate::cli::terminal::note;
use crate::client::{Client, Socket};
use crate::config::{Config, ModelChoice};
use crate::ops::ListProviders;
use crate::threads::TokenThreads;
use crate::{Address, Server, Service};

const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(1);
const NODE_TRIES: u32 = 10;
const NODE_AGAIN_AFTER: Duration = Duration::from_millis(500);

pub struct Connection<'a> {
    global: &'a Global,
    data_dir: PathBuf,
    config: &'a Config,
    /// `None` for a command that calls no model of a server's.
    choice: Option<&'a ModelChoice>,
    own: Option<(Server, TokenThreads)>,
}

impl<'a> Connection<'a> {
    pub fn new(
        global: &'a Global,
        config: &'a Config,
        choice: Option<&'a ModelChoice>,
    ) -> anyhow::Result<Self> {
        Ok(Self { global, data_dir: global.data_dir()?, config, choice, own: None })
    }

    pub fn is_own(&self) -> bool {
        self.own.is_some()
    }

    pub fn is_through_node(&self) -> bool {
        self.global.database().is_some() && !self.is_own()
    }

    /// That of the server which has the directory now.
    pub fn owner_key(&self) -> Option<String> {
        let own = self.own.as_ref().map(|(server, _)| server.address().clone());
        own.or_else(|| Address::visit(&self.data_dir)).map(|address| address.owner_key)
    }

    /// Another command's server cannot stop while the client is kept, so keep it for one prompt.
    pub async fn connect(&mut self) -> anyhow::Result<Client> {
        if let Some((server, _)) = &self.own {
            return Client::new(server.address().clone());
        }
        if let Some(client) = self.node_with_our_model().await? {
            return Ok(client);
        }
        let store = match find_store_or_server(self.global, Access::Serve).await? {
            Found::Server(address) => return Client::new(address),
            Found::Store(store) => store,
        };
        store.close_abandoned_turns();
        let threads = TokenThreads::start(NonZeroUsize::MIN)?;
        let service = Service::with_token_runtimes(
            store,
            self.config.clone(),
            Vec::new(),
            threads.runtimes(),
        )?;
        let server = Server::start_temporary(service, &self.data_dir).await?;
        let (server, _) = self.own.insert((server, threads));
        Client::new(server.address().clone())
    }

    /// A provider cannot be lent to a cluster, since any of its nodes may come to run the turn.
    async fn node_with_our_model(&self) -> anyhow::Result<Option<Client>> {
        let choice = self.choice.filter(|choice| choice.base_url.is_none());
        let Some((choice, _)) = choice.zip(self.global.database()) else { return Ok(None) };
        let Found::Server(address) = find_store_or_server(self.global, Access::Write).await? else {
            return Ok(None);
        };
        let client = Client::new(address)?;
        let served = client.call(ListProviders {}).await?.providers;
        let is_served = |name: &String| served.iter().any(|it| it.name == *name && it.ready);
        Ok(choice.provider.as_ref().is_none_or(is_served).then_some(client))
    }

    /// A turn outlives the node that it was sent through.
    pub async fn follow_on_another_node(
        &self,
        session_id: &str,
        after_seq: u64,
    ) -> Option<(Client, Socket)> {
        self.is_through_node().then_some(())?;
        for _ in 0..NODE_TRIES {
            if let Ok(Some(client)) = self.node_with_our_model().await
                && let Ok(socket) = client.follow_after(session_id, Some(after_seq)).await
            {
                return Some((client, socket));
            }
            tokio::time::sleep(NODE_AGAIN_AFTER).await;
        }
        None
    }

    /// Stops our server, if we have one, once no other command is using it or `hurry` resolves.
    pub async fn stop(self, hurry: impl Future<Output = ()>) {
        let Some((server, _threads)) = self.own else { return };
        // With a database, each command has a server of its own.
        if self.global.database().is_some() {
            return server.stop().await;
        }
        let alone = async {
            let mut alone = pin!(Address::keep_visitors_out(&self.data_dir));
            if let Ok(lock) = timeout(EXPLAIN_WAIT_AFTER, &mut alone).await {
                return lock;
            }
            note(
                "[waiting for the other dsh commands that go through this one; Ctrl-C cuts them off]",
            );
            alone.await
        };
        let _lock = tokio::select! {
            lock = alone => lock,
            () = hurry => None,
        };
        server.stop().await;
    }
}
