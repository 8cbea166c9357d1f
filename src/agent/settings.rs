//! What a session has chosen. Whatever it has not follows the service's defaults.

use dsh_storage::json;
use dsh_storage::view::State;
use dsh_storage::view::settings::logged_settings;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::wire::{ResponseFormat, ToolChoice, ToolSpec};
use crate::{ApiError, ErrorCode};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The system prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// One that `provider.list` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// `none` turns reasoning off. Any other word, such as `low` or `high`, is passed on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_effort: Option<String>,
    /// From 0 to 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The output cap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// Tools that the client answers with `session.toolResult`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<ToolSpec>>,
    /// One that forces a call holds only until the turn has made one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_choice: Option<ToolChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_format: Option<ResponseFormat>,
    /// Merged into the body of each request to the session's provider. Null removes a member.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<HashMap<String, Value>>)]
    pub extra_body: Option<Map<String, Value>>,
    /// Tried in order, and at once, when the model fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallbacks: Option<Vec<Fallback>>,
    /// The MCP servers whose tools are offered. All of the config's, unless given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp_servers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<ContextRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Fallback {
    /// The session's own, unless given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// That provider's default, unless given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

/// What happens when the conversation outgrows the model's window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ContextRule {
    #[serde(default)]
    pub overflow: Overflow,
    /// The window's size, so that room is made before the provider refuses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    #[default]
    #[serde(alias = "summarize")]
    Summarise,
    DropOldest,
    Fail,
}

/// Members of [`Settings`] to replace. Null returns one to its default.
pub type SettingsChange = Map<String, Value>;

impl Settings {
    /// `None` for a session that was imported without any, or has never chosen anything.
    pub(crate) fn stored(text: Option<&str>) -> Option<Self> {
        json::parse(text?).ok().map(Self::readable_among)
    }

    /// The settings that a log shows.
    pub(crate) fn logged(state: &State) -> Self {
        // An export leaves out settings that equal these, so both must read a log in the same way.
        Self::readable_among(logged_settings(state))
    }

    /// A member that cannot be read must not cost the others.
    fn readable_among(mut members: Map<String, Value>) -> Self {
        Self::deserialize(&members).unwrap_or_else(|_| {
            members.retain(|key, value| Self::deserialize(json!({key: value})).is_ok());
            Self::deserialize(members).unwrap_or_default()
        })
    }

    pub(crate) fn changed_by(&self, change: SettingsChange) -> Result<Self, ApiError> {
        #[rustfmt::skip]
        const KEYS: [&str; 13] = [
            "system", "provider", "model", "reasoningEffort", "temperature", "maxTokens", "tools",
            "toolChoice", "responseFormat", "extraBody", "fallbacks", "mcpServers", "context",
        ];
        if let Some(unknown) = change.keys().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(ErrorCode::BadRequest.because(format!(
                "there is no setting {unknown:?}; there are {}",
                KEYS.join(", ")
            )));
        }
        let mut members = json!(self);
        // A model's name means nothing to another provider.
        if change.get("provider").is_some_and(|provider| *provider != members["provider"]) {
            members["model"] = Value::Null;
        }
        change.into_iter().for_each(|(key, value)| members[key] = value);
        serde_json::from_value(members).map_err(|error| ErrorCode::BadRequest.because(error))
    }
}
