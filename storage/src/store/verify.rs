//! Checking that everything stored can be read, and agrees with the indexes.

use rayon::prelude::*;
use redb::ReadableTable;
use serde::{Deserialize, Serialize};

use super::catalog::SessionRecord;
use super::tables::{READERS, RECENT, SESSIONS, id_text};
use super::{Result, Store, StoreError};
use crate::codec::Streams;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Verification {
    pub sessions: u64,
    pub events: u64,
    /// Each names a session and, where it can, a seq.
    pub faults: Vec<String>,
}

impl Store {
    /// Reads every event and attachment of every session, checking checksums and seqs.
    pub fn verify(&self) -> Result<Verification> {
        let ids = self.ids_starting_with("", usize::MAX)?;
        let outcomes: Vec<_> = ids.par_iter().map(|id| self.verify_session(id)).collect();
        let mut report = Verification::default();
        for outcome in outcomes {
            match outcome {
                Ok(events) => report.events += events,
                // Deleted since it was listed. An index that has lost it shows below.
                Err(StoreError::NotFound(_)) => continue,
                Err(error) => report.faults.push(error.to_string()),
            }
            report.sessions += 1;
        }
        report
            .faults
            .extend(self.unreachable_sessions().unwrap_or_else(|error| vec![error.to_string()]));
        Ok(report)
    }

    fn verify_session(&self, id: &str) -> Result<u64> {
        let session = self.session(id)?;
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
        blobs.and_then(|()| self.verify_indexes(id)).map_err(|error| error.at(id, None))?;
        Ok(seq)
    }

    fn verify_indexes(&self, id: &str) -> Result<()> {
        self.engine.read(|txn| {
            let record = SessionRecord::load(&txn.open_table(SESSIONS)?, id)?;
            if txn.open_table(RECENT)?.get((record.info.updated_at, id.as_bytes()))?.is_none() {
                return Err(StoreError::damaged("it is missing from the listing"));
            }
            let readers = txn.open_table(READERS)?;
            for part in record.parts() {
                if readers.get((part.log, id.as_bytes()))?.is_none_or(|end| end.value() < part.end)
                {
                    return Err(StoreError::damaged("its claim on its events is missing"));
                }
            }
            Ok(())
        })
    }

    /// Sessions that are listed but cannot be looked up.
    fn unreachable_sessions(&self) -> Result<Vec<String>> {
        self.engine.read(|txn| {
            let (sessions, mut faults) = (txn.open_table(SESSIONS)?, Vec::new());
            for entry in txn.open_table(RECENT)?.iter()? {
                let (key, _) = entry?;
                if sessions.get(key.value().1)?.is_none() {
                    let fault = StoreError::damaged("it is listed, but its summary is missing");
                    faults.push(fault.at(&id_text(key.value().1), None).to_string());
                }
            }
            Ok(faults)
        })
    }
}
