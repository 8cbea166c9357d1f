//! JSON as JavaScript writes it, which may hold strings that Rust's cannot.

use std::borrow::Cow;

use indexmap::IndexMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

/// Parses `json` as JavaScript would mean it: an unpaired surrogate is U+FFFD, and `2.0` is `2`.
pub fn parse<T: DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    serde_json::from_str(json).or_else(|error| {
        let mut value = serde_json::from_str(&well_formed(json))?;
        make_integers(&mut value);
        serde_json::from_value(value).map_err(|_| error)
    })
}

fn make_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_integers),
        Value::Object(members) => members.values_mut().for_each(make_integers),
        Value::Number(number) => {
            let whole = number
                .as_f64()
                .filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53));
            *number = whole.map_or(number.clone(), |whole| (whole as i64).into());
        }
        _ => {}
    }
}

/// Serialises a value whose map keys are strings, which cannot fail.
pub fn to_string<T: Serialize + ?Sized>(value: &T) -> String {
    serde_json::to_string(value).expect("map keys are strings")
}

/// Replaces each unpaired surrogate escape with `\ufffd`.
pub fn well_formed(json: &str) -> Cow<'_, str> {
    let unit_at = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let mut mended = Cow::Borrowed(json);
    let mut resume = 0;
    for at in memchr::memchr_iter(b'\\', json.as_bytes()) {
        if at < resume {
            continue;
        }
        resume = at + 2;
        match unit_at(at) {
            Some(0xD800..=0xDBFF) if matches!(unit_at(at + 6), Some(0xDC00..=0xDFFF)) => {
                resume = at + 12;
            }
            Some(0xD800..=0xDFFF) => mended.to_mut().replace_range(at + 2..at + 6, "fffd"),
            _ => {}
        }
    }
    mended
}

/// Undoes JSON's escapes, in text that need not be JSON. A backslash that starts none stays.
pub fn unescaped(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut plain, mut copied) = (Vec::new(), 0);
    for at in memchr::memchr_iter(b'\\', text) {
        if let Some((character, len)) = (at >= copied).then(|| escape_at(&text[at..])).flatten() {
            plain.reserve(text.len() - copied);
            plain.extend_from_slice(&text[copied..at]);
            plain.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            copied = at + len;
        }
    }
    if copied == 0 {
        return text.into();
    }
    plain.extend_from_slice(&text[copied..]);
    plain.into()
}

/// The character that `text` starts by escaping, and the length of its escape.
fn escape_at(text: &[u8]) -> Option<(char, usize)> {
    let unit_at = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let character = match text.get(1)? {
        b'u' => {
            let units = std::iter::once(unit_at(0)?).chain(unit_at(6));
            let character = char::decode_utf16(units).next()?.unwrap_or('\u{fffd}');
            return Some((character, 6 * character.len_utf16()));
        }
        b'n' => '\n',
        b't' => '\t',
        b'r' => '\r',
        b'b' => '\x08',
        b'f' => '\x0c',
        same @ (b'"' | b'\\' | b'/') => char::from(*same),
        _ => return None,
    };
    Some((character, 2))
}

/// An object whose members can be changed one at a time, leaving the others' text as it was.
#[derive(Serialize)]
pub(crate) struct Object(IndexMap<String, Box<RawValue>>);

impl Object {
    pub fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().map(Self)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        parse(self.0.get(key)?.get()).ok()
    }

    pub fn object(&self, key: &str) -> Option<Self> {
        Self::parse(self.0.get(key)?.get())
    }

    pub fn set(&mut self, key: &str, value: &impl Serialize) {
        let raw = serde_json::value::to_raw_value(value).expect("map keys are strings");
        self.0.insert(key.to_owned(), raw);
    }

    pub fn remove(&mut self, key: &str) {
        self.0.shift_remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        let parsed: String = parse(r#""\ud83d \ud83d\ude00 \ude00 \\ud83d""#).unwrap();
        assert_eq!(parsed, "\u{fffd} 😀 \u{fffd} \\ud83d");
    }
}
