//! Folds chunks into the blocks of a message. Any order of chunks gives some result.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde_json::Value;

use super::{Block, Chunk, Delta, DeltaKind, FinishReason, Record, ToolCall, Usage};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assembler {
    /// In order of first mention, which need not be the order of the indexes.
    slots: IndexMap<u64, Slot, FxBuildHasher>,
    usage: Option<Usage>,
    finish: Option<FinishReason>,
    replay_state: Option<Value>,
}

#[derive(Clone, Debug, PartialEq)]
enum Slot {
    Open(Draft),
    Closed(Box<Block>),
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Draft {
    block_type: String,
    text: String,
    call: ToolCall,
    has_call_id: bool,
}

impl Slot {
    fn open(block_type: &str) -> Self {
        Self::Open(Draft { block_type: block_type.to_owned(), ..Draft::default() })
    }

    /// An open slot of an unknown type has no content to give.
    fn block(&self, index: u64) -> Option<Block> {
        let draft = match self {
            Self::Closed(block) => return Some(Block::clone(block)),
            Self::Open(draft) => draft,
        };
        match draft.block_type.as_str() {
            "text" => Some(Block::text(&draft.text)),
            "reasoning" => Some(Block::Reasoning { text: draft.text.clone() }),
            "tool-call" if draft.has_call_id => Some(Block::ToolCall(draft.call.clone())),
            "tool-call" => Some(Block::ToolCall(ToolCall {
                id: format!("call-{index}"),
                ..draft.call.clone()
            })),
            _ => None,
        }
    }
}

impl Assembler {
    pub fn push(&mut self, chunk: &Chunk) {
        match chunk {
            Chunk::BlockStart { index, block_type } => {
                self.slots.entry(*index).or_insert_with(|| Slot::open(block_type));
            }
            Chunk::BlockEnd { index, block } => {
                if !matches!(self.slots.get(index), Some(Slot::Closed(_))) {
                    self.slots.insert(*index, Slot::Closed(block.clone()));
                }
            }
            Chunk::Usage { usage } => self.usage = Some(Usage::clone(usage)),
            Chunk::Finish { reason, replay_state } => {
                self.finish = Some(reason.clone());
                self.replay_state = replay_state.as_deref().cloned();
            }
            _ => chunk.delta().into_iter().for_each(|delta| self.push_delta(delta)),
        }
    }

    fn push_delta(&mut self, Delta { index, kind, text }: Delta<'_>) {
        let slot = self.slots.entry(index).or_insert_with(|| match kind {
            DeltaKind::Text => Slot::open("text"),
            DeltaKind::Reasoning => Slot::open("reasoning"),
            DeltaKind::ToolCall { .. } => Slot::open("tool-call"),
        });
        let Slot::Open(draft) = slot else { return };
        let DeltaKind::ToolCall { id, name } = kind else { return draft.text.push_str(text) };
        draft.call.arguments.push_str(text);
        id.clone_into(&mut draft.call.id);
        draft.has_call_id = true;
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            name.clone_into(&mut draft.call.name);
        }
    }

    /// Each slot's block, or `None` where the message leaves it out.
    fn kept(&self) -> impl Iterator<Item = Option<Block>> {
        // A call made before the output cap may depend on one that the cap cut off.
        let drop_calls = self.finish == Some(FinishReason::MaxTokens);
        self.slots.iter().map(move |(&index, slot)| {
            slot.block(index).filter(|block| !(drop_calls && matches!(block, Block::ToolCall(_))))
        })
    }

    /// The content of the finished message.
    pub fn blocks(&self) -> Vec<Block> {
        self.kept().flatten().collect()
    }

    /// What a cancel keeps: the text and reasoning that the user could see.
    pub fn visible_blocks(&self) -> Vec<Block> {
        let visible = |block: &Block| match block {
            Block::Text { text } | Block::Reasoning { text } => !text.trim().is_empty(),
            _ => false,
        };
        self.kept().flatten().filter(visible).collect()
    }

    /// The adapter's state, with one `blocks` entry for each of [`Self::blocks`].
    pub fn replay_state(&self) -> Option<Value> {
        let mut state = self.replay_state.clone()?;
        if let Some(entries) = state.get_mut("blocks").and_then(Value::as_array_mut) {
            if entries.len() != self.slots.len() {
                return None;
            }
            let mut kept = self.kept();
            entries.retain(|_| kept.next().flatten().is_some());
        }
        Some(state)
    }

    pub fn usage(&self) -> Option<&Usage> {
        self.usage.as_ref()
    }

    /// `None` if no `finish` chunk came.
    pub fn finish(&self) -> Option<&FinishReason> {
        self.finish.as_ref()
    }
}

/// Assembles straight from compact records, without expanding their runs.
pub fn assemble(records: &[Record]) -> Assembler {
    let mut assembler = Assembler::default();
    for record in records {
        match record {
            Record::Chunk(timed) => assembler.push(&timed.chunk),
            Record::Run(run) => assembler.push_delta(run.joined()),
        }
    }
    assembler
}
