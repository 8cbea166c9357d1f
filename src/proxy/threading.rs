//! Finds the session that a request continues, or makes one.
//!
//! Each answer is indexed under the fingerprint of the history that ends in it, and a failed attempt
//! under that of its request. All fingerprints start from the user, the key and the session header,
//! so none is ever found across those.

use std::sync::Arc;

use dsh_storage::codec::Streams;
use dsh_storage::log::{Event, Header, short_id};
use dsh_storage::model::Role;
use dsh_storage::view::{Append, Labels, State};
use dsh_storage::{Session, Store, StoreError, now_ms};

use super::Proxy;
use super::access::Sender;
use super::hints::Hints;
use crate::agent::Tenancy;
use crate::exchange::{Asked, Entry, chained};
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
}

/// A session, held for one request.
pub(super) struct Seat {
    pub recorder: Recorder,
    /// It is dropped after the recorder, since a session has one at a time.
    pub tenancy: Tenancy,
    pub known: Known,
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
        let mut thread = Self { owner, hints, chain, ends_answer, last_answer: None };
        thread.last_answer =
            asked.entries.iter().rfind(|it| it.is_the_models()).and_then(|it| thread.alias(it));
        thread
    }

    /// What an answer that ends in this entry is also found by.
    pub fn alias(&self, last: &Entry) -> Option<u128> {
        let is_telling =
            !matches!(last, Entry::Assistant(text) if text.len() < LEAST_TELLING_BYTES);
        is_telling.then(|| chained(!self.chain[0], &last.identity()))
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
        let shared = thread.clone();
        let Matches { may_continue, fork_at } =
            self.hub.store.blocking(move |store| shared.matches(store)).await?;
        let hints = &thread.hints;
        let named = match &hints.session {
            Some(name) => Some(self.named(sender, thread, name).await?),
            None => None,
        };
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
        let (recorder, _) = Recorder::take(&self.hub, id, false).await.ok()?;
        let is_free =
            recorder.state().waiting_prompts() == 0 && recorder.user() == sender.user.as_deref();
        let seat = Seat { recorder, tenancy, known };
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
        thread: &Thread,
        name: &str,
    ) -> Result<String, ApiError> {
        let fingerprint = |name: &str| chained(!thread.owner, name);
        let find = |name: &str| {
            Ok::<_, StoreError>(
                self.hub.store.fingerprinted(fingerprint(name))?.pop().map(|(id, _)| id),
            )
        };
        let mut id = find(name)?;
        if id.is_none() {
            let _one_at_a_time = self.naming.lock().await;
            for name in thread.hints.parent.as_deref().into_iter().chain([name]) {
                id = Some(match find(name)? {
                    Some(found) => found,
                    None => {
                        // The client's own name for it serves as its id, if that is free and valid.
                        let (parent, indexed) = (id.as_deref(), Some(fingerprint(name)));
                        let is_plain = !name.contains('/');
                        if is_plain && self.create(sender, name, parent, indexed).await.is_ok() {
                            name.to_owned()
                        } else {
                            let other = short_id();
                            self.create(sender, &other, parent, indexed).await.map(|()| other)?
                        }
                    }
                });
            }
        }
        let id = id.unwrap_or_default();
        sender.note_session(&id);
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
