//! What a turn asks of the model, fixed when the turn starts and logged when it changes.

use std::sync::Arc;

use dsh_storage::view::Journal;
use serde_json::{Value, json};

use super::Settings;
use super::settings::CHOSEN_KEY;
use crate::mcp::HostTool;
use crate::provider::Providers;
use crate::wire::Request;

pub(super) struct Plan {
    /// Everything but the history.
    pub request: Request,
    pub host_tools: Vec<Arc<HostTool>>,
    /// The settings that the rest of the header cannot tell from defaults.
    chosen: Settings,
}

impl Plan {
    pub fn new(
        session_id: &str,
        settings: &Settings,
        providers: &Providers,
        host_tools: Vec<Arc<HostTool>>,
    ) -> Self {
        let mut chosen = settings.clone();
        let name = chosen.provider.clone().unwrap_or_else(|| providers.default_for(session_id));
        // An unknown provider fails when it is called, like any other attempt.
        let provider = providers.get_for(session_id, &name).ok();
        let default_model = || provider.as_ref()?.models.first().cloned();
        let request = Request {
            session_id: session_id.to_owned(),
            provider: name,
            model: chosen
                .model
                .clone()
                .or_else(default_model)
                .unwrap_or_else(|| "default".to_owned()),
            system: chosen.system.take().unwrap_or_default(),
            tools: chosen
                .tools
                .take()
                .into_iter()
                .flatten()
                .chain(host_tools.iter().map(|tool| tool.spec.clone()))
                .collect(),
            reasoning_effort: chosen.reasoning_effort.clone(),
            temperature: chosen.temperature,
            max_tokens: chosen.max_tokens.or(provider.and_then(|provider| provider.max_tokens)),
            ..Request::default()
        };
        Self { request, host_tools, chosen }
    }

    /// Writes a `request/header` and a `request/context`, unless the log's latest still hold.
    pub fn log(&self, journal: &mut Journal, system_changed: bool) {
        let Request { provider, model, reasoning_effort, temperature, max_tokens, tools, .. } =
            &self.request;
        let config = Settings {
            provider: Some(provider.clone()),
            model: Some(model.clone()),
            reasoning_effort: reasoning_effort.clone(),
            temperature: *temperature,
            max_tokens: *max_tokens,
            ..Settings::default()
        };
        let mut header = json!({"config": config});
        if !tools.is_empty() {
            header["tools"] = json!(tools);
        }
        let (chosen, latest) = (json!(self.chosen), journal.state().request_header.as_ref());
        let reason = match latest {
            None => "initial",
            Some(latest) if latest["header"] != header || latest[CHOSEN_KEY] != chosen => "change",
            Some(_) if system_changed => "series",
            Some(_) => return,
        };
        let route = latest.map_or(&Value::Null, |latest| &latest["header"]["config"]);
        let rerouted = route["provider"] != **provider || route["model"] != **model;
        journal.event(
            "request/header",
            json!({"header": header, "reason": reason, CHOSEN_KEY: chosen}),
        );
        if rerouted {
            journal.event("request/context", json!({"provider": provider, "model": model}));
        }
    }
}
