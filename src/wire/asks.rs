//! What a request can demand of the answer: JSON by a schema, or a call to a tool.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{Facts, Protocol, Request, with};

/// The answer's text is to be JSON that fits a schema.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResponseFormat {
    /// Up to 64 letters, digits, `_` and `-`.
    pub name: String,
    #[schema(value_type = HashMap<String, Value>)]
    pub schema: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = r#"toolChoice must be "auto", "none", "required" or {"name": …}"#)]
pub enum ToolChoice {
    Mode(ToolMode),
    /// This tool must be called.
    Tool {
        name: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    Auto,
    None,
    Required,
}

impl ToolChoice {
    pub fn forces_a_call(&self) -> bool {
        !matches!(self, Self::Mode(ToolMode::Auto | ToolMode::None))
    }

    fn in_form_of(&self, protocol: Protocol) -> Value {
        match (protocol, self) {
            (Protocol::Messages, Self::Mode(ToolMode::Required)) => json!({"type": "any"}),
            (Protocol::Messages, Self::Mode(mode)) => json!({"type": mode}),
            (Protocol::Messages, Self::Tool { name }) => json!({"type": "tool", "name": name}),
            (_, Self::Mode(mode)) => json!(mode),
            (Protocol::Chat, Self::Tool { name }) => {
                json!({"type": "function", "function": {"name": name}})
            }
            (Protocol::Responses, Self::Tool { name }) => json!({"type": "function", "name": name}),
        }
    }
}

/// The request as it must be for these demands, if that differs.
pub(super) fn adapted(protocol: Protocol, facts: &Facts, request: &Request) -> Option<Request> {
    let is_forced = request.tool_choice.as_ref().is_some_and(ToolChoice::forces_a_call);
    let bars_thinking = is_forced
        && (facts.forcing_bars_thinking
            || (protocol == Protocol::Messages && facts.will_reason(request)));
    let told_format = request.response_format.as_ref().filter(|_| facts.json_mode_only);
    if !bars_thinking && told_format.is_none() {
        return None;
    }
    let mut adapted = request.clone();
    if bars_thinking {
        adapted.reasoning_effort = Some("none".to_owned());
    }
    if let Some(ResponseFormat { schema, .. }) = told_format {
        let system =
            format!("{}\n\nAnswer with JSON alone, by this schema: {schema}", request.system);
        system.trim_start().clone_into(&mut adapted.system);
    }
    Some(adapted)
}

pub(super) fn add_to(body: &mut Value, protocol: Protocol, facts: &Facts, request: &Request) {
    if let Some(choice) = request.tool_choice.as_ref().filter(|_| !request.tools.is_empty()) {
        body["tool_choice"] = choice.in_form_of(protocol);
    }
    if let Some(ResponseFormat { name, schema }) = &request.response_format {
        let named = || json!({"name": name, "schema": schema, "strict": is_strict(schema)});
        let any_json = json!({"type": "json_object"});
        if protocol == Protocol::Chat
            || (protocol == Protocol::Responses && facts.reads_chats_schema)
        {
            let by_schema = json!({"type": "json_schema", "json_schema": named()});
            body["response_format"] =
                if facts.json_mode_only { any_json.clone() } else { by_schema };
        }
        match protocol {
            Protocol::Chat => {}
            Protocol::Responses if facts.json_mode_only => body["text"]["format"] = any_json,
            Protocol::Responses => body["text"]["format"] = with(named(), "type", "json_schema"),
            Protocol::Messages if facts.json_mode_only => {}
            Protocol::Messages => {
                let mut schema = schema.clone();
                if facts.closes_schemas {
                    close(&mut schema);
                }
                body["output_config"]["format"] = json!({"type": "json_schema", "schema": schema});
            }
        }
    }
    merge(body, &request.extra_body);
}

/// As a JSON merge patch: objects are merged, and null removes a member.
fn merge(body: &mut Value, extra: &Map<String, Value>) {
    let Value::Object(members) = body else { return };
    for (name, value) in extra {
        match (members.get_mut(name), value) {
            (_, Value::Null) => drop(members.shift_remove(name)),
            (Some(own @ Value::Object(_)), Value::Object(inner)) => merge(own, inner),
            _ => drop(members.insert(name.clone(), value.clone())),
        }
    }
}

fn for_each_object(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(keywords) = schema else { return };
    if keywords.contains_key("properties") || keywords.get("type").is_some_and(|it| it == "object")
    {
        visit(keywords);
    }
    for (keyword, value) in keywords {
        match (&keyword[..], value) {
            ("properties" | "$defs" | "definitions", Value::Object(parts)) => {
                parts.values_mut().for_each(|part| for_each_object(part, visit))
            }
            ("anyOf" | "allOf" | "oneOf" | "prefixItems", Value::Array(parts)) => {
                parts.iter_mut().for_each(|part| for_each_object(part, visit))
            }
            ("items", part) => for_each_object(part, visit),
            _ => {}
        }
    }
}

/// Forbids unlisted properties wherever the schema does not say. Whatever fits the result fits it.
pub(super) fn close(schema: &mut Value) {
    for_each_object(schema, &mut |object| {
        object.entry("additionalProperties").or_insert(false.into());
    });
}

/// OpenAI enforces a schema only if its objects are closed and have no optional property. Asked to
/// enforce any other, it refuses the request.
fn is_strict(schema: &Value) -> bool {
    let mut is_strict = true;
    for_each_object(&mut schema.clone(), &mut |object| {
        let required = object.get("required").and_then(Value::as_array);
        let is_required =
            |name: &String| required.is_some_and(|all| all.iter().any(|it| it == name));
        let mut names = object.get("properties").and_then(Value::as_object).into_iter().flatten();
        is_strict &= object.get("additionalProperties") == Some(&Value::Bool(false))
            && names.all(|(name, _)| is_required(name));
    });
    is_strict
}
