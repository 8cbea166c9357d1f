//! Keeps this node on the roster. It has a thread of its own, so that a busy service does not lose its lease.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::Context;
use dsh_storage::store::{Member, NodeId, Roster};
use dsh_storage::{Store, StoreError};
use parking_lot::Mutex;
use tokio::sync::watch;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// So many renewals fit in a lease, so that a few may fail.
const RENEWALS: u32 = 5;

/// One stay on the roster.
pub struct Term {
    pub node: NodeId,
    /// Counted from before the last renewal was sent, so it comes no later than the database's expiry.
    until: Mutex<Instant>,
}

impl Term {
    pub fn is_over(&self) -> bool {
        Instant::now() >= *self.until.lock()
    }

    /// Drops `work` once the lease may have run out. The clock is read before each of its steps, since
    /// a process that has been paused wakes with its timers not yet fired.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let until = || tokio::time::sleep_until((*self.until.lock()).into());
        let (mut work, mut alarm) = (pin!(work), pin!(until()));
        poll_fn(|context| {
            while !self.is_over() {
                if alarm.as_mut().poll(context).is_pending() {
                    return work.as_mut().poll(context).map(Some);
                }
                alarm.set(until());
            }
            Poll::Ready(None)
        })
        .await
    }
}

enum Order {
    Look,
    /// Answered by dropping the sender.
    Leave(Sender<()>),
}

pub(super) struct Keeper {
    term: watch::Receiver<Arc<Term>>,
    pub peers: watch::Receiver<Vec<Member>>,
    orders: Sender<Order>,
}

struct Keeping {
    member: Member,
    lease: Duration,
    term: watch::Sender<Arc<Term>>,
    peers: watch::Sender<Vec<Member>>,
}

fn join(roster: &dyn Roster, member: &Member, lease: Duration) -> Result<Arc<Term>, StoreError> {
    let until = Mutex::new(Instant::now() + lease);
    Ok(Arc::new(Term { node: roster.join(member, lease)?, until }))
}

impl Keeper {
    pub fn start(store: Arc<Store>, member: Member, lease: Duration) -> anyhow::Result<Self> {
        let roster = store.roster().context("this store cannot be shared")?;
        let (term, peers) =
            (watch::Sender::new(join(roster, &member, lease)?), watch::Sender::default());
        let (orders, received) = channel();
        let keeper = Self { term: term.subscribe(), peers: peers.subscribe(), orders };
        let keeping = Keeping { member, lease, term, peers };
        keeping.look(roster)?;
        let keep = move || store.roster().map(|roster| keeping.run(roster, &received));
        std::thread::Builder::new().name("dsh-lease".to_owned()).spawn(keep)?;
        Ok(keeper)
    }

    pub fn term(&self) -> Arc<Term> {
        self.term.borrow().clone()
    }

    pub fn wake(&self) {
        self.orders.send(Order::Look).ok();
    }

    pub fn leave(&self) {
        let (done, left) = channel();
        self.orders.send(Order::Leave(done)).ok();
        left.recv().ok();
    }
}

impl Keeping {
    fn run(&self, roster: &dyn Roster, orders: &Receiver<Order>) {
        let _done = loop {
            match orders.recv_timeout(LOOK_EVERY.min(self.lease / RENEWALS)) {
                // The store logs an outage once, for all that it stops.
                Ok(Order::Look) | Err(RecvTimeoutError::Timeout) => {
                    drop(self.renew(roster).and_then(|()| self.look(roster)))
                }
                Ok(Order::Leave(done)) => break Some(done),
                Err(RecvTimeoutError::Disconnected) => break None,
            }
        };
        let node = self.term.borrow().node;
        roster.leave(node).ok();
    }

    fn renew(&self, roster: &dyn Roster) -> Result<(), StoreError> {
        let (term, until) = (self.term.borrow().clone(), Instant::now() + self.lease);
        if until.duration_since(*term.until.lock()) < self.lease / RENEWALS {
            return Ok(());
        }
        if roster.renew(term.node, self.lease)? {
            *term.until.lock() = until;
        } else {
            *term.until.lock() = Instant::now();
            tracing::warn!(
                "this node's lease ran out, so it has stopped its turns and joins again"
            );
            self.term.send_replace(join(roster, &self.member, self.lease)?);
        }
        Ok(())
    }

    fn look(&self, roster: &dyn Roster) -> Result<(), StoreError> {
        let mut now = roster.members()?;
        now.retain(|other| other.secret != self.member.secret);
        self.peers.send_if_modified(|known| std::mem::replace(known, now.clone()) != now);
        Ok(())
    }
}
