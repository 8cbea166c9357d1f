use dsh_storage::model::{Block, Message};
use serde_json::{Value, json};

use super::REPLAY_KIND;
use crate::wire::history::{Call, Image, Part, Turn, is_blank, replay_state};
use crate::wire::{Dialect, Reasoning, Request, with};

pub fn body(request: &Request, dialect: Dialect, turns: Vec<Turn<'_>>) -> Value {
    let mut body = json!({"model": request.model, "stream_options": {"include_usage": true}});
    body["messages"] = messages(request, dialect, turns).into();
    if !request.tools.is_empty() {
        body["tools"] = request
            .tools
            .iter()
            .map(|tool| json!({"type": "function", "function": tool}))
            .collect();
    }
    if let Some(cap) = request.max_tokens {
        body[if dialect == Dialect::OpenAi { "max_completion_tokens" } else { "max_tokens" }] =
            cap.into();
    }
    match (dialect, request.reasoning()) {
        (_, Reasoning::ProvidersDefault) => {}
        (Dialect::DeepSeek, Reasoning::Off) => body["thinking"] = json!({"type": "disabled"}),
        (Dialect::OpenRouter, Reasoning::Off) => body["reasoning"] = json!({"enabled": false}),
        (Dialect::OpenRouter, Reasoning::Effort(effort)) => {
            body["reasoning"] = json!({"effort": effort})
        }
        (Dialect::Local, reasoning) => {
            body["chat_template_kwargs"] =
                json!({"enable_thinking": !matches!(reasoning, Reasoning::Off)})
        }
        (_, Reasoning::Off) => body["reasoning_effort"] = "none".into(),
        (_, Reasoning::Effort(effort)) => body["reasoning_effort"] = effort.into(),
    }
    body
}

fn messages(request: &Request, dialect: Dialect, turns: Vec<Turn<'_>>) -> Vec<Value> {
    let mut messages = Vec::new();
    if !is_blank(&request.system) {
        messages.push(json!({"role": "system", "content": request.system}));
    }
    let mut turns = turns.into_iter().peekable();
    while let Some(turn) = turns.next() {
        match turn {
            Turn::User(mut parts) => {
                // Many chat templates refuse two user turns in a row.
                while let Some(Turn::User(more)) =
                    turns.next_if(|next| dialect == Dialect::Local && matches!(next, Turn::User(_)))
                {
                    parts.extend(more);
                }
                messages.push(user(parts));
            }
            Turn::Assistant { message, calls } => {
                messages.push(assistant(message, &calls, request, dialect));
                add_results(calls, &mut messages);
            }
        }
    }
    messages
}

/// Text alone is sent as a string, which every server takes.
fn content(parts: Vec<Part>) -> Value {
    let texts: Option<Vec<&str>> = parts
        .iter()
        .map(|part| if let Part::Text(text) = part { Some(&text[..]) } else { None })
        .collect();
    let part = |part| match part {
        Part::Text(text) => with(json!({"type": "text"}), "text", text),
        Part::Image(Image { media_type, base64 }) => with(
            json!({"type": "image_url"}),
            "image_url",
            with(json!({}), "url", format!("data:{media_type};base64,{base64}")),
        ),
    };
    match texts {
        Some(texts) => texts.join("\n\n").into(),
        None => parts.into_iter().map(part).collect(),
    }
}

fn user(parts: Vec<Part>) -> Value {
    with(json!({"role": "user"}), "content", content(parts))
}

/// A tool message holds only text, so the results' images follow in a user message.
fn add_results(calls: Vec<Call>, messages: &mut Vec<Value>) {
    let mut shown = Vec::new();
    for call in calls {
        let (mut texts, images): (Vec<_>, Vec<_>) =
            call.result.into_iter().partition(|part| matches!(part, Part::Text(_)));
        if !images.is_empty() {
            texts.push(Part::Text("(The result's images follow.)".to_owned()));
            shown.push(Part::Text(format!("Images returned by call {}:", call.id)));
            shown.extend(images);
        }
        messages.push(with(
            json!({"role": "tool", "tool_call_id": call.id}),
            "content",
            content(texts),
        ));
    }
    messages.extend((!shown.is_empty()).then(|| user(shown)));
}

fn assistant(message: &Message, calls: &[Call], request: &Request, dialect: Dialect) -> Value {
    // A string even when empty: DeepSeek refuses null.
    let mut turn = with(json!({"role": "assistant"}), "content", message.text());
    if !calls.is_empty() {
        let call = |call: &Call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments.0}});
        turn["tool_calls"] = calls.iter().map(call).collect();
    }
    let thoughts = message.content.iter().filter_map(|block| {
        if let Block::Reasoning { text } = block { Some(&text[..]) } else { None }
    });
    let reasoning: String = thoughts.collect();
    let response = replay_state(message, &request.model, REPLAY_KIND)
        .map_or(&Value::Null, |state| &state["response"]);
    if request.demands_reasoning(dialect) && !(reasoning.is_empty() && calls.is_empty()) {
        turn["reasoning_content"] = reasoning.into();
    } else if let Some(field @ ("reasoning" | "reasoning_content")) =
        response["reasoningField"].as_str()
    {
        // A server takes reasoning back in the field that it sent it in.
        turn[field] = reasoning.into();
    }
    if let Some(details) = response.get("reasoningDetails") {
        turn["reasoning_details"] = details.clone();
    }
    turn
}
