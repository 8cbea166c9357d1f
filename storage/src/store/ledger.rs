//! The usage ledger: what each user has used of each model on each day.

use std::ops::RangeInclusive;

use super::{Commit, Result, Store, StoreError};
use crate::backend::Write;
use crate::view::{Charge, LedgerRow};

impl dyn Write + '_ {
    pub(super) fn add_charge(&mut self, user: Option<&str>, charge: &Charge) -> Result<()> {
        self.lock_ledger(user)?;
        let rows = match self.ledger_of(user, charge.day..=charge.day) {
            // A damaged row must not stop the user's sessions. The charge starts a new one.
            Err(StoreError::Damaged { .. }) => Vec::new(),
            rows => rows?,
        };
        let takes_it = |row: &LedgerRow| {
            row.is_open
                && row.charge.provider == charge.provider
                && row.charge.model == charge.model
        };
        let Some(previous) = rows.into_iter().find(takes_it) else {
            let (id, user) = (uuid::Uuid::new_v4().as_u64_pair().1, user.map(str::to_owned));
            let row = LedgerRow { id, user, charge: charge.clone(), is_open: true };
            return self.put_ledger_row(&row, None);
        };
        let mut row = previous.clone();
        row.charge.used += charge.used;
        self.put_ledger_row(&row, Some(&previous))
    }

    /// A row only grows, and only loses its user. So two copies of it can be merged in any order.
    fn merge_ledger_row(&mut self, copy: &LedgerRow) -> Result<()> {
        self.lock_ledger(copy.user.as_deref())?;
        // A copy that has lost its user may be of a row that still has one.
        if let Ok(Some(stored)) = self.ledger_row(copy.charge.day, copy.id) {
            self.lock_ledger(stored.user.as_deref())?;
        }
        let stored = match self.ledger_row(copy.charge.day, copy.id) {
            Err(StoreError::Damaged { .. }) => None,
            stored => stored?,
        };
        let Some(stored) = stored else {
            return self.put_ledger_row(&LedgerRow { is_open: false, ..copy.clone() }, None);
        };
        let mut merged = stored.clone();
        if copy.charge.used.attempts > stored.charge.used.attempts {
            merged.charge.used = copy.charge.used;
        }
        if copy.user.is_none() && stored.user.is_some() {
            (merged.user, merged.is_open) = (None, false);
        }
        if merged == stored { Ok(()) } else { self.put_ledger_row(&merged, Some(&stored)) }
    }
}

impl Store {
    /// The sums of all [`super::Append::charges`] for these days, of one user or of everybody.
    pub fn ledger(&self, user: Option<&str>, days: RangeInclusive<u64>) -> Result<Vec<LedgerRow>> {
        self.backend.read(|txn| match user {
            Some(_) => txn.ledger_of(user, days.clone()),
            None => txn.ledger(days.clone()),
        })
    }

    /// Takes in rows from an export. Those that the ledger has already do not count again.
    pub(crate) fn merge_ledger(&self, rows: Vec<LedgerRow>) -> Commit<()> {
        self.backend
            .submit(Box::new(move |txn| rows.iter().try_for_each(|row| txn.merge_ledger_row(row))))
    }

    /// Leaves a user's usage under no name.
    pub fn anonymise_usage(&self, user: &str) -> Commit<()> {
        let user = user.to_owned();
        self.backend.submit_removal(Box::new(move |txn| {
            txn.lock_ledger(Some(&user))?;
            for named in txn.ledger_of(Some(&user), 0..=u64::MAX)? {
                let row = LedgerRow { user: None, is_open: false, ..named.clone() };
                txn.put_ledger_row(&row, Some(&named))?;
            }
            txn.note_deletion(None)
        }))
    }
}
