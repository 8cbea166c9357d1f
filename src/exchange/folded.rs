//! A recorded stream, as the body that its provider would have given whole.

use dsh_storage::model::Message;
use serde_json::{Value, json};

use super::Timed;
use super::whole::chat_calls;
use crate::wire::Protocol;

/// `None` unless the stream came to an end.
pub fn folded(protocol: Protocol, events: &[Timed], answer: Option<&Message>) -> Option<Value> {
    let lines =
        events.iter().filter_map(|event| str::from_utf8(&event.bytes).ok()).flat_map(str::lines);
    let data = lines
        .filter_map(|line| dsh_storage::json::parse::<Value>(line.strip_prefix("data:")?).ok());
    let mut data = data.filter(Value::is_object);
    match protocol {
        Protocol::Chat => chat(data).map(|whole| with_logged_calls(whole, answer)),
        Protocol::Messages => messages(data),
        Protocol::Responses => {
            let mut last = data.rfind(|event| event["response"].is_object())?;
            // Some servers do not repeat the output at the end.
            Some(last["response"].take()).filter(|response| response["output"][0].is_object())
        }
    }
}

/// Texts are joined, lists are merged by their items' indexes, and other values take the old ones' place.
fn add(whole: &mut Value, part: &Value) {
    const NAMES: [&str; 6] = ["role", "type", "id", "name", "finish_reason", "format"];
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(part)) => *whole += part,
        (Value::Object(whole), Value::Object(part)) => {
            for (name, value) in part {
                let member = whole.entry(name).or_insert(Value::Null);
                if !NAMES.contains(&&name[..]) || member.as_str().is_none_or(str::is_empty) {
                    add(member, value);
                }
            }
        }
        (Value::Array(whole), Value::Array(parts)) => {
            for part in parts {
                // Some servers give every call the index 0.
                let is_new = |it: &Value| {
                    part["id"].as_str().is_some_and(|id| !id.is_empty() && it["id"] != id)
                        && part["function"]["name"].as_str().is_some_and(|name| !name.is_empty())
                };
                let is_its_start = |it: &&mut Value| {
                    it["index"].is_number() && it["index"] == part["index"] && !is_new(it)
                };
                match whole.iter_mut().rfind(is_its_start) {
                    Some(item) => add(item, part),
                    None => whole.push(part.clone()),
                }
            }
        }
        (whole, part) => *whole = part.clone(),
    }
}

fn chat(chunks: impl Iterator<Item = Value>) -> Option<Value> {
    let mut whole = json!({"choices": []});
    for chunk in chunks {
        for (name, value) in chunk.as_object()?.iter().filter(|(_, value)| !value.is_null()) {
            if name == "choices" {
                add(&mut whole[name], value)
            } else {
                whole[name] = value.clone()
            }
        }
    }
    whole["object"] = "chat.completion".into();
    whole.pointer("/choices/0/finish_reason")?.as_str()?;
    for choice in whole["choices"].as_array_mut()? {
        let mut message = json!({"role": "assistant", "content": null});
        add(&mut message, &choice.as_object_mut()?.shift_remove("delta")?);
        choice["message"] = message;
    }
    Some(whole)
}

/// Servers number the fragments of calls in many ways, which only the decoder knows.
fn with_logged_calls(mut whole: Value, answer: Option<&Message>) -> Value {
    let Some(answer) = answer.filter(|answer| answer.tool_calls().next().is_some()) else {
        return whole;
    };
    let calls = &mut whole["choices"][0]["message"]["tool_calls"];
    let folded = calls.as_array().into_iter().flatten().map(|call| {
        call["function"]["arguments"].as_str().filter(|text| !text.is_empty()).unwrap_or("{}")
    });
    if !folded.eq(answer.tool_calls().map(|call| &call.arguments)) {
        *calls = chat_calls(answer);
    }
    whole
}

fn messages(mut events: impl Iterator<Item = Value>) -> Option<Value> {
    let mut whole =
        events.find(|it| it["type"] == "message_start")?["message"].as_object()?.clone();
    let mut blocks = Vec::<Value>::new();
    for mut event in events {
        let (kind, mut delta) = (event["type"].take(), event["delta"].take());
        match kind.as_str() {
            Some("content_block_start") => blocks.push(event["content_block"].take()),
            Some("content_block_delta") => {
                delta.as_object_mut()?.shift_remove("type");
                if let Some(citation) = delta.get("citation") {
                    delta = json!({"citations": [citation]});
                }
                add(blocks.get_mut(event["index"].as_u64()? as usize)?, &delta);
            }
            Some("message_delta") => {
                whole.extend(delta.as_object()?.clone());
                add(whole.entry("usage").or_insert(Value::Null), &event["usage"]);
            }
            _ => {}
        }
    }
    for block in blocks.iter_mut().filter_map(Value::as_object_mut) {
        let input = block
            .shift_remove("partial_json")
            .and_then(|it| serde_json::from_str(it.as_str()?).ok());
        block.extend(input.map(|input| ("input".to_owned(), input)));
    }
    whole.insert("content".to_owned(), blocks.into());
    whole.get("stop_reason")?.is_string().then(|| whole.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(protocol: Protocol, events: &[Value]) -> Value {
        let timed = |data| Timed { time: None, bytes: format!("data: {data}\n\n").into() };
        folded(protocol, &Vec::from_iter(events.iter().map(timed)), None).unwrap()
    }

    #[test]
    fn calls_that_share_an_index_keep_their_own_members() {
        let calls = ["a", "b"]
            .map(|id| json!({"index": 0, "id": id, "signature": id, "function": {"name": "f"}}));
        let chunk = |call| json!({"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "stop"}]});
        let whole = fold(Protocol::Chat, &calls.each_ref().map(chunk));
        assert_eq!(whole["choices"][0]["message"]["tool_calls"], json!(calls));
    }

    #[test]
    fn citations_make_a_list() {
        let cite = |text| json!({"type": "content_block_delta", "index": 0, "delta": {"citation": {"cited_text": text}}});
        let events = [
            json!({"type": "message_start", "message": {"stop_reason": "end_turn"}}),
            json!({"type": "content_block_start", "content_block": {"type": "text"}}),
            cite("a"),
            cite("b"),
        ];
        let citations = &fold(Protocol::Messages, &events)["content"][0]["citations"];
        assert_eq!(*citations, json!([{"cited_text": "a"}, {"cited_text": "b"}]));
    }
}
