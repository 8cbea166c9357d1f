//! Checking the file itself, as opposed to the sessions in it.

use super::Redb;
use super::engine::{Engine, rehearse_write};
use super::keys::{Fields, Kind};
use super::names;
use super::panics::guarded;
use super::tables::{Snapshot, TableSet};
use crate::backend::{Result, StoreError};

impl Redb {
    pub(super) fn verify_writable(&self) -> Result<()> {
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

    /// redb's own checksums also cover its list of free pages. They cannot say whose a wrong
    /// byte is, so they come last. Beside a writer they are left out, as it would have to wait.
    pub(super) fn verify_page_checksums(&self) -> Result<()> {
        if self.writer.is_some() {
            return Ok(());
        }
        guarded(|| Ok(self.engine.disk.open_overlaid()?.check_integrity().map(drop)?))
    }

    /// Every session that is listed must be one that can be looked up.
    pub(super) fn verify_listing(&self) -> Result<()> {
        self.engine.read(|txn| {
            let tables = Snapshot::new(txn);
            let listed = |mut key: Fields| key.time().map(|_| key.last());
            for id in tables.collect(Kind::Recent.key().all(), listed)? {
                if !tables.has(&names::session(&id))? {
                    let cause = format!("session {id:?} is listed, but its info is missing");
                    return Err(StoreError::FileDamaged(cause));
                }
            }
            Ok(())
        })
    }
}
