//! What an import tells its caller: in order, only once it is on disk, and never more than a
//! person could read, however much is wrong with the input.

use super::{Outcome, Status};
use crate::{Commit, ContentId, Store, limits};

/// Small sessions share a sync: this many, or this many bytes of them, may await their commit.
const UNCONFIRMED_SESSIONS: usize = 256;
const UNCONFIRMED_BYTES: u64 = 32 << 20;

/// Shortens a message that quotes too much of its input. Both ends are kept, since the place
/// comes first and the cause or the remedy last.
pub(super) fn clip(message: &str) -> String {
    if message.len() <= limits::MESSAGE_BYTES {
        return message.to_owned();
    }
    let half = limits::MESSAGE_BYTES / 2;
    let start = &message[..message.floor_char_boundary(half)];
    let end = &message[message.ceil_char_boundary(message.len() - half)..];
    format!("{start}…{end}")
}

/// The notes on one input.
#[derive(Default)]
pub(super) struct Notes {
    untaken: Vec<String>,
    /// Counts those that were not kept too.
    total: usize,
}

impl Notes {
    pub fn push(&mut self, note: String) {
        self.total += 1;
        if self.total <= limits::REPORTED_NOTES {
            self.untaken.push(clip(&note));
        }
    }

    /// Those that have been made since the last call.
    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.untaken)
    }
}

pub(super) struct Reports<'s> {
    store: &'s Store,
    report: Box<dyn FnMut(Outcome) + 's>,
    unconfirmed: Vec<(Outcome, Option<Commit<()>>)>,
    unconfirmed_bytes: u64,
    /// These three start again with each input.
    pub notes: Notes,
    failures: u64,
    failures_in_a_row: u64,
}

impl<'s> Reports<'s> {
    pub fn new(store: &'s Store, report: impl FnMut(Outcome) + 's) -> Self {
        Self {
            store,
            report: Box::new(report),
            unconfirmed: Vec::new(),
            unconfirmed_bytes: 0,
            notes: Notes::default(),
            failures: 0,
            failures_in_a_row: 0,
        }
    }

    /// Adds a log of `bytes` bytes, whose outcome stands if `commit` succeeds.
    pub fn succeed(&mut self, outcome: Outcome, commit: Commit<()>, bytes: u64) {
        self.failures_in_a_row = 0;
        self.add(outcome, Some(commit));
        self.unconfirmed_bytes += bytes;
    }

    pub fn fail(&mut self, outcome: Outcome) {
        self.failures += 1;
        self.failures_in_a_row += 1;
        if self.failures <= limits::REPORTED_FAILURES {
            self.add(outcome, None);
        }
    }

    /// Adds the reason why the rest of an input was not read, however many failures came before.
    pub fn give_up(&mut self, outcome: Outcome) {
        self.add(outcome, None);
    }

    /// Fails once it is clear that the input holds nothing but failures.
    pub fn check_worth_reading(&self) -> Result<(), String> {
        match self.failures_in_a_row {
            ..limits::FAILURES_IN_A_ROW => Ok(()),
            failures => Err(format!("{failures} logs in a row failed, so the rest was not read")),
        }
    }

    fn add(&mut self, mut outcome: Outcome, commit: Option<Commit<()>>) {
        if self.unconfirmed.len() >= UNCONFIRMED_SESSIONS
            || self.unconfirmed_bytes >= UNCONFIRMED_BYTES
        {
            self.confirm();
        }
        outcome.notes.extend(self.notes.take());
        self.unconfirmed.push((outcome, commit));
    }

    /// Has the input's last outcome say how much was not reported.
    pub fn end_input(&mut self, source: &str) {
        let mut notes = std::mem::take(&mut self.notes);
        let unlisted_notes = notes.total.saturating_sub(limits::REPORTED_NOTES);
        let unlisted_failures = self.failures.saturating_sub(limits::REPORTED_FAILURES);
        (self.failures, self.failures_in_a_row) = (0, 0);
        if unlisted_failures > 0 {
            self.add(Outcome::unlisted(source, Status::Failed, unlisted_failures), None);
        }
        if let Some((last, _)) = self.unconfirmed.last_mut() {
            last.notes.extend(notes.take());
            if unlisted_notes > 0 {
                last.notes.push(format!("{unlisted_notes} more notes are not listed"));
            }
        }
    }

    /// Makes sure that the store shows what this import has done to session `id`.
    pub fn confirm_session(&mut self, id: &str) {
        let is_awaited = |(outcome, commit): &(Outcome, Option<_>)| {
            commit.is_some() && outcome.session_id.as_deref() == Some(id)
        };
        if self.unconfirmed.iter().any(is_awaited) {
            self.confirm();
        }
    }

    /// Waits for everything to be on disk, and reports it.
    pub fn confirm(&mut self) {
        self.unconfirmed_bytes = 0;
        for (mut outcome, commit) in std::mem::take(&mut self.unconfirmed) {
            if let Some(Err(error)) = commit.map(Commit::wait) {
                outcome.status = Status::Failed;
                outcome.code = Some(super::FailureCode::Other);
                outcome.error = Some(clip(&error.to_string()));
                outcome.missing_attachments.clear();
            }
            // An earlier log of this import may have brought them.
            let is_missing = |id: &String| {
                ContentId::parse(id).is_none_or(|id| self.store.has_attachment(id) != Ok(true))
            };
            outcome.missing_attachments.retain(is_missing);
            (self.report)(outcome);
        }
    }
}
