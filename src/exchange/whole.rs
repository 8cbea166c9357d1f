//! A logged answer, as the body that a provider gives when it does not stream.

use dsh_storage::json;
use dsh_storage::log::Attempt;
use dsh_storage::model::{Block, FinishReason, Message, ToolCall};
use serde_json::{Value, json};

use crate::wire::{Protocol, given_id};

pub fn as_whole(protocol: Protocol, attempt: &Attempt, message: &Message) -> Value {
    let usage = attempt.usage.clone().unwrap_or_default();
    let [input, output] =
        [usage.prompt_tokens(), usage.output_tokens].map(Option::unwrap_or_default);
    let (id, model) = (&message.id, message.source.model.as_deref().unwrap_or_default());
    let (is_capped, has_calls) =
        (attempt.finish() == Some(&FinishReason::MaxTokens), message.tool_calls().next().is_some());
    let ending = |words: [&'static str; 3]| {
        words[if is_capped {
            0
        } else if has_calls {
            1
        } else {
            2
        }]
    };
    let total = input.saturating_add(output);
    match protocol {
        Protocol::Chat => json!({
            "id": format!("chatcmpl-{id}"), "object": "chat.completion", "created": 0, "model": model,
            "choices": [{"index": 0, "message": chat_message(message), "finish_reason": ending(["length", "tool_calls", "stop"])}],
            "usage": {"prompt_tokens": input, "completion_tokens": output, "total_tokens": total},
        }),
        Protocol::Messages => json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model,
            "content": message.content.iter().filter_map(messages_block).collect::<Value>(),
            "stop_reason": ending(["max_tokens", "tool_use", "end_turn"]), "stop_sequence": null,
            "usage": {"input_tokens": input, "output_tokens": output},
        }),
        Protocol::Responses => {
            let item = |(index, block)| responses_item(&format!("{id}-{index}"), block);
            json!({
                "id": format!("resp_{id}"), "object": "response", "created_at": 0, "model": model,
                "status": ending(["incomplete", "completed", "completed"]),
                "incomplete_details": is_capped.then(|| json!({"reason": "max_output_tokens"})),
                "output": message.content.iter().enumerate().filter_map(item).collect::<Value>(),
                "usage": {"input_tokens": input, "output_tokens": output, "total_tokens": total},
            })
        }
    }
}

fn chat_message(message: &Message) -> Value {
    let mut chat = json!({"role": "assistant", "content": message.texts().collect::<String>()});
    for block in &message.content {
        if let Block::Reasoning { text } = block {
            chat["reasoning_content"] =
                format!("{}{text}", chat["reasoning_content"].as_str().unwrap_or_default()).into();
        }
    }
    if message.tool_calls().next().is_some() {
        chat["tool_calls"] = chat_calls(message);
    }
    chat
}

pub(super) fn chat_calls(message: &Message) -> Value {
    let of_call = |call: &ToolCall| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": given_id(message, call), "type": "function", "function": function})
    };
    message.tool_calls().map(of_call).collect()
}

fn messages_block(block: &Block) -> Option<Value> {
    Some(match block {
        Block::Text { text } => json!({"type": "text", "text": text}),
        Block::Reasoning { text } => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Block::ToolCall(ToolCall { id, name, arguments }) => {
            let input = json::parse(arguments).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
        _ => return None,
    })
}

fn responses_item(item: &str, block: &Block) -> Option<Value> {
    Some(match block {
        Block::Text { text } => json!({
            "type": "message", "id": format!("msg_{item}"), "role": "assistant", "status": "completed",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }),
        Block::Reasoning { text } => json!({
            "type": "reasoning", "id": format!("rs_{item}"), "summary": [{"type": "summary_text", "text": text}],
        }),
        Block::ToolCall(ToolCall { id, name, arguments }) => json!({
            "type": "function_call", "id": format!("fc_{item}"), "status": "completed",
            "call_id": id, "name": name, "arguments": arguments,
        }),
        _ => return None,
    })
}
