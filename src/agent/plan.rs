//! What a turn asks of the model, fixed when the turn starts and logged when it changes.

use std::sync::Arc;

use dsh_storage::log::{ModelConfig, RequestSetup};
use dsh_storage::view::Journal;
use serde_json::{Value, json};

use super::{ContextRule, Fallback, Settings};
use crate::mcp::McpTool;
use crate::provider::Providers;
use crate::wire::{Dialect, Facts, Protocol, Request, encode};

pub(super) struct Plan {
    /// Everything but the history.
    pub request: Request,
    pub mcp_tools: Vec<Arc<McpTool>>,
    pub facts: Facts,
    pub context: ContextRule,
    protocol: Protocol,
    dialect: Dialect,
    /// The settings that the rest of the header cannot tell from defaults.
    chosen: Settings,
}

impl Plan {
    /// For the session's own model, or for one of its fallbacks.
    pub fn new(
        session_id: &str,
        settings: &Settings,
        fallback: Option<&Fallback>,
        providers: &Providers,
        mcp_tools: Vec<Arc<McpTool>>,
    ) -> Self {
        let mut chosen = settings.clone();
        let own = chosen.provider.clone().unwrap_or_else(|| providers.default_for(session_id));
        let name = fallback.and_then(|it| it.provider.clone()).unwrap_or_else(|| own.clone());
        let model = fallback.map_or(&chosen.model, |fallback| &fallback.model).clone();
        // Another provider may refuse members that it does not know.
        let extra_body = chosen.extra_body.clone().filter(|_| name == own).unwrap_or_default();
        // An unknown provider fails when it is called, like any other attempt.
        let provider = providers.get_for(session_id, &name).ok();
        let mut context = chosen.context.unwrap_or_default();
        context.window_tokens =
            context.window_tokens.or(provider.as_ref().and_then(|it| it.window_tokens));
        let default_model = || provider.as_ref()?.models.first().cloned();
        let (protocol, dialect) =
            provider.as_ref().map(|it| (it.protocol(), it.dialect)).unwrap_or_default();
        let request = Request {
            session_id: session_id.to_owned(),
            provider: name,
            model: model.or_else(default_model).unwrap_or_else(|| "default".to_owned()),
            system: chosen.system.take().unwrap_or_default(),
            tools: chosen
                .tools
                .take()
                .into_iter()
                .flatten()
                .chain(mcp_tools.iter().map(|tool| tool.spec.clone()))
                .collect(),
            reasoning_effort: chosen.reasoning_effort.clone(),
            temperature: chosen.temperature,
            max_tokens: chosen.max_tokens.or(provider.and_then(|provider| provider.max_tokens)),
            response_format: chosen.response_format.clone(),
            tool_choice: chosen.tool_choice.clone(),
            extra_body,
            ..Request::default()
        };
        let facts = Facts::of(protocol, dialect, &request.model, &[]);
        Self { request, mcp_tools, facts, context, protocol, dialect, chosen }
    }

    /// The body that `request` would have, without its images.
    pub fn encode(&self, request: &Request) -> Value {
        encode(self.protocol, self.dialect, request, &|_| None)
    }

    pub fn log(&self, journal: &mut Journal, system_changed: bool) {
        journal.set_request_header(
            self.setup(),
            json!(self.chosen).as_object().cloned(),
            system_changed,
        );
    }

    fn setup(&self) -> RequestSetup {
        let request = &self.request;
        RequestSetup {
            config: ModelConfig {
                provider: request.provider.clone(),
                model: request.model.clone(),
                reasoning_effort: request.reasoning_effort.clone(),
                temperature: request.temperature,
                max_tokens: request.max_tokens,
            },
            tools: request.tools.iter().map(|tool| json!(tool)).collect(),
            system: None,
        }
    }
}
