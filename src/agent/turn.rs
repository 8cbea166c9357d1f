//! A turn, from its start or from wherever it was left open, as a run of steps.

use std::sync::Arc;

use dsh_storage::model::Failure;
use dsh_storage::view::{Inbox, TurnEnd, TurnProgress};
use futures_util::FutureExt;

use super::plan::Plan;
use super::routes::Routes;
use super::runner::Runner;
use super::step::Next;
use super::{Models, Settings};
use crate::ApiError;
use crate::mcp::McpTool;
use crate::wire::failure;

impl Runner<'_> {
    /// Runs one turn. Its end is left in the journal for the next commit, unless the service is
    /// stopping and the turn is to go on after that.
    pub async fn turn(&mut self, models: &Arc<Models>) -> Result<(), ApiError> {
        let was_open = self.recorder.state().turn_open;
        self.cancel = self.agents.stopping.child_token();
        self.is_cancelled &= was_open;
        if self.is_cancelled {
            self.cancel.cancel();
        }
        let mcp_tools = self.mcp_tools(models).await?;
        let state = self.recorder.state();
        if !was_open && (self.agents.is_draining() || state.waiting_prompts() == 0) {
            return Ok(());
        }
        let prompt = state.inbox(Inbox::NextTurn).first().filter(|_| !was_open);
        let rpc_id = prompt.and_then(|prompt| prompt.source.rpc_id.as_deref());
        let (id, providers) = (self.recorder.session_id(), &self.agents.providers);
        providers.start_turn(id, rpc_id);
        let mut routes = Routes::new(id, self.turn_settings(), providers, mcp_tools);
        if !was_open {
            self.recorder.journal().start_turn();
        }
        let end = self.steps(models, &mut routes).await?;
        if end != TurnEnd::Interrupted || !self.is_resumable() {
            self.end_turn(&end);
        }
        Ok(())
    }

    fn turn_settings(&self) -> &Settings {
        self.one_step.as_ref().unwrap_or(&self.settings)
    }

    async fn mcp_tools(&mut self, models: &Models) -> Result<Vec<Arc<McpTool>>, ApiError> {
        let (cancel, servers) = (self.cancel.clone(), self.turn_settings().mcp_servers.clone());
        // A call that has outlasted a restart cannot do without its server.
        let called: Vec<_> = self.calls.iter().map(|pending| pending.tool().to_owned()).collect();
        let tools = async {
            models.mcp.finish_connecting(&called).await;
            models.mcp.tools(servers.as_deref()).await
        };
        // Connecting to tool servers may take seconds, which an acknowledgement must not wait for.
        let mut connecting = Box::pin(cancel.run_until_cancelled(tools));
        if let Some(tools) = (&mut connecting).now_or_never() {
            return Ok(tools.unwrap_or_default());
        }
        self.commit().await?;
        Ok(self.serving(connecting).await?.unwrap_or_default())
    }

    fn end_turn(&mut self, end: &TurnEnd) {
        let (reason, code) = match end {
            TurnEnd::Completed => ("completed", None),
            TurnEnd::MaxTokens => ("max-tokens", None),
            TurnEnd::Error(failure) => ("error", Some(&failure.code)),
            TurnEnd::Cancelled => ("aborted", None),
            TurnEnd::Interrupted | TurnEnd::Forked | TurnEnd::Other(_) => ("interrupted", None),
        };
        let (session, at) = (self.recorder.session_id(), self.recorder.state().at);
        tracing::info!(session, turn = at.turn, steps = at.step, reason, code, "turn ended");
        self.agents.hub.metrics.turns.get_or_create(&[("reason", reason)]).inc();
        self.abandon_calls();
        self.recorder.journal().end_turn(end);
        (self.progress, self.one_step) = (TurnProgress::default(), None);
    }

    async fn steps(
        &mut self,
        models: &Arc<Models>,
        routes: &mut Routes,
    ) -> Result<TurnEnd, ApiError> {
        let (limit, mut is_plan_logged) = (self.agents.limits.steps_per_turn, false);
        loop {
            let state = self.recorder.state();
            if !state.step_open && state.at.step >= limit {
                let message = format!(
                    "the turn reached its limit of {limit} steps; send another prompt to go on, or raise limits.steps_per_turn"
                );
                return Ok(TurnEnd::Error(Failure::new(failure::STEP_LIMIT, message)));
            }
            if !state.step_open && self.agents.is_draining() {
                return self.wait_for_stop().await;
            }
            if !state.step_answered {
                self.begin_step(routes.current(), !std::mem::replace(&mut is_plan_logged, true));
                match self.call_model(models, routes).await? {
                    Next::RunTools if self.one_step.is_some() => {
                        self.leave_calls_unrun();
                        return Ok(TurnEnd::Completed);
                    }
                    Next::RunTools => {}
                    Next::End(TurnEnd::Completed)
                        if !self.recorder.state().inbox(Inbox::NextStep).is_empty() => {}
                    Next::End(end) => return Ok(end),
                }
            }
            self.run_tools(routes.current()).await?;
            if self.cancel.is_cancelled() {
                return Ok(self.stopped());
            }
            self.recorder.journal().end_step();
            self.progress = TurnProgress::default();
        }
    }

    /// While the service drains, a turn that may go no further still takes commands.
    pub async fn wait_for_stop(&mut self) -> Result<TurnEnd, ApiError> {
        self.commit().await?;
        if self.can_hand_over() {
            self.cancel.cancel();
        }
        self.serving(self.cancel.clone().cancelled_owned()).await?;
        Ok(self.stopped())
    }

    pub fn can_hand_over(&self) -> bool {
        self.agents.can_hand_over() && self.is_resumable()
    }

    pub fn stopped(&self) -> TurnEnd {
        let is_service = self.agents.is_draining() && !self.is_cancelled;
        if is_service { TurnEnd::Interrupted } else { TurnEnd::Cancelled }
    }

    /// Writes what the step's request will hold. A retry or a restart has left its step open already.
    fn begin_step(&mut self, plan: &Plan, logs_plan: bool) {
        let (journal, mut prompts) = (self.recorder.journal(), Vec::new());
        if !journal.state().step_open {
            prompts = journal.dequeue(Inbox::NextStep, usize::MAX);
            if journal.state().at.step == 0 {
                prompts.extend(journal.dequeue(Inbox::NextTurn, 1));
            }
            journal.start_step();
        }
        let before = journal.state().next_seq;
        journal.set_system_prompt(&plan.request.system);
        let system_changed = journal.state().next_seq > before;
        let seqs: Vec<_> = prompts.iter().map(|prompt| journal.user_message(prompt)).collect();
        if logs_plan {
            plan.log(journal, system_changed);
        }
        if journal.state().title.is_none() {
            let mut typed = prompts.iter().zip(seqs).filter(|(prompt, _)| prompt.is_prompt());
            if let Some((title, seq)) = typed.find_map(|(prompt, seq)| Some((prompt.title()?, seq)))
            {
                journal.title(&title, Some(seq));
            }
        }
    }
}
