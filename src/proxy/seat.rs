//! Takes the session that a request continues, or makes one.

use std::sync::Arc;

use dsh_storage::limits::SESSION_ID_BYTES;
use dsh_storage::log::{Header, short_id};
use dsh_storage::view::{Append, Labels};
use dsh_storage::{Store, StoreError, now_ms};

use super::Proxy;
use super::access::Sender;
use super::thread::{Place, Thread};
use crate::agent::Tenancy;
use crate::exchange::{PieceIds, chained};
use crate::session::Recorder;
use crate::{ApiError, ErrorCode};

/// A session, held for one request.
pub(super) struct Seat {
    pub recorder: Recorder,
    /// It is dropped after the recorder, since a session has one at a time.
    pub tenancy: Tenancy,
    pub known: Known,
    /// The log's last request, if that is remembered.
    pub last_request: Option<PieceIds>,
}

/// A session's number, and the length of its log.
pub(super) type LogEnd = (u64, u64);

fn log_end(recorder: &Recorder) -> LogEnd {
    (recorder.session_number(), recorder.state().next_seq)
}

/// How much of the request's history the session has.
#[derive(Clone, Copy)]
pub(super) enum Known {
    First(usize),
    /// The client has rewritten its history, and only the end of that is new.
    Rewritten,
}

impl Proxy {
    pub(super) async fn seat(
        &self,
        sender: &Sender,
        thread: &Arc<Thread>,
    ) -> Result<Seat, ApiError> {
        let hints = &thread.hints;
        let named = match &hints.session {
            Some(name) => Some(self.named(sender, thread, name).await?),
            None => None,
        };
        let shared = thread.clone();
        let find = move |store: &Store| shared.candidates(store);
        let candidates = match thread.is_short() {
            true => self.hub.store.look_up(find).await?,
            false => self.hub.store.blocking(find).await?,
        };
        for Place { session_id, seq, known } in candidates {
            let Some(seat) = self.take(sender, &session_id, Known::Rewritten).await else {
                continue;
            };
            match thread.known_to(seat.recorder.state(), Some(seq), known) {
                Some(known) => return Ok(Seat { known: Known::First(known), ..seat }),
                None => self.leave(seat),
            }
        }
        let shared = thread.clone();
        let fork_at = self.hub.store.blocking(move |store| shared.fork_place(store)).await?;
        if let Some(Place { session_id: parent, seq, known }) = fork_at {
            let id = short_id();
            let fork_id = id.clone();
            if self
                .hub
                .store
                .blocking(move |store| store.fork(&parent, Some(seq), &fork_id))
                .await
                .is_ok()
            {
                self.hub.session_added(&id);
                return self.take_new(sender, &id, known).await;
            }
        }
        if let Some(id) = named.as_ref().filter(|_| !hints.is_aside)
            && let Some(seat) = self.take(sender, id, Known::Rewritten).await
        {
            if let Some(known) = thread.known_to(seat.recorder.state(), None, 0) {
                return Ok(Seat { known: Known::First(known), ..seat });
            }
            if hints.is_agent {
                return Ok(seat);
            }
            self.leave(seat);
        }
        let id = short_id();
        self.create(sender, &id, named.as_deref(), None).await?;
        self.take_new(sender, &id, 0).await
    }

    /// `None` if the session is busy or gone, or is now another's.
    async fn take(&self, sender: &Sender, id: &str, known: Known) -> Option<Seat> {
        let tenancy = self.agents.occupy(id).await?;
        let (recorder, _) = Recorder::take(&self.hub, id, tenancy.claim(), false).await.ok()?;
        let last_request = self.last_requests.take(&log_end(&recorder));
        let is_free =
            recorder.state().waiting_prompts() == 0 && recorder.user() == sender.user.as_deref();
        let seat = Seat { recorder, tenancy, known, last_request };
        is_free.then_some(seat)
    }

    /// Remembers the session for its next request. All that was written must have been committed.
    pub(super) fn leave(&self, Seat { recorder, tenancy, last_request, .. }: Seat) {
        if let Some(pieces) = last_request {
            self.last_requests.put(log_end(&recorder), pieces.len() as u64, pieces);
        }
        recorder.leave();
        drop(tenancy);
    }

    async fn take_new(&self, sender: &Sender, id: &str, known: usize) -> Result<Seat, ApiError> {
        let seat = self.take(sender, id, Known::First(known)).await;
        seat.ok_or_else(|| {
            ErrorCode::Conflict.because("the request's session was taken as it was made; try again")
        })
    }

    /// The session that the client knows by this name. It is made if need be, and so is its parent.
    async fn named(
        &self,
        sender: &Sender,
        thread: &Arc<Thread>,
        name: &str,
    ) -> Result<String, ApiError> {
        let mut id = self.find_named(thread, name)?;
        if id.is_none() {
            let _one_at_a_time = self.naming.lock().await;
            for name in thread.hints.parent.as_deref().into_iter().chain([name]) {
                id = Some(match self.find_named(thread, name)? {
                    Some(found) => found,
                    None => match self.create_named(sender, thread, name, id.as_deref()).await {
                        // Another node may have made it first.
                        Err(error) => self.find_named(thread, name)?.ok_or(error)?,
                        Ok(made) => made,
                    },
                });
            }
        }
        Ok(id.unwrap_or_default())
    }

    fn find_named(&self, thread: &Thread, name: &str) -> Result<Option<String>, StoreError> {
        Ok(self.hub.store.fingerprinted(chained(!thread.owner, name))?.pop().map(|(id, _)| id))
    }

    /// The name serves as its id, if that is free.
    async fn create_named(
        &self,
        sender: &Sender,
        thread: &Arc<Thread>,
        name: &str,
        parent: Option<&str>,
    ) -> Result<String, ApiError> {
        let is_free = !name.contains('/')
            && name.len() <= SESSION_ID_BYTES
            && matches!(self.hub.store.session(name), Err(StoreError::NotFound(_)));
        let (id, fingerprint) =
            (if is_free { name.to_owned() } else { short_id() }, chained(!thread.owner, name));
        let (shared, fork_id) = (thread.clone(), id.clone());
        if self
            .hub
            .store
            .blocking(move |store| shared.fork_across_names(store, &fork_id, fingerprint))
            .await?
        {
            self.hub.session_added(&id);
        } else {
            self.create(sender, &id, parent, Some(fingerprint)).await?;
        }
        Ok(id)
    }

    async fn create(
        &self,
        sender: &Sender,
        id: &str,
        parent: Option<&str>,
        fingerprint: Option<u128>,
    ) -> Result<(), ApiError> {
        let store = &self.hub.store;
        let header = match parent {
            Some(parent) => {
                store.session(parent)?.header()?.subagent(id, now_ms()).map_err(StoreError::from)?
            }
            None => Header::new(id, now_ms()),
        };
        let labels = Some(Labels { user: sender.user.clone(), ..Labels::default() });
        let fingerprints = Vec::from_iter(fingerprint.map(|it| (it, 0)));
        store.create_with(header, &Append { labels, fingerprints, ..Append::default() }).await?;
        self.hub.session_added(id);
        Ok(())
    }
}
