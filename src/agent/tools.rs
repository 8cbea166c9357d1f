//! The tool calls of one step. Each gets exactly one result, and is on disk before it can run, so
//! that after a crash it is closed rather than run again.

use std::sync::Arc;
use std::time::Duration;

use dsh_storage::log::Executor;
use dsh_storage::model::{Message, ToolCall};
use dsh_storage::view::{Hold, State};
use dsh_storage::{json, now_ms};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde_json::{Map, Value};
use tokio::task::JoinError;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::plan::Plan;
use super::runner::Runner;
use crate::content::Content;
use crate::mcp::McpTool;
use crate::session::frames::{Needs, WaitingCall};
use crate::users::Caller;
use crate::{ApiError, ErrorCode};

pub const TOOL_DENIED: &str = "TOOL_DENIED";

pub(super) struct PendingCall {
    call: ToolCall,
    /// `None` once the service may be running it.
    hold: Option<Hold>,
}

/// A result that the tool itself did not give: a code, and what to tell the model.
struct Fault(&'static str, String);

type Outcome = Result<(Content, bool), Fault>;

/// What ends a wait for the step's calls.
enum Wake {
    McpCallEnded(Result<(String, Outcome), JoinError>),
    ClientsTimedOut,
    Cancelled,
}

impl PendingCall {
    /// The calls that the last holder left waiting.
    pub fn restore(state: &State, held: &[(String, Hold)]) -> Vec<Self> {
        let restore = |(id, hold): &(String, Hold)| {
            let open = state.open_calls.iter().find(|open| open.call.id == *id)?;
            Some(Self { call: open.call.clone(), hold: Some(*hold) })
        };
        held.iter().filter_map(restore).collect()
    }

    pub fn held(&self) -> Option<(String, Hold)> {
        Some((self.call.id.clone(), self.hold?))
    }

    pub fn tool(&self) -> &str {
        &self.call.name
    }

    pub fn waiting(&self) -> Option<WaitingCall> {
        let ToolCall { id, name, arguments } = &self.call;
        Some(WaitingCall {
            needs: self.needs()?,
            call_id: id.clone(),
            name: name.clone(),
            arguments: arguments.clone(),
        })
    }

    fn needs(&self) -> Option<Needs> {
        match self.hold? {
            Hold::Result => Some(Needs::Result),
            Hold::Approval => Some(Needs::Approval),
            Hold::Start => None,
        }
    }
}

fn unknown_tool(plan: &Plan, call: &ToolCall) -> Fault {
    let known = plan.request.tools.iter().map(|tool| &tool.name[..]).collect::<Vec<_>>();
    Fault(
        "UNKNOWN_TOOL",
        format!("There is no tool named {:?}. The tools are: {known:?}.", call.name),
    )
}

fn arguments_of(call: &ToolCall) -> Result<Map<String, Value>, Fault> {
    json::parse(&call.arguments).map_err(|error| {
        Fault(
            "INVALID_ARGUMENTS",
            format!("The tool was not run, as its arguments are not a valid JSON object: {error}."),
        )
    })
}

fn mcp_tool<'a>(plan: &'a Plan, call: &ToolCall) -> Option<&'a Arc<McpTool>> {
    plan.mcp_tools.iter().find(|tool| tool.spec.name == call.name)
}

fn first_hold(plan: &Plan, call: &ToolCall) -> Result<Hold, Fault> {
    if plan.request.tools.iter().all(|tool| tool.name != call.name) {
        return Err(unknown_tool(plan, call));
    }
    arguments_of(call)?;
    Ok(match mcp_tool(plan, call) {
        None => Hold::Result,
        Some(tool) if tool.needs_approval => Hold::Approval,
        Some(_) => Hold::Start,
    })
}

impl Runner<'_> {
    /// Returns when every open call has a result, or the turn is stopped. The calls run side by side.
    pub async fn run_tools(&mut self, plan: &Plan) -> Result<(), ApiError> {
        self.take_on_open_calls(plan);
        let (cancel, mut running) = (self.cancel.clone(), FuturesUnordered::new());
        let patience = (self.progress.calls_wait_until - now_ms()).max(0).cast_unsigned();
        let patience_ends = Instant::now() + Duration::from_millis(patience);
        let mut _busy = None;
        while !self.calls.is_empty() && !cancel.is_cancelled() {
            let starting = self.release_calls();
            _busy = (running.len() + starting.len() > 0).then(|| self.agents.busy.token());
            self.commit().await?;
            for call in starting {
                running.push(AbortOnDropHandle::new(tokio::spawn(self.run_on_host(plan, call))));
            }
            let awaits_client = self.calls.iter().any(|pending| pending.needs().is_some());
            let (draining, can_hand_over) =
                (self.agents.draining.clone(), running.is_empty() && self.can_hand_over());
            let next = async {
                tokio::select! {
                    biased;
                    Some(finished) = running.next() => Wake::McpCallEnded(finished),
                    () = cancel.cancelled() => Wake::Cancelled,
                    () = draining.cancelled(), if can_hand_over => {
                        cancel.cancel();
                        Wake::Cancelled
                    }
                    () = sleep_until(patience_ends), if awaits_client => Wake::ClientsTimedOut,
                }
            };
            match self.serve_once(next).await? {
                Some(Wake::McpCallEnded(finished)) => {
                    let (call_id, outcome) = finished?;
                    self.write_result(&call_id, outcome);
                }
                Some(Wake::ClientsTimedOut) => self.give_up_on_clients(self.agents.timeouts.client),
                // A command was served, or the turn was stopped. The next round acts on either.
                _ => {}
            }
        }
        Ok(())
    }

    /// Logs the new calls. One that was logged by an earlier holder, and not held, may have run.
    fn take_on_open_calls(&mut self, plan: &Plan) {
        let mut open_calls = self.recorder.state().open_calls.clone();
        open_calls.retain(|open| self.calls.iter().all(|pending| pending.call.id != open.call.id));
        let mut faults = Vec::new();
        for open in open_calls {
            if open.logged_at.is_some() {
                self.recorder.journal().close_call(&open, "interrupted");
                continue;
            }
            let (hold, call) = (first_hold(plan, &open.call), open.call);
            let executor = match hold {
                Ok(Hold::Result) => Executor::Client,
                Ok(_) => Executor::Host,
                Err(_) => Executor::Nobody,
            };
            self.recorder.journal().tool_call(&call, Some(executor));
            self.progress.calls_wait_until =
                now_ms() + self.agents.timeouts.client.as_millis() as i64;
            match hold {
                Ok(hold) => self.calls.push(PendingCall { call, hold: Some(hold) }),
                Err(fault) => faults.push((call.id, fault)),
            }
        }
        faults.into_iter().for_each(|(call_id, fault)| self.write_result(&call_id, Err(fault)));
    }

    /// The calls to start after the next commit, which says that they may have run. While the service
    /// drains they stay held, so that none is cut in the middle.
    fn release_calls(&mut self) -> Vec<ToolCall> {
        let is_due = |hold: &mut Hold| *hold == Hold::Start && !self.agents.is_draining();
        let release = |it: &mut PendingCall| it.hold.take_if(is_due).map(|_| it.call.clone());
        self.calls.iter_mut().filter_map(release).collect()
    }

    fn run_on_host(
        &self,
        plan: &Plan,
        call: ToolCall,
    ) -> impl Future<Output = (String, Outcome)> + use<> {
        let tool = mcp_tool(plan, &call).cloned().ok_or_else(|| unknown_tool(plan, &call));
        let limit = self.agents.timeouts.host_tool;
        let mut meta = Map::new();
        meta.insert("dsh/sessionId".to_owned(), self.recorder.session_id().into());
        meta.extend(self.recorder.user().map(|user| ("dsh/user".to_owned(), user.into())));
        async move {
            let outcome =
                async { call_within(&*tool?, arguments_of(&call)?, meta, limit).await }.await;
            (call.id, outcome)
        }
    }

    fn give_up_on_clients(&mut self, waited: Duration) {
        for WaitingCall { call_id, needs, .. } in
            self.calls.iter().filter_map(PendingCall::waiting).collect::<Vec<_>>()
        {
            let what = if needs == Needs::Result {
                "No result came"
            } else {
                "The tool was not run, as nobody approved it"
            };
            self.write_result(
                &call_id,
                Err(Fault("TOOL_TIMEOUT", format!("{what} within {} s.", waited.as_secs_f64()))),
            );
        }
    }

    /// Calls that may have started are left to the end of the step, which says so.
    pub fn abandon_calls(&mut self) {
        for PendingCall { call, hold } in std::mem::take(&mut self.calls) {
            if matches!(hold, Some(Hold::Approval | Hold::Start)) {
                self.write_result(
                    &call.id,
                    Err(Fault(
                        "TOOL_CANCELLED",
                        "The turn was stopped before the tool ran.".to_owned(),
                    )),
                );
            }
        }
    }

    pub fn leave_calls_unrun(&mut self) {
        for open in self.recorder.state().open_calls.clone() {
            let told = "The tool was not run, since only this one step was asked for.";
            self.write_result(&open.call.id, Err(Fault("TOOL_CANCELLED", told.to_owned())));
        }
    }

    fn waiting_call(
        &mut self,
        caller: &Caller,
        call_id: &str,
        needs: Needs,
    ) -> Result<&mut PendingCall, ApiError> {
        let pending = self
            .calls
            .iter_mut()
            .find(|pending| pending.call.id == call_id && pending.needs() == Some(needs));
        let what = if needs == Needs::Result { "a result" } else { "approval" };
        let pending = pending.ok_or_else(|| {
            ErrorCode::CallNotWaiting.because(format!("call {call_id:?} is not waiting for {what}"))
        })?;
        let tool = &pending.call.name;
        if !caller.may_answer(tool) {
            return Err(
                ErrorCode::Forbidden.because(format!("this token does not name the tool {tool:?}"))
            );
        }
        Ok(pending)
    }

    pub fn take_result(
        &mut self,
        caller: &Caller,
        call_id: &str,
        content: Content,
        is_error: bool,
    ) -> Result<(), ApiError> {
        self.waiting_call(caller, call_id, Needs::Result)?;
        self.write_result(call_id, Ok((content, is_error)));
        Ok(())
    }

    pub fn take_approval(
        &mut self,
        caller: &Caller,
        call_id: &str,
        approved: bool,
        reason: Option<String>,
    ) -> Result<(), ApiError> {
        self.waiting_call(caller, call_id, Needs::Approval)?.hold = Some(Hold::Start);
        if !approved {
            let reason = reason.map(|it| format!(" They said: {it:.2000}")).unwrap_or_default();
            let told = format!("The user denied this call, so the tool was not run.{reason}");
            self.write_result(call_id, Err(Fault(TOOL_DENIED, told)));
        }
        Ok(())
    }

    fn write_result(&mut self, call_id: &str, outcome: Outcome) {
        if let Some(position) = self.calls.iter().position(|pending| pending.call.id == call_id) {
            self.calls.remove(position);
        }
        let (content, is_error, error) = match outcome {
            Ok((content, is_error)) => (content, is_error, None),
            Err(Fault(code, text)) => (Content::text(text), true, Some(("ToolError", code))),
        };
        self.recorder
            .journal()
            .tool_result(&Message::tool_result(call_id, content.blocks, is_error), error);
        self.recorder.journal().unsaved().attachments.extend(content.attachments);
    }
}

async fn call_within(
    tool: &McpTool,
    arguments: Map<String, Value>,
    meta: Map<String, Value>,
    limit: Duration,
) -> Outcome {
    match timeout(limit, tool.call(arguments, meta)).await {
        Ok(result) => {
            result.map_err(|error| Fault("TOOL_FAILED", format!("The tool failed: {error:.2000}")))
        }
        Err(_) => Err(Fault(
            "TOOL_TIMEOUT",
            format!(
                "The tool timed out after {} s. It may still have taken effect.",
                limit.as_secs_f64()
            ),
        )),
    }
}
