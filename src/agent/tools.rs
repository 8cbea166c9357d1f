//! The tool calls of one step. Each gets exactly one result, and is on disk before it can run, so
//! that after a crash it is closed rather than run again.

use std::sync::Arc;

use dsh_storage::json;
use dsh_storage::log::Executor;
use dsh_storage::model::{Message, ToolCall};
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
use crate::{ApiError, ErrorCode};

pub(super) struct PendingCall {
    call: ToolCall,
    stage: Stage,
}

enum Stage {
    AwaitsResult,
    AwaitsApproval(McpCall),
    Approved(McpCall),
    Running,
}

type McpCall = (Arc<McpTool>, Map<String, Value>);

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
        match self.stage {
            Stage::AwaitsResult => Some(Needs::Result),
            Stage::AwaitsApproval(_) => Some(Needs::Approval),
            Stage::Approved(_) | Stage::Running => None,
        }
    }
}

fn first_stage(plan: &Plan, call: &ToolCall) -> Result<Stage, Fault> {
    let tools = &plan.request.tools;
    if tools.iter().all(|tool| tool.name != call.name) {
        let known = tools.iter().map(|tool| &tool.name[..]).collect::<Vec<_>>();
        return Err(Fault(
            "UNKNOWN_TOOL",
            format!("There is no tool named {:?}. The tools are: {known:?}.", call.name),
        ));
    }
    let arguments = json::parse(&call.arguments).map_err(|error| {
        Fault(
            "INVALID_ARGUMENTS",
            format!("The tool was not run, as its arguments are not a valid JSON object: {error}."),
        )
    })?;
    Ok(match plan.mcp_tools.iter().find(|tool| tool.spec.name == call.name) {
        None => Stage::AwaitsResult,
        Some(tool) if tool.needs_approval => Stage::AwaitsApproval((tool.clone(), arguments)),
        Some(tool) => Stage::Approved((tool.clone(), arguments)),
    })
}

impl Runner<'_> {
    /// Returns when every call has a result. The calls run side by side.
    pub async fn run_tools(&mut self, plan: &Plan, calls: Vec<ToolCall>) -> Result<(), ApiError> {
        let stages: Vec<_> = calls.iter().map(|call| first_stage(plan, call)).collect();
        for (call, stage) in calls.iter().zip(&stages) {
            let executor = match stage {
                Ok(Stage::AwaitsResult) => Executor::Client,
                Ok(_) => Executor::Host,
                Err(_) => Executor::Nobody,
            };
            self.recorder.journal().tool_call(call, Some(executor));
        }
        for (call, stage) in calls.into_iter().zip(stages) {
            match stage {
                Ok(stage) => self.calls.push(PendingCall { call, stage }),
                Err(fault) => self.write_result(&call.id, Err(fault)),
            }
        }
        let timeouts = self.agents.timeouts;
        let cancel = self.cancel.clone();
        let patience_ends = Instant::now() + timeouts.client;
        let mut running = FuturesUnordered::new();
        while !self.calls.is_empty() {
            self.commit().await?;
            if cancel.is_cancelled() {
                self.abandon_calls();
                break;
            }
            for PendingCall { call, stage } in
                self.calls.iter_mut().filter(|pending| matches!(pending.stage, Stage::Approved(_)))
            {
                if let Stage::Approved(mcp_call) = std::mem::replace(stage, Stage::Running) {
                    running.push(AbortOnDropHandle::new(tokio::spawn(run_on_host(
                        call.id.clone(),
                        mcp_call,
                        timeouts.host_tool,
                    ))));
                }
            }
            let awaits_client = self.calls.iter().any(|pending| pending.needs().is_some());
            let next = async {
                tokio::select! {
                    Some(finished) = running.next() => Wake::McpCallEnded(finished),
                    () = sleep_until(patience_ends), if awaits_client => Wake::ClientsTimedOut,
                    () = cancel.cancelled() => Wake::Cancelled,
                }
            };
            match self.serve_once(next).await? {
                Some(Wake::McpCallEnded(finished)) => {
                    let (call_id, outcome) = finished?;
                    self.write_result(&call_id, outcome);
                }
                Some(Wake::ClientsTimedOut) if !cancel.is_cancelled() => {
                    self.give_up_on_clients(timeouts.client)
                }
                // A command was served, or the turn was stopped. The next round acts on either.
                _ => {}
            }
        }
        Ok(())
    }

    fn give_up_on_clients(&mut self, waited: std::time::Duration) {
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
    fn abandon_calls(&mut self) {
        for PendingCall { call, stage } in std::mem::take(&mut self.calls) {
            if matches!(stage, Stage::AwaitsApproval(_) | Stage::Approved(_)) {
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

    fn waiting_call(&mut self, call_id: &str, needs: Needs) -> Result<&mut PendingCall, ApiError> {
        let pending = self
            .calls
            .iter_mut()
            .find(|pending| pending.call.id == call_id && pending.needs() == Some(needs));
        let what = if needs == Needs::Result { "a result" } else { "approval" };
        pending.ok_or_else(|| {
            ErrorCode::CallNotWaiting.because(format!("call {call_id:?} is not waiting for {what}"))
        })
    }

    pub fn take_result(
        &mut self,
        call_id: &str,
        content: Content,
        is_error: bool,
    ) -> Result<(), ApiError> {
        self.waiting_call(call_id, Needs::Result)?;
        self.write_result(call_id, Ok((content, is_error)));
        Ok(())
    }

    pub fn take_approval(&mut self, call_id: &str, approved: bool) -> Result<(), ApiError> {
        let pending = self.waiting_call(call_id, Needs::Approval)?;
        match std::mem::replace(&mut pending.stage, Stage::Running) {
            Stage::AwaitsApproval(mcp_call) if approved => {
                pending.stage = Stage::Approved(mcp_call)
            }
            _ => self.write_result(
                call_id,
                Err(Fault(
                    "TOOL_DENIED",
                    "The user denied this call, so the tool was not run.".to_owned(),
                )),
            ),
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

async fn run_on_host(
    call_id: String,
    (tool, arguments): McpCall,
    limit: std::time::Duration,
) -> (String, Outcome) {
    let outcome = match timeout(limit, tool.call(arguments)).await {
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
    };
    (call_id, outcome)
}
