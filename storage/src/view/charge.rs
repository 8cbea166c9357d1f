//! The entries of the usage ledger, which outlive the sessions that they come from.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::estimate;
use crate::model::{Chunk, Record, Usage};

/// Days since 1970, in UTC.
pub fn today() -> u64 {
    day_of(crate::now_ms())
}

pub fn day_of(time: i64) -> u64 {
    time.max(0).cast_unsigned() / 86_400_000
}

/// What was used of one model on one day.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    /// As [`today`] counts.
    pub day: u64,
    pub provider: String,
    pub model: String,
    pub used: Used,
}

/// The sum of one user's charges of that kind, in one store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerRow {
    /// Random. It stays the same in exports and after its user is erased, so no row counts twice.
    pub id: u64,
    pub user: Option<String>,
    pub charge: Charge,
    /// Charges are added to it here. One that was imported may be growing in another store.
    pub is_open: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Used {
    /// Calls to a model, failed ones and those for summaries included.
    pub attempts: u64,
    /// Those of them whose tokens are estimated, as the provider gave no final count.
    pub estimated_attempts: u64,
    /// Without those that were read from a cache or written to one.
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl Used {
    /// `prompt` estimates the request's size, and is called only if the provider has not counted it.
    pub fn by_attempt(stream: &[Record], prompt: impl FnOnce() -> u64) -> Self {
        let (mut deltas, mut written, mut counted, mut finish) = (0, 0, Usage::default(), None);
        for record in stream {
            let (count, delta) = match record {
                Record::Run(run) => (run.times().len() as u64, Some(run.joined())),
                Record::Chunk(timed) => {
                    match &timed.chunk {
                        Chunk::Usage { usage } => counted = Usage::clone(usage),
                        Chunk::Finish { reason, .. } => finish = Some(reason),
                        _ => {}
                    }
                    (1, timed.chunk.delta())
                }
            };
            if let Some(delta) = delta.filter(|delta| !delta.text.is_empty()) {
                deltas += count;
                written += estimate::of_text(delta.text);
            }
        }
        let has_failed = finish.is_some_and(|reason| reason.failure().is_some());
        let is_whole = finish.is_some() && !has_failed;
        let Usage { input_tokens, output_tokens, .. } = counted;
        let used = Self {
            attempts: 1,
            estimated_attempts: 0,
            input_tokens: input_tokens.unwrap_or(0),
            output_tokens: output_tokens.unwrap_or(0),
            cache_read_tokens: counted.cache_read_tokens.unwrap_or(0),
            cache_write_tokens: counted.cache_write_tokens.unwrap_or(0),
        };
        // The count of an answer that broke off may be the one that its provider opened with.
        let is_counted = input_tokens.is_some()
            && output_tokens.is_some_and(|tokens| is_whole || tokens >= deltas.max(2));
        // A request that was refused costs nothing.
        if is_counted || (has_failed && deltas == 0) {
            return used;
        }
        Self {
            estimated_attempts: 1,
            input_tokens: input_tokens.unwrap_or_else(prompt),
            output_tokens: used.output_tokens.max(deltas).max(written),
            ..used
        }
    }

    pub fn tokens(&self) -> u64 {
        [self.output_tokens, self.cache_read_tokens, self.cache_write_tokens]
            .into_iter()
            .fold(self.input_tokens, u64::saturating_add)
    }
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
