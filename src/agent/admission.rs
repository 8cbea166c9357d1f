//! Whether a session takes on more work, and the prompts that it accepts.

use dsh_storage::log::Version;
use dsh_storage::model::Message;
use dsh_storage::view::{EarlierPrompt, Inbox, today};
use tokio::sync::OwnedSemaphorePermit;

use super::runner::{Runner, has_work};
use super::{Agents, Receipt, shutting_down};
use crate::limits::WAITING_PROMPT_BYTES;
use crate::session::frames::Mode;
use crate::users::{Caller, UserSlot};
use crate::{ApiError, ErrorCode};

/// Count a session towards the limits on running turns.
pub struct Permits {
    _of_service: OwnedSemaphorePermit,
    _of_user: Option<UserSlot>,
}

impl From<&EarlierPrompt> for Receipt {
    fn from(earlier: &EarlierPrompt) -> Self {
        Self { prompt_id: Some(earlier.id.clone()), first_seq: earlier.seq }
    }
}

pub(super) fn rpc_id_is_taken() -> ApiError {
    ErrorCode::Conflict.because(
        "this rpcId was used for a different prompt in this session; give each prompt its own",
    )
}

impl Runner<'_> {
    pub fn accept(
        &mut self,
        caller: &Caller,
        prompt: Message,
        attachments: Vec<Vec<u8>>,
        mode: Mode,
    ) -> Result<Receipt, ApiError> {
        let state = self.recorder.state();
        if let Some(earlier) = state.earlier_use(prompt.source.rpc_id.as_ref()) {
            if !earlier.is(mode.inbox(), &prompt) {
                return Err(rpc_id_is_taken());
            }
            let receipt = earlier.into();
            // A prompt that was waiting when its session was exported has yet to run here.
            if !self.recorder.is_driven() && state.waiting_prompts() > 0 {
                self.admit(caller)?;
            }
            return Ok(receipt);
        }
        self.check_queue_has_room(&prompt)?;
        self.admit(caller)?;
        let journal = self.recorder.journal();
        let receipt =
            Receipt { prompt_id: Some(prompt.id.clone()), first_seq: journal.state().next_seq };
        journal.enqueue(mode.inbox(), prompt);
        journal.unsaved().attachments.extend(attachments);
        Ok(receipt)
    }

    fn check_queue_has_room(&self, prompt: &Message) -> Result<(), ApiError> {
        let (state, most) = (self.recorder.state(), self.agents.limits.queued_prompts);
        if state.waiting_prompts() >= most {
            return Err(
                ErrorCode::LimitReached.because(format!("{most} prompts are waiting already"))
            );
        }
        let waiting =
            [Inbox::NextTurn, Inbox::NextStep].into_iter().flat_map(|inbox| state.inbox(inbox));
        let waiting_bytes: usize =
            waiting.chain([prompt]).flat_map(Message::texts).map(str::len).sum();
        if waiting_bytes > WAITING_PROMPT_BYTES {
            return Err(ErrorCode::LimitReached.because(format!(
                "the prompts that are waiting may hold {} MiB of text",
                WAITING_PROMPT_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// Takes on a turn for `caller`, or says why not. It writes nothing if it refuses.
    pub fn admit(&mut self, caller: &Caller) -> Result<(), ApiError> {
        self.check_can_call_model()?;
        if self.permits.is_none() && !self.has_turns() {
            self.permits = Some(self.agents.permits(caller)?);
        }
        if !self.recorder.is_driven() {
            self.recorder.start_driving();
        }
        Ok(())
    }

    pub fn check_idle(&self) -> Result<(), ApiError> {
        if self.has_turns() || self.awaits_summary.is_some() { Err(has_work()) } else { Ok(()) }
    }

    pub fn check_can_call_model(&self) -> Result<(), ApiError> {
        let needs_fork = |why: String| Err(ErrorCode::SessionNeedsFork.because(why));
        let version = self.recorder.version();
        if !Version(version).is_current() {
            return needs_fork(format!(
                "this session has format v{version}; fork it, and continue the fork"
            ));
        }
        if let Some((seq, kind)) = &self.recorder.state().unreadable {
            return needs_fork(format!(
                "event {seq} ({kind}) changes the history in a way that dsh cannot read; fork before it"
            ));
        }
        // A prompt can wait behind the running turn for the node that comes next.
        if self.agents.is_draining() && !(self.has_turns() && self.agents.can_hand_over()) {
            return Err(shutting_down());
        }
        self.agents.check_daily_tokens(self.recorder.user())
    }
}

impl Agents {
    pub fn permits(&self, caller: &Caller) -> Result<Permits, ApiError> {
        let most = self.limits.running_turns;
        let busy = |_| ErrorCode::LimitReached.because(format!("{most} turns are running already"));
        Ok(Permits {
            _of_service: self.running_turns.clone().try_acquire_owned().map_err(busy)?,
            _of_user: caller.turn_slot()?,
        })
    }

    pub fn check_daily_tokens(&self, user: Option<&str>) -> Result<(), ApiError> {
        let (Some(most), Some(user)) = (self.limits.user_daily_tokens, user) else { return Ok(()) };
        let rows = self.hub.store.ledger(Some(user), today()..=today())?;
        if rows.iter().map(|row| row.charge.used.tokens()).fold(0, u64::saturating_add) >= most {
            let message = format!("this user has used the {most} tokens that a day allows");
            return Err(ErrorCode::LimitReached.because(message));
        }
        Ok(())
    }
}
