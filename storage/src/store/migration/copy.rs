//! Copying sessions out of a format 1 file, and checking the copies.

use std::collections::{BTreeSet, HashMap};

use sha2::{Digest, Sha256};

use super::old_log;
use crate::ContentId;
use crate::backend::{Commit, Format1, OldSession, Result, SessionInfo, StoreError, StrandId};
use crate::codec::{self, Streams};
use crate::log::{Header, Row};
use crate::store::packing::Purpose;
use crate::store::{Base, Staging, Store, blobs};

/// So many sessions share a wait for the disk.
const COMMITS_IN_FLIGHT: usize = 256;
/// Until it is packed, each session has its own copy of a system prompt that format 1 shared.
const SESSIONS_PER_PACKING: u64 = 2048;

#[derive(Default)]
pub(super) struct Copied {
    pub sessions: Vec<CopiedSession>,
    pub left_behind: Vec<StoreError>,
}

/// What the new store must give back for one session.
pub(super) struct CopiedSession {
    info: SessionInfo,
    /// Earlier events are shared with a session that is verified on its own.
    first_own_seq: u64,
    /// Covers the header, its own lines and its settings.
    digest: ContentId,
    attachments: Vec<ContentId>,
}

pub(super) struct Copier<'a> {
    old: &'a Format1,
    store: &'a Store,
    /// For each old strand, the copied session that has the most of it, and up to which seq.
    holders: HashMap<StrandId, (String, u64)>,
    in_flight: Vec<Commit<()>>,
}

impl<'a> Copier<'a> {
    pub fn new(old: &'a Format1, store: &'a Store) -> Self {
        Self { old, store, holders: HashMap::new(), in_flight: Vec::new() }
    }

    pub fn copy_all(mut self, ids: BTreeSet<String>, advance: &mut dyn FnMut()) -> Result<Copied> {
        // Strands were numbered as they were made, so this puts a parent before its forks.
        let mut ids = Vec::from_iter(ids);
        ids.sort_by_cached_key(|id| Some(self.old.session(id).ok()?.parts.last()?.strand));
        let mut copied = Copied::default();
        for (count, id) in (1..).zip(ids) {
            match self.old.session(&id).and_then(|session| self.copy(session)) {
                Ok(session) => copied.sessions.push(session),
                Err(error @ (StoreError::Damaged { .. } | StoreError::FileDamaged(_))) => {
                    copied.left_behind.push(error.at(&id, None));
                    advance();
                }
                Err(error) => return Err(error),
            }
            if self.in_flight.len() >= COMMITS_IN_FLIGHT {
                self.wait()?;
            }
            if count % SESSIONS_PER_PACKING == 0 {
                self.store.pack(&mut self.store.upkeep.lock(), Purpose::AfterImport)?;
            }
            advance();
        }
        self.wait().map(|()| copied)
    }

    fn wait(&mut self) -> Result<()> {
        self.in_flight.drain(..).try_for_each(Commit::wait)
    }

    /// The copied session that shares the most events with this one, and how many.
    fn nearest_relative(&self, session: &OldSession) -> Option<(String, u64)> {
        let shared = session.parts.iter().filter_map(|part| {
            let (id, end) = self.holders.get(&part.strand)?;
            Some((id, part.end.min(*end)))
        });
        shared.max_by_key(|&(_, events)| events).map(|(id, events)| (id.clone(), events))
    }

    fn copy(&mut self, session: OldSession) -> Result<CopiedSession> {
        let (old, store) = (self.old, self.store);
        let relative = match self.nearest_relative(&session) {
            Some((id, events)) => Some((self.wait().and_then(|()| store.session(&id))?, events)),
            None => None,
        };
        let first_own_seq = relative.as_ref().map_or(0, |(_, events)| *events);

        let header = Header::parse(&session.header_line).map_err(StoreError::damaged)?;
        let (mut staging, mut named) = (Staging::new(store, &header, false), BTreeSet::new());
        let mut digest = Sha256::new_with_prefix(&session.header_line);
        old_log::for_each_line(old, &session.parts, first_own_seq, |line| {
            let row = Row::parse(line).map_err(StoreError::damaged)?;
            named.extend(codec::attachments(&row));
            digest.update(line);
            staging.push(&row)
        })?;
        let mut attachments = Vec::new();
        for id in named {
            // A log may name an attachment that was never imported.
            if let Some(content) = old_log::blob(old, id)? {
                attachments.push(staging.attach(&content)?);
            }
        }
        let settings = session.settings.map(|id| {
            let content = old_log::blob(old, id)?.ok_or_else(|| blobs::missing(id))?;
            String::from_utf8(content).map_err(StoreError::damaged)
        });
        let settings = settings.transpose()?;
        digest.update(settings.as_deref().unwrap_or_default());

        let state = SavedState::read(old, &session)?;
        let base = relative.as_ref().map(|(session, events)| Base { session, events: *events });
        self.in_flight.push(staging.publish(
            &header,
            base,
            crate::store::Extras { settings, ..Default::default() },
        )?);
        self.in_flight.push(state.restore(store));

        for part in &session.parts {
            if self.holders.get(&part.strand).is_none_or(|(_, end)| *end < part.end) {
                self.holders.insert(part.strand, (session.info.id.clone(), part.end));
            }
        }
        let digest = ContentId(digest.finalize().into());
        Ok(CopiedSession { info: session.info, first_own_seq, digest, attachments })
    }
}

/// What is stored of a session that its log does not say.
struct SavedState {
    info: SessionInfo,
    is_active: bool,
    /// False if its parent's id has since been given to another session.
    is_child: bool,
    in_flight: Vec<Vec<u8>>,
}

impl SavedState {
    fn read(old: &Format1, session: &OldSession) -> Result<Self> {
        let (info, mut in_flight) = (session.info.clone(), Vec::new());
        let is_active = old.is_active(&info.id)?;
        if let Some(own) = session.parts.last().filter(|_| is_active) {
            // As after any crash, the tokens are kept up to the first damaged save.
            while let Some(save) =
                unless_damaged(old.scratch(own.strand, in_flight.len() as u64), None)?
            {
                in_flight.push(save);
            }
        }
        let is_child = match &info.parent {
            Some(parent) => unless_damaged(old.is_child(parent, &info.id), true)?,
            None => false,
        };
        Ok(Self { info, is_active, is_child, in_flight })
    }

    fn restore(self, store: &Store) -> Commit<()> {
        store.backend.submit(Box::new(move |txn| {
            let mut stored = txn.lock_session(&self.info.id)?;
            let published = stored.info.clone();
            stored.info = completed(&self.info, &published);
            txn.put_session(&stored, Some(&published))?;
            txn.set_active(&self.info.id, self.is_active)?;
            if let Some(parent) = &self.info.parent {
                txn.set_child(parent, &self.info.id, self.is_child)?;
            }
            let mut saves = (0..).zip(&self.in_flight);
            saves.try_for_each(|(number, save)| txn.put_scratch(stored.strand, number, save))
        }))
    }
}

/// The old info, with what format 1 did not keep and the copy has found in the log.
fn completed(old: &SessionInfo, copied: &SessionInfo) -> SessionInfo {
    let SessionInfo { kind, cwd, models, inherited, .. } = copied.clone();
    SessionInfo { kind, cwd, models, inherited, ..old.clone() }
}

fn unless_damaged<T>(read: Result<T>, otherwise: T) -> Result<T> {
    match read {
        Err(StoreError::Damaged { .. } | StoreError::FileDamaged(_)) => Ok(otherwise),
        read => read,
    }
}

impl CopiedSession {
    pub fn verify(&self, store: &Store) -> Result<()> {
        match self.is_in(store) {
            Ok(true) => Ok(()),
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            _ => Err(StoreError::Internal(format!("the copy of {:?} differs", self.info.id))),
        }
    }

    fn is_in(&self, store: &Store) -> Result<bool> {
        let session = store.session(&self.info.id)?;
        let mut digest = Sha256::new_with_prefix(session.header_line());
        let (mut cursor, mut seq) = (session.cursor(Streams::Include), self.first_own_seq);
        if let Some(last_shared) = seq.checked_sub(1) {
            cursor.locate(last_shared)?;
        }
        while seq < session.info().events {
            let line = cursor.line(seq)?;
            digest.update(line.text);
            seq = line.seqs.end;
        }
        digest.update(session.settings()?.unwrap_or_default());
        for &id in &self.attachments {
            store.attachment(id)?.ok_or_else(|| blobs::missing(id))?;
        }
        Ok(*session.info() == completed(&self.info, session.info())
            && digest.finalize()[..] == self.digest.0)
    }
}
