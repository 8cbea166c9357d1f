//! Separates reasoning from an answer that opens with it, between tags. Servers with no parser for
//! a model's reasoning send it so. A tag may be split over pieces, and later ones are just text.

use std::mem::take;

/// Only tags that models are trained on. One that a prompt may ask for, as `<thinking>`, stays text.
const TAGS: [(&str, &str); 6] = [
    ("<think>", "</think>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
];
/// No tag comes after more white space than this, and each new piece looks through all of it.
const MOST_OPENING_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Reasoning,
}

pub enum InlineReasoning {
    /// The pieces so far could still be the start of a tag.
    Opening(Vec<String>),
    /// `held` could be the start of the closing tag.
    Inside {
        closing: &'static str,
        held: String,
    },
    /// The white space between the closing tag and the answer is dropped.
    Closed,
    Text {
        after_tag: bool,
    },
}

impl Default for InlineReasoning {
    fn default() -> Self {
        Self::Opening(Vec::new())
    }
}

impl InlineReasoning {
    /// The reasoning and the text of a whole answer.
    pub fn split(whole: &str) -> (String, String) {
        let (mut inline, mut reasoning, mut text) = (Self::default(), String::new(), String::new());
        let mut say = |kind, piece: String| match kind {
            Kind::Reasoning => reasoning += &piece,
            Kind::Text => text += &piece,
        };
        inline.push(whole.to_owned(), &mut say);
        inline.flush(&mut say);
        (reasoning, text)
    }

    pub fn found_no_tag(&self) -> bool {
        matches!(self, Self::Text { after_tag: false })
    }

    /// Gives `say` whatever `piece` settles.
    pub fn push(&mut self, piece: String, say: &mut impl FnMut(Kind, String)) {
        match self {
            Self::Text { .. } => say(Kind::Text, piece),
            Self::Opening(pieces) => {
                pieces.extend((!piece.is_empty()).then_some(piece));
                let joined = pieces.concat();
                let start = joined.trim_start();
                let opened = TAGS
                    .iter()
                    .find_map(|(tag, closing)| Some((start.strip_prefix(tag)?, closing)));
                if let Some((rest, closing)) = opened {
                    *self = Self::Inside { closing, held: String::new() };
                    self.push(rest.to_owned(), say);
                } else if joined.len() > MOST_OPENING_BYTES
                    || !TAGS.iter().any(|(tag, _)| tag.starts_with(start))
                {
                    self.flush(say);
                }
            }
            Self::Inside { closing, held } => {
                let mut thought = take(held) + &piece;
                let after = thought.find(*closing).map(|at| {
                    let from_tag = thought.split_off(at);
                    from_tag[closing.len()..].to_owned()
                });
                if after.is_none()
                    && let Some(at) = closing.chars().next().and_then(|first| thought.rfind(first))
                    && closing.starts_with(&thought[at..])
                {
                    *held = thought.split_off(at);
                }
                if !thought.is_empty() {
                    say(Kind::Reasoning, thought);
                }
                if let Some(after) = after {
                    *self = Self::Closed;
                    self.push(after, say);
                }
            }
            Self::Closed if piece.trim_start().is_empty() => {}
            Self::Closed => {
                *self = Self::Text { after_tag: true };
                say(Kind::Text, piece.trim_start().to_owned());
            }
        }
    }

    /// Gives up whatever is held back, and takes all that follows as text.
    pub fn flush(&mut self, say: &mut impl FnMut(Kind, String)) {
        let after_tag = !matches!(self, Self::Opening(_) | Self::Text { after_tag: false });
        match std::mem::replace(self, Self::Text { after_tag }) {
            Self::Opening(pieces) => pieces.into_iter().for_each(|piece| say(Kind::Text, piece)),
            Self::Inside { held, .. } if !held.is_empty() => say(Kind::Reasoning, held),
            _ => {}
        }
    }
}
