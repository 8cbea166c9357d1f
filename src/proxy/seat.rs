//! Finds the session that a request continues, or makes one.
//!
//! Each answer is indexed under the fingerprint of the history that ends in it, and a failed attempt
//! under that of its request. All fingerprints start from the user and the key, so none is ever
//! found across those.

use std::sync::Arc;

use dsh_storage::codec::Streams;
use dsh_storage::limits::SESSION_ID_BYTES;
use dsh_storage::log::{Event, Header, short_id};
use dsh_storage::model::Role;
use dsh_storage::view::{Append, Labels, State};
use dsh_storage::{Session, Store, StoreError, now_ms};

use super::Proxy;
use super::access::Sender;
use super::hints::Hints;
use super::recent::Remembered;
use crate::agent::Tenancy;
use crate::exchange::{Asked, Entry, PieceIds, chained};
use crate::session::Recorder;
use crate::{ApiError, ErrorCode};

/// Of the sessions that have said the same so far, only the newest are tried.
const MOST_TWINS: usize = 32;
/// A shorter answer may be given in any conversation.
const LEAST_TELLING_BYTES: usize = 48;

pub(super) struct Thread {
    pub owner: u128,
    hints: Hints,
    /// The fingerprint of each beginning of the history, from the empty one on.
    pub chain: Vec<u128>,
    /// For each entry, whether it is the last of an answer.
    ends_answer: Vec<bool>,
    /// Of the last answer alone, which survives changes to the history before it.
    last_answer: Option<u128>,
    /// The same under any of the owner's session headers.
    last_answer_across_names: Option<u128>,
}

/// A session, held for one request.
pub(super) struct Seat {
    pub recorder: Recorder,
    /// It is dropped after the recorder, since a session has one at a time.
    pub tenancy: Tenancy,
    pub known: Known,
    /// The log's last request, if that is remembered.
    pub last_request: Option<PieceIds>,
}

/// How much of the request's history the session has.
#[derive(Clone, Copy)]
pub(super) enum Known {
    First(usize),
    /// The client has rewritten its history, and only the end of that is new.
    Rewritten,
}

#[derive(Default)]
struct Matches {
    /// Each with the seq at which it had said so many entries.
    may_continue: Vec<(String, u64, usize)>,
    /// The end of the latest turn that the request shares with some session.
    fork_at: Option<(String, u64, usize)>,
}

impl Thread {
    pub fn of(sender: &Sender, asked: &Asked) -> Self {
        let hints = Hints::of(&sender.headers, asked);
        let owner = chained(0, &format!("{:?} {:?}", sender.user, sender.own_keys));
        // Without a header, a second run of a program is a second conversation.
        let run = sender.run.as_ref().filter(|_| hints.session.is_none()).map(|run| &run.secret);
        let mut chain =
            vec![chained(owner, &format!("{:?} {} {run:?}", hints.session, hints.is_aside))];
        asked
            .entries
            .iter()
            .for_each(|it| chain.push(chained(chain[chain.len() - 1], &it.identity())));
        let is_answer = |at: usize| asked.entries.get(at).is_some_and(Entry::is_the_models);
        let ends_answer =
            (0..asked.entries.len()).map(|at| is_answer(at) && !is_answer(at + 1)).collect();
        let mut thread = Self {
            owner,
            hints,
            chain,
            ends_answer,
            last_answer: None,
            last_answer_across_names: None,
        };
        if let Some(last) = asked.entries.iter().rfind(|it| it.is_the_models()) {
            thread.last_answer = thread.alias(last);
            thread.last_answer_across_names = thread.alias_across_names(last);
        }
        thread
    }

    /// What an answer that ends in this entry is also found by.
    pub fn alias(&self, last: &Entry) -> Option<u128> {
        let is_telling =
            !matches!(last, Entry::Assistant(text) if text.len() < LEAST_TELLING_BYTES);
        is_telling.then(|| chained(!self.chain[0], &last.identity()))
    }

    /// An agent gives a fork of its own a new name, so its answers are also found without one.
    pub fn alias_across_names(&self, last: &Entry) -> Option<u128> {
        let is_main = self.hints.is_agent && !self.hints.is_aside && self.hints.parent.is_none();
        self.alias(last).filter(|_| is_main).map(|_| chained(self.owner, &last.identity()))
    }

    /// Makes `id` a fork of the one session that gave this history's last answer, if there is one.
    fn fork_across_names(&self, store: &Store, id: &str, name: u128) -> Result<bool, StoreError> {
        let (Some(across), Some(alias)) = (self.last_answer_across_names, self.last_answer) else {
            return Ok(false);
        };
        let [(parent, seq)] = &store.fingerprinted(across)?[..] else { return Ok(false) };
        if !ends_turn(store, parent, *seq) {
            return Ok(false);
        }
        store.fork(parent, Some(*seq), id)?;
        let end = store.session(id)?.info().events;
        let fingerprints = vec![(name, end - 1), (alias, end - 1)];
        store.append(Append { fingerprints, ..Append::new(id, end) }).wait().map(|()| true)
    }

    fn matches(&self, store: &Store) -> Result<Matches, StoreError> {
        let newest = |fingerprint: u128, known: usize| {
            let found = store.fingerprinted(fingerprint)?.into_iter().rev().take(MOST_TWINS);
            Ok::<Vec<_>, StoreError>(found.map(|(id, seq)| (id, seq, known)).collect())
        };
        let mut answers =
            (1..self.chain.len()).rev().filter(|known| self.ends_answer[known - 1]).peekable();
        let (answered, mut matches) = (answers.peek().copied().unwrap_or(0), Matches::default());
        // A retry may add a few entries to the request that failed.
        for known in (answered + 1..self.chain.len()).rev().take(MOST_TWINS) {
            matches.may_continue.extend(newest(self.chain[known], known)?);
        }
        let mut has_parent = false;
        for known in answers {
            let mut found = newest(self.chain[known], known)?;
            if let Some(alias) = self.last_answer.filter(|_| found.is_empty() && known == answered)
            {
                found = newest(alias, known)?;
            }
            matches.fork_at =
                found.first().filter(|(id, seq, _)| ends_turn(store, id, *seq)).cloned();
            if !has_parent {
                has_parent = !found.is_empty();
                matches.may_continue.extend(found);
            }
            if matches.fork_at.is_some() {
                break;
            }
        }
        Ok(matches)
    }
}

fn ends_turn(store: &Store, id: &str, seq: u64) -> bool {
    let mut ends = false;
    let read = |session: Session<'_>| {
        session
            .entries(seq..seq + 1, Streams::Omit, |it| ends = matches!(it.event, Event::TurnEnd(_)))
    };
    store.session(id).and_then(read).is_ok() && ends
}

fn has_said_nothing_after(state: &State, seq: u64) -> bool {
    state.surface().iter().all(|(at, message)| *at <= seq || message.role == Role::System)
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
        let Matches { may_continue, fork_at } =
            self.hub.store.blocking(move |store| shared.matches(store)).await?;
        for (id, seq, known) in &may_continue {
            if let Some(seat) = self
                .take(sender, id, Known::First(*known))
                .await
                .filter(|it| has_said_nothing_after(it.recorder.state(), *seq))
            {
                return Ok(seat);
            }
        }
        if let Some((parent, seq, known)) = fork_at {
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
            if seat.recorder.state().surface().is_empty() {
                return Ok(Seat { known: Known::First(0), ..seat });
            }
            if hints.is_agent {
                return Ok(seat);
            }
        }
        let id = short_id();
        self.create(sender, &id, named.as_deref(), None).await?;
        self.take_new(sender, &id, 0).await
    }

    /// `None` if the session is busy or gone, or is now another's.
    async fn take(&self, sender: &Sender, id: &str, known: Known) -> Option<Seat> {
        let tenancy = self.agents.occupy(id)?;
        let (recorder, last_request) = match self.recent.take(id) {
            Some(Remembered { journal, pieces }) => {
                let end = journal.state().next_seq;
                let recorder = Recorder::take_again(&self.hub, journal).await.ok()?;
                let is_unchanged = recorder.state().next_seq == end;
                (recorder, is_unchanged.then_some(pieces))
            }
            None => (Recorder::take(&self.hub, id, false).await.ok()?.0, None),
        };
        let is_free =
            recorder.state().waiting_prompts() == 0 && recorder.user() == sender.user.as_deref();
        let seat = Seat { recorder, tenancy, known, last_request };
        is_free.then_some(seat)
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
                    None => self.create_named(sender, thread, name, id.as_deref()).await?,
                });
            }
        }
        let id = id.unwrap_or_default();
        sender.note_session(&id);
        Ok(id)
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
