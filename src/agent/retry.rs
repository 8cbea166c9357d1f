//! When to try a failed attempt again. Each decision is an event in the log.

use std::time::Duration;

use dsh_storage::log::{Event, Position, Retry, RetryStarted};
use dsh_storage::model::Failure;
use dsh_storage::view::{Journal, State};
use serde_json::json;

use crate::wire::failure::{EMPTY_RESPONSE, RATE_LIMIT, SERVER, STREAM_CLOSED, TIMEOUT, TRANSPORT};

const RETRIED: [&str; 6] = [EMPTY_RESPONSE, RATE_LIMIT, SERVER, STREAM_CLOSED, TIMEOUT, TRANSPORT];
const FIRST_DELAY_MS: u64 = 500;
const LONGEST_DELAY_MS: u64 = 10_000;
const JITTER: f64 = 0.1;
/// A provider that asks for a longer wait is not retried: the user should hear of it now.
const LONGEST_ASKED_DELAY_MS: u64 = 120_000;

/// Whether waiting may cure it.
pub fn may_pass(failure: &Failure) -> bool {
    delay_ms(0, failure, 0.0).is_some()
}

/// In the open step, at all its providers.
fn made(state: &State) -> u32 {
    let made = state.retries.values().map(|(_, number)| *number).fold(0, u64::saturating_add);
    made.try_into().unwrap_or(u32::MAX)
}

pub fn has_left(state: &State, most: u32) -> bool {
    made(state) < most
}

/// Logs a retry, and returns the wait before it.
pub fn schedule(journal: &mut Journal, provider: &str, failure: &Failure, most: u32) -> Duration {
    let state = journal.state();
    let delay = delay_ms(made(state), failure, fastrand::f64()).unwrap_or(LONGEST_DELAY_MS);
    // The format wants one chain for each provider of a step, also across a restart.
    let new_chain = || (uuid::Uuid::new_v4().to_string(), 0);
    let (retry_id, earlier) = state.retries.get(provider).cloned().unwrap_or_else(new_chain);
    let policy = json!(["normal", most, RETRIED, FIRST_DELAY_MS, LONGEST_DELAY_MS, JITTER]);
    let Position { turn, step } = state.at;
    journal.write(Event::Retry(Retry {
        turn,
        step,
        retry_id,
        provider: provider.to_owned(),
        mode: "normal".to_owned(),
        policy_key: policy.to_string(),
        retry: earlier + 1,
        max_retries: Some(most.into()),
        delay_ms: Some(delay.into()),
        failure: failure.clone(),
    }));
    Duration::from_millis(delay)
}

/// Logs that the wait is over.
pub fn start(journal: &mut Journal, provider: &str) {
    let Position { turn, step } = journal.state().at;
    if let Some((retry_id, retry)) = journal.state().retries.get(provider).cloned() {
        journal.write(Event::RetryStarted(RetryStarted { turn, step, retry_id, retry }));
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
