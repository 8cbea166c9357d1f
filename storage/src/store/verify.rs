//! Checking that everything stored can be read, agrees with the indexes, and can be added to.

use rayon::prelude::*;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};

use super::catalog::SessionRecord;
use super::engine::{Engine, rehearse_write};
use super::panics::guarded;
use super::tables::{self, READERS, RECENT, SESSIONS, id_text};
use super::{Result, Store, StoreError};
use crate::codec::Streams;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Verification {
    pub sessions: u64,
    pub events: u64,
    /// Everything found wrong, and everything that could not be checked.
    pub faults: Vec<String>,
    /// The database's own pages or indexes are damaged, which [`Store::compact`] mends.
    pub file_damaged: bool,
    /// The sessions whose own records are damaged. It is empty while the file is damaged or the
    /// disk is failing, since either can make a sound session look so.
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

impl Store {
    /// Reads every page, and every event and attachment of every session, checking checksums and
    /// seqs. It also tries a write, in memory.
    pub fn verify(&self) -> Result<Verification> {
        let mut report = Verification::default();
        let file_checks = [
            self.verify_writable(),
            self.engine.read(tables::read_every_page),
            self.verify_listing(),
        ];
        for error in file_checks.into_iter().filter_map(Result::err) {
            report.add_fault(&error);
        }
        let is_file_sound = report.faults.is_empty();
        match self.ids_starting_with("", usize::MAX) {
            Ok(ids) => self.verify_sessions(ids, &mut report),
            Err(error) => report.add_fault(&error),
        }
        if !is_file_sound || report.file_damaged {
            report.damaged_sessions.clear();
        }
        if report.faults.is_empty()
            && let Err(error) = self.verify_page_checksums()
        {
            report.add_fault(&error);
        }
        Ok(report)
    }

    fn verify_writable(&self) -> Result<()> {
        let rehearse = |engine: &Engine| match engine.damage() {
            Some(damage) => Err(damage),
            None => engine.disk.check_in_place().and_then(|()| rehearse_write(&*engine.disk)),
        };
        // The rehearsal reads the file afresh, so no commit may run meanwhile.
        if self.writer.is_some() {
            self.engine.submit_alone(rehearse).wait()
        } else {
            rehearse(&self.engine)
        }
    }

    /// redb's own checksums also cover its record of free pages. They cannot say whose a wrong
    /// byte is, so they come last. Beside a writer they are left out, as it would have to wait.
    fn verify_page_checksums(&self) -> Result<()> {
        if self.writer.is_some() {
            return Ok(());
        }
        guarded(|| Ok(self.engine.disk.open_overlaid()?.check_integrity().map(drop)?))
    }

    fn verify_sessions(&self, ids: Vec<String>, report: &mut Verification) {
        let outcomes: Vec<_> = ids.par_iter().map(|id| self.verify_session(id)).collect();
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

    fn verify_session(&self, id: &str) -> Result<u64> {
        let session = self.session(id)?;
        self.verify_indexes(id)?;
        session.header()?;
        session.settings()?;
        let (mut cursor, mut seq) = (session.cursor(Streams::Include), 0);
        while seq < session.info().events {
            let (seqs, row) = (cursor.locate(seq)?.seqs, cursor.row(seq)?);
            if (row.seq..row.end()) != seqs || row.seq != seq {
                return Err(session.damaged("the event is out of sequence", Some(seq)));
            }
            seq = row.end();
        }
        let blobs = session
            .blob_ids()
            .and_then(|ids| ids.into_iter().try_for_each(|blob| self.attachment(blob).map(drop)));
        blobs.map_err(|error| error.at(id, None))?;
        Ok(seq)
    }

    /// The indexes can be made again from the session, so a gap in them is not its damage.
    fn verify_indexes(&self, id: &str) -> Result<()> {
        let missing = || StoreError::FileDamaged(format!("an index has lost session {id:?}"));
        self.engine.read(|txn| {
            let record = SessionRecord::load(&txn.open_table(SESSIONS)?, id)?;
            if txn.open_table(RECENT)?.get((record.info.updated_at, id.as_bytes()))?.is_none() {
                return Err(missing());
            }
            let readers = txn.open_table(READERS)?;
            for part in record.parts() {
                if readers.get((part.log, id.as_bytes()))?.is_none_or(|end| end.value() < part.end)
                {
                    return Err(missing());
                }
            }
            Ok(())
        })
    }

    /// Every session that is listed must be one that can be looked up.
    fn verify_listing(&self) -> Result<()> {
        self.engine.read(|txn| {
            let sessions = txn.open_table(SESSIONS)?;
            for entry in txn.open_table(RECENT)?.iter()? {
                let (key, _) = entry?;
                if sessions.get(key.value().1)?.is_none() {
                    let id = id_text(key.value().1);
                    let cause = format!("session {id:?} is listed, but its summary is missing");
                    return Err(StoreError::FileDamaged(cause));
                }
            }
            Ok(())
        })
    }
}
