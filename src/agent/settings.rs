//! What a session has chosen. Whatever it has not follows the service's defaults.

use dsh_storage::interchange::fits_in_a_log;
use dsh_storage::json;
use dsh_storage::view::State;
use dsh_storage::view::settings::{MCP_TOOL_PREFIX, logged_settings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::provider::Providers;
use crate::wire::{ToolSpec, portable_name};
use crate::{ApiError, ErrorCode, limits};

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
}

/// Members of [`Settings`] to replace. Null returns one to its default.
pub type SettingsChange = Map<String, Value>;

impl Settings {
    /// `None` for a session that was imported without any, or has never chosen anything.
    pub(crate) fn stored(text: Option<&str>) -> Option<Self> {
        json::parse(text?).ok()
    }

    /// The settings that a log shows.
    pub(crate) fn logged(state: &State) -> Self {
        // An export leaves out settings that equal these, so both must read a log in the same way.
        let mut logged = logged_settings(state);
        // A member that cannot be read must not cost the others.
        logged.retain(|key, value| Self::deserialize(json!({key: value})).is_ok());
        Self::deserialize(Value::Object(logged)).unwrap_or_default()
    }

    pub(crate) fn changed_by(&self, change: SettingsChange) -> Result<Self, ApiError> {
        const KEYS: [&str; 7] =
            ["system", "provider", "model", "reasoningEffort", "temperature", "maxTokens", "tools"];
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

    /// The text to store, if the settings can be used.
    pub(crate) fn checked(&self, providers: &Providers) -> Result<String, ApiError> {
        let require = |holds: bool, message: &str| {
            if holds { Ok(()) } else { Err(ErrorCode::BadRequest.because(message)) }
        };
        if let Some(name) = &self.provider {
            let provider = providers
                .get(name)
                .map_err(|failure| ErrorCode::BadRequest.because(failure.message))?;
            require(
                self.model.is_some() || !provider.models.is_empty(),
                &format!("provider {name:?} has no default model; name one"),
            )?;
        }
        let is_word = |word: &Option<String>| {
            word.as_ref().is_none_or(|word| (1..=256).contains(&word.len()))
        };
        require(
            is_word(&self.model) && is_word(&self.reasoning_effort),
            "model and reasoningEffort must be 1 to 256 bytes long",
        )?;
        require(
            self.temperature.is_none_or(|value| (0.0..=2.0).contains(&value)),
            "temperature must be from 0 to 2",
        )?;
        require(
            self.max_tokens.is_none_or(|cap| (1..=u32::MAX.into()).contains(&cap)),
            "maxTokens must be from 1 to 4294967295",
        )?;
        let mut names = std::collections::HashSet::new();
        for ToolSpec { name, parameters, .. } in self.tools.iter().flatten() {
            let is_free = portable_name(name) == *name
                && !name.starts_with(MCP_TOOL_PREFIX)
                && names.insert(name);
            require(
                is_free,
                &format!(
                    "tool name {name:?} must be unique, be 1 to 64 letters, digits, _ or -, and not start with {}",
                    MCP_TOOL_PREFIX
                ),
            )?;
            require(
                parameters.is_object() && fits_in_a_log(parameters),
                &format!(
                    "the parameters of tool {name:?} must be a JSON Schema object, nested at most 50 deep"
                ),
            )?;
        }
        let text = json::to_string(self);
        if text.len() > limits::SETTINGS_BYTES {
            return Err(ErrorCode::TooLarge.because(format!(
                "a system prompt and tools may take {} MiB",
                limits::SETTINGS_BYTES >> 20
            )));
        }
        Ok(text)
    }
}
