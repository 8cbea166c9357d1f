//! Makes two blocks of a first text block that opens with [`InlineReasoning`], for the protocols
//! whose servers mark out the blocks themselves.

use dsh_storage::model::{Block, Chunk, Failure, FinishReason, Usage};
use serde_json::{Value, json};

use super::decode::{Decoder, Finish, Out, open_block};
use super::failure;
use super::history::is_blank;
use super::inline::{InlineReasoning, Kind};

#[derive(Default)]
pub(super) struct SplitOpening<D> {
    inner: D,
    /// The answer's first block is not one to split, so chunks pass as they are.
    is_plain: bool,
    inline: InlineReasoning,
    /// How many blocks have been opened for the provider's first.
    opened: u64,
    has_reasoning: bool,
    has_answer: bool,
}

impl<D> SplitOpening<D> {
    pub fn new(inner: D) -> Self
    where
        D: Default,
    {
        Self { inner, ..Self::default() }
    }

    fn split(&mut self, out: &mut Out) {
        for chunk in std::mem::take(out) {
            if self.is_plain { out.push_back(chunk) } else { self.take(chunk, out) }
        }
    }

    fn take(&mut self, mut chunk: Chunk, out: &mut Out) {
        let mut said = Vec::new();
        let mut say = |kind, text| said.push((kind, text));
        match &mut chunk {
            Chunk::BlockStart { index: 0, block_type } if block_type == "text" => {}
            Chunk::TextDelta { index: 0, text } => {
                self.inline.push(std::mem::take(text), &mut say);
                self.pass_on(said, out);
                self.is_plain = self.inline.found_no_tag();
            }
            Chunk::BlockEnd { index: 0, block } if let Block::Text { text } = &**block => {
                self.inline.flush(&mut say);
                self.pass_on(said, out);
                self.end_first(text, out);
            }
            Chunk::BlockStart { index: 0, .. } => {
                self.is_plain = true;
                out.push_back(chunk);
            }
            Chunk::BlockStart { index, .. }
            | Chunk::BlockEnd { index, .. }
            | Chunk::TextDelta { index, .. }
            | Chunk::ReasoningDelta { index, .. }
            | Chunk::ToolCallDelta { index, .. } => {
                // A later block must not come before the first.
                self.inline.flush(&mut say);
                self.pass_on(said, out);
                self.open_up_to(1 + u64::from(self.has_reasoning), out);
                *index += u64::from(self.has_reasoning);
                self.has_answer |= matches!(chunk, Chunk::TextDelta { .. });
                out.push_back(chunk);
            }
            _ => out.push_back(chunk),
        }
    }

    fn pass_on(&mut self, said: Vec<(Kind, String)>, out: &mut Out) {
        for (kind, text) in said {
            self.has_reasoning |= matches!(kind, Kind::Reasoning);
            let index = u64::from(self.has_reasoning && matches!(kind, Kind::Text));
            self.open_up_to(index + 1, out);
            out.push_back(match kind {
                Kind::Reasoning => Chunk::ReasoningDelta { index, text },
                Kind::Text => Chunk::TextDelta { index, text },
            });
        }
    }

    fn open_up_to(&mut self, blocks: u64, out: &mut Out) {
        while self.opened < blocks {
            let is_reasoning = self.has_reasoning && self.opened == 0;
            open_block(&mut self.opened, if is_reasoning { "reasoning" } else { "text" }, out);
        }
    }

    fn end_first(&mut self, whole: &str, out: &mut Out) {
        let (reasoning, text) = if self.inline.found_no_tag() {
            (String::new(), whole.to_owned())
        } else {
            InlineReasoning::split(whole)
        };
        self.has_answer |= !is_blank(&text);
        self.open_up_to(1 + u64::from(self.has_reasoning), out);
        let reasoning = self.has_reasoning.then_some(Block::Reasoning { text: reasoning });
        let blocks = (0..).zip(reasoning.into_iter().chain([Block::Text { text }]));
        out.extend(blocks.map(|(index, block)| Chunk::BlockEnd { index, block: block.into() }));
    }

    /// The replay state names blocks by their positions, which have moved.
    fn mend(&self, mut finish: Finish) -> Result<Finish, Failure> {
        let had_tag = self.opened > 0 && !self.inline.found_no_tag();
        if had_tag && !self.has_answer && finish.reason == FinishReason::Stop {
            return Err(failure::only_reasoning());
        }
        if !self.has_reasoning {
            return Ok(finish);
        }
        if let Some(Value::Array(blocks)) = finish.replay_state.get_mut("blocks") {
            blocks.insert(0, json!({"type": "reasoning"}));
        }
        if let Some(Value::Array(hidden)) = finish.replay_state.pointer_mut("/response/redacted") {
            for block in hidden {
                block["before"] = block["before"].as_u64().map(|at| at + at.min(1)).into();
            }
        }
        Ok(finish)
    }
}

impl<D: Decoder> Decoder for SplitOpening<D> {
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure> {
        let outcome = self.inner.event(name, data, out);
        if !self.is_plain {
            self.split(out);
        }
        outcome?.map(|finish| self.mend(finish)).transpose()
    }

    fn end(&mut self, out: &mut Out) -> Result<Finish, Failure> {
        let outcome = self.inner.end(out);
        self.split(out);
        self.mend(outcome?)
    }

    fn usage(&self) -> Option<Usage> {
        self.inner.usage()
    }
}
