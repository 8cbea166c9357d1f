//! What a log shows of the request that it was about to make, whoever wrote the log.

use dsh_storage::log::ModelConfig;
use dsh_storage::model::Role;
use dsh_storage::view::State;
use serde_json::Value;

use super::Settings;
use crate::wire::{Request, ToolSpec};

/// Another program's may have members that ours do not.
fn tool_of(logged: &Value) -> Option<ToolSpec> {
    let mut members = logged.as_object()?.clone();
    members.retain(|name, value| {
        ["name", "description", "parameters", "strict"].contains(&&name[..]) && !value.is_null()
    });
    serde_json::from_value(members.into()).ok()
}

/// `settings` give what the request's header does not hold.
pub fn request_of(state: &State, settings: &Settings) -> Request {
    let header = state.request_header.as_ref().map(|it| it.header.clone()).unwrap_or_default();
    let ModelConfig { provider, model, reasoning_effort, temperature, max_tokens } = header.config;
    let messages = state.surface().iter().map(|(_, message)| message.clone());
    Request {
        provider,
        model,
        system: state.system_prompt(),
        messages: messages.filter(|message| message.role != Role::System).collect(),
        tools: header.tools.iter().filter_map(tool_of).collect(),
        reasoning_effort,
        temperature,
        max_tokens,
        response_format: settings.response_format.clone(),
        tool_choice: settings.tool_choice.clone(),
        extra_body: settings.extra_body.clone().unwrap_or_default(),
        ..Request::default()
    }
}
