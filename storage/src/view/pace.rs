//! How some attempts went, in figures that one odd timestamp cannot move.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Timing;
use crate::log::AttemptOutcome;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pace {
    /// A summary counts as one.
    pub attempts: u64,
    pub failures: u64,
    /// Waits of half a second or more, also before the first token and after the last.
    pub stalls: u64,
    /// From each attempt's request.
    pub first_token_median_ms: Option<u64>,
    pub first_token_p95_ms: Option<u64>,
    /// From each answer's first token to its last.
    pub tokens_per_second_median: Option<f64>,
    pub tokens_per_second_p95: Option<f64>,
}

/// Gathers timings for a [`Pace`].
#[derive(Clone, Debug, Default)]
pub struct Samples {
    counts: Pace,
    first_token_ms: Vec<u64>,
    speeds: Vec<f64>,
}

/// By nearest rank, so it is a value that was seen.
fn percentile<T: Copy>(sorted: &[T], percent: usize) -> Option<T> {
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

impl Samples {
    pub fn add(&mut self, timing: &Timing) {
        self.counts.attempts += 1;
        self.counts.failures += u64::from(timing.outcome == AttemptOutcome::Failed);
        self.counts.stalls += timing.stalls;
        self.first_token_ms.extend(timing.first_token_ms);
        self.speeds.extend(timing.tokens_per_second());
    }

    pub fn pace(mut self) -> Pace {
        self.first_token_ms.sort_unstable();
        self.speeds.sort_unstable_by(f64::total_cmp);
        Pace {
            first_token_median_ms: percentile(&self.first_token_ms, 50),
            first_token_p95_ms: percentile(&self.first_token_ms, 95),
            tokens_per_second_median: percentile(&self.speeds, 50),
            tokens_per_second_p95: percentile(&self.speeds, 95),
            ..self.counts
        }
    }
}
