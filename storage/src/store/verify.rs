//! Checking that everything stored can be read, agrees with the indexes, and can be added to.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Result, Store, StoreError, strands};
use crate::backend::Strand;
use crate::codec::Streams;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Verification {
    #[schema(required)]
    pub sessions: u64,
    #[schema(required)]
    pub events: u64,
    /// Everything found wrong, and everything that could not be checked.
    #[schema(required)]
    pub faults: Vec<String>,
    /// The database's own pages or indexes are damaged, which [`Store::compact`] mends.
    #[schema(required)]
    pub file_damaged: bool,
    /// The sessions whose own data is damaged. It is empty while the file is damaged or the
    /// disk is failing, since either can make a sound session look so.
    #[schema(required)]
    pub damaged_sessions: Vec<String>,
}

impl Verification {
    fn add_fault(&mut self, error: &StoreError) {
        let fault = error.to_string();
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
        self.file_damaged |= matches!(error, StoreError::FileDamaged(_));
    }
}

/// How much of a session is checked.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// What it has from a session that is still stored is checked there, once for all its forks.
    Unshared,
    /// Shows which forks are touched by damage to what they inherited.
    Whole,
}

impl Store {
    /// Reads every page, and every event and attachment of every session, checking checksums and
    /// seqs. It also tries a write, in memory.
    pub fn verify(&self) -> Result<Verification> {
        let mut report = Verification::default();
        for error in self.backend.check_structure() {
            report.add_fault(&error);
        }
        let is_file_sound = report.faults.is_empty();
        match self.ids_in_stored_order() {
            Ok(ids) => self.verify_sessions(ids, &mut report),
            Err(error) => report.add_fault(&error),
        }
        if !is_file_sound || report.file_damaged {
            report.damaged_sessions.clear();
        }
        if report.faults.is_empty()
            && let Err(error) = self.backend.check_integrity()
        {
            report.add_fault(&error);
        }
        Ok(report)
    }

    fn verify_sessions(&self, ids: Vec<String>, report: &mut Verification) {
        let verify = |reach| ids.par_iter().map(|id| self.verify_session(id, reach)).collect();
        let mut outcomes: Vec<_> = verify(Reach::Unshared);
        if outcomes.iter().any(Result::is_err) {
            outcomes = verify(Reach::Whole);
        }
        for (id, outcome) in ids.into_iter().zip(outcomes) {
            match outcome {
                Ok(events) => report.events += events,
                // Deleted since it was listed.
                Err(StoreError::NotFound(_)) => continue,
                Err(error @ StoreError::Damaged { .. }) => {
                    report.faults.push(error.to_string());
                    report.damaged_sessions.push(id);
                }
                Err(error @ StoreError::FileDamaged(_)) => report.add_fault(&error),
                Err(error) => report.faults.push(format!("cannot check session {id:?}: {error}")),
            }
            report.sessions += 1;
        }
    }

    fn verify_session(&self, id: &str, reach: Reach) -> Result<u64> {
        let session = self.session(id)?;
        let start = self.verify_indexes(id, reach)?;
        session.header()?;
        session.settings()?;
        let (mut cursor, mut seq) = (session.cursor(Streams::Include), start);
        while seq < session.info().events {
            let (seqs, row) = (cursor.locate(seq)?.seqs, cursor.row(seq)?);
            if (row.seq..row.end()) != seqs || row.seq != seq {
                return Err(session.damaged("the event is out of sequence", Some(seq)));
            }
            seq = row.end();
        }
        let blobs = session
            .blob_ids(start)
            .and_then(|ids| ids.into_iter().try_for_each(|blob| self.attachment(blob).map(drop)));
        blobs.map_err(|error| error.at(id, None))?;
        Ok(seq)
    }

    /// The indexes can be made again from the session, so a gap in them is not its damage. Gives the
    /// first seq within `reach`.
    fn verify_indexes(&self, id: &str, reach: Reach) -> Result<u64> {
        let missing = || StoreError::FileDamaged(format!("an index has lost session {id:?}"));
        self.backend.read(|txn| {
            let stored = txn.session(id)?;
            if !txn.is_listed(&stored.info)? {
                return Err(missing());
            }
            let own = Strand { base: stored.base, session: Some(id.to_owned()) };
            if !txn.strand(stored.strand).is_ok_and(|strand| strand == Some(own)) {
                return Err(missing());
            }
            let (mut branch, mut base) = (stored.strand, stored.base);
            while let Some(part) = base {
                let strand = strands::inherited(txn, part).map_err(|error| error.at(id, None))?;
                if !txn.has_branch(part, branch)? {
                    return Err(missing());
                }
                if reach == Reach::Unshared && strand.session.is_some() {
                    return Ok(part.end);
                }
                (branch, base) = (part.strand, strand.base);
            }
            Ok(0)
        })
    }
}
