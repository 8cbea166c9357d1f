//! Saving the attempt in flight, and picking up after a crash.

use redb::ReadableTable;

use super::catalog::SessionRecord;
use super::tables::{SCRATCH, STAGED, UNSEALED, get_pieces, put_pieces};
use super::{Commit, Result, Session, Store, StoreError};
use crate::json;
use crate::model::{Accumulator, Record};
use crate::view::Journal;

impl Store {
    /// Saves the chunks that the attempt in flight has gained since the last call. Calls count
    /// from 0 in `number`, and all of it is dropped when the attempt settles.
    pub fn save_in_flight(&self, session_id: &str, number: u64, news: &[Record]) -> Commit<()> {
        let (id, body) = (session_id.to_owned(), json::to_string(news));
        self.engine.submit(move |tables| {
            let log = SessionRecord::load(&tables.sessions, &id)?.log;
            put_pieces(&mut tables.scratch, (log, number), body.as_bytes())
        })
    }

    /// Closes the turns that a crash left open, and drops unfinished imports.
    pub(super) fn recover(&self) -> Result<()> {
        let (staged, unsealed) = self.engine.read(|txn| {
            let staged = txn
                .open_table(STAGED)?
                .iter()?
                .map(|entry| Ok(entry?.0.value()))
                .collect::<Result<Vec<_>>>()?;
            let unsealed = txn
                .open_table(UNSEALED)?
                .iter()?
                .map(|entry| Ok(entry?.0.value()))
                .collect::<Result<Vec<_>>>()?;
            Ok((staged, unsealed))
        })?;
        unsealed.into_iter().for_each(|log| self.engine.backlog.lock().add_overdue(log));
        let mut commits: Vec<_> = staged
            .into_iter()
            .map(|log| self.engine.submit_removal(move |tables| tables.release_log(log)))
            .collect();
        for id in self.active_sessions()? {
            commits.push(self.repair(&id).unwrap_or_else(Commit::refused));
        }
        // One damaged session, or a full disk, must not keep the others from being read.
        for error in commits.into_iter().filter_map(|commit| commit.wait().err()) {
            tracing::warn!(%error, "could not finish recovering from a crash");
        }
        Ok(())
    }

    fn repair(&self, id: &str) -> Result<Commit<()>> {
        let session = self.session(id)?;
        let mut journal = session.journal()?;
        session.repair(&mut journal)?;
        journal.unsaved().active = Some(journal.state().waiting_prompts() > 0);
        Ok(self.append(journal.take()))
    }
}

impl Session<'_> {
    /// Writes into `journal` the end of an open turn that nobody is running, with the tokens that
    /// had been saved.
    pub fn repair(&self, journal: &mut Journal) -> Result<()> {
        let mut rescued = Accumulator::default();
        let outcome = self.engine.read(|txn| {
            let scratch = txn.open_table(SCRATCH)?;
            for number in 0.. {
                let Some(body) = get_pieces(&scratch, (self.record.log, number))? else { break };
                let records: Vec<Record> =
                    serde_json::from_slice(&body).map_err(StoreError::damaged)?;
                records.iter().for_each(|record| rescued.push_record(record));
            }
            Ok(())
        });
        // Tokens before a damaged piece are still good.
        if let Err(error @ (StoreError::Unavailable(_) | StoreError::Internal(_))) = outcome {
            return Err(error);
        }
        journal.repair(rescued.records());
        journal.unsaved().settles_attempt = true;
        Ok(())
    }
}
