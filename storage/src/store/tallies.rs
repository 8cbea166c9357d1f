//! Each session's [`Tally`]: the stored one, brought up to date with whatever has come since.

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;
use rayon::prelude::*;

use super::session::SESSIONS_PER_SNAPSHOT;
use super::{Commit, Result, Session, Store, StoreError, strands};
use crate::backend::{Part, StoredSession, StrandId};
use crate::codec::Streams;
use crate::log::{EventType, ModelConfig};
use crate::view::{Inherited, Stats, Tallier, Tally};

/// So many tallies are held at one time.
const SESSIONS_PER_ROUND: usize = 4096;

/// The size as JSONL of the events up to the end of each part, which all its branches share.
type InheritedBytes = Mutex<HashMap<Part, u64>>;

impl Session<'_> {
    fn stored_tally(&self, strand: StrandId) -> Result<Option<Tally>> {
        let bytes = self.read(None, |txn| txn.tallies(&[strand]))?.pop().flatten();
        Ok(bytes.and_then(|bytes| Tally::from_bytes(&bytes)))
    }

    /// Also says whether it is the stored one.
    fn tally(&self, stored: Option<Tally>, known: &InheritedBytes) -> Result<(Tally, bool)> {
        let (events, start) = (self.info().events, self.strand_start());
        let tally = match stored {
            Some(stored) if stored.events == events => return Ok((stored, true)),
            Some(stored) if stored.events < events => self.continued(stored)?,
            _ if self.was_forked_between_steps()? => {
                let jsonl = self.jsonl_of(self.stored.base, known)?;
                let from_start =
                    |route: Option<&ModelConfig>| self.continued(Tally::after(start, jsonl, route));
                let tally = from_start(None)?;
                // Only a failure does not name its model, so what was inherited is seldom read.
                if tally.calls().all(|timing| timing.route.is_some()) {
                    return Ok((tally, false));
                }
                from_start(
                    self.outline_at(start)?.request_header.as_ref().map(|it| &it.header.config),
                )?
            }
            _ => self.continued(Tally::default())?,
        };
        Ok((tally, false))
    }

    fn continued(&self, tally: Tally) -> Result<Tally> {
        Ok(self.continued_to(u64::MAX, tally)?.0)
    }

    fn continued_to(&self, end: u64, tally: Tally) -> Result<(Tally, Inherited)> {
        let mut tallier = Tallier::new(tally, self.header()?.seed_length);
        let mut cursor = self.cursor(Streams::Include);
        while tallier.next_seq() < end.min(self.info().events) {
            tallier.push(&cursor.row(tallier.next_seq())?);
        }
        Ok(tallier.finish())
    }

    fn stats_from(&self, tally: &Tally, inherited: Inherited) -> Result<Stats> {
        let mut cursor = self.cursor(Streams::Include);
        Stats::new(tally, inherited, |seq| {
            Ok(cursor.attempt(seq)?.finish().and_then(|reason| reason.failure()).cloned())
        })
    }

    /// With its size as JSONL. Only a fork has to be read, since a tally leaves out what was inherited.
    pub(super) fn whole_stats(&self) -> Result<(Stats, u64)> {
        let stored = self.stored_tally(self.stored.strand)?;
        let stored = stored.filter(|it| !it.has_inherited && it.events <= self.info().events);
        let (tally, inherited) = self.continued_to(u64::MAX, stored.unwrap_or_default())?;
        Ok((self.stats_from(&tally, inherited)?, self.header_line().len() as u64 + 1 + tally.jsonl))
    }

    /// It does not tell a fork's own figures from those that it inherited.
    pub fn stats_of(&self, seqs: Range<u64>) -> Result<Stats> {
        let mut stats = if seqs.start == 0 && seqs.end >= self.info().events {
            self.whole_stats()?.0
        } else {
            let (tally, inherited) =
                self.continued_to(seqs.end, Tally::after(seqs.start, 0, None))?;
            self.stats_from(&tally, inherited)?
        };
        (stats.own, stats.inherited) = (None, None);
        Ok(stats)
    }

    /// Then its own figures do not depend on what it inherited.
    fn was_forked_between_steps(&self) -> Result<bool> {
        let after_marker = self.strand_start() + 1;
        if !self.stored.opens_idle || after_marker >= self.info().events {
            return Ok(self.stored.opens_idle);
        }
        let mut cursor = self.cursor(Streams::Omit);
        let row = cursor.row(after_marker)?;
        let closers = [EventType::ToolCall, EventType::ToolResult, EventType::StepEnd];
        Ok(!closers.into_iter().any(|closer| row.is(closer)))
    }

    /// The size of the events up to the end of `base`, reading only the parts whose size is not known.
    fn jsonl_of(&self, mut base: Option<Part>, known: &InheritedBytes) -> Result<u64> {
        let (mut unknown, mut bytes) = (Vec::new(), 0);
        while let Some(part) = base {
            let tallied = self.stored_tally(part.strand)?.filter(|tally| tally.events == part.end);
            if let Some(known) =
                tallied.map(|it| it.jsonl).or_else(|| known.lock().get(&part).copied())
            {
                bytes = known;
                break;
            }
            base = self.read(None, |txn| strands::inherited(txn, part))?.base;
            unknown.push((part, base.map_or(0, |earlier| earlier.end)));
        }
        for (part, mut seq) in unknown.into_iter().rev() {
            let mut cursor = self.cursor_of(part, seq);
            while seq < part.end {
                let line = cursor.line(seq)?;
                (seq, bytes) = (line.seqs.end, bytes + line.text.len() as u64 + 1);
            }
            known.lock().insert(part, bytes);
        }
        Ok(bytes)
    }
}

impl Store {
    /// Visits the sessions in order, and returns how many were left out as damaged.
    pub fn for_each_tally(
        &self,
        ids: &[String],
        mut visit: impl FnMut(&Session<'_>, &Tally),
    ) -> Result<u64> {
        let (known, mut damaged) = (InheritedBytes::default(), 0);
        for ids in ids.chunks(SESSIONS_PER_ROUND) {
            let groups = ids.par_chunks(SESSIONS_PER_SNAPSHOT).map(|ids| self.tallies(ids, &known));
            for outcome in groups.collect::<Result<Vec<_>>>()?.into_iter().flatten() {
                match outcome {
                    Ok((session, tally)) => visit(&session, &tally),
                    Err(StoreError::Damaged { .. }) => damaged += 1,
                    Err(StoreError::NotFound(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(damaged)
    }

    fn tallies(
        &self,
        ids: &[String],
        known: &InheritedBytes,
    ) -> Result<Vec<Result<(Session<'_>, Tally)>>> {
        let ids = Vec::from_iter(ids.iter().map(String::as_str));
        let (sessions, tallies) = self.backend.read(|txn| {
            let sessions = txn.sessions(&ids)?;
            let strands = Vec::from_iter(sessions.iter().flatten().map(|it| it.strand));
            let tallies = txn.tallies(&strands)?;
            Ok((sessions, HashMap::<_, _>::from_iter(strands.into_iter().zip(tallies))))
        })?;
        let with_tally = |stored: Result<StoredSession>| {
            let session = self.session_from(stored?);
            let stored = tallies[&session.stored.strand].as_deref().and_then(Tally::from_bytes);
            session.tally(stored, known).map(|(tally, _)| (session, tally))
        };
        Ok(sessions.into_par_iter().map(with_tally).collect())
    }

    /// Stores the tallies of these strands' sessions, where they are behind. One that cannot be made or
    /// stored costs only time later.
    pub(super) fn refresh_tallies(&self, strands: &[StrandId]) {
        let known = InheritedBytes::default();
        let refresh = |strand: StrandId| {
            let id = self.backend.read(|txn| txn.strand(strand)).ok()??.session?;
            let session = self.session(&id).ok().filter(|it| it.stored.strand == strand)?;
            let stored = session.stored_tally(strand).ok()?;
            let (tally, _) =
                session.tally(stored, &known).ok().filter(|(_, is_stored)| !is_stored)?;
            let bytes = tally.to_bytes();
            Some(self.backend.submit(Box::new(move |txn| {
                txn.lock_strand(strand)?;
                let has_session =
                    txn.strand(strand)?.is_some_and(|strand| strand.session.is_some());
                if has_session { txn.set_tally(strand, Some(&bytes)) } else { Ok(()) }
            })))
        };
        let commits: Vec<_> = strands.iter().copied().filter_map(refresh).collect();
        commits.into_iter().map(Commit::wait).for_each(drop);
    }
}
