//! The fingerprints by which a request finds the session that it continues. All start from the user
//! and the key, so none is ever found across those.

use dsh_storage::codec::Streams;
use dsh_storage::log::Event;
use dsh_storage::view::{Append, State};
use dsh_storage::{Session, Store, StoreError};

use super::access::Sender;
use super::hints::Hints;
use crate::exchange::{Asked, Entry, chained};

/// Of the sessions that have said the same so far, only the newest are tried.
const MOST_TWINS: usize = 32;
/// A shorter answer may be given in any conversation.
const LEAST_TELLING_BYTES: usize = 48;

pub(super) struct Thread {
    pub owner: u128,
    pub hints: Hints,
    /// The owner, with the session header.
    scope: u128,
    /// The fingerprint of each beginning of the history, from the empty one on.
    chain: Vec<u128>,
    /// The lengths of the beginnings that end in an answer.
    answers: Vec<usize>,
    /// Of the last answer without the history before it, which a client may have changed.
    last_answer: Option<u128>,
    /// Of each entry after the last answer, with the tools' output.
    tail: Vec<u128>,
}

/// A session, and the seq at which it had said the first `known` entries of the request.
pub(super) struct Place {
    pub session_id: String,
    pub seq: u64,
    pub known: usize,
}

fn exact(entry: &Entry) -> u128 {
    match entry {
        Entry::Result { text, .. } => chained(1, text),
        _ => chained(0, &entry.gist()),
    }
}

fn newest(store: &Store, fingerprint: u128, known: usize) -> Result<Vec<Place>, StoreError> {
    let found = store.fingerprinted(fingerprint)?.into_iter().rev().take(MOST_TWINS);
    Ok(found.map(|(session_id, seq)| Place { session_id, seq, known }).collect())
}

fn ends_turn(store: &Store, id: &str, seq: u64) -> bool {
    let mut ends = false;
    let read = |session: Session<'_>| {
        session
            .entries(seq..seq + 1, Streams::Omit, |it| ends = matches!(it.event, Event::TurnEnd(_)))
    };
    store.session(id).and_then(read).is_ok() && ends
}

impl Thread {
    pub fn of(sender: &Sender, asked: &Asked) -> Self {
        let (hints, entries) = (Hints::of(&sender.headers, asked), &asked.entries);
        let owner = chained(0, &format!("{:?} {:?}", sender.user, sender.own_keys));
        // Without a header, a second run of a program is a second conversation.
        let run = sender.run.as_ref().filter(|_| hints.session.is_none()).map(|run| &run.secret);
        let scope = chained(owner, &format!("{:?} {} {run:?}", hints.session, hints.is_aside));
        let mut chain = vec![owner];
        entries.iter().for_each(|it| chain.push(chained(chain[chain.len() - 1], &it.identity())));
        let is_answer = |at: usize| entries.get(at).is_some_and(Entry::is_the_models);
        let answers: Vec<_> =
            (1..=entries.len()).filter(|end| is_answer(end - 1) && !is_answer(*end)).collect();
        let (answered, new) = entries.split_at(answers.last().copied().unwrap_or(0));
        let tail = new.iter().map(exact).collect();
        let mut thread = Self { owner, hints, scope, chain, answers, last_answer: None, tail };
        let asked_last = answered.iter().rfind(|it| !it.is_the_models()).map(exact);
        thread.last_answer = answered.last().and_then(|last| thread.alias(asked_last, last));
        thread
    }

    fn answered(&self) -> usize {
        self.answers.last().copied().unwrap_or(0)
    }

    fn scoped(&self, fingerprint: u128) -> u128 {
        chained(self.scope, &fingerprint.to_string())
    }

    /// Models repeat themselves, so a text counts by itself only if it is long and has a session header.
    fn alias(&self, asked_last: Option<u128>, last: &Entry) -> Option<u128> {
        let beside = match last {
            Entry::Assistant(text) => {
                match (text.len() >= LEAST_TELLING_BYTES, self.hints.session.is_some()) {
                    (true, true) => None,
                    (false, false) => return None,
                    _ => asked_last,
                }
            }
            _ => None,
        };
        Some(self.scoped(chained(beside.unwrap_or(0), &last.identity())))
    }

    /// Of this request, had it ended after `new` entries of its tail.
    fn unanswered(&self, new: usize) -> u128 {
        self.scoped(chained(self.chain[self.answered()], &format!("{:?}", &self.tail[..new])))
    }

    /// An agent gives a fork of its own a new name, so its answers are also indexed without one.
    fn may_be_forked_by_agent(&self) -> bool {
        self.hints.is_agent && !self.hints.is_aside && self.hints.parent.is_none()
    }

    /// What later requests will find this one's outcome by. `ids` are those in the response.
    pub fn fingerprints(&self, answer: Option<Vec<Entry>>, ids: Vec<String>) -> Vec<u128> {
        let Some(mut answer) = answer else { return vec![self.unanswered(self.tail.len())] };
        let whole = answer
            .iter()
            .fold(self.chain[self.chain.len() - 1], |before, it| chained(before, &it.identity()));
        let ends = answer.pop().into_iter().chain(ids.into_iter().map(Entry::Reference));
        let aliases = ends.filter_map(|last| self.alias(self.tail.last().copied(), &last));
        aliases
            .chain([self.scoped(whole)])
            .chain(self.may_be_forked_by_agent().then_some(whole))
            .collect()
    }

    /// How many entries the session has, if it has said nothing since that place but the start of the tail.
    pub fn known_to(&self, state: &State, since: Option<u64>, known: usize) -> Option<usize> {
        let later = state.surface().iter().filter(|(seq, _)| Some(*seq) > since);
        let later: Vec<_> = later
            .flat_map(|(_, message)| Entry::of_message(message))
            .take(self.tail.len() + 1)
            .collect();
        let goes_on = || self.tail.get(known.checked_sub(self.answered())?..);
        let is_same =
            later.is_empty() || goes_on()?.starts_with(&Vec::from_iter(later.iter().map(exact)));
        is_same.then_some(known + later.len())
    }

    /// The sessions that had said the first `known` entries at the end of an answer.
    fn answered_by(&self, store: &Store, known: usize) -> Result<Vec<Place>, StoreError> {
        let found = newest(store, self.scoped(self.chain[known]), known)?;
        match self.last_answer.filter(|_| found.is_empty() && known == self.answered()) {
            Some(alias) => newest(store, alias, known),
            None => Ok(found),
        }
    }

    /// The sessions that the request may continue, best first.
    pub fn candidates(&self, store: &Store) -> Result<Vec<Place>, StoreError> {
        let mut all = Vec::new();
        // A retry may add a few entries to the request that failed.
        for new in (0..=self.tail.len()).rev().take(MOST_TWINS) {
            all.extend(newest(store, self.unanswered(new), self.answered() + new)?);
        }
        for known in self.answers.iter().rev() {
            let found = self.answered_by(store, *known)?;
            if !found.is_empty() {
                all.extend(found);
                break;
            }
        }
        Ok(all)
    }

    /// The end of the latest turn that the request shares with some session.
    pub fn fork_place(&self, store: &Store) -> Result<Option<Place>, StoreError> {
        let mut in_first_turn = None;
        for known in self.answers.iter().rev() {
            let Some(first) = self.answered_by(store, *known)?.into_iter().next() else { continue };
            if ends_turn(store, &first.session_id, first.seq) {
                return Ok(Some(first));
            }
            // If they part within their first turn, the fork inherits no message.
            in_first_turn.get_or_insert(Place { seq: 0, known: 0, ..first });
        }
        Ok(in_first_turn)
    }

    /// Whether its candidates take only a few reads to find.
    pub fn is_short(&self) -> bool {
        self.answers.len() <= 256
    }

    /// Makes `id` a fork of the one session that has this history under another name, if there is one.
    pub fn fork_across_names(
        &self,
        store: &Store,
        id: &str,
        name: u128,
    ) -> Result<bool, StoreError> {
        let history = self.chain[self.answered()];
        let [(parent, seq)] = &store.fingerprinted(history)?[..] else { return Ok(false) };
        if !self.may_be_forked_by_agent() || !ends_turn(store, parent, *seq) {
            return Ok(false);
        }
        store.fork(parent, Some(*seq), id)?;
        let end = store.session(id)?.info().events;
        let fingerprints = vec![(name, end - 1), (self.scoped(history), end - 1)];
        store.append(Append { fingerprints, ..Append::new(id, end) }).wait().map(|()| true)
    }
}
