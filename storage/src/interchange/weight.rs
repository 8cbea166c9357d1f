//! Refuses the few long lines that would take many times their length in memory to read.

use crate::limits;
use crate::log::{Envelope, LineError};

/// The keys under which the import expects numbers.
const NUMBER_KEYS: [&[u8]; 5] = [b"seq", b"time", b"seq0", b"time0", b"dt"];

/// Like [`Envelope::parse`], for a line of any length from outside.
pub(super) fn parse_bounded(line: &str) -> Result<Envelope<'_>, LineError> {
    if line.len() <= limits::LIGHT_LINE_BYTES {
        return Envelope::parse(line);
    }
    let weight = Weight::of(line);
    // The parser's own error would quote the whole string, and be copied several times.
    if weight.has_long_string_for_number {
        return Err("a seq or a time is a string".into());
    }
    let envelope = Envelope::parse(line)?;
    // A long answer has two values for each token, and whatever the service logs must come back.
    let is_answer = envelope.kind.starts_with("assistant/") && line.len() <= limits::ANSWER_BYTES;
    let limit = if is_answer { limits::ANSWER_VALUES } else { limits::LINE_VALUES };
    if weight.values > limit {
        return Err(LineError(format!("the line has more than the limit of {limit} JSON values")));
    }
    Ok(envelope)
}

#[derive(Default)]
pub(super) struct Weight {
    pub values: usize,
    has_long_string_for_number: bool,
}

impl Weight {
    /// `line` need not be valid JSON.
    pub fn of(line: &str) -> Self {
        let (mut weight, mut rest) = (Self::default(), line.as_bytes());
        let mut key: &[u8] = b"";
        while let Some((byte, after)) = rest.split_first() {
            rest = after;
            match byte {
                b',' | b'[' | b'{' => weight.values += 1,
                b'"' => {
                    let text = &rest[..string_len(rest)];
                    rest = rest.get(text.len() + 1..).unwrap_or_default();
                    if rest.trim_ascii_start().starts_with(b":") {
                        key = text;
                    } else if text.len() > limits::LIGHT_LINE_BYTES && NUMBER_KEYS.contains(&key) {
                        weight.has_long_string_for_number = true;
                    }
                }
                _ => {}
            }
        }
        weight
    }
}

/// How far it is to the quote that ends a string, or else to the end of `text`.
fn string_len(text: &[u8]) -> usize {
    let mut escaped = None;
    for at in memchr::memchr2_iter(b'"', b'\\', text) {
        match text[at] {
            _ if escaped == Some(at) => {}
            b'"' => return at,
            _ => escaped = Some(at + 1),
        }
    }
    text.len()
}
