//! Finds the server that a prompt goes through, or starts one in this process.
//!
//! Commands that start meanwhile go through that one too, so it stays until they have finished.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use crate::cli::backend::{Access, Holder, find_holder};
use crate::cli::terminal::note;
use crate::client::Client;
use crate::config::Config;
use crate::token_thread::TokenThread;
use crate::{Address, Server, Service};

const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(1);

pub struct Host<'a> {
    data_dir: PathBuf,
    config: &'a Config,
    own: Option<(Server, TokenThread)>,
}

impl<'a> Host<'a> {
    pub fn new(data_dir: PathBuf, config: &'a Config) -> Self {
        Self { data_dir, config, own: None }
    }

    pub fn is_own(&self) -> bool {
        self.own.is_some()
    }

    /// Another command's server cannot stop while the client is kept, so keep it for one prompt.
    pub async fn connect(&mut self) -> anyhow::Result<Client> {
        if let Some((server, _)) = &self.own {
            return Client::new(server.address().clone());
        }
        let store = match find_holder(&self.data_dir, Access::Write).await? {
            Holder::Server(address) => return Client::new(address),
            Holder::Us(store) => store,
        };
        let token_thread = TokenThread::start()?;
        let service = Service::with_token_thread(store, self.config.clone(), &token_thread)?;
        let server = Server::start_temporary(service, &self.data_dir).await?;
        let (server, _) = self.own.insert((server, token_thread));
        Client::new(server.address().clone())
    }

    /// Stops our server, if we have one, once no other command is using it or `hurry` resolves.
    pub async fn stop(self, hurry: impl Future<Output = ()>) {
        let Some((server, _token_thread)) = self.own else { return };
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
