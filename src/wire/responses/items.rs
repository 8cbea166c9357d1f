//! The items of an answer. A message, a piece of reasoning and a call each become one block.

use std::collections::{HashMap, HashSet};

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

#[derive(Default)]
pub struct Items {
    /// In the order in which they began.
    items: Vec<Item>,
    /// The latest item at each position of the output. Ids may change from one event to the next, and
    /// some servers give every item the same position.
    latest: HashMap<u64, usize>,
    blocks: u64,
    /// The item of each call that has been announced.
    announced_calls: HashMap<String, usize>,
    call_ids: HashSet<String>,
    /// The name and arguments of each call that has ended.
    made_calls: HashSet<(String, String)>,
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
    fn begin(&mut self, position: u64, value: Value) -> usize {
        self.latest.insert(position, self.items.len());
        if let Some(id) = value["call_id"].as_str() {
            self.announced_calls.insert(id.to_owned(), self.items.len());
        }
        self.items.push(Item { value, ..Item::default() });
        self.items.len() - 1
    }

    /// The item that `value` describes, if it has begun.
    fn find(&self, position: u64, value: &Value) -> Option<usize> {
        let is_same = |at: &usize| {
            let Item { value: known, is_done, .. } = &self.items[*at];
            known["type"] == value["type"] && !(*is_done && value["call_id"].is_string())
        };
        let by_id = value["call_id"].as_str().and_then(|id| self.announced_calls.get(id));
        let is_same_call = |at: &&usize| !self.items[**at].is_done || self.has_made(value);
        by_id
            .filter(is_same_call)
            .copied()
            .or_else(|| self.latest.get(&position).copied().filter(is_same))
    }

    fn has_made(&self, call: &Value) -> bool {
        self.made_calls.contains(&(text_of(&call["name"]), text_of(&call["arguments"])))
    }

    pub fn announce(&mut self, position: u64, value: Value, out: &mut Out) {
        let at = self.begin(position, value);
        if Kind::of(&self.items[at].value) == Some(Kind::Call) {
            self.items[at].say(Kind::Call, String::new(), &mut self.blocks, out);
        }
    }

    /// Whether the item at this position has had any text.
    pub fn has_text(&self, position: u64) -> bool {
        self.latest.get(&position).is_some_and(|at| !self.items[*at].text.so_far().is_empty())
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
        let value = || json!({"type": kind.item_type()});
        let known =
            self.latest.get(&position).filter(|at| Kind::of(&self.items[**at].value) == Some(kind));
        let at = known.copied().unwrap_or_else(|| self.begin(position, value()));
        let item = &mut self.items[at];
        if item.is_done {
            return Ok(());
        }
        let mut text = item.text.unescape(escaped)?;
        if std::mem::replace(&mut item.part, part) != part && item.block.is_some() {
            text.insert_str(0, PART_BREAK);
        }
        item.say(kind, text, &mut self.blocks, out);
        Ok(())
    }

    /// Ends an item with its whole `value`.
    pub fn end(&mut self, position: u64, value: Value, out: &mut Out) {
        if value.is_object() {
            let at =
                self.find(position, &value).unwrap_or_else(|| self.begin(position, value.clone()));
            self.close(at, Some(value), out);
        }
    }

    fn close(&mut self, at: usize, value: Option<Value>, out: &mut Out) {
        let item = &mut self.items[at];
        if std::mem::replace(&mut item.is_done, true) {
            return;
        }
        if let Some(value) = value.filter(|value| value["type"] == item.value["type"]) {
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
                self.made_calls.insert((name.clone(), text.clone()));
                let arguments = if text.trim().is_empty() { "{}".to_owned() } else { text };
                Block::ToolCall(ToolCall { id, name, arguments })
            }
        };
        self.substance.end_block(index, block, out);
    }

    /// Ends what is open, with the help of the last event's `output`, which may be empty. Returns
    /// the items to send back, in which messages and calls only stand for their blocks.
    pub fn finish(&mut self, output: Vec<Value>, out: &mut Out) -> Vec<Value> {
        let lines_up = self.items.len() == output.len()
            && self
                .items
                .iter()
                .zip(&output)
                .all(|(item, value)| item.value["type"] == value["type"]);
        let mut unseen = Vec::new();
        for (at, value) in output.into_iter().enumerate() {
            if lines_up { self.close(at, Some(value), out) } else { unseen.push(value) }
        }
        (0..self.items.len()).for_each(|at| self.close(at, None, out));
        // An item may be in the last event alone.
        let streamed: Vec<_> = self
            .items
            .iter()
            .filter(|it| it.block.is_some())
            .map(|it| Kind::of(&it.value))
            .collect();
        unseen.retain(|value| match Kind::of(value) {
            Some(Kind::Call) => {
                !self.has_made(value) && !self.call_ids.contains(&text_of(&value["call_id"]))
            }
            Some(Kind::Message) => !streamed.contains(&Some(Kind::Message)),
            _ => self.items.is_empty(),
        });
        for value in unseen {
            let at = self.begin(u64::MAX, value);
            self.close(at, None, out);
        }
        let has_place = |item: &Item| match Kind::of(&item.value) {
            Some(Kind::Message) => item.block.is_some(),
            _ => item.value.is_object(),
        };
        std::mem::take(&mut self.items).into_iter().filter(has_place).map(|it| it.value).collect()
    }
}
