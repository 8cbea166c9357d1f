//! The tool calls that our turn is waiting on, and what to do about each.
//!
//! An MCP tool needs the user's approval. A session's own tool needs a result, which only the client
//! that declared it can give. The API cannot say whether that client is there, so it is given time.

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use crate::cli::terminal::{can_ask, note};
use crate::ops::{Needs, WaitingCall};

pub enum Decision {
    Approve {
        call_id: String,
        approved: bool,
    },
    /// Tell the model that no result is coming.
    GiveUp {
        call_id: String,
    },
    KeepWaiting,
    StopTurn,
}

pub struct Calls {
    /// How long another client gets to answer.
    patience: Duration,
    waiting: Vec<WaitingCall>,
    to_decide: VecDeque<WaitingCall>,
    /// Set while another client's result is awaited.
    deadline: Option<Instant>,
}

impl Calls {
    pub fn new(patience: Duration) -> Self {
        Self { patience, waiting: Vec::new(), to_decide: VecDeque::new(), deadline: None }
    }

    /// Takes the calls that are waiting now. A change shows that someone is at work on them, so the
    /// wait starts again.
    pub fn update(&mut self, calls: Vec<WaitingCall>) {
        if calls == self.waiting {
            return;
        }
        self.to_decide.retain(|call| calls.contains(call));
        for call in calls.iter().filter(|call| !self.waiting.contains(call)) {
            match call.needs {
                Needs::Approval => self.to_decide.push_back(call.clone()),
                Needs::Result => note(format_args!(
                    "[waiting {} s for another client to answer {}; --tool-wait changes that]",
                    self.patience.as_secs(),
                    call.name
                )),
            }
        }
        self.waiting = calls;
        self.wait_again();
    }

    pub fn wait_again(&mut self) {
        let needs_result = self.waiting.iter().any(|call| call.needs == Needs::Result);
        self.deadline = needs_result.then(|| Instant::now() + self.patience);
    }

    /// Resolves when the wait has run out, having queued the unanswered calls for a decision.
    pub async fn run_out_of_patience(&mut self) {
        match self.deadline {
            Some(deadline) => sleep_until(deadline).await,
            None => std::future::pending().await,
        }
        self.deadline = None;
        for call in &self.waiting {
            if call.needs == Needs::Result && !self.to_decide.contains(call) {
                self.to_decide.push_back(call.clone());
            }
        }
    }

    /// Decides about the next call that needs it, on a thread that may wait for the keyboard.
    pub fn decide_next(&mut self) -> Option<BoxFuture<'static, Decision>> {
        let call = self.to_decide.pop_front()?;
        let may_be_answered = !self.patience.is_zero();
        let deciding = tokio::task::spawn_blocking(move || match call.needs {
            Needs::Approval => decide_approval(call),
            Needs::Result if may_be_answered && can_ask() => ask_whether_to_wait(call),
            Needs::Result => Decision::GiveUp { call_id: call.call_id },
        });
        Some(Box::pin(async { deciding.await.unwrap_or(Decision::StopTurn) }))
    }
}

/// The arguments are shown whole.
fn decide_approval(WaitingCall { call_id, name, arguments, .. }: WaitingCall) -> Decision {
    if !std::io::stdin().is_terminal() {
        note(format_args!(
            "[denied {name}: there is no terminal to ask on; `allow` in the config file skips asking]"
        ));
        return Decision::Approve { call_id, approved: false };
    }
    note(format_args!("{name} {arguments}"));
    match ask("Run this tool? [y/N] ") {
        Some(approved) => Decision::Approve { call_id, approved },
        None => Decision::StopTurn,
    }
}

fn ask_whether_to_wait(WaitingCall { call_id, name, .. }: WaitingCall) -> Decision {
    note(format_args!("No client has answered {name}."));
    match ask("Keep waiting? [y/N] ") {
        Some(true) => Decision::KeepWaiting,
        Some(false) => Decision::GiveUp { call_id },
        None => Decision::StopTurn,
    }
}

/// `None` for Ctrl-C.
fn ask(question: &str) -> Option<bool> {
    let answer = rustyline::DefaultEditor::new().ok()?.readline(question).ok()?;
    Some(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
