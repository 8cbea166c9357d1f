//! The items of an answer. A message, a piece of reasoning and a call each become one block.

use std::collections::{BTreeMap, HashSet};

use dsh_storage::model::{Block, Chunk, Failure, ToolCall};
use serde_json::{Value, json};

use crate::wire::call_ids::new_call_id;
use crate::wire::decode::{Out, open_block};
use crate::wire::ending::Substance;
use crate::wire::text::StreamedText;

/// The parts of a summary come with nothing between them.
const PART_BREAK: &str = "\n\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Message,
    Reasoning,
    Call,
}

impl Kind {
    fn of(item: &Value) -> Option<Self> {
        match item["type"].as_str()? {
            "message" => Some(Self::Message),
            "reasoning" => Some(Self::Reasoning),
            "function_call" => Some(Self::Call),
            _ => None,
        }
    }

    fn item_type(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::Reasoning => "reasoning",
            Self::Call => "function_call",
        }
    }
}

#[derive(Default)]
struct Item {
    /// As it was last announced. Once it is done, only what its block does not hold.
    value: Value,
    block: Option<u64>,
    text: StreamedText,
    /// Which part of the summary the last delta was for.
    part: Option<u64>,
    is_done: bool,
}

/// By their position in the output, since ids may change from one event to the next.
#[derive(Default)]
pub struct Items {
    items: BTreeMap<u64, Item>,
    blocks: u64,
    call_ids: HashSet<String>,
    pub substance: Substance,
    pub refusal: String,
}

fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn texts<'a>(parts: &'a Value, member: &'a str) -> impl Iterator<Item = &'a str> {
    let texts =
        parts.as_array().into_iter().flatten().filter_map(move |part| part[member].as_str());
    texts.filter(|text| !text.is_empty())
}

impl Item {
    fn say(&mut self, kind: Kind, text: String, blocks: &mut u64, out: &mut Out) -> u64 {
        let block_type = match kind {
            Kind::Message => "text",
            Kind::Reasoning => "reasoning",
            Kind::Call => "tool-call",
        };
        let index = *self.block.get_or_insert_with(|| open_block(blocks, block_type, out));
        let text = self.text.push(text);
        out.push_back(match kind {
            Kind::Message => Chunk::TextDelta { index, text },
            Kind::Reasoning => Chunk::ReasoningDelta { index, text },
            Kind::Call => Chunk::ToolCallDelta {
                index,
                id: text_of(&self.value["call_id"]),
                name: self.value["name"].as_str().map(str::to_owned),
                arguments_delta: text,
            },
        });
        index
    }

    /// The item's whole text, which overrules the deltas.
    fn stated_text(&self, kind: Kind) -> String {
        let joined =
            |member, between| texts(&self.value[member], "text").collect::<Vec<_>>().join(between);
        match (kind, &self.value["arguments"]) {
            (Kind::Message, _) => joined("content", ""),
            (Kind::Reasoning, _) => match joined("summary", PART_BREAK) {
                summary if summary.is_empty() => joined("content", ""),
                summary => summary,
            },
            (Kind::Call, object @ Value::Object(_)) => object.to_string(),
            (Kind::Call, arguments) => text_of(arguments),
        }
    }
}

impl Items {
    pub fn announce(&mut self, position: u64, value: Value, out: &mut Out) {
        let item = self.items.entry(position).or_default();
        if item.value.is_null() && value.is_object() {
            item.value = value;
            if Kind::of(&item.value) == Some(Kind::Call) {
                item.say(Kind::Call, String::new(), &mut self.blocks, out);
            }
        }
    }

    /// `escaped` is a piece of a JSON string, and `part` its place in a summary.
    pub fn add_delta(
        &mut self,
        position: u64,
        kind: Kind,
        part: Option<u64>,
        escaped: &str,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let item = self.items.entry(position).or_default();
        if item.value.is_null() {
            item.value = json!({"type": kind.item_type()});
        }
        if item.is_done || Kind::of(&item.value) != Some(kind) {
            return Ok(());
        }
        let mut text = item.text.unescape(escaped)?;
        if std::mem::replace(&mut item.part, part) != part && item.block.is_some() {
            text.insert_str(0, PART_BREAK);
        }
        item.say(kind, text, &mut self.blocks, out);
        Ok(())
    }

    /// Ends an item with its whole `value`, or with null as it stands.
    pub fn end(&mut self, position: u64, value: Value, out: &mut Out) {
        let item = self.items.entry(position).or_default();
        if std::mem::replace(&mut item.is_done, true) {
            return;
        }
        if value.is_object() && (item.block.is_none() || value["type"] == item.value["type"]) {
            item.value = value;
        }
        self.refusal.extend(texts(&item.value["content"], "refusal"));
        let Some(kind) = Kind::of(&item.value) else { return };
        let stated = item.stated_text(kind);
        if item.text.so_far().is_empty() && (!stated.is_empty() || kind == Kind::Call) {
            item.say(kind, stated.clone(), &mut self.blocks, out);
        }
        let Some(index) = item.block else { return };
        let text = if stated.is_empty() { item.text.finish() } else { stated };
        let mut take = |member| item.value.as_object_mut().and_then(|it| it.shift_remove(member));
        let block = match kind {
            Kind::Reasoning => Block::Reasoning { text },
            Kind::Message => {
                take("content");
                Block::Text { text }
            }
            Kind::Call => {
                let [id, name, _] = ["call_id", "name", "arguments"]
                    .map(|member| text_of(&take(member).unwrap_or_default()));
                let id = if !id.is_empty() && self.call_ids.insert(id.clone()) {
                    id
                } else {
                    new_call_id()
                };
                let arguments = if text.trim().is_empty() { "{}".to_owned() } else { text };
                Block::ToolCall(ToolCall { id, name, arguments })
            }
        };
        self.substance.end_block(index, block, out);
    }

    /// Ends what is open, with the help of the last event's `output`, which may be empty. Returns
    /// the items to send back, in which messages and calls only stand for their blocks.
    pub fn finish(&mut self, output: Vec<Value>, out: &mut Out) -> Vec<Value> {
        // Positions match only if it lists the same items, or the stream had none.
        if self.items.is_empty() || self.items.keys().copied().eq(0..output.len() as u64) {
            (0..).zip(output).for_each(|(position, value)| self.end(position, value, out));
        }
        let positions: Vec<_> = self.items.keys().copied().collect();
        positions.into_iter().for_each(|position| self.end(position, Value::Null, out));
        let has_place = |item: &Item| match Kind::of(&item.value) {
            Some(Kind::Message) => item.block.is_some(),
            _ => item.value.is_object(),
        };
        std::mem::take(&mut self.items).into_values().filter(has_place).map(|it| it.value).collect()
    }
}
