//! Finding sessions. Listing reads their info rows and nothing else.

use std::collections::{BTreeMap, HashSet};
use std::ops::ControlFlow;

use super::segments::{Found, segment_at};
use super::{Result, SessionInfo, Store, StoreError, Wanted};
use crate::backend::{Query, Read};
use crate::view::Label;

/// Starts the cursor of a listing by id. That of a listing by time starts with a number.
const BY_ID_MARK: &str = "id:";

/// One page of sessions.
pub struct Listing {
    pub sessions: Vec<SessionInfo>,
    pub next_cursor: Option<String>,
}

fn foreign_cursor() -> StoreError {
    StoreError::Invalid("that cursor is not from this listing".to_owned())
}

fn cursor_after(query: Query<'_>, last: &SessionInfo) -> String {
    match query {
        Query::Recent { .. } => format!("{}:{}", last.updated_at, last.id),
        Query::ById { .. } => format!("{BY_ID_MARK}{}", last.id),
    }
}

fn time_and_id(cursor: &str) -> Result<(i64, &str)> {
    let (time, id) = cursor.split_once(':').ok_or_else(foreign_cursor)?;
    Ok((time.parse().map_err(|_| foreign_cursor())?, id))
}

impl Store {
    /// Up to `limit` sessions, most recently updated first, starting after the page that gave `cursor`.
    pub fn list(&self, cursor: Option<&str>, limit: usize) -> Result<Listing> {
        self.list_where(cursor, limit, |_| true)
    }

    /// The same, of the sessions that are `wanted`. It reads as many info rows as that takes.
    pub fn list_where(
        &self,
        cursor: Option<&str>,
        limit: usize,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        let after = cursor.map(time_and_id).transpose()?;
        self.listing(Query::Recent { after }, limit, None, wanted)
    }

    /// As [`Self::list_where`], through whichever index has the fewest of the `wanted` sessions.
    pub fn list_wanted(
        &self,
        wanted: &Wanted,
        cursor: Option<&str>,
        limit: usize,
        is_also_wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        let (filter, is_wanted) =
            (&wanted.filter, |info: &_| wanted.has(info) && is_also_wanted(info));
        let mut candidates = Vec::from_iter(wanted.id.clone().map(|id| vec![id]));
        for label in filter.labels().filter(|_| wanted.id.is_none()) {
            candidates.push(self.labelled(label)?);
        }
        candidates
            .extend(filter.parent_session_id.as_ref().map(|id| self.children(id)).transpose()?);
        let all =
            if wanted.id.is_some() || candidates.is_empty() { 1 } else { self.session_count()? };
        let most_read = all.saturating_mul(limit as u64);
        // Where matches are common, going through the newest sessions fills a page sooner.
        // But only the index tells a session's children from those of an earlier one with its id.
        let is_rare = |ids: &Vec<String>| {
            (ids.len() as u64).pow(2) <= most_read || filter.parent_session_id.is_some()
        };
        let after = cursor.map(time_and_id).transpose()?;
        let Some(ids) = candidates.into_iter().min_by_key(Vec::len).filter(is_rare) else {
            return self.listing(Query::Recent { after }, limit, filter.updated_after, is_wanted);
        };
        let is_due =
            |info: &SessionInfo| after.is_none_or(|it| (info.updated_at, &info.id[..]) < it);
        let mut sessions = self.backend.read(|txn| {
            let mut found = Vec::new();
            for stored in txn.sessions(&Vec::from_iter(ids.iter().map(String::as_str)))? {
                match stored {
                    Ok(stored) => found.push(stored.info),
                    // Its labels cannot be read, so it is nobody's.
                    Err(StoreError::NotFound(_) | StoreError::Damaged { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(found)
        })?;
        sessions.retain(|info| is_due(info) && is_wanted(info));
        sessions.sort_unstable_by(|a, b| (b.updated_at, &b.id).cmp(&(a.updated_at, &a.id)));
        let has_more = sessions.len() > limit;
        sessions.truncate(limit);
        let last = sessions.last().filter(|_| has_more);
        let next_cursor = last.map(|last| cursor_after(Query::Recent { after }, last));
        Ok(Listing { sessions, next_cursor })
    }

    /// As [`Self::list_where`], of the sessions whose id starts with `prefix`, in order of id.
    pub fn list_starting_with(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        let after = match cursor {
            None => None,
            Some(cursor) => match cursor.strip_prefix(BY_ID_MARK) {
                Some(last) if last.starts_with(prefix) => Some(last),
                _ => return Err(foreign_cursor()),
            },
        };
        self.listing(Query::ById { prefix, after }, limit, None, wanted)
    }

    fn listing(
        &self,
        query: Query<'_>,
        limit: usize,
        updated_after: Option<i64>,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Listing> {
        self.backend.read(|txn| {
            let mut page = Listing { sessions: Vec::new(), next_cursor: None };
            txn.list(query, &mut |info| {
                if Some(info.updated_at) <= updated_after {
                    return ControlFlow::Break(());
                }
                if page.sessions.len() == limit {
                    page.next_cursor = page.sessions.last().map(|last| cursor_after(query, last));
                    return ControlFlow::Break(());
                }
                if wanted(&info) {
                    page.sessions.push(info);
                }
                ControlFlow::Continue(())
            })?;
            Ok(page)
        })
    }

    /// Every session, by id. Damage can end a scan early without a word, and a backup must not pass for
    /// whole then. So both indexes are read, and what they give is held to the stored count.
    pub(crate) fn list_all(&self) -> Result<Vec<SessionInfo>> {
        self.backend.read(|txn| {
            let mut found = BTreeMap::new();
            let scans = [Query::ById { prefix: "", after: None }, Query::Recent { after: None }]
                .map(|query| {
                    txn.list(query, &mut |info| {
                        found.insert(info.id.clone(), info);
                        ControlFlow::Continue(())
                    })
                });
            if (found.len() as u64) < txn.session_count()? {
                scans.into_iter().collect::<Result<()>>()?;
                return Err(StoreError::FileDamaged("some sessions cannot be found".to_owned()));
            }
            Ok(found.into_values().collect())
        })
    }

    pub fn session_count(&self) -> Result<u64> {
        self.backend.read(|txn| txn.session_count())
    }

    /// Up to `limit` ids that start with `prefix`, in order.
    pub fn ids_starting_with(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        self.backend.read(|txn| txn.session_ids(prefix, limit))
    }

    /// Every id, with the sessions of one pack together, so that reading them all opens it once.
    pub(super) fn ids_in_stored_order(&self) -> Result<Vec<String>> {
        let last_pack = |txn: &dyn Read, id: &str| {
            let stored = txn.session(id)?;
            match segment_at(txn, stored.strand, stored.info.events.saturating_sub(1))? {
                Found::Packed { place, .. } => Ok(Some(place.pack)),
                Found::Loose(_) => Ok(None),
            }
        };
        let mut ids = self.ids_starting_with("", usize::MAX)?;
        ids.sort_by_cached_key(|id| {
            self.backend.read(|txn| last_pack(txn, id)).unwrap_or_default()
        });
        Ok(ids)
    }

    /// The forks and subagents of a session.
    pub fn children(&self, parent: &str) -> Result<Vec<String>> {
        self.backend.read(|txn| txn.children(parent))
    }

    /// Its forks and subagents and theirs, each after its parent, as far as they are `wanted`.
    pub fn descendants(
        &self,
        id: &str,
        wanted: impl Fn(&SessionInfo) -> bool,
    ) -> Result<Vec<SessionInfo>> {
        // Imported logs may name each other as parents.
        let (mut found, mut seen) = (Vec::new(), HashSet::from([id.to_owned()]));
        let mut next = self.children(id)?;
        while let Some(id) = next.pop() {
            let info = match self.session(&id) {
                Ok(session) => session.info().clone(),
                Err(StoreError::NotFound(_)) => continue,
                Err(StoreError::Damaged { .. }) => {
                    SessionInfo { id, damaged: true, ..SessionInfo::default() }
                }
                Err(error) => return Err(error),
            };
            if wanted(&info) && seen.insert(info.id.clone()) {
                next.extend(self.children(&info.id)?);
                found.push(info);
            }
        }
        Ok(found)
    }

    /// The ids of the sessions that have a label, from an index.
    pub fn labelled(&self, label: Label<'_>) -> Result<Vec<String>> {
        self.backend.read(|txn| txn.labelled(label))
    }

    /// The sessions that were given one of [`super::Append::fingerprints`], each with its seq.
    pub fn fingerprinted(&self, fingerprint: u128) -> Result<Vec<(String, u64)>> {
        self.backend.read(|txn| {
            let mut found = Vec::new();
            for (strand, seq) in txn.fingerprinted(fingerprint)? {
                let session = txn.strand(strand)?.and_then(|strand| strand.session);
                found.extend(session.map(|id| (id, seq)));
            }
            Ok(found)
        })
    }

    pub fn is_active(&self, id: &str) -> Result<bool> {
        self.backend.read(|txn| txn.is_active(id))
    }

    /// The sessions last appended to with [`super::Append::active`] set.
    pub fn active_sessions(&self) -> Result<Vec<String>> {
        self.backend.read(|txn| txn.active_sessions())
    }
}
