//! The items of an answer. A message, a piece of reasoning and a call each become one block.

use std::collections::HashSet;

use dsh_storage::model::{Block, Chunk, Failure, ToolCall};
use serde_json::{Value, json};

use crate::wire::call_ids::new_call_id;
use crate::wire::decode::{Out, open_block};
use crate::wire::ending::Substance;
use crate::wire::text::StreamedText;

/// The parts of a summary come with nothing between them.
const PART_BREAK: &str = "\n\n";
/// How far back an event's item is looked for. No server overlaps more.
const MOST_OVERLAPPING: usize = 256;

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
            "function_call" | "custom_tool_call" => Some(Self::Call),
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
    /// In the output. An item's id may change from one event to the next, so this names it instead.
    position: u64,
    /// The provider's own, or empty.
    call_id: String,
    /// As it was last announced. Once it is done, only what its block does not hold.
    value: Value,
    block: Option<u64>,
    text: StreamedText,
    /// Which part of the summary the last delta was for.
    part: Option<u64>,
    is_done: bool,
    /// An earlier call had its id, so it is not shown until it proves to be another call.
    may_repeat: bool,
}

#[derive(Default)]
pub struct Items {
    /// In the order in which they began.
    items: Vec<Item>,
    blocks: u64,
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

/// A call's name and arguments, in a form that spacing does not change.
fn gist_of_call(name: &str, arguments: &str) -> (String, String) {
    let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
    let parsed = dsh_storage::json::parse::<Value>(arguments);
    (name.to_owned(), parsed.map_or_else(|_| arguments.to_owned(), |value| value.to_string()))
}

fn arguments_of(call: &Value) -> String {
    if call["arguments"].is_object() {
        call["arguments"].to_string()
    } else {
        // A custom tool takes free text, under another name.
        text_of(call.get("arguments").unwrap_or(&call["input"]))
    }
}

impl Item {
    fn say(&mut self, kind: Kind, text: String, blocks: &mut u64, out: &mut Out) {
        if self.may_repeat {
            self.text.push(text);
            return;
        }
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
    }

    /// The item's whole text, which overrules the deltas.
    fn stated_text(&self, kind: Kind) -> String {
        let joined =
            |member, between| texts(&self.value[member], "text").collect::<Vec<_>>().join(between);
        match kind {
            Kind::Message => joined("content", ""),
            Kind::Reasoning => match joined("summary", PART_BREAK) {
                summary if summary.is_empty() => joined("content", ""),
                summary => summary,
            },
            Kind::Call => arguments_of(&self.value),
        }
    }
}

impl Items {
    fn begin(&mut self, position: u64, value: Value) -> usize {
        let call_id = text_of(&value["call_id"]);
        let may_repeat = !call_id.is_empty() && self.latest(|it| it.call_id == call_id).is_some();
        self.items.push(Item { position, call_id, value, may_repeat, ..Item::default() });
        self.items.len() - 1
    }

    fn latest(&self, is_meant: impl Fn(&Item) -> bool) -> Option<usize> {
        (0..self.items.len()).rev().take(MOST_OVERLAPPING).find(|at| is_meant(&self.items[*at]))
    }

    /// The item that `value` describes, if it has begun. Some servers give all items one position, and
    /// some repeat an event.
    fn find(&self, position: u64, value: &Value) -> Option<usize> {
        let is_here =
            |item: &Item| item.position == position && item.value["type"] == value["type"];
        let id = text_of(&value["call_id"]);
        if id.is_empty() {
            return self.latest(is_here);
        }
        let is_open = |item: &Item| !item.is_done && item.call_id == id;
        self.latest(|item| is_open(item) && is_here(item))
            .or_else(|| self.latest(is_open))
            .or_else(|| self.latest(|it| is_here(it) && !it.is_done && it.call_id.is_empty()))
    }

    /// The item that a delta belongs to.
    fn find_for_delta(&self, position: u64, kind: Kind) -> Option<usize> {
        let is_kind = |item: &Item| Kind::of(&item.value) == Some(kind);
        self.latest(|item| is_kind(item) && item.position == position)
            .or_else(|| self.latest(|item| is_kind(item) && kind == Kind::Call && !item.is_done))
    }

    fn has_made(&self, call: &Value) -> bool {
        self.made_calls.contains(&gist_of_call(&text_of(&call["name"]), &arguments_of(call)))
    }

    fn has_made_any(&self, name: &str) -> bool {
        self.made_calls.iter().any(|(made, _)| made == name)
    }

    /// `is_stated` is false for a position that the server left out, and we guessed.
    pub fn announce(&mut self, position: u64, is_stated: bool, value: Value, out: &mut Out) {
        let is_open_here = |item: &Item| !item.is_done && (item.position == position || !is_stated);
        match self.find(position, &value).filter(|at| is_open_here(&self.items[*at])) {
            Some(at) => {
                (self.items[at].call_id, self.items[at].value) = (text_of(&value["call_id"]), value)
            }
            None => {
                let at = self.begin(position, value);
                if Kind::of(&self.items[at].value) == Some(Kind::Call) {
                    self.items[at].say(Kind::Call, String::new(), &mut self.blocks, out);
                }
            }
        }
    }

    /// Whether a call at this position has begun, and has had no arguments.
    pub fn lacks_arguments(&self, position: u64) -> bool {
        self.find_for_delta(position, Kind::Call)
            .is_some_and(|at| self.items[at].text.so_far().is_empty())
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
        let known = self.find_for_delta(position, kind);
        let at = known.unwrap_or_else(|| self.begin(position, value()));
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
            let at = self.find_to_end(position, &value);
            let at = at.unwrap_or_else(|| self.begin(position, value.clone()));
            self.close(at, Some(value), out);
        }
    }

    /// By now even a call's id may have changed.
    fn find_to_end(&self, position: u64, value: &Value) -> Option<usize> {
        let is_open_here = |item: &Item| {
            item.position == position && item.value["type"] == value["type"] && !item.is_done
        };
        let is_repeat = self.call_ids.contains(&text_of(&value["call_id"])) && self.has_made(value);
        self.find(position, value).or_else(|| self.latest(is_open_here).filter(|_| !is_repeat))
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
        let mut stated = item.stated_text(kind);
        if std::mem::take(&mut item.may_repeat) {
            let streamed = item.text.finish();
            stated = if stated.is_empty() { streamed } else { stated };
            let gist = gist_of_call(&text_of(&item.value["name"]), &stated);
            if self.made_calls.contains(&gist) || (stated.is_empty() && self.has_made_any(&gist.0))
            {
                self.items[at].value = Value::Null;
                return;
            }
        }
        let item = &mut self.items[at];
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
                let [id, name, ..] = ["call_id", "name", "arguments", "input"]
                    .map(|member| text_of(&take(member).unwrap_or_default()));
                let id = if !id.is_empty() && self.call_ids.insert(id.clone()) {
                    id
                } else {
                    new_call_id()
                };
                self.made_calls.insert(gist_of_call(&name, &text));
                let arguments = if text.trim().is_empty() { "{}".to_owned() } else { text };
                Block::ToolCall(ToolCall { id, name, arguments })
            }
        };
        self.substance.end_block(index, block, out);
    }

    /// Ends what is open, with the help of the last event's `output`, which may be empty. Returns
    /// the items to send back, in which messages and calls only stand for their blocks.
    pub fn finish(&mut self, output: Vec<Value>, out: &mut Out) -> Vec<Value> {
        let mut unseen = Vec::new();
        // The positions that were streamed need not be those of `output`, but their order is.
        let is_in_step = self.items.len() == output.len()
            && self.items.iter().zip(&output).all(|(it, value)| it.value["type"] == value["type"]);
        for (place, value) in output.into_iter().enumerate() {
            let id = text_of(&value["call_id"]);
            let is_elsewhere = || self.latest(|it| !id.is_empty() && it.call_id == id).is_some();
            let found = if is_in_step && (self.items[place].call_id == id || !is_elsewhere()) {
                Some(place)
            } else {
                self.find_to_end(place as u64, &value)
            };
            match found {
                Some(at) => self.close(at, Some(value), out),
                None => unseen.push(value),
            }
        }
        (0..self.items.len()).for_each(|at| self.close(at, None, out));
        // An item may be in the last event alone.
        let has_text =
            self.items.iter().any(|it| it.block.is_some() && it.value["type"] == "message");
        let id_is_new = |call: &Value| self.items.iter().all(|it| call["call_id"] != it.call_id);
        unseen.retain(|value| match Kind::of(value) {
            Some(Kind::Call) => !self.has_made(value) && id_is_new(value),
            Some(Kind::Message) => !has_text,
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
