//! This process as one of several that share a database: its lease, its claims on sessions, and its
//! calls to the others.

mod calls;
mod lease;

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::store::{Claimed, Member, NodeId};
use dsh_storage::view::Claim;
use dsh_storage::{Store, StoreError};
use tokio::sync::watch;

pub use calls::{PATH, Unanswered};
use lease::{Keeper, Term};

const GIVE_UP_AGAIN_AFTER: Duration = Duration::from_millis(250);

pub struct Node {
    store: Arc<Store>,
    keeper: Keeper,
    http: reqwest::Client,
    pub lease: Duration,
    /// Others must show it.
    pub secret: String,
    pub is_temporary: bool,
}

/// A claim on a session, which is given up when this is dropped.
pub struct Holding {
    store: Arc<Store>,
    session_id: String,
    pub claim: Claim,
    pub term: Arc<Term>,
}

impl Drop for Holding {
    fn drop(&mut self) {
        let (store, id, claim) =
            (self.store.clone(), std::mem::take(&mut self.session_id), self.claim);
        let (mut giving_up, term) = (store.give_up(&id, claim), self.term.clone());
        tokio::spawn(async move {
            // The lease may outlast an outage, and the claim would last with it.
            while giving_up.await.is_err() && !term.is_over() {
                tokio::time::sleep(GIVE_UP_AGAIN_AFTER).await;
                giving_up = store.give_up(&id, claim);
            }
        });
    }
}

impl Node {
    /// It blocks. The others reach this node at `url`.
    pub fn join(
        store: Arc<Store>,
        url: String,
        lease: Duration,
        is_temporary: bool,
    ) -> anyhow::Result<Self> {
        let (secret, http) = (uuid::Uuid::new_v4().simple().to_string(), calls::client(&url)?);
        let member = Member { id: 0, url, secret: secret.clone(), is_temporary };
        let keeper = Keeper::start(store.clone(), member, lease)?;
        Ok(Self { store, keeper, http, lease, secret, is_temporary })
    }

    /// It blocks. Others may take this node's sessions at once.
    pub fn leave(&self) {
        self.keeper.leave();
    }

    pub fn id(&self) -> NodeId {
        self.keeper.term().node
    }

    /// The other members, as they were when the database last answered.
    pub fn peers(&self) -> watch::Receiver<Vec<Member>> {
        self.keeper.peers.clone()
    }

    /// Whether another node would take up a turn that this one left.
    pub fn has_successor(&self) -> bool {
        self.keeper.peers.borrow().iter().any(|peer| !peer.is_temporary)
    }

    /// For when a node that may be new has called.
    pub fn look_for_peers(&self) {
        self.keeper.wake();
    }

    /// The inner error is the node that holds the session.
    pub async fn claim(&self, session_id: &str) -> Result<Result<Holding, Member>, StoreError> {
        let term = self.keeper.term();
        Ok(match self.store.claim(session_id, term.node).await? {
            Claimed::Ours(claim) => Ok(Holding {
                store: self.store.clone(),
                session_id: session_id.to_owned(),
                claim,
                term,
            }),
            Claimed::Theirs(holder) => Err(holder),
        })
    }
}
