//! Tokens and tool output taken from the long sessions, for making the other workloads.

use std::ops::Range;

use dsh::storage::codec::Streams;
use dsh::storage::model::{Block, Chunk, FinishReason, TimedChunk, ToolCall, Usage, expand};
use dsh::storage::view::Event;
use dsh::storage::{Store, StoreError};
use fastrand::Rng;

#[derive(Default)]
pub struct Material {
    /// Each delta's text, and the milliseconds since the one before.
    tokens: Vec<(String, i64)>,
    pub output_lines: Vec<String>,
}

impl Material {
    pub fn of(store: &Store, ids: &[String]) -> Result<Self, StoreError> {
        let mut material = Self::default();
        for id in ids {
            store.session(id)?.entries(0..u64::MAX, Streams::Include, |entry| {
                match entry.event {
                    Event::AssistantMessage(attempt) => {
                        material.add_tokens(&expand(&attempt.stream))
                    }
                    Event::ToolResult(result) => material
                        .output_lines
                        .extend(result.message.text().lines().map(str::to_owned)),
                    _ => {}
                }
            })?;
        }
        Ok(material)
    }

    fn add_tokens(&mut self, chunks: &[TimedChunk]) {
        for pair in chunks.windows(2) {
            if let Chunk::TextDelta { text, .. } | Chunk::ReasoningDelta { text, .. } =
                &pair[1].chunk
            {
                self.tokens.push((text.clone(), pair[1].time - pair[0].time));
            }
        }
    }

    fn stretch(&self, rng: &mut Rng, count: usize) -> Range<usize> {
        let start = rng.usize(..self.tokens.len().saturating_sub(count).max(1));
        start..self.tokens.len().min(start + count)
    }

    pub fn text(&self, rng: &mut Rng, tokens: usize) -> String {
        self.tokens[self.stretch(rng, tokens)].iter().map(|(text, _)| &text[..]).collect()
    }

    /// An answer of consecutive tokens from anywhere in the material, perhaps ending in a call.
    pub fn answer(
        &self,
        rng: &mut Rng,
        deltas: usize,
        mut time: i64,
        call: Option<ToolCall>,
    ) -> Vec<TimedChunk> {
        let tokens = &self.tokens[self.stretch(rng, deltas)];
        let start = Chunk::BlockStart { index: 0, block_type: "text".to_owned() };
        let mut chunks = vec![TimedChunk { time, chunk: start }];
        for (text, gap) in tokens {
            time += gap;
            chunks.push(TimedChunk { time, chunk: Chunk::text(0, text.clone()) });
        }
        let whole: String = tokens.iter().map(|(text, _)| &text[..]).collect();
        let reason = if call.is_some() { FinishReason::ToolCalls } else { FinishReason::Stop };
        let usage = Usage {
            input_tokens: Some(rng.u64(..9999)),
            output_tokens: Some(deltas as u64),
            ..Usage::default()
        };
        let ending = [Chunk::BlockEnd { index: 0, block: Block::text(whole).into() }]
            .into_iter()
            .chain(
                call.map(|call| Chunk::BlockEnd { index: 1, block: Block::ToolCall(call).into() }),
            )
            .chain([
                Chunk::Usage { usage: usage.into() },
                Chunk::Finish { reason, replay_state: None },
            ]);
        chunks.extend(ending.map(|chunk| TimedChunk { time, chunk }));
        chunks
    }
}
