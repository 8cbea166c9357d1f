//! What each provider refuses, in its own words. `owner/repo#N` is a report on GitHub, and a package
//! is named with the version that was read.

use std::hash::{DefaultHasher, Hash, Hasher};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// A prompt that every filter blocks.
pub const FORBIDDEN: &str = "forbidden words";

#[derive(Debug)]
pub struct Rule {
    pub source: &'static str,
    pub status: u16,
    pub message: &'static str,
    pub is_broken_by: fn(&Value) -> bool,
}

const fn rule(
    source: &'static str,
    message: &'static str,
    is_broken_by: fn(&Value) -> bool,
) -> Rule {
    Rule { source, status: 400, message, is_broken_by }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn messages(body: &Value) -> &[Value] {
    list(body.get("messages").unwrap_or(&body["input"]))
}

fn answers(body: &Value) -> impl Iterator<Item = &Value> {
    messages(body).iter().filter(|message| message["role"] == "assistant")
}

fn calls(body: &Value) -> impl Iterator<Item = &Value> {
    answers(body).flat_map(|answer| list(&answer["tool_calls"]))
}

fn has(body: &Value, pointer: &str) -> bool {
    body.pointer(pointer).is_some()
}

fn is_not_among(value: &Value, taken: &[&str]) -> bool {
    value.as_str().is_some_and(|value| !taken.contains(&value))
}

/// The longer side of each image in the request.
pub fn image_sides(value: &Value) -> Vec<usize> {
    let base64 = value["source"]["data"]
        .as_str()
        .or_else(|| value.as_str()?.strip_prefix("data:image/png;base64,"));
    match (base64, value) {
        (Some(base64), _) => {
            let size = imagesize::blob_size(&BASE64_STANDARD.decode(base64).unwrap()).unwrap();
            vec![size.width.max(size.height)]
        }
        (_, Value::Array(items)) => items.iter().flat_map(image_sides).collect(),
        (_, Value::Object(members)) => members.values().flat_map(image_sides).collect(),
        _ => Vec::new(),
    }
}

fn has_odd_schema(body: &Value) -> bool {
    list(&body["tools"]).iter().any(|tool| {
        let places = [&tool["input_schema"], &tool["parameters"], &tool["function"]["parameters"]];
        let schema = places.into_iter().find(|schema| !schema.is_null()).unwrap();
        schema["type"] != "object"
            || ["oneOf", "anyOf", "allOf"].iter().any(|it| schema.get(it).is_some())
    })
}

/// Claude's signature for the answer that follows the first `count` messages.
pub fn signature_after(body: &Value, count: usize) -> String {
    let mut hasher = DefaultHasher::new();
    json!([body["system"], body["tools"], messages(body)[..count]]).to_string().hash(&mut hasher);
    hasher.finish().to_string()
}

fn has_stale_thinking(body: &Value) -> bool {
    messages(body).iter().enumerate().any(|(at, message)| {
        let mut thoughts = list(&message["content"]).iter().filter(|it| it["type"] == "thinking");
        thoughts.any(|thought| thought["signature"] != signature_after(body, at))
    })
}

pub const CLAUDE: &[Rule] = &[
    rule(
        "anomalyco/opencode#48637",
        "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
        has_stale_thinking,
    ),
    rule(
        "anthropics/claude-code#4778",
        "At least one of the image dimensions exceed max allowed size: 8000 pixels",
        |body| image_sides(body).iter().any(|side| *side > 8000),
    ),
    rule(
        "charmbracelet/crush#3810",
        "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels",
        |body| image_sides(body).len() > 20 && image_sides(body).iter().any(|side| *side > 2000),
    ),
    rule(
        "anthropics/claude-code#5319",
        "input_schema does not support oneOf, allOf, or anyOf at the top level",
        has_odd_schema,
    ),
    rule(
        "@ai-sdk/anthropic 4.0.129, its catalogue",
        "`temperature` is deprecated for this model.",
        |body| has(body, "/temperature"),
    ),
    rule(
        "@ai-sdk/anthropic 4.0.129, its catalogue",
        "This thinking type is not supported for this model.",
        |body| is_not_among(&body["thinking"]["type"], &["adaptive"]),
    ),
    rule(
        "anthropic 2.25.0, OutputConfigParam",
        "output_config.effort: Input is not valid",
        |body| {
            is_not_among(
                &body["output_config"]["effort"],
                &["low", "medium", "high", "xhigh", "max"],
            )
        },
    ),
];

pub const OLDER_CLAUDE: &[Rule] = &[
    rule(
        "@ai-sdk/anthropic 4.0.129, its catalogue",
        "adaptive thinking is not supported on this model",
        |body| body["thinking"]["type"] == "adaptive" || has(body, "/output_config"),
    ),
    rule("anthropic 2.25.0, ThinkingConfigEnabledParam", "budget_tokens is out of range", |body| {
        let budget = body["thinking"]["budget_tokens"].as_u64();
        budget.is_some_and(|it| !(1024..body["max_tokens"].as_u64().unwrap()).contains(&it))
    }),
    rule(
        "@ai-sdk/anthropic 4.0.129, its model",
        "`temperature` may only be set to 1 with thinking",
        |body| body["thinking"]["type"] == "enabled" && has(body, "/temperature"),
    ),
];

pub const OPENAI: &[Rule] = &[
    rule("openai 3.77.0, ResponseCreateParams", "This mock keeps nothing.", |body| {
        body["store"] != false
    }),
    Rule {
        status: 404,
        ..rule(
            "vercel/ai#7543",
            "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.",
            |body| {
                messages(body)
                    .iter()
                    .any(|it| it["id"].is_string() && it["encrypted_content"].is_null())
            },
        )
    },
    rule("openai/codex#8145", "The encrypted content gAAA could not be verified.", |body| {
        messages(body).iter().any(|item| is_not_among(&item["encrypted_content"], &["signed"]))
    }),
    rule(
        "nspady/google-calendar-mcp#39",
        "Invalid schema for function: schema must have type 'object' and not have 'oneOf' at the top level.",
        has_odd_schema,
    ),
    rule(
        "openai 3.77.0, CompletionCreateParams",
        "Invalid 'tools': array too long. Expected an array with maximum length 128.",
        |body| list(&body["tools"]).len() > 128,
    ),
    rule("openai 3.77.0, FunctionCallOutput", "Invalid 'call_id': string too long.", |body| {
        messages(body).iter().any(|item| item["call_id"].as_str().is_some_and(|id| id.len() > 64))
    }),
    rule("@ai-sdk/openai 4.0.145, its catalogue", "Unsupported parameter: 'temperature'", |body| {
        has(body, "/temperature")
    }),
    rule("@ai-sdk/openai 4.0.145, its catalogue", "Unsupported value (reasoning.effort)", |body| {
        is_not_among(&body["reasoning"]["effort"], &["low", "medium", "high", "xhigh", "max"])
    }),
];

pub const GEMINI: &[Rule] = &[
    rule(
        "0xsline/OpenChatCut#6",
        "Function call is missing a thought_signature in functionCall parts.",
        |body| {
            let mut firsts = answers(body).filter_map(|answer| answer["tool_calls"].get(0));
            firsts.any(|call| !has(call, "/extra_content/google/thought_signature"))
        },
    ),
    rule(
        "@ai-sdk/google 4.0.137, its catalogue",
        "Invalid reasoning_effort for this model.",
        |body| is_not_among(&body["reasoning_effort"], &["low", "medium", "high"]),
    ),
];

pub const MISTRAL: &[Rule] = &[
    rule(
        "mistral-common, its request validator",
        "Tool call id was x but must be a-z, A-Z, 0-9, with a length of 9.",
        |body| {
            let mut ids = calls(body).map(|call| call["id"].as_str().unwrap());
            ids.any(|id| id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        },
    ),
    rule("zed-industries/zed#37021", "Unexpected role 'user' after role 'tool'", |body| {
        messages(body).windows(2).any(|pair| pair[0]["role"] == "tool" && pair[1]["role"] == "user")
    }),
    Rule {
        status: 422,
        ..rule(
            "@ai-sdk/mistral 4.0.93 never sends it",
            "stream_options: Extra inputs are not permitted",
            |body| has(body, "/stream_options"),
        )
    },
    rule(
        "@ai-sdk/mistral 4.0.93, its catalogue",
        "reasoning_effort is not enabled for this model",
        |body| is_not_among(&body["reasoning_effort"], &["none", "high"]),
    ),
    rule(
        "earendil-works/pi#120",
        "Total number of images exceeds the maximum allowed of 8.",
        |body| image_sides(body).len() > 8,
    ),
];

pub const DEEPSEEK: &[Rule] = &[
    rule(
        "@ai-sdk/deepseek 3.0.94, its messages",
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
        |body| answers(body).any(|answer| !answer["reasoning_content"].is_string()),
    ),
    rule(
        "@ai-sdk/deepseek 3.0.94, its catalogue",
        "unknown variant `image_url`, expected `text`",
        |body| !image_sides(body).is_empty(),
    ),
];

pub const KIMI: &[Rule] = &[
    rule(
        "continuedev/continue#11600",
        "reasoning_content is missing in assistant tool call message",
        |body| {
            answers(body).any(|it| has(it, "/tool_calls") && !it["reasoning_content"].is_string())
        },
    ),
    rule("simstudioai/sim#5716", "invalid temperature: only 1 is allowed for this model", |body| {
        has(body, "/temperature")
    }),
];

pub const LLAMA_CPP: &[Rule] = &[Rule {
    status: 500,
    ..rule("llama.cpp's server, with no projector", "image input is not supported", |body| {
        !image_sides(body).is_empty()
    })
}];

/// No provider's wording: it stands for all those that nobody has reported.
pub const CURT: &[Rule] = &[rule("none", "Bad request.", |body| image_sides(body).contains(&8001))];

pub const FILTER: Rule = rule(
    "litellm 1.115.1, its mapping of Azure's errors",
    "The response was filtered due to the prompt triggering Azure OpenAI's content management policy.",
    |body| json!(messages(body)).to_string().contains(FORBIDDEN),
);
