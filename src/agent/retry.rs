//! When to try a failed attempt again. Each decision is an event in the log.

use std::time::Duration;

use dsh_storage::log::{Event, Position, Retry, RetryStarted};
use dsh_storage::model::Failure;
use dsh_storage::view::Journal;
use serde_json::json;

use crate::wire::failure::{EMPTY_RESPONSE, RATE_LIMIT, SERVER, STREAM_CLOSED, TIMEOUT, TRANSPORT};

const RETRIED: [&str; 6] = [EMPTY_RESPONSE, RATE_LIMIT, SERVER, STREAM_CLOSED, TIMEOUT, TRANSPORT];
const FIRST_DELAY_MS: u64 = 500;
const LONGEST_DELAY_MS: u64 = 10_000;
const JITTER: f64 = 0.1;
/// A provider that asks for a longer wait is not retried: the user should hear of it now.
const LONGEST_ASKED_DELAY_MS: u64 = 120_000;

/// The retries of one step.
pub(super) struct Retries {
    id: uuid::Uuid,
    made: u32,
    most: u32,
}

impl Retries {
    pub fn new(most: u32) -> Self {
        Self { id: uuid::Uuid::new_v4(), made: 0, most }
    }

    /// Logs a retry and returns the wait before it, if there is to be one.
    pub fn schedule(
        &mut self,
        journal: &mut Journal,
        provider: &str,
        failure: &Failure,
    ) -> Option<Duration> {
        if self.made >= self.most {
            return None;
        }
        let delay = delay_ms(self.made, failure, fastrand::f64())?;
        self.made += 1;
        let policy =
            json!(["normal", self.most, RETRIED, FIRST_DELAY_MS, LONGEST_DELAY_MS, JITTER])
                .to_string();
        let Position { turn, step } = journal.state().at;
        journal.write(Event::Retry(Retry {
            turn,
            step,
            retry_id: self.id.to_string(),
            provider: provider.to_owned(),
            mode: "normal".to_owned(),
            policy_key: policy,
            retry: self.made.into(),
            max_retries: Some(self.most.into()),
            delay_ms: Some(delay.into()),
            failure: failure.clone(),
        }));
        Some(Duration::from_millis(delay))
    }

    pub fn start(&self, journal: &mut Journal) {
        let Position { turn, step } = journal.state().at;
        let started =
            RetryStarted { turn, step, retry_id: self.id.to_string(), retry: self.made.into() };
        journal.write(Event::RetryStarted(started));
    }
}

/// `chance` is from 0 to 1.
fn delay_ms(earlier_retries: u32, failure: &Failure, chance: f64) -> Option<u64> {
    if !failure.should_retry.unwrap_or_else(|| RETRIED.contains(&failure.code.as_str())) {
        return None;
    }
    if let Some(asked) =
        failure.provider_retry_after_ms.as_ref().and_then(serde_json::Number::as_f64)
    {
        let asked = asked as u64;
        return (asked <= LONGEST_ASKED_DELAY_MS).then_some(asked);
    }
    let doubled = (FIRST_DELAY_MS << earlier_retries.min(16)).min(LONGEST_DELAY_MS);
    Some(
        ((doubled as f64 * (1.0 + JITTER * (2.0 * chance - 1.0))).round() as u64)
            .min(LONGEST_DELAY_MS),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_cap_unless_the_provider_names_one() {
        let failure = Failure::new(SERVER, "");
        let waits = [(0, 0.0), (0, 1.0), (3, 0.5), (40, 1.0)]
            .map(|(made, chance)| delay_ms(made, &failure, chance));
        assert_eq!(waits, [450, 550, 4000, 10_000].map(Some));
        let asked = |ms: u64| {
            delay_ms(
                0,
                &Failure { provider_retry_after_ms: Some(ms.into()), ..failure.clone() },
                0.0,
            )
        };
        assert_eq!([asked(120_000), asked(120_001)], [Some(120_000), None]);
        assert_eq!(delay_ms(0, &Failure::new("AUTH", ""), 0.0), None);
    }
}
