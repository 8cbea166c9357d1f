//! Works out which tool call each fragment belongs to. Servers disagree on indexes and ids.

use dsh_storage::model::{Block, Chunk, Failure, ToolCall};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::wire::call_ids::new_call_id;
use crate::wire::decode::Out;
use crate::wire::failure;
use crate::wire::text::{StreamedText, escaped};

/// No model makes this many calls at once, and finding a fragment's call is a search.
const MOST_CALLS: usize = 4096;

#[derive(Deserialize)]
pub struct Fragment<'a> {
    index: Option<i64>,
    id: Option<String>,
    #[serde(borrow)]
    function: Option<Function<'a>>,
}

#[derive(Default, Deserialize)]
struct Function<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

#[derive(Default)]
struct Call {
    wire_index: Option<i64>,
    id: String,
    name: String,
    arguments: StreamedText,
    /// `None` while it is held back: its id repeats another's, so it may prove to be a copy.
    block: Option<u64>,
}

#[derive(Default)]
pub struct Calls(Vec<Call>);

/// Opens the next block, and returns its index.
pub fn open_block(blocks: &mut u64, block_type: &str, out: &mut Out) -> u64 {
    out.push_back(Chunk::BlockStart { index: *blocks, block_type: block_type.to_owned() });
    *blocks += 1;
    *blocks - 1
}

impl Calls {
    pub fn push(
        &mut self,
        fragment: Fragment<'_>,
        blocks: &mut u64,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let Function { name, arguments } = fragment.function.unwrap_or_default();
        let (id, name) = (fragment.id.unwrap_or_default(), name.unwrap_or_default());
        let position = match self.find(fragment.index, &id, &name) {
            Some(position) => position,
            None if self.0.len() == MOST_CALLS => {
                return Err(failure::malformed("it makes too many tool calls"));
            }
            None if id.is_empty() && name.is_empty() && escaped(arguments).is_none() => {
                return Ok(());
            }
            None => {
                let repeats = !id.is_empty() && self.0.iter().any(|call| call.id == id);
                let block = (!repeats).then(|| open_block(blocks, "tool-call", out));
                self.0.push(Call { wire_index: fragment.index, block, ..Call::default() });
                self.0.len() - 1
            }
        };
        let call = &mut self.0[position];
        for (kept, offered) in [(&mut call.id, id), (&mut call.name, name)] {
            if kept.is_empty() {
                *kept = offered;
            }
        }
        let arguments_delta = match arguments.map(RawValue::get) {
            Some(object) if object.starts_with('{') => call.arguments.push(object.to_owned()),
            _ => call.arguments.push_escaped(escaped(arguments).unwrap_or_default())?,
        };
        if let Some(index) = call.block {
            let name = (!call.name.is_empty()).then(|| call.name.clone());
            out.push_back(Chunk::ToolCallDelta {
                index,
                id: call.id.clone(),
                name,
                arguments_delta,
            });
        }
        Ok(())
    }

    fn find(&self, index: Option<i64>, id: &str, name: &str) -> Option<usize> {
        let latest = |matches: &dyn Fn(&Call) -> bool| self.0.iter().rposition(matches);
        match index {
            None => latest(&|call| id.is_empty() || call.id == id),
            Some(_) => latest(&|call| call.wire_index == index && !id.is_empty() && call.id == id)
                .or_else(|| {
                    // A new id starts a new call only together with a name.
                    latest(&|call| call.wire_index == index)
                        .filter(|&at| id.is_empty() || name.is_empty() || self.0[at].id.is_empty())
                }),
        }
    }

    /// Each call's block, with ids made unique and copies dropped.
    pub fn finish(&mut self, blocks: &mut u64, cut_off: bool, out: &mut Out) -> Vec<(u64, Block)> {
        let mut finished: Vec<(u64, ToolCall)> = Vec::new();
        for Call { id, name, mut arguments, block, .. } in self.0.drain(..) {
            let mut call = ToolCall { id, name, arguments: arguments.finish() };
            if !cut_off && call.arguments.trim().is_empty() {
                call.arguments = "{}".to_owned();
            }
            if block.is_none() && finished.iter().any(|(_, earlier)| *earlier == call) {
                continue;
            }
            if call.id.is_empty() || finished.iter().any(|(_, earlier)| earlier.id == call.id) {
                call.id = new_call_id();
            }
            let index = block.unwrap_or_else(|| {
                let index = open_block(blocks, "tool-call", out);
                let ToolCall { id, name, arguments } = call.clone();
                out.push_back(Chunk::ToolCallDelta {
                    index,
                    id,
                    name: Some(name),
                    arguments_delta: arguments,
                });
                index
            });
            finished.push((index, call));
        }
        finished.into_iter().map(|(index, call)| (index, Block::ToolCall(call))).collect()
    }
}
