//! Searching the text of sessions. There is no index: the text columns are scanned on all cores,
//! newest sessions first, until no older one could have a place on the page.

mod pattern;
mod rows;
mod share;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use pattern::Pattern;
use rows::matches_in;
pub use rows::{Match, Place};
use share::share_of;

use super::segments::{Found, Loaded, segment_at};
use super::session::SESSIONS_PER_SNAPSHOT;
use super::{Result, SessionInfo, Store, StoreError, Wanted};
use crate::backend::{PackId, Read, StrandId};
use crate::codec::{Pack, Segment, Sieve};

/// Sessions are taken in rounds. Each opens its packs once, so the rounds grow fast.
const FIRST_ROUND: usize = 8;
const GROWTH: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SearchHit)]
pub struct Hit {
    pub session_id: String,
    /// The session's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub title: Option<String>,
    #[serde(flatten)]
    pub found: Match,
    #[serde(skip)]
    key: EventKey,
    #[serde(skip)]
    is_inherited: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SearchPage)]
pub struct Hits {
    /// Newest first.
    pub items: Vec<Hit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next_cursor: Option<String>,
    /// Sessions that could not be searched in full.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub damaged_sessions: BTreeSet<String>,
}

/// The same for an event in each session that has it. The greatest comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EventKey {
    /// Kept within the life of its session, by which sessions are passed over.
    time: i64,
    seq: u64,
    /// Of the excerpt.
    checksum: u32,
}

/// What orders hits: the key, then the id of the session whose own event it is, or else nothing.
type Rank<'a> = (EventKey, &'a str);

impl Hit {
    fn new(session: &SessionInfo, found: Match) -> Self {
        let is_inherited = found.seq < session.inherited;
        let earliest = if is_inherited { i64::MIN } else { session.created_at };
        let time = found.time.max(earliest).min(session.updated_at);
        let key =
            EventKey { time, seq: found.seq, checksum: crc32fast::hash(found.excerpt.as_bytes()) };
        Self {
            session_id: session.id.clone(),
            title: session.title.clone(),
            found,
            key,
            is_inherited,
        }
    }

    fn rank(&self) -> Rank<'_> {
        (self.key, if self.is_inherited { "" } else { &self.session_id })
    }

    /// An inherited event has been reported if the same has been under any session.
    fn comes_after(&self, earlier: Rank<'_>) -> bool {
        self.rank() < earlier && !(self.is_inherited && self.key == earlier.0)
    }
}

fn parse_cursor(cursor: &str) -> Option<Rank<'_>> {
    let [time, seq, checksum, id] = Vec::from_iter(cursor.splitn(4, ':'))[..] else { return None };
    Some((
        EventKey {
            time: time.parse().ok()?,
            seq: seq.parse().ok()?,
            checksum: checksum.parse().ok()?,
        },
        id,
    ))
}

/// The events of one segment that are searched under a session.
struct Stretch<'a> {
    session: &'a SessionInfo,
    strand: StrandId,
    /// Where the segment starts.
    first_seq: u64,
    seqs: Range<u64>,
    pack: Option<PackId>,
}

struct Search<'a> {
    store: &'a Store,
    pattern: &'a Pattern,
    wanted: &'a Wanted,
    after: Option<Rank<'a>>,
    /// One more than the page holds, to tell whether another follows.
    kept: usize,
    damaged: Mutex<BTreeSet<String>>,
}

impl Store {
    /// Up to `limit` events that match, starting after the page that gave `cursor`.
    pub fn search(
        &self,
        pattern: &Pattern,
        wanted: &Wanted,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Hits> {
        let foreign = || StoreError::Invalid("that cursor is not from a search".to_owned());
        let after = cursor.map(|it| parse_cursor(it).ok_or_else(foreign)).transpose()?;
        let search = Search {
            store: self,
            pattern,
            wanted,
            after,
            kept: limit + 1,
            damaged: Mutex::default(),
        };
        let has_older = |info: &SessionInfo| info.inherited > 0 || !search.is_past_own_events(info);
        let (mut items, mut listed, mut round) = (Vec::new(), None, FIRST_ROUND);
        loop {
            let listing = self.list_wanted(wanted, listed.as_deref(), round, has_older)?;
            items = search.best(items, search.sessions(&listing.sessions)?);
            let last = items.get(limit).zip(listing.sessions.last());
            let is_settled = last.is_some_and(|(hit, session)| session.updated_at < hit.key.time);
            (listed, round) = (listing.next_cursor, round.saturating_mul(GROWTH));
            if is_settled || listed.is_none() {
                break;
            }
        }
        let has_more = items.len() > limit;
        items.truncate(limit);
        let last = items.last().filter(|_| has_more).map(Hit::rank);
        let next_cursor =
            last.map(|(key, id)| format!("{}:{}:{}:{id}", key.time, key.seq, key.checksum));
        Ok(Hits { items, next_cursor, damaged_sessions: search.damaged.into_inner() })
    }
}

impl Search<'_> {
    /// Whether earlier pages have covered all that the session did not inherit.
    fn is_past_own_events(&self, info: &SessionInfo) -> bool {
        self.after.is_some_and(|(key, _)| key.time < info.created_at.min(info.updated_at))
    }

    fn best(&self, mut hits: Vec<Hit>, more: Vec<Hit>) -> Vec<Hit> {
        hits.extend(more);
        hits.sort_by(|a, b| b.rank().cmp(&a.rank()).then(a.session_id.cmp(&b.session_id)));
        hits.dedup_by(|hit, earlier| !hit.comes_after(earlier.rank()));
        hits.truncate(self.kept);
        hits
    }

    fn sessions(&self, sessions: &[SessionInfo]) -> Result<Vec<Hit>> {
        let plan = |sessions| self.store.backend.read(|txn| self.plan(txn, sessions));
        let stretches: Vec<_> =
            sessions.par_chunks(SESSIONS_PER_SNAPSHOT).map(plan).collect::<Result<_>>()?;
        let (mut by_pack, mut groups) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        // What several forks share is scanned once, under the one that was updated longest ago.
        let mut inherited = HashSet::new();
        for stretch in stretches.into_iter().flatten().rev() {
            if stretch.seqs.end <= stretch.session.inherited
                && !inherited.insert((stretch.strand, stretch.seqs.clone()))
            {
                continue;
            }
            match stretch.pack {
                Some(pack) => by_pack.entry(pack).or_default().push(stretch),
                None => groups.push(vec![stretch]),
            }
        }
        groups.extend(by_pack.into_values());
        groups
            .par_iter()
            .map(|group| self.scan(group))
            .try_reduce(Vec::new, |a, b| Ok(self.best(a, b)))
    }

    fn plan<'s>(&self, txn: &dyn Read, sessions: &'s [SessionInfo]) -> Result<Vec<Stretch<'s>>> {
        let found = txn.sessions(&Vec::from_iter(sessions.iter().map(|it| &it.id[..])))?;
        let placed = txn.placements(&Vec::from_iter(found.iter().flatten().map(|it| it.strand)))?;
        let segment_at = |strand, seq| match placed.get(&(strand, seq)) {
            Some(&place) if place.end > seq => Ok(Found::Packed { first_seq: seq, place }),
            _ => segment_at(txn, strand, seq),
        };
        let mut stretches = Vec::new();
        for (session, stored) in sessions.iter().zip(found) {
            let plan_session = || {
                let stored = stored?;
                // Its id may have passed to another's session since it was listed.
                if (stored.info.created_at, &stored.info.labels.user)
                    != (session.created_at, &session.labels.user)
                {
                    return Ok(());
                }
                let last =
                    if self.is_past_own_events(session) { session.inherited } else { u64::MAX };
                for (strand, seqs) in share_of(txn, self.wanted, &stored)? {
                    let (mut start, end) = (seqs.start, seqs.end.min(last));
                    while start < end {
                        let found = segment_at(strand, start)?;
                        let pack = if let Found::Packed { place, .. } = found {
                            Some(place.pack)
                        } else {
                            None
                        };
                        let (first_seq, seqs) =
                            (found.seqs().start, start..found.seqs().end.min(end));
                        start = seqs.end;
                        stretches.push(Stretch { session, strand, first_seq, seqs, pack });
                    }
                }
                Ok(())
            };
            self.tolerate(session, plan_session())?;
        }
        Ok(stretches)
    }

    /// One session that is damaged, or has just been deleted, must not stop the search.
    fn tolerate(&self, session: &SessionInfo, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(StoreError::NotFound(_) | StoreError::Damaged { .. }) => {
                if !matches!(self.store.session(&session.id), Err(StoreError::NotFound(_))) {
                    self.damaged.lock().insert(session.id.clone());
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// The stretches of one pack, or one loose stretch.
    fn scan(&self, group: &[Stretch<'_>]) -> Result<Vec<Hit>> {
        let test = |text: &[u8]| self.pattern.may_be_in(text);
        let bytes =
            group[0].pack.and_then(|id| self.store.backend.read(|txn| txn.pack(id)).ok()?);
        let pack = bytes.and_then(|bytes| Pack::from_bytes(&bytes).ok());
        let (mut sieve, mut hits) = (pack.map(|pack| Sieve::new(pack, &test)), Vec::new());
        for stretch in group {
            let outcome =
                match sieve.as_mut().map(|it| it.sifted(stretch.strand, stretch.first_seq)) {
                    Some(Ok(sifted)) => {
                        self.add_hits(stretch.session, &stretch.seqs, sifted, &mut hits)
                    }
                    _ => self.scan_wherever_it_is(stretch, &mut hits),
                };
            self.tolerate(stretch.session, outcome)?;
        }
        Ok(self.best(hits, Vec::new()))
    }

    /// Its events may have been sealed or packed anew since it was planned.
    fn scan_wherever_it_is(&self, stretch: &Stretch<'_>, hits: &mut Vec<Hit>) -> Result<()> {
        let (Store { backend, open_packs, .. }, mut seq) = (self.store, stretch.seqs.start);
        while seq < stretch.seqs.end {
            let loaded = backend.read(|txn| Loaded::at(txn, open_packs, stretch.strand, seq))?;
            let seqs = seq..loaded.seqs.end.min(stretch.seqs.end);
            let sifted = loaded.into_segment()?.sifted(&|text| self.pattern.may_be_in(text))?;
            self.add_hits(stretch.session, &seqs, sifted, hits)?;
            seq = seqs.end;
        }
        Ok(())
    }

    fn add_hits(
        &self,
        session: &SessionInfo,
        seqs: &Range<u64>,
        sifted: Option<Segment>,
        hits: &mut Vec<Hit>,
    ) -> Result<()> {
        let Some(rows) = sifted.map(Segment::into_rows).transpose()? else { return Ok(()) };
        let found = matches_in(&rows, seqs, seqs.end >= session.events, self.pattern);
        let found = found.into_iter().map(|found| Hit::new(session, found));
        hits.extend(found.filter(|hit| self.after.is_none_or(|after| hit.comes_after(after))));
        Ok(())
    }
}
