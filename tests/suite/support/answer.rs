//! The events of a model's answer, in any of the protocols.

use serde_json::{Value, json};

use super::{Chat, Messages, Protocol, Reply, Responses, Step};

pub struct Answer {
    protocol: Protocol,
    steps: Vec<Step>,
    blocks: usize,
    called: bool,
}

impl Answer {
    pub fn new(protocol: Protocol) -> Self {
        let answer = Self { protocol, steps: Vec::new(), blocks: 0, called: false };
        match protocol {
            Messages => answer.event(
                json!({"type": "message_start", "message": {"usage": {"input_tokens": 10}}}),
            ),
            Chat | Responses => answer,
        }
    }

    pub fn saying(protocol: Protocol, text: &str) -> Reply {
        Self::new(protocol).text(text.split_inclusive(' ')).finish()
    }

    /// Says `text`, and then nothing more for ever.
    pub fn stalling(protocol: Protocol, text: &str) -> Reply {
        Self::new(protocol).text(text.split_inclusive(' ')).unfinished().then(Step::Hang)
    }

    pub fn calling(protocol: Protocol, calls: &[(&str, &str, &str)]) -> Reply {
        calls
            .iter()
            .fold(Self::new(protocol), |answer, (id, name, arguments)| {
                answer.call(id, name, arguments)
            })
            .finish()
    }

    pub fn event(mut self, data: Value) -> Self {
        let name = data["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        self.steps.push(Step::Send(format!("{name}data: {data}\n\n").into()));
        self
    }

    /// `pieces` holds each delta as Messages and as Chat spell it.
    fn block(mut self, start: Value, pieces: impl IntoIterator<Item = (Value, Value)>) -> Self {
        let index = self.blocks;
        self.blocks += 1;
        if self.protocol == Chat {
            return pieces.into_iter().fold(self, |answer, (_, delta)| {
                answer.event(json!({"choices": [{"delta": delta}]}))
            });
        }
        let started = self
            .event(json!({"type": "content_block_start", "index": index, "content_block": start}));
        let delta = |answer: Self, (delta, _)| {
            answer.event(json!({"type": "content_block_delta", "index": index, "delta": delta}))
        };
        pieces
            .into_iter()
            .fold(started, delta)
            .event(json!({"type": "content_block_stop", "index": index}))
    }

    /// An item of Responses, whose deltas are events named after `lane`.
    fn item(
        mut self,
        item: Value,
        lane: &str,
        pieces: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        let index = self.blocks;
        self.blocks += 1;
        let edge = |edge| json!({"type": format!("response.output_item.{edge}"), "output_index": index, "item": item});
        let delta = |text: &str| json!({"type": format!("response.{lane}.delta"), "output_index": index, "delta": text});
        let deltas = pieces.into_iter().map(|text| delta(text.as_ref()));
        [edge("added")].into_iter().chain(deltas).chain([edge("done")]).fold(self, Self::event)
    }

    pub fn text(self, pieces: impl IntoIterator<Item: AsRef<str>>) -> Self {
        if self.protocol == Responses {
            return self.item(
                json!({"type": "message", "phase": "commentary"}),
                "output_text",
                pieces,
            );
        }
        let piece =
            |text: &str| (json!({"type": "text_delta", "text": text}), json!({"content": text}));
        self.block(
            json!({"type": "text", "text": ""}),
            pieces.into_iter().map(|text| piece(text.as_ref())),
        )
    }

    pub fn reasoning(self, pieces: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.signed_reasoning(pieces, "signed")
    }

    pub fn signed_reasoning(
        self,
        pieces: impl IntoIterator<Item: AsRef<str>>,
        signature: &str,
    ) -> Self {
        if self.protocol == Responses {
            let item = json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": signature});
            return self.item(item, "reasoning_summary_text", pieces);
        }
        let piece = |text: &str| {
            (
                json!({"type": "thinking_delta", "thinking": text}),
                json!({"reasoning_content": text}),
            )
        };
        let signature = (json!({"type": "signature_delta", "signature": signature}), json!({}));
        self.block(
            json!({"type": "thinking", "thinking": ""}),
            pieces.into_iter().map(|text| piece(text.as_ref())).chain([signature]),
        )
    }

    pub fn call(mut self, id: &str, name: &str, arguments: &str) -> Self {
        self.called = true;
        if self.protocol == Responses {
            let item = json!({"type": "function_call", "call_id": id, "name": name});
            return self.item(item, "function_call_arguments", [arguments]);
        }
        let fragment = json!({"index": self.blocks, "id": id, "function": {"name": name, "arguments": arguments}});
        let piece = (
            json!({"type": "input_json_delta", "partial_json": arguments}),
            json!({"tool_calls": [fragment]}),
        );
        self.block(json!({"type": "tool_use", "id": id, "name": name, "input": {}}), [piece])
    }

    pub fn unfinished(self) -> Reply {
        Reply { status: 200, headers: Vec::new(), steps: self.steps }
    }

    pub fn finish(self) -> Reply {
        if self.called { self.end("tool_use", "tool_calls") } else { self.end("end_turn", "stop") }
    }

    pub fn end(self, messages_reason: &str, chat_reason: &str) -> Reply {
        if self.protocol == Responses {
            let kind =
                if chat_reason == "length" { "response.incomplete" } else { "response.completed" };
            let usage = json!({"input_tokens": 10, "output_tokens": 5});
            let response =
                json!({"incomplete_details": {"reason": "max_output_tokens"}, "usage": usage});
            return self.event(json!({"type": kind, "response": response})).unfinished();
        }
        if self.protocol == Chat {
            let usage = json!({"prompt_tokens": 10, "completion_tokens": 5});
            let ended =
                self.event(json!({"choices": [{"finish_reason": chat_reason}], "usage": usage}));
            return ended.unfinished().then(Step::Send("data: [DONE]\n\n".into()));
        }
        let delta = json!({"type": "message_delta", "delta": {"stop_reason": messages_reason}, "usage": {"output_tokens": 5}});
        self.event(delta).event(json!({"type": "message_stop"})).unfinished()
    }
}
