//! The text of one block as it arrives, in JSON strings that may split a surrogate pair.

use dsh_storage::json;
use dsh_storage::model::Failure;
use serde_json::Value;
use serde_json::value::RawValue;

use super::failure;

#[derive(Default)]
pub(super) struct StreamedText {
    whole: String,
    /// The escape of a high surrogate that ended the last piece.
    held: String,
}

/// What is between the quotes of a JSON string, if `value` is one and is not empty.
pub(super) fn escaped(value: Option<&RawValue>) -> Option<&str> {
    value?.get().strip_prefix('"')?.strip_suffix('"').filter(|text| !text.is_empty())
}

/// A member that should be a string. Some servers send a number in its place.
pub(super) fn word(value: Option<&RawValue>) -> String {
    match value.map(RawValue::get).map(json::parse) {
        Some(Ok(Value::String(text))) => text,
        Some(Ok(Value::Number(number))) => number.to_string(),
        _ => String::new(),
    }
}

impl StreamedText {
    /// Adds a piece that is still escaped, and returns the text that it makes complete.
    pub fn push_escaped(&mut self, piece: &str) -> Result<String, Failure> {
        self.unescape(piece).map(|text| self.push(text))
    }

    /// As [`Self::push_escaped`], but leaves it to the caller to add the text.
    pub fn unescape(&mut self, piece: &str) -> Result<String, Failure> {
        if self.held.is_empty() && !piece.contains('\\') {
            return Ok(piece.to_owned());
        }
        let mut quoted = format!("\"{}{piece}", std::mem::take(&mut self.held));
        if ends_in_high_surrogate(&quoted) {
            self.held = quoted.split_off(quoted.len() - 6);
        }
        quoted.push('"');
        json::parse(&quoted).map_err(failure::malformed)
    }

    pub fn push(&mut self, piece: String) -> String {
        self.whole.push_str(&piece);
        piece
    }

    pub fn so_far(&self) -> &str {
        &self.whole
    }

    pub fn finish(&mut self) -> String {
        if !std::mem::take(&mut self.held).is_empty() {
            self.whole.push(char::REPLACEMENT_CHARACTER);
        }
        std::mem::take(&mut self.whole)
    }
}

fn ends_in_high_surrogate(escaped: &str) -> bool {
    let [before @ .., b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _] =
        escaped.as_bytes()
    else {
        return false;
    };
    before.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1
}
