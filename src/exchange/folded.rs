//! A recorded stream, as the body that its provider would have given whole.

use std::collections::BTreeMap;

use dsh_storage::model::Message;
use serde_json::{Value, json};

use super::Timed;
use super::whole::chat_calls;
use crate::wire::{Details, Protocol, overrules};

/// `None` unless the stream came to an end.
pub fn folded(
    protocol: Protocol,
    has_several_answers: bool,
    events: &[Timed],
    answer: Option<&Message>,
) -> Option<Value> {
    let lines =
        events.iter().filter_map(|event| str::from_utf8(&event.bytes).ok()).flat_map(str::lines);
    let data = lines
        .filter_map(|line| dsh_storage::json::parse::<Value>(line.strip_prefix("data:")?).ok());
    let mut data = data.filter(Value::is_object);
    match protocol {
        Protocol::Chat => {
            chat(data, has_several_answers).map(|whole| with_logged_calls(whole, answer))
        }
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
    const NAMES: [&str; 6] = ["role", "type", "id", "name", "channel", "format"];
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
                let has_its_index =
                    |it: &&mut Value| it["index"].is_number() && it["index"] == part["index"];
                match whole.iter_mut().rfind(has_its_index).filter(|it| !is_another(it, part)) {
                    Some(item) => add(item, part),
                    None => whole.push(part.clone()),
                }
            }
        }
        (whole, part) => *whole = part.clone(),
    }
}

/// Some servers give every item of a list the index 0, and others give each piece of a call a new id.
fn is_another(item: &Value, part: &Value) -> bool {
    let is_given = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    let may_start = item.get("function").is_none() || is_given(&part["function"]["name"]);
    may_start && is_given(&part["id"]) && item["id"] != part["id"]
}

/// Each member takes the place of the earlier one, unless it says nothing.
fn replace(whole: &mut Value, part: Value) {
    let Value::Object(members) = part else { return };
    if !whole.is_object() {
        *whole = json!({});
    }
    for (name, value) in members {
        if whole[&name].is_null() || !(value.is_null() || value == "") {
            whole[name] = value;
        }
    }
}

fn take(object: &mut Value, name: &str) -> Value {
    object.as_object_mut().and_then(|members| members.shift_remove(name)).unwrap_or_default()
}

fn items(list: Value) -> Vec<Value> {
    if let Value::Array(items) = list { items } else { Vec::new() }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || *value == json!([]) || *value == json!({})
}

fn says_anything(delta: &Value) -> bool {
    delta.as_object().into_iter().flatten().any(|(name, value)| name != "role" && !is_empty(value))
}

/// Content is a text or a list of parts, and Mistral sends both in one answer.
fn add_content(whole: &mut Value, more: Value) {
    if more == json!([]) {
        return;
    }
    if !whole.is_array() && !more.is_array() {
        return add(whole, &more);
    }
    let as_parts = |content: Value| match content {
        Value::String(text) if !text.is_empty() => vec![json!({"type": "text", "text": text})],
        other => items(other),
    };
    let mut parts = as_parts(whole.take());
    for part in as_parts(more) {
        let is_prose = matches!(part["type"].as_str(), Some("text" | "thinking"));
        // A signature vouches for the text before it, which must not grow.
        let is_open = |last: &Value| last["type"] == part["type"] && is_empty(&last["signature"]);
        match parts.last_mut().filter(|last| is_prose && is_open(last)) {
            Some(last) => add(last, &part),
            None => parts.push(part),
        }
    }
    *whole = parts.into();
}

fn choice((index, parts): (u64, Vec<Value>)) -> Value {
    let mut whole = json!({"message": {"role": "assistant", "content": null}, "logprobs": null});
    let (mut details, mut has_spoken) = (Details::default(), false);
    for mut part in parts {
        // A gateway that only pretends to stream sends the message, and some repeat it at the end.
        let (delta, message) = (take(&mut part, "delta"), take(&mut part, "message"));
        has_spoken |= says_anything(&delta);
        let mut delta = if has_spoken || message.is_null() { delta } else { message };
        has_spoken |= says_anything(&delta);
        items(take(&mut delta, "reasoning_details")).into_iter().for_each(|it| details.push(it));
        add_content(&mut whole["message"]["content"], take(&mut delta, "content"));
        let reason = take(&mut part, "finish_reason");
        if reason.as_str().is_some_and(|new| overrules(new, whole["finish_reason"].as_str())) {
            whole["finish_reason"] = reason;
        }
        if delta.is_object() {
            add(&mut whole["message"], &delta);
        }
        // Each has something for each token, as `token_ids` does.
        for (name, value) in part.as_object_mut().into_iter().flatten() {
            if value.is_array() || name == "logprobs" {
                add(&mut whole[name], &value.take());
            }
        }
        replace(&mut whole, part);
    }
    whole["index"] = index.into();
    if !details.0.is_empty() {
        whole["message"]["reasoning_details"] = details.0.into();
    }
    whole
}

fn chat(chunks: impl Iterator<Item = Value>, has_several_answers: bool) -> Option<Value> {
    let (mut whole, mut choices) = (json!({}), BTreeMap::<_, Vec<_>>::new());
    for mut chunk in chunks {
        for part in items(take(&mut chunk, "choices")) {
            let index = part["index"].as_u64().filter(|_| has_several_answers).unwrap_or(0);
            choices.entry(index).or_default().push(part);
        }
        replace(&mut whole, chunk);
    }
    whole["object"] = "chat.completion".into();
    whole["choices"] = choices.into_iter().map(choice).collect();
    whole["choices"][0]["finish_reason"].is_string().then_some(whole)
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
                replace(whole.entry("usage").or_insert(Value::Null), event["usage"].take());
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
        folded(protocol, false, &Vec::from_iter(events.iter().map(timed)), None).unwrap()
    }

    /// A list of the message, when each of these comes in a chunk of its own.
    fn fold_list(name: &str, parts: &[Value]) -> Value {
        let chunk = |part| json!({"choices": [{"index": 0, "delta": {name: [part]}, "finish_reason": "stop"}]});
        let chunks = Vec::from_iter(parts.iter().map(chunk));
        fold(Protocol::Chat, &chunks)["choices"][0]["message"][name].take()
    }

    #[test]
    fn calls_that_share_an_index_keep_their_own_members() {
        let calls = ["a", "b"]
            .map(|id| json!({"index": 0, "id": id, "signature": id, "function": {"name": "f"}}));
        assert_eq!(fold_list("tool_calls", &calls), json!(calls));
    }

    #[test]
    fn a_call_whose_id_changes_between_its_pieces_is_one() {
        let call =
            |text| json!({"index": 0, "id": "a", "function": {"name": "f", "arguments": text}});
        let rest = json!({"index": 0, "id": "b", "function": {"arguments": "}"}});
        assert_eq!(fold_list("tool_calls", &[call("{"), rest]), json!([call("{}")]));
    }

    #[test]
    fn reasoning_details_that_share_an_index_stay_apart() {
        let summary = |text| json!({"index": 0, "type": "reasoning.summary", "summary": text});
        let signed = |id| json!({"index": 0, "type": "reasoning.encrypted", "id": id, "data": id});
        let parts = [summary("a"), summary("b"), signed("A"), signed("B"), summary("c")];
        let whole = json!([summary("ab"), signed("A"), signed("B"), summary("c")]);
        assert_eq!(fold_list("reasoning_details", &parts), whole);
        let unnamed =
            ["A", "B"].map(|data| json!({"index": 0, "type": "reasoning.encrypted", "data": data}));
        assert_eq!(fold_list("reasoning_details", &unnamed), json!(unnamed));
    }

    #[test]
    fn labels_that_each_chunk_repeats_are_not_joined() {
        let part = json!({"delta": {"content": "a", "channel": "final"}, "filter": {"severity": "safe"}, "finish_reason": "stop"});
        let chunk = json!({"choices": [part]});
        let whole = &fold(Protocol::Chat, &[chunk.clone(), chunk])["choices"][0];
        assert_eq!(
            whole["message"],
            json!({"role": "assistant", "content": "aa", "channel": "final"})
        );
        assert_eq!(whole["filter"]["severity"], "safe");
    }

    #[test]
    fn one_answer_is_whole_and_said_once_however_a_gateway_sends_it() {
        let streamed = [
            json!({"index": 0, "delta": {"content": "a"}, "token_ids": [1]}),
            json!({"index": 1, "delta": {"content": "b"}, "token_ids": [2]}),
            json!({"index": 0, "delta": {}, "message": {"content": "ab"}, "finish_reason": "length"}),
            json!({"index": 0, "delta": {"content": []}, "finish_reason": ""}),
            json!({"index": 0, "finish_reason": "stop"}),
        ];
        let pretended = [
            json!({"delta": {"role": "assistant", "content": "", "reasoning_details": []}}),
            json!({"message": {"content": "ab"}, "token_ids": [1, 2], "finish_reason": "length"}),
        ];
        let message = json!({"role": "assistant", "content": "ab"});
        let whole = json!({"index": 0, "message": message, "logprobs": null, "token_ids": [1, 2], "finish_reason": "length"});
        for parts in [&streamed[..], &pretended] {
            let chunks = Vec::from_iter(parts.iter().map(|part| json!({"choices": [part]})));
            assert_eq!(fold(Protocol::Chat, &chunks)["choices"], json!([whole]));
        }
    }

    #[test]
    fn content_that_is_now_a_list_and_now_a_text_is_all_kept() {
        let text = |text| json!({"type": "text", "text": text});
        let thinking = |parts: &[Value]| json!({"type": "thinking", "thinking": parts});
        let pieces = [
            json!(""),
            json!([thinking(&[text("a")])]),
            json!([thinking(&[text("b")])]),
            json!("c"),
            json!("d"),
        ];
        let chunk = |content| json!({"choices": [{"delta": {"content": content}, "finish_reason": "stop"}]});
        let content = &fold(Protocol::Chat, &pieces.map(chunk))["choices"][0]["message"]["content"];
        assert_eq!(*content, json!([thinking(&[text("a"), text("b")]), text("cd")]));
    }

    #[test]
    fn signed_parts_of_content_stay_apart() {
        let parts = ["1", "2"].map(|n| json!({"type": "thinking", "thinking": n, "signature": n}));
        let chunk =
            |part| json!({"choices": [{"delta": {"content": [part]}, "finish_reason": "stop"}]});
        let whole = fold(Protocol::Chat, &parts.clone().map(chunk));
        assert_eq!(whole["choices"][0]["message"]["content"], json!(parts));
    }

    #[test]
    fn usage_may_come_only_at_the_end() {
        let events = [
            json!({"type": "message_start", "message": {"usage": null}}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}}),
        ];
        assert_eq!(fold(Protocol::Messages, &events)["usage"]["output_tokens"], 2);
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
