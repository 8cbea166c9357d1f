//! The models that a turn may use: the session's own, then its fallbacks. A turn stays with the one
//! that last answered, and the next turn starts with the first again.

use std::sync::Arc;

use dsh_storage::model::Failure;
use dsh_storage::view::Journal;

use super::plan::Plan;
use super::{Fallback, Settings, retry};
use crate::mcp::McpTool;
use crate::provider::Providers;

pub(super) struct Routes {
    routes: Vec<Route>,
    current: usize,
}

struct Route {
    plan: Plan,
    /// In this step, since the last wait. One that will not pass outlasts the wait.
    failure: Option<Failure>,
}

impl Routes {
    pub fn new(
        session_id: &str,
        settings: &Settings,
        providers: &Providers,
        mcp_tools: Vec<Arc<McpTool>>,
    ) -> Self {
        let plan = |fallback: Option<&Fallback>| {
            Plan::new(session_id, settings, fallback, providers, mcp_tools.clone())
        };
        let fallbacks = settings.fallbacks.iter().flatten().map(Some);
        let plans = [None].into_iter().chain(fallbacks).map(plan);
        Self { routes: plans.map(|plan| Route { plan, failure: None }).collect(), current: 0 }
    }

    pub fn current(&self) -> &Plan {
        &self.routes[self.current].plan
    }

    pub fn start_step(&mut self) {
        self.routes.iter_mut().for_each(|route| route.failure = None);
    }

    fn untried(&self) -> Option<usize> {
        (0..self.routes.len()).find(|at| *at != self.current && self.routes[*at].failure.is_none())
    }

    pub fn has_untried(&self) -> bool {
        self.untried().is_some()
    }

    /// Notes that the current route has failed, and moves on if another has not.
    pub fn fall_back(&mut self, failure: &Failure, journal: &mut Journal) -> bool {
        self.routes[self.current].failure = Some(failure.clone());
        self.untried().map(|next| self.switch(next, journal)).is_some()
    }

    /// Once all have failed: goes back to the first whose failure may pass, and gives that failure.
    pub fn start_round(&mut self, journal: &mut Journal) -> Option<Failure> {
        let passing = self.routes.iter_mut().map(|it| it.failure.take_if(|it| retry::may_pass(it)));
        let passing: Vec<_> = passing.collect();
        let (first, failure) =
            passing.into_iter().enumerate().find_map(|(at, it)| Some((at, it?)))?;
        self.switch(first, journal);
        Some(failure)
    }

    fn switch(&mut self, next: usize, journal: &mut Journal) {
        if std::mem::replace(&mut self.current, next) != next {
            self.current().log(journal, false);
        }
    }
}
