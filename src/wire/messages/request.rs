use dsh_storage::model::{Block, Message};
use serde_json::{Value, json};

use super::REPLAY_KIND;
use crate::wire::history::{Call, Image, Part, Turn, is_blank, replay_state};
use crate::wire::{Dialect, Reasoning, Request, with};

pub fn body(request: &Request, dialect: Dialect, turns: Vec<Turn<'_>>) -> Value {
    // The protocol has no default. Reasoning counts towards the cap, so DeepSeek's is generous.
    let max_tokens = request.max_tokens.unwrap_or(match dialect {
        Dialect::DeepSeek => 64_000,
        Dialect::Anthropic => 32_000,
        _ => 8192,
    });
    let mut body = json!({"model": request.model, "max_tokens": max_tokens});
    if !is_blank(&request.system) {
        body["system"] = request.system.as_str().into();
    }
    body["messages"] = messages(request, dialect, turns);
    if !request.tools.is_empty() {
        let tools = request.tools.iter();
        body["tools"] = tools.map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters})).collect();
    }
    match request.reasoning() {
        Reasoning::ProvidersDefault => {}
        Reasoning::Off => body["thinking"] = json!({"type": "disabled"}),
        Reasoning::Effort(effort) => {
            body["thinking"] = json!({"type": if request.demands_reasoning(dialect) { "enabled" } else { "adaptive" }});
            body["output_config"] = json!({"effort": effort});
        }
    }
    body
}

/// Roles must alternate, so neighbours of one role are merged.
fn messages(request: &Request, dialect: Dialect, turns: Vec<Turn<'_>>) -> Value {
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    let mut add = |role, blocks: Vec<Value>| match messages.last_mut() {
        Some((last, content)) if *last == role => content.extend(blocks),
        _ if blocks.is_empty() => {}
        _ => messages.push((role, blocks)),
    };
    for turn in turns {
        match turn {
            Turn::User(parts) => add("user", parts.into_iter().map(part).collect()),
            Turn::Assistant { message, calls } => {
                add("assistant", assistant(message, &calls, request, dialect));
                add("user", calls.into_iter().map(result).collect());
            }
        }
    }
    messages
        .into_iter()
        .map(|(role, content)| with(json!({"role": role}), "content", content))
        .collect()
}

fn part(part: Part) -> Value {
    match part {
        Part::Text(text) => with(json!({"type": "text"}), "text", text),
        Part::Image(Image { media_type, base64 }) => {
            let source = with(json!({"type": "base64", "media_type": media_type}), "data", base64);
            with(json!({"type": "image"}), "source", source)
        }
    }
}

fn result(call: Call) -> Value {
    let block = json!({"type": "tool_result", "tool_use_id": call.id, "is_error": call.is_error});
    with(block, "content", call.result.into_iter().map(part).collect::<Value>())
}

fn assistant(message: &Message, calls: &[Call], request: &Request, dialect: Dialect) -> Vec<Value> {
    let state = replay_state(message, &request.model, REPLAY_KIND).unwrap_or(&Value::Null);
    let demanded = request.demands_reasoning(dialect);
    let mut redacted = state["response"]["redacted"].as_array().into_iter().flatten().peekable();
    let (mut blocks, mut next_call) = (Vec::new(), calls.iter());
    for (position, block) in message.content.iter().enumerate() {
        while let Some(hidden) =
            redacted.next_if(|hidden| hidden["before"].as_u64() <= Some(position as u64))
        {
            blocks.push(json!({"type": "redacted_thinking", "data": hidden["data"]}));
        }
        blocks.extend(match block {
            Block::Text { text } if !is_blank(text) => Some(json!({"type": "text", "text": text})),
            Block::Reasoning { text } => match state["blocks"][position]["signature"].as_str() {
                Some("") if dialect == Dialect::Anthropic => None,
                Some(signature) => Some(json!({"type": "thinking", "thinking": text, "signature": signature})),
                None => (dialect == Dialect::DeepSeek).then(|| json!({"type": "thinking", "thinking": text})),
            },
            Block::ToolCall(_) => next_call.next().map(|call| json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments.1})),
            _ => None,
        });
    }
    if demanded && !calls.is_empty() && blocks.iter().all(|block| block["type"] != "thinking") {
        blocks.insert(0, json!({"type": "thinking", "thinking": ""}));
    }
    blocks
}
