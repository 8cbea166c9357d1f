//! Reading a session. Sealed, unsealed and inherited events all look the same from here.

use std::ops::{Bound, Range};
use std::sync::{Arc, OnceLock};

use super::cursor::Cursor;
use super::open_packs::OpenPacks;
use super::{Result, SessionInfo, Store, StoreError};
use super::{blobs, strands};
use crate::ContentId;
use crate::backend::{Backend, Part, Read, StoredSession, StrandId};
use crate::codec::Streams;
use crate::log::{EventType, Header};
use crate::view::{Attempt, Entry, Journal, State};

/// A scan of the store looks up this many at a time.
pub(super) const SESSIONS_PER_SNAPSHOT: usize = 256;

/// A session as it was when looked up. Later events are not part of it.
#[derive(Clone)]
pub struct Session<'s> {
    pub(super) backend: &'s dyn Backend,
    pub(super) open_packs: &'s OpenPacks,
    pub(super) stored: StoredSession,
    /// Looked up when an inherited event is first read, since a chain of forks can be long.
    parts: Arc<OnceLock<Vec<Part>>>,
}

impl Store {
    pub fn session(&self, id: &str) -> Result<Session<'_>> {
        let stored =
            self.backend.read(|txn| txn.session(id)).map_err(|error| error.at(id, None))?;
        Ok(self.session_from(stored))
    }

    pub(super) fn session_from(&self, stored: StoredSession) -> Session<'_> {
        let (backend, open_packs) = (&*self.backend, &self.open_packs);
        Session { backend, open_packs, stored, parts: Arc::default() }
    }
}

impl<'s> Session<'s> {
    pub fn info(&self) -> &SessionInfo {
        &self.stored.info
    }

    /// Unlike its id, no other session ever has it.
    pub fn number(&self) -> u64 {
        self.stored.first_strand
    }

    pub fn header_line(&self) -> &str {
        &self.stored.header_line
    }

    pub fn header(&self) -> Result<Header> {
        Header::parse(self.header_line()).map_err(|error| self.damaged(error, None))
    }

    pub(super) fn damaged(&self, cause: impl ToString, seq: Option<u64>) -> StoreError {
        StoreError::damaged(cause).at(&self.info().id, seq)
    }

    /// The text last given as [`super::Append::settings`].
    pub fn settings(&self) -> Result<Option<String>> {
        let Some(id) = self.stored.settings else { return Ok(None) };
        let settings = self.backend.read(|txn| {
            if let Some(settings) = blobs::get(txn, id)? {
                return Ok(Some(settings));
            }
            // Replaced settings are removed at once, perhaps since the session was looked up.
            self.stored_now(txn)?.settings.map(|id| blobs::require(txn, id)).transpose()
        });
        let settings = settings.map_err(|error| error.at(&self.info().id, None))?;
        settings.map(String::from_utf8).transpose().map_err(|error| self.damaged(error, None))
    }

    /// The session as it is stored now. One that has since taken its id is another session.
    fn stored_now(&self, txn: &dyn Read) -> Result<StoredSession> {
        let id = &self.info().id;
        let now = txn.session(id)?;
        if now.first_strand != self.stored.first_strand {
            return Err(StoreError::NotFound(id.clone()));
        }
        Ok(now)
    }

    /// Fails with [`StoreError::NotFound`] if the session has been deleted since it was looked up.
    pub fn check_exists(&self) -> Result<()> {
        self.backend.read(|txn| self.stored_now(txn).map(drop))
    }

    pub fn is_active(&self) -> Result<bool> {
        self.backend.read(|txn| txn.is_active(&self.info().id))
    }

    pub fn cursor(&self, streams: Streams) -> Cursor<'s> {
        Cursor::new(self.clone(), streams)
    }

    /// A cursor for one inherited part alone, which starts at `start`.
    pub(super) fn cursor_of(&self, part: Part, start: u64) -> Cursor<'s> {
        let parts = vec![Part { end: start, ..part }, part];
        Self { parts: Arc::new(parts.into()), ..self.clone() }.cursor(Streams::Include)
    }

    /// Every blob that the session refers to, in the part that holds `seq` or in a later one.
    pub(super) fn blob_ids(&self, mut seq: u64) -> Result<Vec<ContentId>> {
        let mut ids = Vec::new();
        while let Some((strand, seqs)) = self.part_at(seq)? {
            let within = (Bound::Unbounded, Bound::Excluded(seqs.end));
            ids.extend(self.backend.read(|txn| txn.blobs_first_used(strand, within))?);
            seq = seqs.end;
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// Whether one of its events names this attachment.
    pub fn names_attachment(&self, id: ContentId) -> Result<bool> {
        let mut seq = 0;
        while let Some((strand, seqs)) = self.part_at(seq)? {
            if self.read(None, |txn| txn.first_use(strand, id))?.is_some_and(|at| at < seqs.end) {
                return Ok(true);
            }
            seq = seqs.end;
        }
        Ok(false)
    }

    /// Calls `visit` with each entry that starts within `seqs`.
    pub fn entries(
        &self,
        seqs: Range<u64>,
        streams: Streams,
        visit: impl FnMut(Entry),
    ) -> Result<()> {
        self.cursor(streams).entries(0, seqs, visit)
    }

    /// Where the conversation stood after its first `events` events.
    pub fn state_at(&self, events: u64) -> Result<State> {
        self.state_with_talk_from(0, 0..events)
    }

    /// The same, several times as fast, but its surface may have only the system's messages and the
    /// last step's.
    pub fn outline_at(&self, events: u64) -> Result<State> {
        self.outline_of(0..events)
    }

    /// The same, as if nothing came before `seqs`.
    pub(super) fn outline_of(&self, seqs: Range<u64>) -> Result<State> {
        let (mut cursor, mut step_start) = (self.cursor(Streams::Omit), seqs.end);
        while step_start > seqs.start {
            let row = cursor.row(step_start - 1)?;
            step_start = row.seq;
            if row.is(EventType::StepStart) {
                break;
            }
        }
        self.state_with_talk_from(step_start, seqs)
    }

    fn state_with_talk_from(&self, talk_from: u64, mut seqs: Range<u64>) -> Result<State> {
        let (mut state, end) = (State::default(), seqs.end);
        if seqs.start == 0
            && let Some(saved) = self.checkpoint_within(end)?
        {
            (seqs.start, state) = (saved.next_seq, saved);
        }
        self.cursor(Streams::Omit).entries(talk_from, seqs, |entry| state.apply(entry))?;
        state.next_seq = end;
        Ok(state)
    }

    /// The latest saved state of at most `end` events, its own or an ancestor's.
    fn checkpoint_within(&self, mut end: u64) -> Result<Option<State>> {
        while let Some(last) = end.checked_sub(1)
            && let Some((strand, seqs)) = self.part_at(last)?
        {
            let saved = self.read(None, |txn| txn.checkpoint(strand, end))?;
            if let Some(state) = saved.and_then(|bytes| State::from_checkpoint(&bytes)) {
                return Ok(Some(state));
            }
            end = seqs.start;
        }
        Ok(None)
    }

    /// A journal for adding to the session.
    pub fn journal(&self) -> Result<Journal> {
        Ok(Journal::new(&self.info().id, self.state_at(self.info().events)?))
    }

    /// The attempt that event `seq` settles or, in formats v0 and v1, is a chunk of.
    pub fn attempt(&self, seq: u64) -> Result<Attempt> {
        self.cursor(Streams::Include).attempt(seq)
    }

    /// The seq at which its own strand starts.
    pub(super) fn strand_start(&self) -> u64 {
        self.stored.base.map_or(0, |base| base.end)
    }

    /// The strand that holds event `seq`, and the seqs that this session reads from it.
    pub(super) fn part_at(&self, seq: u64) -> Result<Option<(StrandId, Range<u64>)>> {
        if seq >= self.strand_start() {
            let seqs = self.strand_start()..self.info().events;
            return Ok(seqs.contains(&seq).then_some((self.stored.strand, seqs)));
        }
        let parts = match self.parts.get() {
            Some(parts) => parts,
            None => {
                let parts = self.read(None, |txn| strands::parts_of(txn, &self.stored))?;
                self.parts.get_or_init(|| parts)
            }
        };
        let position = parts.partition_point(|part| part.end <= seq);
        let start = position.checked_sub(1).map_or(0, |earlier| parts[earlier].end);
        Ok(parts.get(position).map(|part| (part.strand, start..part.end)))
    }

    /// The base of a strand that goes on from the first `events` events.
    pub(super) fn base_at(&self, events: u64) -> Result<Option<Part>> {
        let Some(last) = events.checked_sub(1) else { return Ok(None) };
        Ok(self.part_at(last)?.map(|(strand, _)| Part { strand, end: events }))
    }

    /// What is missing from a session that has just been deleted is not damage.
    pub(super) fn read<T>(
        &self,
        seq: Option<u64>,
        work: impl Fn(&dyn Read) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.backend.read(|txn| {
            work(txn).map_err(|error| match self.stored_now(txn) {
                Err(gone @ StoreError::NotFound(_)) => gone,
                _ => error,
            })
        });
        outcome.map_err(|error| error.at(&self.info().id, seq))
    }
}
