//! Looks for the cause of a refusal, by sending the request again without each suspect in turn.

use dsh_storage::log::Adjustment;
use dsh_storage::model::Failure;
use dsh_storage::view::{Journal, State};

use super::suspects::{Refusal, Suspect, gist};
use super::{Change, request_with};
use crate::agent::plan::Plan;
use crate::wire::{Request, failure};

/// In one step, apart from those that must be repeated. A refusal is quick, and is not charged for.
const MOST_TRIALS: usize = 12;

/// The trials of one step. A change is logged, and so lasts, once the provider has taken it.
#[derive(Default)]
pub struct Trials {
    changes: Vec<Change>,
    tried: Vec<Adjustment>,
    counted: usize,
    /// The refusal that the last change answers. If it comes again, the change was of no use.
    answered: Option<String>,
    has_repeated: bool,
}

impl Trials {
    pub fn request(&self, plan: &Plan, state: &State) -> Request {
        request_with(plan, state, &self.changes)
    }

    /// Says whether to send the request again, after a failure that will not be retried.
    pub fn try_another(&mut self, plan: &Plan, state: &State, failure: &Failure) -> bool {
        if self.answered.take().is_some_and(|answered| answered == gist(failure)) {
            self.changes.pop();
        }
        let refusal = Refusal { plan, state, request: self.request(plan, state), failure };
        let is_new = |suspect: &Suspect| !self.tried.contains(&suspect.change.adjustment);
        let suspect = refusal.named().into_iter().find(is_new);
        let is_guess = suspect.is_none();
        let suspect = suspect.or_else(|| refusal.guessed().into_iter().find(is_new));
        let Some(Suspect { change, adds_up }) = suspect.filter(|_| self.counted < MOST_TRIALS)
        else {
            // What has been left out already is no longer among them, so this is tried once.
            let together = refusal.all_guesses();
            let is_worth_trying = !together.is_empty();
            self.changes.extend(together);
            return is_worth_trying;
        };
        // A refusal that gives no reason may be a passing one, which must not cost an image.
        let was_sent_once =
            self.tried.is_empty() && !std::mem::replace(&mut self.has_repeated, true);
        if is_guess && was_sent_once && !refusal.is_repeated() {
            return true;
        }
        if !adds_up {
            self.counted += 1;
            self.answered = Some(gist(failure));
        }
        self.tried.push(change.adjustment.clone());
        self.changes.push(change);
        true
    }

    /// The provider took the request.
    pub fn log(&mut self, journal: &mut Journal) {
        self.changes.drain(..).for_each(|change| change.log(journal));
    }
}

/// Says whether a filter has blocked a step. If so, its newest input is withheld without a trial, since
/// providers hold it against an account to send such a thing again.
pub fn withhold_what_was_blocked(plan: &Plan, journal: &mut Journal, failure: &Failure) -> bool {
    // Without a status it was the answer that was stopped, and the same prompt may yet pass.
    let is_blocked = failure.code == failure::CONTENT_REFUSED && failure.status.is_some();
    if is_blocked {
        let (state, request) = (journal.state(), request_with(plan, journal.state(), &[]));
        let blocked = Refusal { plan, state, request, failure }.without_newest();
        blocked.into_iter().for_each(|change| change.log(journal));
    }
    is_blocked
}
