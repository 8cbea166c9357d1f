use dsh_storage::model::{Block, Message};
use serde_json::{Value, json};

use crate::wire::facts::{Demand, EffortForm, Reasoning};
use crate::wire::history::{Call, Part, Turn, is_blank, only_text};
use crate::wire::{Facts, Request, ToolSpec, with};

/// Gemini's documented stand-in for the signature of a call that it did not make.
const PLACEHOLDER_SIGNATURE: &str = "skip_thought_signature_validator";

pub fn body(request: &Request, facts: &Facts, turns: Vec<Turn<'_>>, tools: &[ToolSpec]) -> Value {
    let mut body = json!({"model": request.model});
    if facts.stream_options {
        body["stream_options"] = json!({"include_usage": true});
    }
    body["messages"] = messages(request, facts, turns).into();
    if !tools.is_empty() {
        body["tools"] =
            tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect();
    }
    if let Some(cap) = request.max_tokens {
        body[&facts.cap_member] = cap.into();
    }
    match (facts.effort_form, facts.reasoning(request)) {
        (_, Reasoning::ProvidersDefault) => {}
        (EffortForm::DeepSeek, Reasoning::Off) => body["thinking"] = json!({"type": "disabled"}),
        (EffortForm::OpenRouter, Reasoning::Off) => body["reasoning"] = json!({"enabled": false}),
        (EffortForm::OpenRouter, Reasoning::Effort(effort)) => {
            body["reasoning"] = json!({"effort": effort})
        }
        (EffortForm::Template, Reasoning::Off) => {
            body["chat_template_kwargs"] = json!({"enable_thinking": false})
        }
        // Older servers pass on only the template's arguments.
        (EffortForm::Template, Reasoning::Effort(effort)) => {
            body["reasoning_effort"] = effort.into();
            body["chat_template_kwargs"] =
                json!({"enable_thinking": true, "reasoning_effort": effort});
        }
        (_, Reasoning::Off) => body["reasoning_effort"] = "none".into(),
        (_, Reasoning::Effort(effort)) => body["reasoning_effort"] = effort.into(),
    }
    body
}

fn messages(request: &Request, facts: &Facts, turns: Vec<Turn<'_>>) -> Vec<Value> {
    let mut messages = Vec::new();
    if !is_blank(&request.system) {
        messages.push(json!({"role": "system", "content": request.system}));
    }
    let (mut turns, mut prompt) = (turns.into_iter().peekable(), Vec::new());
    while let Some(turn) = turns.next() {
        match turn {
            Turn::User(parts) => prompt.extend(parts),
            Turn::Assistant { message, replay_state, calls } => {
                messages.push(assistant(message, &replay_state["response"], &calls, facts));
                prompt = add_results(calls, &mut messages);
            }
        }
        if prompt.is_empty()
            || (facts.merges_prompts && matches!(turns.peek(), Some(Turn::User(_))))
        {
            continue;
        }
        if facts.answers_results && messages.last().is_some_and(|last| last["role"] == "tool") {
            messages.push(json!({"role": "assistant", "content": "I have the results."}));
        }
        messages.push(with(
            json!({"role": "user"}),
            "content",
            content(std::mem::take(&mut prompt)),
        ));
    }
    messages
}

fn content(parts: Vec<Part>) -> Value {
    let part = |part| match part {
        Part::Text(text) => with(json!({"type": "text"}), "text", text),
        Part::Image(image) => with(
            json!({"type": "image_url"}),
            "image_url",
            with(json!({}), "url", image.data_url()),
        ),
        Part::Pdf { name, file } => {
            json!({"type": "file", "file": {"filename": name, "file_data": file.data_url()}})
        }
    };
    only_text(&parts).map_or_else(|| parts.into_iter().map(part).collect(), Value::String)
}

/// A tool message holds only text, so this returns the results' images and files, for a user message.
fn add_results(calls: Vec<Call>, messages: &mut Vec<Value>) -> Vec<Part> {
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
    shown
}

/// `kept` is what the decoder kept of this answer, or null if it is another model's.
fn assistant(message: &Message, kept: &Value, calls: &[Call], facts: &Facts) -> Value {
    // A string even when empty: DeepSeek refuses null.
    let turn = with(json!({"role": "assistant"}), "content", message.text());
    let mut turn = reattach(turn, &kept["attached"]);
    if !calls.is_empty() {
        let call = |(position, call): (usize, &Call)| {
            let function = json!({"name": call.name, "arguments": call.arguments.0});
            let call = with(json!({"id": call.id, "type": "function"}), "function", function);
            reattach(call, &kept["attachedToCalls"][position])
        };
        turn["tool_calls"] = calls.iter().enumerate().map(call).collect();
        if facts.demands_call_signature && turn["tool_calls"][0]["extra_content"].is_null() {
            turn["tool_calls"][0]["extra_content"] =
                json!({"google": {"thought_signature": PLACEHOLDER_SIGNATURE}});
        }
    }
    let thoughts = message.content.iter().filter_map(|block| {
        if let Block::Reasoning { text } = block { Some(&text[..]) } else { None }
    });
    let reasoning: String = thoughts.collect();
    let kept = if facts.returns_reasoning { kept } else { &Value::Null };
    // A server takes reasoning back in the member that it sent it in.
    match (facts.demands_reasoning, kept["reasoningField"].as_str()) {
        (Demand::Always, _) => turn["reasoning_content"] = reasoning.into(),
        // Kimi takes an empty one for a missing one.
        (Demand::WithCalls, _) if !calls.is_empty() => {
            turn["reasoning_content"] =
                if reasoning.is_empty() { " ".into() } else { reasoning.into() }
        }
        (_, Some(field @ ("reasoning" | "reasoning_content" | "reasoning_text"))) => {
            turn[field] = reasoning.into()
        }
        (_, Some("content")) => turn["content"] = thinking_parts(&reasoning, kept, &message.text()),
        _ if facts.thinks_inline
            && !reasoning.is_empty()
            && !kept.is_null()
            && kept["reasoningDetails"].is_null() =>
        {
            turn["content"] = format!("<think>{reasoning}</think>\n\n{}", message.text()).into()
        }
        _ => {}
    }
    if let Some(details) = kept.get("reasoningDetails") {
        turn["reasoning_details"] = details.clone();
    }
    turn
}

/// Adds the members that the model attached. An imported log cannot replace ours with them.
fn reattach(mut object: Value, attached: &Value) -> Value {
    for (name, value) in attached.as_object().into_iter().flatten() {
        if object.get(name).is_none() {
            object[name] = value.clone();
        }
    }
    object
}

/// Mistral's form: the reasoning is a part of the content.
fn thinking_parts(reasoning: &str, kept: &Value, text: &str) -> Value {
    let mut thinking =
        json!({"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]});
    if let Some(signature) = kept.get("reasoningSignature") {
        thinking["signature"] = signature.clone();
    }
    let said = (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    [thinking].into_iter().chain(said).collect()
}
