//! Calls to other nodes. `src/http/cluster.rs` answers them.

use std::time::Duration;

use dsh_storage::store::Member;
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{StatusCode, Upgraded};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Node;

/// All their routes start with this.
pub const PATH: &str = "/cluster/";
const CONNECT_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Unanswered {
    NotDelivered,
    /// It may have been carried out.
    NoReply,
}

/// A proxy that is meant for providers must not see this traffic.
pub(super) fn client(own_url: &str) -> reqwest::Result<reqwest::Client> {
    let builder =
        reqwest::Client::builder().no_proxy().http1_only().connect_timeout(CONNECT_WITHIN);
    // The other side closes a connection that has been idle for 30 s.
    let builder = builder
        .redirect(reqwest::redirect::Policy::none())
        .pool_idle_timeout(Duration::from_secs(15));
    // As for providers, this saves loading certificates that a machine need not have.
    if own_url.starts_with("http:") { builder.tls_certs_only([]) } else { builder }.build()
}

impl Node {
    fn post(&self, peer: &Member, route: &str) -> reqwest::RequestBuilder {
        self.http.post(format!("{}{PATH}{route}", peer.url)).bearer_auth(&peer.secret)
    }

    /// It waits for as long as the peer keeps its lease.
    pub async fn call<T: DeserializeOwned>(
        &self,
        peer: &Member,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, Unanswered> {
        let calling = async {
            match self.post(peer, route).json(body).send().await {
                Err(error) if error.is_connect() => Err(Unanswered::NotDelivered),
                // Another process has that address now.
                Ok(response) if response.status().is_client_error() => {
                    Err(Unanswered::NotDelivered)
                }
                Ok(response) => response.json().await.map_err(|_| Unanswered::NoReply),
                Err(_) => Err(Unanswered::NoReply),
            }
        };
        let gone = async {
            let mut peers = self.peers();
            // It may have joined since the roster was last read.
            tokio::time::timeout(self.lease, peers.wait_for(|all| all.contains(peer))).await.ok();
            peers.wait_for(|all| !all.contains(peer)).await.ok();
        };
        tokio::select! {
            outcome = calling => outcome,
            () = gone => Err(Unanswered::NoReply),
        }
    }

    /// A connection that carries lines both ways.
    pub async fn link_to(&self, peer: &Member) -> anyhow::Result<Upgraded> {
        let request = self.post(peer, "link").header(CONNECTION, "upgrade").header(UPGRADE, "dsh");
        let response = tokio::time::timeout(2 * CONNECT_WITHIN, request.send()).await??;
        anyhow::ensure!(
            response.status() == StatusCode::SWITCHING_PROTOCOLS,
            "it answered {}",
            response.status()
        );
        Ok(response.upgrade().await?)
    }
}
