//! The entries of the usage ledger, which outlive the sessions that they come from.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// What one user has used of one model on one day.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charge {
    /// Days since 1970, in UTC.
    pub day: u64,
    /// Empty for nobody.
    pub user: String,
    pub provider: String,
    pub model: String,
    pub used: Used,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Used {
    pub attempts: u64,
    /// Those of them for which the provider gave no count of tokens.
    pub estimated_attempts: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl AddAssign for Used {
    fn add_assign(&mut self, more: Self) {
        for (sum, more) in [
            (&mut self.attempts, more.attempts),
            (&mut self.estimated_attempts, more.estimated_attempts),
            (&mut self.input_tokens, more.input_tokens),
            (&mut self.output_tokens, more.output_tokens),
            (&mut self.cache_read_tokens, more.cache_read_tokens),
            (&mut self.cache_write_tokens, more.cache_write_tokens),
        ] {
            *sum = sum.saturating_add(more);
        }
    }
}
