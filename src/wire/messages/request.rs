use dsh_storage::model::{Block, Message};
use serde_json::{Value, json};

use crate::wire::facts::{Demand, Reasoning, Thinking, UnsignedThinking};
use crate::wire::history::{Call, Encoded, Part, Turn, is_blank};
use crate::wire::{Facts, Request, ToolSpec, with};

/// The protocol allows no smaller budget for thinking.
const LEAST_BUDGET: u64 = 1024;

pub fn body(request: &Request, facts: &Facts, turns: Vec<Turn<'_>>, tools: &[ToolSpec]) -> Value {
    let max_tokens = request.max_tokens.unwrap_or(facts.default_cap);
    let mut body = json!({"model": request.model, "max_tokens": max_tokens});
    if !is_blank(&request.system) {
        body["system"] = request.system.as_str().into();
    }
    body["messages"] = messages(facts, turns);
    if !tools.is_empty() {
        let tool = |ToolSpec { name, description, parameters, strict }: &ToolSpec| {
            let tool =
                json!({"name": name, "description": description, "input_schema": parameters});
            if *strict { with(tool, "strict", true) } else { tool }
        };
        body["tools"] = tools.iter().map(tool).collect();
    }
    let reasoning = facts.reasoning(request);
    match (facts.thinking, reasoning) {
        (_, Reasoning::Off) => body["thinking"] = json!({"type": "disabled"}),
        _ if !facts.will_reason(request) => {}
        (Thinking::Budget, Reasoning::Effort(effort)) if max_tokens > LEAST_BUDGET => {
            body["thinking"] =
                json!({"type": "enabled", "budget_tokens": budget(effort, max_tokens)})
        }
        (Thinking::Budget, _) => {}
        (Thinking::Enabled, _) => body["thinking"] = json!({"type": "enabled"}),
        (Thinking::Adaptive, _) if facts.summarises == Some(true) => {
            body["thinking"] = json!({"type": "adaptive", "display": "summarized"})
        }
        (Thinking::Adaptive, _) => body["thinking"] = json!({"type": "adaptive"}),
    }
    if let Reasoning::Effort(effort) = reasoning
        && facts.thinking != Thinking::Budget
    {
        body["output_config"] = json!({"effort": effort});
    }
    body
}

/// Thinking counts towards the cap, so a quarter of that is left for the answer.
fn budget(effort: &str, max_tokens: u64) -> u64 {
    let wanted = match effort {
        "minimal" | "low" => 2048,
        "medium" => 8192,
        "high" => 16_384,
        _ => 32_768,
    };
    wanted.min(max_tokens / 4 * 3).max(LEAST_BUDGET)
}

/// Roles must alternate, so neighbours of one role are merged.
fn messages(facts: &Facts, turns: Vec<Turn<'_>>) -> Value {
    let mut messages: Vec<(&str, Vec<Value>)> = Vec::new();
    let mut add = |role, blocks: Vec<Value>| match messages.last_mut() {
        Some((last, content)) if *last == role => content.extend(blocks),
        _ if blocks.is_empty() => {}
        _ => messages.push((role, blocks)),
    };
    for turn in turns {
        match turn {
            Turn::User(parts) => add("user", parts.into_iter().map(part).collect()),
            Turn::Assistant { message, replay_state, calls } => {
                add("assistant", assistant(message, replay_state, &calls, facts));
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
    let source = |Encoded { media_type, base64 }| {
        with(json!({"type": "base64", "media_type": media_type}), "data", base64)
    };
    match part {
        Part::Text(text) => with(json!({"type": "text"}), "text", text),
        Part::Image(image) => with(json!({"type": "image"}), "source", source(image)),
        Part::Pdf { name, file } => {
            with(json!({"type": "document", "title": name}), "source", source(file))
        }
    }
}

fn result(call: Call) -> Value {
    let block = json!({"type": "tool_result", "tool_use_id": call.id, "is_error": call.is_error});
    with(block, "content", call.result.into_iter().map(part).collect::<Value>())
}

fn assistant(message: &Message, state: &Value, calls: &[Call], facts: &Facts) -> Vec<Value> {
    let demanded = facts.demands_reasoning == Demand::Always;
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
                Some("") if facts.unsigned_thinking == UnsignedThinking::Never => None,
                Some(signature) => Some(json!({"type": "thinking", "thinking": text, "signature": signature})),
                None => (facts.unsigned_thinking == UnsignedThinking::Always).then(|| json!({"type": "thinking", "thinking": text})),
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
