//! Cuts out of JSON text the strings that the log holds anyway, and puts them back.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use dsh_storage::json;
use dsh_storage::log::{Part, Stencil};
use dsh_storage::model::{Block, Message};

/// A shorter text costs less than its reference.
const LEAST_QUOTED_BYTES: usize = 16;
const ID_BYTES: std::ops::RangeInclusive<usize> = 12..=100;

fn text_of(block: &Block) -> Option<&str> {
    match block {
        Block::Text { text } | Block::Reasoning { text } => Some(text),
        Block::ToolCall(call) => Some(&call.arguments),
        _ => None,
    }
}

/// The texts that can be referred to, as JSON strings.
pub struct Quotes(HashMap<String, Part>);

impl Quotes {
    pub fn of<'a>(messages: impl IntoIterator<Item = &'a (u64, Arc<Message>)>) -> Self {
        let mut quotes = HashMap::new();
        for (seq, message) in messages {
            for (index, block) in message.content.iter().enumerate() {
                let text = text_of(block).filter(|text| text.len() >= LEAST_QUOTED_BYTES);
                quotes.extend(text.map(|text| (json::to_string(text), Part::Quote(*seq, index))));
            }
        }
        Self(quotes)
    }

    /// Has the blocks of the message at `seq` referred to as those of the answer.
    pub fn with_answer(mut self, seq: u64) -> Self {
        for part in self.0.values_mut() {
            if let Part::Quote(quoted, index) = *part
                && quoted == seq
            {
                *part = Part::Answer([index]);
            }
        }
        self
    }

    /// What can stand for the JSON string at `at`.
    pub(super) fn find(&self, text: &str, at: Range<usize>) -> Option<Part> {
        let (before, literal) = (text[..at.start].trim_end(), &text[at]);
        let inside = &literal[1..literal.len() - 1];
        if before.ends_with("id\":") && ID_BYTES.contains(&inside.len()) {
            return (json::to_string(inside) == literal)
                .then(|| Part::Id { id: inside.to_owned() });
        }
        (literal.len() > LEAST_QUOTED_BYTES).then(|| self.0.get(literal).cloned()).flatten()
    }
}

/// What a [`Part::Quote`] stands for.
pub(super) fn quoted(message: &Message, index: usize) -> Option<String> {
    text_of(message.content.get(index)?).map(json::to_string)
}

/// Where the JSON strings of `text` are, with their quotation marks.
pub(super) fn literals(text: &str) -> impl Iterator<Item = Range<usize>> {
    let (bytes, mut end) = (text.as_bytes(), 0);
    std::iter::from_fn(move || {
        let start = end + memchr::memchr(b'"', bytes.get(end..)?)?;
        end = start + 1;
        loop {
            end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)? + 1;
            if bytes[end - 1] == b'"' {
                return Some(start..end);
            }
            end += 1;
        }
    })
}

/// `holes` are in order, and do not overlap.
pub(super) fn cut(text: &str, holes: impl IntoIterator<Item = (Range<usize>, Part)>) -> Stencil {
    let (mut stencil, mut end) = (Vec::new(), 0);
    for (hole, part) in holes {
        stencil.extend([Part::Text(text[end..hole.start].to_owned()), part]);
        end = hole.end;
    }
    stencil.push(Part::Text(text[end..].to_owned()));
    stencil
}
