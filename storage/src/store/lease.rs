//! Taking a session in order to write to it, and saving the attempt in flight for its next holder.

use std::sync::atomic::Ordering;

use super::{Append, Commit, Result, Session, SessionInfo, Store, StoreError};
use crate::backend::StoredSession;
use crate::model::Record;
use crate::view::repair::CutTurn;
use crate::view::{Claim, Fence, Journal, TurnProgress};
use crate::{json, now_ms};

/// The number under which the annex of the attempt in flight is saved among its tokens.
const ANNEX_SAVE: u64 = u64::MAX;

/// A session as its new holder finds it.
pub struct Lease {
    /// Already holds the end of any turn that the last holder left open, for the first append.
    pub journal: Journal,
    /// Set if that turn has been left open instead, for this holder to go on with.
    pub resumed: Option<TurnProgress>,
    /// Whether the last holder left a turn running or prompts waiting.
    pub is_active: bool,
    /// The info as stored, without the repair.
    pub info: SessionInfo,
    pub settings: Option<String>,
}

impl Store {
    /// Takes a session over from its last holder. From the journal's first append on, the
    /// appends of earlier holders are refused. A turn that an imported log left open stays open, as nobody was running it.
    pub fn take_lease(&self, id: &str) -> Result<Lease> {
        self.take_lease_resuming(id, false)
    }

    /// The same. With `may_resume`, a cut turn stays open if it can still go on.
    pub fn take_lease_resuming(&self, id: &str, may_resume: bool) -> Result<Lease> {
        let session = self.session(id)?;
        let journal = session.journal()?;
        self.lease_with(&session, journal, may_resume)
    }

    /// For a holder that has kept its journal from an earlier lease, with all of it stored. `None` if
    /// the log has changed since, or has work waiting.
    pub fn take_lease_again(&self, mut kept: Journal) -> Result<Option<Lease>> {
        let Append { session_id, fence, first_seq, .. } = kept.take();
        let session = self.session(&session_id)?;
        let is_current = fence.is_some_and(|it| it.strand == session.stored.strand)
            && first_seq == session.info().events
            && !session.is_active()?;
        is_current.then(|| self.lease_with(&session, kept, false)).transpose()
    }

    fn lease_with(
        &self,
        session: &Session<'_>,
        mut journal: Journal,
        may_resume: bool,
    ) -> Result<Lease> {
        let id = &session.info().id;
        let StoredSession { first_strand, strand, epoch, .. } = session.stored;
        // The last holder may have written nothing, so the stored epoch alone could repeat its own.
        self.last_epoch.fetch_max(epoch, Ordering::Relaxed);
        let epoch = self.last_epoch.fetch_add(1, Ordering::Relaxed) + 1;
        journal.unsaved().fence = Some(Fence { first_strand, strand, epoch });
        let is_active = session.is_active()?;
        let mut resumed = None;
        if is_active {
            let progress = session.read(None, |txn| txn.turn_progress(id))?;
            let cut = CutTurn::new(progress, &session.saved_in_flight()?);
            let annex = session.read(None, |txn| txn.scratch(session.stored.strand, ANNEX_SAVE));
            journal.set_annex(annex.ok().flatten().and_then(|bytes| String::from_utf8(bytes).ok()));
            if may_resume && cut.can_go_on(journal.state(), now_ms()) {
                resumed = cut.resume(&mut journal);
            } else {
                cut.close(&mut journal);
            }
            journal.set_annex(None);
            // A turn from a store of format 1 ran before there was a ledger.
            if session.stored.epoch == 0 {
                journal.unsaved().charges.clear();
            }
        }
        let settings = session.settings()?;
        Ok(Lease { journal, resumed, is_active, info: session.info().clone(), settings })
    }

    /// Takes the lease of each session that had work, stores its repair, and lets it go again.
    /// Prompts that wait, and turns that can still go on, stay so. No session may have a holder meanwhile,
    /// so a store that is shared leaves this to the node that takes each session up.
    pub fn close_abandoned_turns(&self) {
        if self.roster().is_some() {
            return;
        }
        let close = |id: &str| {
            let Lease { mut journal, resumed, .. } = self.take_lease_resuming(id, true)?;
            if resumed.is_some() {
                return Ok(Commit::ready(Ok(())));
            }
            journal.unsaved().active = Some(journal.state().waiting_prompts() > 0);
            Ok(self.append(journal.take()))
        };
        // Damage, or a full disk, must not keep the store from being used.
        let ids = self.active_sessions().unwrap_or_default();
        let commits: Vec<Result<_>> = ids.iter().map(|id| close(id)).collect();
        for (session, commit) in ids.iter().zip(commits) {
            if let Err(error) = commit.and_then(Commit::wait) {
                tracing::warn!(session, %error, "could not close an abandoned turn");
            }
        }
    }

    /// Saves the chunks that the attempt in flight has gained since the last call. Calls count
    /// from 0 in `number`, and all of it is dropped when the attempt settles.
    pub fn save_in_flight(
        &self,
        session_id: &str,
        claim: Option<Claim>,
        number: u64,
        news: &[Record],
    ) -> Commit<()> {
        self.save(session_id, claim, number, json::to_string(news))
    }

    /// The same for the annex that the attempt is to have.
    pub fn save_annex_in_flight(
        &self,
        session_id: &str,
        claim: Option<Claim>,
        annex: String,
    ) -> Commit<()> {
        self.save(session_id, claim, ANNEX_SAVE, annex)
    }

    fn save(
        &self,
        session_id: &str,
        claim: Option<Claim>,
        number: u64,
        body: String,
    ) -> Commit<()> {
        let id = session_id.to_owned();
        self.backend.submit_for(
            session_id,
            Box::new(move |txn| {
                let strand = txn.lock_session(&id)?.strand;
                txn.check_claim(&id, claim)?;
                txn.put_scratch(strand, number, body.as_bytes())
            }),
        )
    }
}

impl Session<'_> {
    /// The records that the attempt in flight has saved, up to the first damaged save.
    fn saved_in_flight(&self) -> Result<Vec<Record>> {
        let mut saved = Vec::new();
        let outcome = self.backend.read(|txn| {
            saved.clear();
            for number in 0.. {
                let Some(body) = txn.scratch(self.stored.strand, number)? else { break };
                let records: Vec<Record> =
                    serde_json::from_slice(&body).map_err(StoreError::damaged)?;
                saved.extend(records);
            }
            Ok(())
        });
        match outcome {
            Err(error @ (StoreError::Unavailable(_) | StoreError::Internal(_))) => Err(error),
            _ => Ok(saved),
        }
    }
}
