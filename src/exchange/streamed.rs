//! A body that was not streamed, as the events that a stream of it would have. Decoders read only
//! those, and a client may ask for them.

use dsh_storage::model::Record;
use serde_json::{Value, json};

use super::Timed;
use crate::wire::Protocol;

struct Writer<'a> {
    protocol: Protocol,
    stream: &'a [Record],
    events: Vec<Timed>,
}

/// Texts are cut where they were cut in `stream`, if they are in it.
pub fn as_stream(protocol: Protocol, whole: &Value, stream: &[Record]) -> Vec<Timed> {
    let mut writer = Writer { protocol, stream, events: Vec::new() };
    match protocol {
        _ if !whole.is_object() => {}
        _ if whole["error"].is_object() => {
            writer.write(None, json!({"type": "error", "error": whole["error"]}))
        }
        Protocol::Chat => writer.chat(whole),
        Protocol::Messages => writer.messages(whole),
        Protocol::Responses => writer.responses(whole),
    }
    writer.events
}

fn objects(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().filter(|it| it.is_object()).enumerate()
}

/// A copy of an object, with the members of `changes`.
fn changed(object: &Value, changes: Value) -> Value {
    let mut members = object.as_object().cloned().unwrap_or_default();
    members.extend(changes.as_object().cloned().unwrap_or_default());
    members.into()
}

impl Writer<'_> {
    fn write(&mut self, time: Option<i64>, mut data: Value) {
        if self.protocol == Protocol::Responses {
            data["sequence_number"] = self.events.len().into();
        }
        let name = data["type"].as_str().map(|name| format!("event: {name}\n"));
        let bytes = format!("{}data: {data}\n\n", name.unwrap_or_default()).into_bytes();
        self.events.push(Timed { time, bytes });
    }

    fn deltas(&mut self, text: &Value, event: impl Fn(&str) -> Value) {
        let Some(text) = text.as_str().filter(|text| !text.is_empty()) else { return };
        let run = self.stream.iter().find_map(|record| match record {
            Record::Run(run) if run.joined().text == text => Some(run),
            _ => None,
        });
        match run {
            Some(run) => run.deltas().for_each(|(time, it)| self.write(Some(time), event(it.text))),
            None => self.write(None, event(text)),
        }
    }

    fn chat(&mut self, whole: &Value) {
        let (choice, head) = (
            &whole["choices"][0],
            json!({
                "id": whole["id"], "object": "chat.completion.chunk", "created": whole["created"], "model": whole["model"],
            }),
        );
        let chunk = |delta: Value| {
            changed(
                &head,
                json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]}),
            )
        };
        self.write(None, chunk(json!({"role": "assistant"})));
        for member in ["reasoning_content", "reasoning", "content", "refusal"] {
            self.deltas(&choice["message"][member], |text| chunk(json!({member: text})));
        }
        for (index, call) in objects(&choice["message"]["tool_calls"]) {
            let function = json!({"name": call["function"]["name"], "arguments": ""});
            self.write(None, chunk(json!({"tool_calls": [changed(call, json!({"index": index, "function": function}))]})));
            let more = |text: &str| json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]});
            self.deltas(&call["function"]["arguments"], |text| chunk(more(text)));
        }
        let last = json!([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]);
        self.write(None, changed(&head, json!({"choices": last, "usage": whole["usage"]})));
        self.events.push(Timed { time: None, bytes: b"data: [DONE]\n\n".into() });
    }

    fn messages(&mut self, whole: &Value) {
        let message = changed(whole, json!({"content": [], "stop_reason": null}));
        self.write(None, json!({"type": "message_start", "message": message}));
        for (index, block) in objects(&whole["content"]) {
            let input = Value::from(block["input"].to_string());
            let (emptied, texts) = match block["type"].as_str() {
                Some("text") => (json!({"text": ""}), vec![("text_delta", "text", &block["text"])]),
                Some("tool_use") => {
                    (json!({"input": {}}), vec![("input_json_delta", "partial_json", &input)])
                }
                Some("thinking") => (
                    json!({"thinking": "", "signature": ""}),
                    vec![
                        ("thinking_delta", "thinking", &block["thinking"]),
                        ("signature_delta", "signature", &block["signature"]),
                    ],
                ),
                _ => (json!({}), Vec::new()),
            };
            self.write(None, json!({"type": "content_block_start", "index": index, "content_block": changed(block, emptied)}));
            for (kind, member, text) in texts {
                self.deltas(text, |text| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, member: text}}));
            }
            self.write(None, json!({"type": "content_block_stop", "index": index}));
        }
        let delta =
            json!({"stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"]});
        self.write(None, json!({"type": "message_delta", "delta": delta, "usage": whole["usage"]}));
        self.write(None, json!({"type": "message_stop"}));
    }

    fn responses(&mut self, whole: &Value) {
        let begun = changed(whole, json!({"status": "in_progress", "output": [], "usage": null}));
        self.write(None, json!({"type": "response.created", "response": begun}));
        for (index, item) in objects(&whole["output"]) {
            let place = json!({"output_index": index, "item_id": item["id"]});
            let (emptied, parts) = match item["type"].as_str() {
                Some("message") => {
                    (json!({"content": []}), Some(("content", "content_part", "output_text")))
                }
                Some("reasoning") => (
                    json!({"summary": []}),
                    Some(("summary", "reasoning_summary_part", "reasoning_summary_text")),
                ),
                Some("function_call") => (json!({"arguments": ""}), None),
                _ => (json!({}), None),
            };
            self.write(None, json!({"type": "response.output_item.added", "output_index": index, "item": changed(item, emptied)}));
            if let Some((list, part_event, text_event)) = parts {
                for (number, part) in objects(&item[list]) {
                    let place = changed(&place, json!({format!("{list}_index"): number}));
                    let event = |stage: &str, part: Value| {
                        changed(
                            &place,
                            json!({"type": format!("response.{part_event}.{stage}"), "part": part}),
                        )
                    };
                    self.write(None, event("added", changed(part, json!({"text": ""}))));
                    self.item_text(&place, text_event, "text", part);
                    self.write(None, event("done", part.clone()));
                }
            }
            self.item_text(&place, "function_call_arguments", "arguments", item);
            self.write(
                None,
                json!({"type": "response.output_item.done", "output_index": index, "item": item}),
            );
        }
        let status = if whole["status"] == "incomplete" { "incomplete" } else { "completed" };
        self.write(None, json!({"type": format!("response.{status}"), "response": whole}));
    }

    fn item_text(&mut self, place: &Value, event: &str, member: &str, holder: &Value) {
        let Some(text) = holder.get(member) else { return };
        self.deltas(text, |text| {
            changed(place, json!({"type": format!("response.{event}.delta"), "delta": text}))
        });
        self.write(
            None,
            changed(place, json!({"type": format!("response.{event}.done"), member: text})),
        );
    }
}
