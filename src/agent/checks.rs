//! Whether settings can be used, asked before they are stored.

use std::collections::HashSet;

use dsh_storage::interchange::fits_in_a_log;
use dsh_storage::json;
use dsh_storage::view::settings::MCP_TOOL_PREFIX;
use serde_json::{Value, json};

use super::{Agents, Settings};
use crate::wire::{ResponseFormat, ToolChoice, ToolSpec, portable_name};
use crate::{ApiError, ErrorCode, limits};

/// The log would no longer say what was asked, or the answer could not be read.
const NOT_IN_EXTRA_BODY: [&str; 5] = ["model", "messages", "input", "tools", "stream"];

fn require(holds: bool, message: impl ToString) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ErrorCode::BadRequest.because(message)) }
}

fn is_word(word: Option<&String>) -> bool {
    word.is_none_or(|word| (1..=256).contains(&word.len()))
}

fn check_schema(schema: &Value, what: &str) -> Result<(), ApiError> {
    require(
        schema.is_object() && fits_in_a_log(schema),
        format!("{what} must be a JSON Schema object, nested at most 50 deep"),
    )
}

impl Agents {
    /// The text to store, if the settings can be used.
    pub fn checked(&self, settings: &Settings) -> Result<String, ApiError> {
        self.check_routes(settings)?;
        check_numbers(settings)?;
        check_tools(settings)?;
        check_demands(settings)?;
        if let Some(models) = &self.models {
            for name in settings.mcp_servers.iter().flatten() {
                require(models.mcp.has(name), format!("there is no MCP server {name:?}"))?;
            }
        }
        let text = json::to_string(settings);
        if text.len() > limits::SETTINGS_BYTES {
            let limit = limits::SETTINGS_BYTES >> 20;
            return Err(ErrorCode::TooLarge.because(format!("settings may take {limit} MiB")));
        }
        Ok(text)
    }

    fn check_routes(&self, settings: &Settings) -> Result<(), ApiError> {
        let fallbacks = settings.fallbacks.as_deref().unwrap_or_default();
        require(
            fallbacks.len() <= limits::FALLBACKS,
            format!("there may be {} fallbacks", limits::FALLBACKS),
        )?;
        let fallbacks = fallbacks.iter().map(|it| (&it.provider, &it.model));
        for (provider, model) in fallbacks.chain([(&settings.provider, &settings.model)]) {
            require(is_word(model.as_ref()), "a model must be 1 to 256 bytes long")?;
            let Some(name) = provider else { continue };
            let provider =
                self.providers.get(name).map_err(|it| ErrorCode::BadRequest.because(it.message))?;
            require(
                model.is_some() || !provider.models.is_empty(),
                format!("provider {name:?} has no default model; name one"),
            )?;
        }
        Ok(())
    }
}

fn check_numbers(settings: &Settings) -> Result<(), ApiError> {
    require(
        is_word(settings.reasoning_effort.as_ref()),
        "reasoningEffort must be 1 to 256 bytes long",
    )?;
    require(
        settings.temperature.is_none_or(|value| (0.0..=2.0).contains(&value)),
        "temperature must be from 0 to 2",
    )?;
    let is_count = |count: Option<u64>| count.is_none_or(|it| (1..=u32::MAX.into()).contains(&it));
    require(
        is_count(settings.max_tokens) && is_count(settings.context.and_then(|it| it.window_tokens)),
        "maxTokens and windowTokens must be from 1 to 4294967295",
    )
}

fn check_tools(settings: &Settings) -> Result<(), ApiError> {
    let mut names = HashSet::new();
    for ToolSpec { name, parameters, .. } in settings.tools.iter().flatten() {
        require(
            portable_name(name) == *name
                && !name.starts_with(MCP_TOOL_PREFIX)
                && names.insert(name),
            format!(
                "tool name {name:?} must be unique, be 1 to 64 letters, digits, _ or -, and not start with {MCP_TOOL_PREFIX}"
            ),
        )?;
        check_schema(parameters, &format!("the parameters of tool {name:?}"))?;
    }
    let Some(ToolChoice::Tool { name }) = &settings.tool_choice else { return Ok(()) };
    require(
        names.contains(name) || name.starts_with(MCP_TOOL_PREFIX),
        format!("toolChoice names {name:?}, which is not among the tools"),
    )
}

fn check_demands(settings: &Settings) -> Result<(), ApiError> {
    if let Some(ResponseFormat { name, schema }) = &settings.response_format {
        require(
            portable_name(name) == *name,
            "the name of responseFormat must be 1 to 64 letters, digits, _ or -",
        )?;
        check_schema(schema, "the schema of responseFormat")?;
    }
    let Some(extra) = &settings.extra_body else { return Ok(()) };
    require(fits_in_a_log(&json!(extra)), "extraBody may be nested at most 50 deep")?;
    require(
        NOT_IN_EXTRA_BODY.iter().all(|member| !extra.contains_key(*member)),
        format!("extraBody may not have {}", NOT_IN_EXTRA_BODY.join(", ")),
    )
}
