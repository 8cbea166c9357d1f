//! Settings outside the store. A turn writes its settings into the log, so an export needs to add
//! only those that no turn has used yet.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::log::LineError;
use crate::view::settings::{Members, is_host_tool, logged_settings, without_blanks};
use crate::{Session, StoreError, json, limits};

/// The `type` of a bundle's settings line.
pub(super) const LINE_TYPE: &str = "settings";

/// The session's settings as JSON text, unless its log shows them.
pub(super) fn unlogged(session: &Session<'_>) -> Result<Option<String>, StoreError> {
    let Some(text) = session.settings()? else { return Ok(None) };
    // The service passes over settings that are not an object, so they are not in force.
    let Ok(stored) = json::parse(&text) else { return Ok(None) };
    let logged = logged_settings(&session.outline_at(session.info().events)?);
    Ok((without_blanks(stored) != logged).then_some(text))
}

pub(super) fn to_line(settings: &str) -> String {
    // In valid JSON a line break can only be white space.
    format!("{{\"type\":\"{LINE_TYPE}\",\"settings\":{}}}\n", settings.replace('\n', " "))
}

/// The settings in a line, as the JSON text that they came in.
pub(super) fn from_line(line: &str) -> Result<String, LineError> {
    #[derive(Deserialize)]
    struct Line<'a> {
        #[serde(borrow)]
        settings: &'a RawValue,
    }
    let text = serde_json::from_str::<Line>(line)?.settings.get();
    if text.len() > limits::SETTINGS_BYTES {
        let limit = limits::SETTINGS_BYTES >> 20;
        return Err(LineError(format!("the settings are larger than {limit} MiB")));
    }
    let settings: Members = json::parse(text)?;
    match settings.iter().find(|(name, value)| !is_usable(name, value)) {
        Some((name, _)) => Err(LineError(format!("the setting {name:?} is not valid"))),
        None => Ok(text.to_owned()),
    }
}

/// The service would ignore a member that it cannot read, without a word.
fn is_usable(name: &str, value: &Value) -> bool {
    match name {
        _ if value.is_null() => true,
        "system" | "provider" | "model" | "reasoningEffort" => value.is_string(),
        "temperature" => value.is_number(),
        "maxTokens" => value.is_u64(),
        "tools" => value.as_array().is_some_and(|tools| tools.iter().all(is_usable_tool)),
        "mcpServers" => value.as_array().is_some_and(|names| names.iter().all(Value::is_string)),
        // A later version's, which is kept for it.
        _ => true,
    }
}

fn is_usable_tool(tool: &Value) -> bool {
    tool["name"].as_str().is_some_and(|name| !is_host_tool(name))
        && tool.get("description").is_none_or(Value::is_string)
        && fits_in_a_log(&tool["parameters"])
}

/// True if a tool's parameters leave room for the nesting of the event that logs them.
pub fn fits_in_a_log(parameters: &Value) -> bool {
    depth(parameters) <= limits::NESTING / 2
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
