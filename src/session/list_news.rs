//! News of sessions as a whole, for `events.host`, whichever node it comes from.

use std::sync::Arc;

use dsh_storage::store::NodeId;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use super::Hub;
use super::frames::{Frame, ListFrame, WaitingCall};
use super::gossip::{Listener, Report};
use crate::users::Caller;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Change {
    Added,
    /// To its title, metadata or settings.
    Updated,
    /// By an import.
    Extended,
    /// A sync has put other events under seqs that viewers may have seen.
    Replaced,
    Running(bool),
    Calls(Vec<WaitingCall>),
    Removed,
    /// It is of no session: some news may have been lost.
    Missed,
}

/// A change, with what decides who may see it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListNews {
    pub(super) session_id: String,
    pub(super) user: Option<String>,
    pub(super) change: Change,
}

impl ListNews {
    pub fn for_caller(&self, caller: &Caller) -> Option<Frame> {
        let (session_id, user) = (&self.session_id[..], self.user.as_deref());
        let frame = match &self.change {
            Change::Missed => return Some(ListFrame::Reset.encode()),
            Change::Added => ListFrame::Added { session_id },
            Change::Updated | Change::Extended | Change::Replaced => {
                ListFrame::Updated { session_id }
            }
            Change::Running(running) => ListFrame::Status { session_id, running: *running },
            Change::Calls(calls) => ListFrame::Waiting { session_id, user, calls },
            Change::Removed => ListFrame::Removed { session_id },
        };
        caller.reaches(session_id, user).then(|| frame.encode())
    }
}

impl Hub {
    /// The calls that are waiting now, and then all later news.
    pub fn list_news(&self) -> (Vec<Arc<ListNews>>, broadcast::Receiver<Arc<ListNews>>) {
        let waiting = self.waiting_calls.lock();
        (waiting.values().map(|(_, news)| news.clone()).collect(), self.list_frames.subscribe())
    }

    /// As last heard, for a session whose holder cannot be asked.
    pub fn calls_waiting_in(&self, session_id: &str) -> Vec<WaitingCall> {
        match self.waiting_calls.lock().get(session_id).map(|(_, news)| &news.change) {
            Some(Change::Calls(calls)) => calls.clone(),
            _ => Vec::new(),
        }
    }

    pub fn session_added(&self, session_id: &str) {
        self.tell_of(session_id, Change::Added);
    }

    pub fn session_updated(&self, session_id: &str) {
        self.tell_of(session_id, Change::Updated);
    }

    pub fn session_extended(&self, session_id: &str) {
        self.tell_of(session_id, Change::Extended);
    }

    pub fn session_replaced(&self, session_id: &str) {
        self.tell_of(session_id, Change::Replaced);
    }

    pub(super) fn news_of(&self, session_id: &str, change: Change) -> ListNews {
        let user = self.store.session(session_id).ok().and_then(|it| it.info().labels.user.clone());
        ListNews { session_id: session_id.to_owned(), user, change }
    }

    fn tell_of(&self, session_id: &str, change: Change) {
        self.tell(self.news_of(session_id, change));
    }

    pub(super) fn tell(&self, news: ListNews) {
        self.hear_list_news(None, news);
    }

    /// `peer` is the node that it comes from, unless that is this one.
    pub fn hear_list_news(&self, peer: Option<NodeId>, news: ListNews) {
        let (id, news) = (news.session_id.clone(), Arc::new(news));
        match news.change {
            Change::Extended => self.existing_feed(&id).iter().for_each(|it| it.resynchronise()),
            Change::Replaced => {
                self.existing_feed(&id).iter().for_each(|it| it.end_subscriptions())
            }
            Change::Removed if peer.is_some() => {
                self.take_feed(&id).iter().for_each(|it| it.close())
            }
            _ => {}
        }
        let mut waiting = self.waiting_calls.lock();
        match &news.change {
            // The session's next holder has been heard first.
            Change::Calls(calls)
                if calls.is_empty() && waiting.get(&id).is_some_and(|(from, _)| *from != peer) =>
            {
                return;
            }
            Change::Calls(calls) if !calls.is_empty() => {
                drop(waiting.insert(id, (peer, news.clone())))
            }
            Change::Calls(_) | Change::Removed => drop(waiting.remove(&id)),
            _ => {}
        }
        if peer.is_none() {
            self.gossip.tell_all(|| Report::List((*news).clone()));
        }
        self.list_frames.send(news).ok();
    }

    /// For a node that has just linked to this one.
    pub fn report_waiting_calls(&self, listener: &Listener) {
        for (_, news) in self.waiting_calls.lock().values().filter(|(from, _)| from.is_none()) {
            listener.tell(&Report::List((**news).clone()));
        }
    }

    /// Nobody can answer them there any more.
    pub fn forget_calls_of(&self, peer: NodeId) {
        for (_, (_, news)) in
            self.waiting_calls.lock().extract_if(|_, (from, _)| *from == Some(peer))
        {
            self.list_frames
                .send(ListNews { change: Change::Calls(Vec::new()), ..(*news).clone() }.into())
                .ok();
        }
    }

    /// For when another node's reports may have been missed.
    pub fn doubt(&self) {
        self.gossip.doubt_feeds();
        self.doubt_list();
    }

    pub fn doubt_list(&self) {
        self.list_frames
            .send(ListNews { session_id: String::new(), user: None, change: Change::Missed }.into())
            .ok();
    }
}
