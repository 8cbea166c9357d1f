//! Cuts out of JSON text the strings that the log holds anyway, and puts them back.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use dsh_storage::log::{Escaping, Part, Stencil};
use dsh_storage::model::{Block, Message};

use super::spelling::{literals, minified, spelled};

/// A shorter text costs less than its reference.
const LEAST_QUOTED_BYTES: usize = 16;
const ID_BYTES: RangeInclusive<usize> = 12..=100;
const SIGNATURE_MEMBERS: [&str; 3] = [r#"signature":"#, r#"encrypted_content":"#, r#""data":"#];

pub(super) type Hole = (Range<usize>, Part);

fn text_of(block: &Block) -> Option<&str> {
    match block {
        Block::Text { text } | Block::Reasoning { text } => Some(text),
        Block::ToolCall(call) => Some(&call.arguments),
        _ => None,
    }
}

/// Nearly tells a text from others, without reading it all.
fn key_of(text: &str) -> (usize, &[u8]) {
    (text.len(), &text.as_bytes()[text.len().saturating_sub(2 * LEAST_QUOTED_BYTES)..])
}

#[derive(Clone, Copy)]
struct Quote<'a> {
    seq: u64,
    index: usize,
    text: &'a str,
}

/// The texts that can be referred to.
#[derive(Default)]
pub struct Quotes<'a> {
    /// In order of [`key_of`], and then of seq.
    texts: Vec<Quote<'a>>,
    /// By the call's id.
    arguments: HashMap<&'a str, Quote<'a>>,
}

impl<'a> Quotes<'a> {
    pub fn of(messages: impl IntoIterator<Item = &'a (u64, Arc<Message>)>) -> Self {
        let mut quotes = Self::default();
        for (seq, message) in messages {
            for (index, block) in message.content.iter().enumerate() {
                let Some(text) = text_of(block).filter(|it| it.len() >= LEAST_QUOTED_BYTES) else {
                    continue;
                };
                let quote = Quote { seq: *seq, index, text };
                quotes.texts.push(quote);
                if let Block::ToolCall(call) = block {
                    quotes.arguments.insert(&call.id, quote);
                }
            }
        }
        quotes.texts.sort_by_key(|quote| key_of(quote.text));
        quotes
    }

    /// What can stand for the JSON string at `at`.
    pub(super) fn find(
        &self,
        json: &str,
        at: Range<usize>,
        escaping: Option<Escaping>,
    ) -> Option<Part> {
        const MOST_TRIED: usize = 8;
        let (before, literal) = (json[..at.start].trim_end(), &json[at]);
        if literal.len() < *ID_BYTES.start() {
            return None;
        }
        let text: String = serde_json::from_str(literal).ok()?;
        let is_spelled_so = || spelled(&text, escaping) == literal;
        if before.ends_with(r#"id":"#) && ID_BYTES.contains(&text.len()) {
            return is_spelled_so().then_some(Part::Id { id: text });
        }
        if SIGNATURE_MEMBERS.iter().any(|member| before.ends_with(member)) {
            return is_spelled_so().then_some(Part::Signature { signature: text });
        }
        let end = self.texts.partition_point(|quote| key_of(quote.text) <= key_of(&text));
        let mut alike = self.texts[..end].iter().rev().take(MOST_TRIED);
        let quote = alike.find(|quote| quote.text == text)?;
        is_spelled_so().then_some(Part::Quote(quote.seq, quote.index))
    }

    /// The holes of a piece of a request, in order.
    pub(super) fn holes(&self, piece: &str, escaping: Option<Escaping>) -> Vec<Hole> {
        let (mut holes, mut call) = (Vec::<Hole>::new(), None);
        for at in literals(piece) {
            if holes.last().is_some_and(|(last, _)| at.start < last.end) {
                continue;
            }
            // Messages has a call's arguments as an object, some way after its id.
            if piece[at.start..].starts_with(r#""input":"#)
                && let Some(Quote { seq, index, text }) = call.take()
            {
                let (start, arguments) = (at.end + 1, minified(text));
                if piece[start..].starts_with(&arguments) {
                    let part = Part::Arguments { arguments: (seq, index) };
                    holes.push((start..start + arguments.len(), part));
                }
            } else if let Some(part) = self.find(piece, at.clone(), escaping) {
                if let Part::Id { id } = &part {
                    call = self.arguments.get(&id[..]).copied();
                }
                holes.push((at, part));
            }
        }
        holes
    }
}

/// The text of a part that means the same in a request and in a response.
pub(super) fn filled(
    part: &Part,
    messages: &HashMap<u64, Arc<Message>>,
    escaping: Option<Escaping>,
) -> Option<String> {
    Some(match part {
        Part::Text(text) => text.clone(),
        Part::Id { id: text } | Part::Signature { signature: text } => spelled(text, escaping),
        Part::Quote(seq, index) => spelled(block_text(messages.get(seq)?, *index)?, escaping),
        Part::Arguments { arguments: (seq, index) } => {
            minified(block_text(messages.get(seq)?, *index)?)
        }
        Part::Answer(_) | Part::Delta(_) | Part::EventNumber => return None,
    })
}

pub(super) fn block_text(message: &Message, index: usize) -> Option<&str> {
    text_of(message.content.get(index)?)
}

/// `holes` are in order, and do not overlap.
pub(super) fn cut(text: &str, holes: Vec<Hole>) -> Stencil {
    let (mut stencil, mut end) = (Vec::new(), 0);
    for (hole, part) in holes {
        stencil.extend([Part::Text(text[end..hole.start].to_owned()), part]);
        end = hole.end;
    }
    stencil.push(Part::Text(text[end..].to_owned()));
    stencil
}
