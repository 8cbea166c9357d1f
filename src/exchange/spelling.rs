//! JSON strings as their sender wrote them. A string can be cut out of a body only if it can be
//! written again with the same bytes.

use std::fmt::Write;
use std::ops::Range;

use dsh_storage::json;
use dsh_storage::log::Escaping;

/// A guess, from the first escape that JSON does not demand.
pub(super) fn escaping_of(body: &str) -> Option<Escaping> {
    let units = memchr::memmem::find_iter(body.as_bytes(), br"\u");
    let units = units.filter(|&at| !body[..at].ends_with('\\'));
    let mut units = units.filter_map(|at| u16::from_str_radix(body.get(at + 2..at + 6)?, 16).ok());
    match units.find(|unit| *unit >= 0x20)? {
        0x3c | 0x3e | 0x26 => Some(Escaping::Html),
        _ => body.is_ascii().then_some(Escaping::NonAscii),
    }
}

pub(super) fn spelled(text: &str, escaping: Option<Escaping>) -> String {
    let plain = json::to_string(text);
    let is_escaped = match escaping {
        None => return plain,
        Some(Escaping::NonAscii) => |c: char| c > '~',
        Some(Escaping::Html) => |c: char| matches!(c, '<' | '>' | '&' | '\u{2028}' | '\u{2029}'),
    };
    let mut escaped = String::with_capacity(plain.len());
    for character in plain.chars() {
        if !is_escaped(character) {
            escaped.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            write!(escaped, "\\u{unit:04x}").ok();
        }
    }
    escaped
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

/// JSON text without the white space between its values.
pub(super) fn minified(json: &str) -> String {
    let (mut minified, mut end) = (String::new(), 0);
    for literal in literals(json).chain(std::iter::once(json.len()..json.len())) {
        minified.extend(json[end..literal.start].split_ascii_whitespace());
        end = literal.end;
        minified += &json[literal];
    }
    minified
}
