use std::borrow::Cow;
use std::collections::BTreeMap;

use dsh_storage::json;
use dsh_storage::model::{Block, Chunk, Failure, FinishReason, ToolCall, Usage};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::REPLAY_KIND;
use crate::wire::decode::{self, Finish, Out, totalled};
use crate::wire::ending::{Ending, Substance};
use crate::wire::failure::{self, malformed};
use crate::wire::text::{StreamedText, escaped};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", borrow, default)]
    kind: Cow<'a, str>,
    index: Option<u64>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    #[serde(borrow)]
    content_block: Option<Box<Start<'a>>>,
}

/// Text may hold half a surrogate pair, so it stays raw. This is read for every token.
#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(rename = "type")]
    kind: Option<DeltaType>,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
    partial_json: Option<&'a RawValue>,
    signature: Option<&'a RawValue>,
}

#[derive(Deserialize)]
enum DeltaType {
    #[serde(rename = "text_delta")]
    Text,
    #[serde(rename = "thinking_delta")]
    Thinking,
    #[serde(rename = "input_json_delta")]
    Arguments,
    #[serde(rename = "signature_delta")]
    Signature,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Start<'a> {
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
    input: Option<&'a RawValue>,
    signature: Option<String>,
    data: Option<&'a RawValue>,
    id: Option<String>,
    name: Option<String>,
}

enum Slot {
    Open(Box<OpenBlock>),
    /// A block that is not ours to show or run, such as a server's own tool call.
    Skipped,
    Closed,
}

struct OpenBlock {
    index: u64,
    kind: Kind,
    text: StreamedText,
}

enum Kind {
    Text,
    Reasoning {
        signature: String,
    },
    /// Its arguments are those of the start event, used if no fragment follows.
    Call(ToolCall),
}

#[derive(Default)]
pub struct Decoder {
    model: String,
    started: bool,
    /// By the provider's index. Ours count only the blocks that we keep.
    slots: BTreeMap<u64, Slot>,
    replay_blocks: Vec<Value>,
    redacted: Vec<Value>,
    call_ids: Vec<String>,
    substance: Substance,
    stop: Value,
    usage: Usage,
}

impl Decoder {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), ..Self::default() }
    }

    fn start_block(
        &mut self,
        wire_index: u64,
        start: Start<'_>,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let index = self.replay_blocks.len() as u64;
        if self.slots.insert(wire_index, Slot::Skipped).is_some() {
            return Err(malformed("a block's index is used twice"));
        }
        let (block_type, kind, opening) = match &*start.kind {
            "text" => ("text", Kind::Text, start.text),
            "thinking" => (
                "reasoning",
                Kind::Reasoning { signature: start.signature.unwrap_or_default() },
                start.thinking,
            ),
            "tool_use" => {
                let id = start
                    .id
                    .filter(|id| !id.is_empty() && !self.call_ids.contains(id))
                    .unwrap_or_else(crate::wire::call_ids::new_call_id);
                self.call_ids.push(id.clone());
                let arguments = start.input.map_or("{}", RawValue::get).to_owned();
                (
                    "tool-call",
                    Kind::Call(ToolCall { id, name: start.name.unwrap_or_default(), arguments }),
                    None,
                )
            }
            "redacted_thinking" => {
                self.redacted
                    .push(json!({"before": index, "data": escaped(start.data).map(unescape)}));
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.replay_blocks.push(json!({"type": block_type}));
        out.push_back(Chunk::BlockStart { index, block_type: block_type.to_owned() });
        if let Kind::Call(ToolCall { id, name, .. }) = &kind {
            let name = (!name.is_empty()).then(|| name.clone());
            out.push_back(Chunk::ToolCallDelta {
                index,
                id: id.clone(),
                name,
                arguments_delta: String::new(),
            });
        }
        let mut block = OpenBlock { index, kind, text: StreamedText::default() };
        if let Some(text) = escaped(opening) {
            out.push_back(block.delta(text)?);
        }
        self.slots.insert(wire_index, Slot::Open(block.into()));
        Ok(())
    }

    fn add_delta(
        &mut self,
        wire_index: u64,
        delta: Delta<'_>,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let block = match self.slots.get_mut(&wire_index) {
            Some(Slot::Open(block)) => block,
            Some(Slot::Skipped) => return Ok(()),
            _ => return Err(malformed("a delta names a block that is not open")),
        };
        let piece = match (delta.kind.unwrap_or(DeltaType::Other), &mut block.kind) {
            (DeltaType::Text, Kind::Text) => delta.text,
            (DeltaType::Thinking, Kind::Reasoning { .. }) => delta.thinking,
            (DeltaType::Arguments, Kind::Call(_)) => delta.partial_json,
            (DeltaType::Signature, Kind::Reasoning { signature }) => {
                signature.push_str(&unescape(escaped(delta.signature).unwrap_or_default()));
                return Ok(());
            }
            (DeltaType::Text | DeltaType::Thinking | DeltaType::Arguments, _) => {
                return Err(malformed("a delta does not fit its block"));
            }
            _ => return Ok(()),
        };
        out.push_back(block.delta(escaped(piece).unwrap_or_default())?);
        Ok(())
    }

    fn end_block(&mut self, wire_index: u64, out: &mut Out) -> Result<(), Failure> {
        let OpenBlock { index, kind, mut text } = match self.slots.insert(wire_index, Slot::Closed)
        {
            Some(Slot::Open(block)) => *block,
            Some(Slot::Skipped) => return Ok(()),
            _ => return Err(malformed("a block ends that is not open")),
        };
        let block = match (kind, text.finish()) {
            (Kind::Text, text) => Block::Text { text },
            (Kind::Reasoning { signature }, text) => {
                self.replay_blocks[index as usize]["signature"] = signature.into();
                Block::Reasoning { text }
            }
            (Kind::Call(call), arguments) if arguments.is_empty() => Block::ToolCall(call),
            (Kind::Call(call), arguments) => Block::ToolCall(ToolCall { arguments, ..call }),
        };
        self.substance.end_block(index, block, out);
        Ok(())
    }

    /// Counts are running totals, and one that is absent or null stays as it was.
    fn note_usage(&mut self, usage: &Value) {
        for (count, reported) in [
            (&mut self.usage.input_tokens, &usage["input_tokens"]),
            (&mut self.usage.output_tokens, &usage["output_tokens"]),
            (&mut self.usage.cache_read_tokens, &usage["cache_read_input_tokens"]),
            (&mut self.usage.cache_write_tokens, &usage["cache_creation_input_tokens"]),
            (&mut self.usage.reasoning_tokens, &usage["output_tokens_details"]["thinking_tokens"]),
        ] {
            *count = reported.as_u64().or(*count);
        }
    }

    fn finish(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        let word = self.stop["stop_reason"].as_str().unwrap_or("end_turn").to_owned();
        let explanation = self.stop["stop_details"]["explanation"].as_str().unwrap_or_default();
        let ending = Ending::check(&word, explanation)?;
        let open: Vec<u64> = self
            .slots
            .iter()
            .filter(|(_, slot)| matches!(slot, Slot::Open(_)))
            .map(|(index, _)| *index)
            .collect();
        if !open.is_empty() && ending != Ending::CutOff {
            return Err(malformed("a block was left open"));
        }
        open.into_iter().try_for_each(|index| self.end_block(index, out))?;
        let reason = match self.substance.reason(ending) {
            // A stop string that matched at once would do so again.
            Err(_) if word == "stop_sequence" && self.replay_blocks.is_empty() => {
                FinishReason::Stop
            }
            reason => reason?,
        };
        let mut finish = Finish::new(reason, REPLAY_KIND, &self.model, &word)
            .keeping("redacted", std::mem::take(&mut self.redacted));
        finish.replay_state["blocks"] = std::mem::take(&mut self.replay_blocks).into();
        Ok(finish)
    }
}

fn unescape(text: &str) -> String {
    StreamedText::default().push_escaped(text).unwrap_or_default()
}

impl OpenBlock {
    fn delta(&mut self, escaped: &str) -> Result<Chunk, Failure> {
        let (index, text) = (self.index, self.text.push_escaped(escaped)?);
        Ok(match &self.kind {
            Kind::Text => Chunk::TextDelta { index, text },
            Kind::Reasoning { .. } => Chunk::ReasoningDelta { index, text },
            Kind::Call(call) => Chunk::ToolCallDelta {
                index,
                id: call.id.clone(),
                name: None,
                arguments_delta: text,
            },
        })
    }
}

impl decode::Decoder for Decoder {
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure> {
        if data == "[DONE]" {
            return Err(failure::closed());
        }
        let is_ours =
            |kind: &str| kind.starts_with("message_") || kind.starts_with("content_block_");
        let event: Event<'_> = match serde_json::from_str(data) {
            Ok(event) => event,
            // An event that we do not know may use our members' names for other things.
            Err(error) if name == "message" => match json::parse::<Value>(data) {
                Ok(event) if !event["type"].as_str().is_some_and(is_ours) => return Ok(None),
                _ => return Err(malformed(error)),
            },
            Err(error) if is_ours(name) => return Err(malformed(error)),
            Err(_) => return Ok(None),
        };
        if name != event.kind && is_ours(name) && event.kind != "error" {
            return Err(malformed("an event's name differs from its type"));
        }
        let whole = || json::parse::<Value>(data).map_err(malformed);
        match (&*event.kind, event.index, event.delta) {
            ("content_block_delta", Some(index), Some(delta)) => {
                self.add_delta(index, delta, out)?
            }
            ("content_block_start", Some(index), _) if let Some(start) = event.content_block => {
                self.start_block(index, *start, out)?
            }
            ("content_block_stop", Some(index), _) => self.end_block(index, out)?,
            ("content_block_delta" | "content_block_start" | "content_block_stop", ..) => {
                return Err(malformed("a block's event is incomplete"));
            }
            ("message_start", ..) if std::mem::replace(&mut self.started, true) => {
                return Err(malformed("the message starts twice"));
            }
            ("message_start", ..) => self.note_usage(&whole()?["message"]["usage"]),
            ("message_delta", ..) => {
                let mut event = whole()?;
                self.note_usage(&event["delta"]["usage"]);
                self.note_usage(&event["usage"]);
                if event["delta"]["stop_reason"].is_string() {
                    self.stop = event["delta"].take();
                }
            }
            ("message_stop", ..) => {
                self.note_usage(&whole()?["usage"]);
                return self.finish(out).map(Some);
            }
            ("error", ..) => return Err(failure::classify(None, data)),
            ("", ..) if !whole()?["error"].is_null() => return Err(failure::classify(None, data)),
            _ => {}
        }
        Ok(None)
    }

    fn end(&mut self, _: &mut Out) -> Result<Finish, Failure> {
        Err(failure::closed())
    }

    fn usage(&self) -> Option<Usage> {
        totalled(self.usage.clone())
    }
}
