use dsh_storage::model::{Block, Message};
use serde_json::{Value, json};

use crate::wire::facts::Reasoning;
use crate::wire::history::{Call, Part, Turn, is_blank, only_text};
use crate::wire::{Facts, Request, ToolSpec, with};

/// The protocol allows no smaller cap.
const LEAST_CAP: u64 = 16;

pub fn body(request: &Request, facts: &Facts, turns: Vec<Turn<'_>>, tools: &[ToolSpec]) -> Value {
    let mut body = json!({"model": request.model, "store": false});
    if !is_blank(&request.system) {
        body["instructions"] = request.system.as_str().into();
    }
    body["input"] = turns.into_iter().flat_map(items).collect();
    if !tools.is_empty() {
        // Left unset, `strict` would make the model fill in every optional argument.
        let tool =
            |tool: &ToolSpec| with(with(json!(tool), "type", "function"), "strict", tool.strict);
        body["tools"] = tools.iter().map(tool).collect();
    }
    if let Some(cap) = request.max_tokens {
        body["max_output_tokens"] = cap.max(LEAST_CAP).into();
    }
    match facts.reasoning(request) {
        Reasoning::ProvidersDefault => {}
        Reasoning::Off => body["reasoning"]["effort"] = "none".into(),
        Reasoning::Effort(effort) => body["reasoning"]["effort"] = effort.into(),
    }
    if facts.will_reason(request) && facts.summarises != Some(false) {
        body["reasoning"]["summary"] = "auto".into();
    }
    if facts.encrypts_reasoning {
        body["include"] = json!(["reasoning.encrypted_content"]);
    }
    body
}

fn items(turn: Turn<'_>) -> Vec<Value> {
    match turn {
        Turn::User(parts) => {
            vec![with(json!({"type": "message", "role": "user"}), "content", content(parts))]
        }
        Turn::Assistant { message, replay_state, calls } => {
            let mut items = answer(message, &replay_state["response"]["items"], &calls);
            items.extend(calls.into_iter().map(result));
            items
        }
    }
}

fn content(parts: Vec<Part>) -> Value {
    let part = |part| match part {
        Part::Text(text) => with(json!({"type": "input_text"}), "text", text),
        Part::Image(image) => {
            with(json!({"type": "input_image", "detail": "auto"}), "image_url", image.data_url())
        }
        Part::Pdf { name, file } => {
            json!({"type": "input_file", "filename": name, "file_data": file.data_url()})
        }
    };
    parts.into_iter().map(part).collect()
}

fn result(call: Call) -> Value {
    let output = only_text(&call.result).map_or_else(|| content(call.result), Value::String);
    with(json!({"type": "function_call_output", "call_id": call.id}), "output", output)
}

/// The answer's items in the order that the model gave them. `kept` is null for another model's.
fn answer(message: &Message, kept: &Value, calls: &[Call]) -> Vec<Value> {
    let mut texts = message
        .content
        .iter()
        .filter_map(|block| if let Block::Text { text } = block { Some(text) } else { None });
    let (mut calls, mut items) = (calls.iter(), Vec::new());
    for item in kept.as_array().into_iter().flatten() {
        items.extend(match item["type"].as_str() {
            Some("message") => texts.next().and_then(|text| said(item, text)),
            Some("function_call") => calls.next().map(|call| called(item, call)),
            // An id alone is looked up at the provider, which has stored nothing.
            Some("reasoning")
                if item["encrypted_content"].is_null() && item["content"][0].is_null() =>
            {
                None
            }
            Some(_) => Some(item.clone()),
            None => None,
        });
    }
    items.extend(texts.filter_map(|text| said(&Value::Null, text)));
    items.extend(calls.map(|call| called(&Value::Null, call)));
    // Reasoning is refused without what it led to, which the output cap may have cut off.
    while items.pop_if(|last| last["type"] == "reasoning").is_some() {}
    items
}

/// An item's id is left out, since it ties the item to reasoning that may not be sent.
fn restore(mut item: Value, kept: &Value) -> Value {
    for member in ["phase", "namespace"] {
        if !kept[member].is_null() {
            item[member] = kept[member].clone();
        }
    }
    item
}

fn said(kept: &Value, text: &str) -> Option<Value> {
    let content = json!([{"type": "output_text", "text": text}]);
    let item = with(json!({"type": "message", "role": "assistant"}), "content", content);
    (!is_blank(text)).then(|| restore(item, kept))
}

fn called(kept: &Value, Call { id, name, arguments, .. }: &Call) -> Value {
    let item =
        json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments.0});
    restore(item, kept)
}
