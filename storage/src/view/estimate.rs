//! Guesses at numbers of tokens, for where no provider has counted them.

use std::sync::Arc;

use super::State;
use crate::json;
use crate::model::{Attachment, Block, Message};

/// About right for English and for code. A character of most other scripts has two or three bytes.
pub const BYTES_PER_TOKEN: u64 = 4;
const PER_MESSAGE: u64 = 4;
const PER_IMAGE: u64 = 1000;
/// Most of a PDF is fonts and pictures.
const PDF_BYTES_PER_TOKEN: u64 = 100;

pub fn of_text(text: &str) -> u64 {
    (text.len() as u64).div_ceil(BYTES_PER_TOKEN)
}

fn of_file(file: &Attachment) -> u64 {
    match file.media_type.as_deref() {
        None => 0,
        Some(Attachment::PDF) => (file.bytes / PDF_BYTES_PER_TOKEN).max(PER_IMAGE),
        Some(_) => file.bytes / BYTES_PER_TOKEN,
    }
}

/// As part of a prompt, where most providers leave reasoning out.
pub fn of_message(message: &Message) -> u64 {
    let of_block = |block: &Block| match block {
        Block::Text { text } => of_text(text),
        Block::ToolCall(call) => of_text(&call.name) + of_text(&call.arguments),
        Block::Image { offloaded: false, .. } => PER_IMAGE,
        Block::File { attachment } => of_file(attachment),
        _ => 0,
    };
    message.content.iter().map(of_block).fold(PER_MESSAGE, u64::saturating_add)
}

pub fn of_surface(messages: &[(u64, Arc<Message>)]) -> u64 {
    messages.iter().map(|(_, message)| of_message(message)).fold(0, u64::saturating_add)
}

impl State {
    /// Roughly what its history takes.
    pub fn bytes_in_memory(&self) -> u64 {
        /// With its ids, its source and its replay state.
        const MESSAGE_BYTES: u64 = 1024;
        let of_block = |block: &Block| match block {
            Block::Text { text } | Block::Reasoning { text } => text.len() as u64,
            Block::ToolCall(call) => call.arguments.len() as u64,
            _ => 0,
        };
        let of_message =
            |it: &Message| MESSAGE_BYTES + it.content.iter().map(of_block).sum::<u64>();
        self.surface().iter().map(|(_, message)| of_message(message)).sum()
    }

    /// The size of the next prompt. It builds on the provider's last count, while that holds.
    pub fn estimated_prompt(&self) -> u64 {
        let surface = self.surface();
        let from = |start: usize| of_surface(&surface[start..]);
        let tools = self.request_header.iter().flat_map(|request| &request.header.tools);
        let tools: u64 = tools.map(|tool| of_text(&json::to_string(tool))).sum();
        let counted = self.counted_prompt.filter(|(seq, _)| *seq > self.rewritten_at);
        let since_count = counted.and_then(|(seq, tokens)| {
            Some(tokens.saturating_add(from(surface.iter().rposition(|(it, _)| *it == seq)?)))
        });
        from(0).saturating_add(tools).max(since_count.unwrap_or(0))
    }
}
