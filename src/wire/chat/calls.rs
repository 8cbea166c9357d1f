//! Works out which tool call each fragment belongs to. Servers disagree on indexes and ids.

use dsh_storage::json;
use dsh_storage::model::{Chunk, Failure, ToolCall};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::arguments::{are_same, is_json, untangle};
use crate::wire::call_ids::new_call_id;
use crate::wire::decode::{Out, open_block};
use crate::wire::failure;
use crate::wire::history::is_blank;
use crate::wire::text::{StreamedText, escaped, word};

/// No model makes this many calls at once, and finding a fragment's call is a search.
const MOST_CALLS: usize = 4096;
/// Providers allow 64 or 128, and each delta repeats the name.
const MOST_NAME_BYTES: usize = 1024;

#[derive(Default, Deserialize)]
pub struct Fragment<'a> {
    #[serde(borrow)]
    index: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    function: Option<Function<'a>>,
    extra_content: Option<&'a RawValue>,
    provider_specific_fields: Option<&'a RawValue>,
    thought_signature: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
pub struct Function<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    arguments: Option<&'a RawValue>,
}

/// The protocol's first form of a call, which had neither index nor id.
impl<'a> From<Function<'a>> for Fragment<'a> {
    fn from(function: Function<'a>) -> Self {
        Self { function: Some(function), ..Self::default() }
    }
}

/// Members that a model attached to its answer or to a call, and wants back.
pub type Attached = Map<String, Value>;

pub fn attach<const N: usize>(kept: &mut Attached, members: [(&str, Option<&RawValue>); N]) {
    let parsed = |(name, value): (&str, Option<&RawValue>)| {
        Some((name.to_owned(), json::parse(value?.get()).ok()?))
    };
    kept.extend(members.into_iter().filter_map(parsed));
}

/// What a fragment says about its call. Each is empty if it is not given.
#[derive(Default)]
struct Label {
    index: String,
    id: String,
    name: String,
}

#[derive(Default)]
struct Call {
    label: Label,
    arguments: StreamedText,
    attached: Attached,
    /// `None` while it is held back: it has no name yet, or it may prove to be a copy of another.
    block: Option<u64>,
}

pub struct FinishedCall {
    pub block: u64,
    pub call: ToolCall,
    pub attached: Attached,
}

#[derive(Default)]
pub struct Calls(Vec<Call>);

fn too_many() -> Failure {
    failure::malformed("it makes too many tool calls")
}

impl Calls {
    pub fn push(
        &mut self,
        fragment: Fragment<'_>,
        blocks: &mut u64,
        out: &mut Out,
    ) -> Result<(), Failure> {
        let Function { name, arguments } = fragment.function.unwrap_or_default();
        let label = Label { index: word(fragment.index), id: word(fragment.id), name: word(name) };
        let object = arguments.map(RawValue::get).filter(|text| text.starts_with('{'));
        let piece = object.or(escaped(arguments)).unwrap_or_default();
        let position = match self.find(&label, piece) {
            Some(position) => position,
            None if self.0.len() == MOST_CALLS => return Err(too_many()),
            None if label.id.is_empty() && label.name.is_empty() && piece.is_empty() => {
                return Ok(());
            }
            None => {
                self.0.push(Call::default());
                self.0.len() - 1
            }
        };
        let (earlier, [call, ..]) = self.0.split_at_mut(position) else { return Ok(()) };
        call.label.add(label)?;
        attach(
            &mut call.attached,
            [
                ("extra_content", fragment.extra_content),
                ("provider_specific_fields", fragment.provider_specific_fields),
                ("thought_signature", fragment.thought_signature),
            ],
        );
        let mut arguments_delta = match object {
            Some(object) => call.arguments.push(object.to_owned()),
            None => call.arguments.push_escaped(escaped(arguments).unwrap_or_default())?,
        };
        let Label { id, name, .. } = &call.label;
        let repeats_id = || !id.is_empty() && earlier.iter().any(|other| other.label.id == *id);
        if call.block.is_none() && !is_blank(name) && !repeats_id() {
            call.block = Some(open_block(blocks, "tool-call", out));
            call.arguments.so_far().clone_into(&mut arguments_delta);
        }
        if let Some(index) = call.block {
            let (id, name) = (id.clone(), Some(name.clone()));
            out.push_back(Chunk::ToolCallDelta { index, id, name, arguments_delta });
        }
        Ok(())
    }

    /// The call that a fragment continues, or `None` if it starts one. `piece` is its arguments.
    fn find(&self, new: &Label, piece: &str) -> Option<usize> {
        let latest =
            |matches: &dyn Fn(&Label) -> bool| self.0.iter().rposition(|call| matches(&call.label));
        let same_id = |old: &Label| !new.id.is_empty() && old.id == new.id;
        let same_place = |old: &Label| new.index.is_empty() || old.index == new.index;
        let position = latest(&|old| same_place(old) && same_id(old))
            .or_else(|| latest(&same_place))
            // Some servers number a call's fragments, not the calls.
            .or_else(|| latest(&same_id).filter(|_| new.name.is_empty()))?;
        let Call { label: old, arguments, .. } = &self.0[position];
        let is_other_id = !new.id.is_empty() && !old.id.is_empty() && old.id != new.id;
        let so_far = arguments.so_far();
        let starts_call = if new.name.is_empty() {
            // Ids change in mid-call on some servers, while others send a call's id first and alone.
            is_other_id && piece.is_empty() && is_json(so_far)
        } else if old.name == new.name {
            let goes_on = || match so_far.chars().next() {
                None => !new.index.is_empty() && !piece.ends_with('}'),
                Some('{') => !piece.starts_with('{') || !is_json(so_far),
                Some(_) => false,
            };
            is_other_id && (piece.is_empty() || !goes_on())
        } else {
            // A name may come in pieces, but servers that give no index send whole calls.
            let is_whole_call = new.index.is_empty() && !piece.is_empty();
            is_other_id || (!old.name.is_empty() && (!so_far.is_empty() || is_whole_call))
        };
        (!starts_call).then_some(position)
    }

    /// The calls in the order of their blocks, with ids made unique and copies dropped.
    pub fn finish(
        &mut self,
        blocks: &mut u64,
        cut_off: bool,
        out: &mut Out,
    ) -> Result<Vec<FinishedCall>, Failure> {
        let mut finished: Vec<FinishedCall> = Vec::new();
        let (calls, any_nameless) = self.take_named();
        if any_nameless && !cut_off {
            return Err(failure::nameless_call());
        }
        for Call { label: Label { id, name, .. }, mut arguments, mut attached, mut block } in calls
        {
            let text = arguments.finish();
            for arguments in if cut_off { vec![text] } else { untangle(text) } {
                let mut call = ToolCall { id: id.clone(), name: name.clone(), arguments };
                if finished.len() == MOST_CALLS {
                    return Err(too_many());
                }
                let is_copied = |FinishedCall { call: earlier, .. }: &FinishedCall| {
                    (&earlier.id, &earlier.name) == (&id, &name)
                        && are_same(&earlier.arguments, &call.arguments)
                };
                if block.is_none() && finished.iter().any(is_copied) {
                    continue;
                }
                if id.is_empty() || finished.iter().any(|earlier| earlier.call.id == id) {
                    call.id = new_call_id();
                }
                let block = block.take().unwrap_or_else(|| {
                    let index = open_block(blocks, "tool-call", out);
                    let ToolCall { id, name, arguments: arguments_delta } = call.clone();
                    out.push_back(Chunk::ToolCallDelta {
                        index,
                        id,
                        name: Some(name),
                        arguments_delta,
                    });
                    index
                });
                finished.push(FinishedCall {
                    block,
                    call,
                    attached: std::mem::take(&mut attached),
                });
            }
        }
        finished.sort_by_key(|call| call.block);
        Ok(finished)
    }

    /// Also says whether arguments came that belong to no named call.
    fn take_named(&mut self) -> (Vec<Call>, bool) {
        let (mut named, mut any_nameless) = (Vec::<Call>::new(), false);
        let mut last_is_open = false;
        for mut call in self.0.drain(..) {
            match named.last_mut() {
                _ if !is_blank(&call.label.name) => {
                    last_is_open = !is_json(call.arguments.so_far());
                    named.push(call);
                }
                // The rest of that call, sent under a new index.
                Some(last) if last_is_open && call.label.id.is_empty() => {
                    drop(last.arguments.push(call.arguments.finish()))
                }
                _ => any_nameless |= !is_blank(call.arguments.so_far()),
            }
        }
        (named, any_nameless)
    }
}

impl Label {
    /// Keeps the first index and id. A name may come whole, in pieces, or as all of it so far.
    fn add(&mut self, new: Self) -> Result<(), Failure> {
        for (kept, offered) in [(&mut self.index, new.index), (&mut self.id, new.id)] {
            if kept.is_empty() {
                *kept = offered;
            }
        }
        let rest = new.name.strip_prefix(&self.name).unwrap_or(&new.name);
        self.name.push_str(rest);
        if self.name.len() > MOST_NAME_BYTES {
            return Err(failure::malformed("a tool's name is too long"));
        }
        Ok(())
    }
}
