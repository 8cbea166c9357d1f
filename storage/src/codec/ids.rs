//! The column of ids. An entry is its length and its text or, after a length of 0, a UUID's bytes.

use std::ops::Range;

use uuid::Uuid;
use uuid::fmt::Hyphenated;

const UUID_BYTES: usize = 16;
/// Shorter ids are counters more often than they are random.
pub const LENGTHS: Range<usize> = 12..256;

/// `id` must have one of the [`LENGTHS`].
pub fn push(column: &mut Vec<u8>, id: &[u8]) {
    match as_uuid(id) {
        Some(uuid) => {
            column.push(0);
            column.extend_from_slice(uuid.as_bytes());
        }
        None => {
            column.push(id.len() as u8);
            column.extend_from_slice(id);
        }
    }
}

/// The UUID that `text` is, provided that printing it gives the same spelling.
pub fn as_uuid(text: &[u8]) -> Option<Uuid> {
    let is_spelled_so =
        text.len() == Hyphenated::LENGTH && !text.iter().any(u8::is_ascii_uppercase);
    if is_spelled_so { Uuid::try_parse_ascii(text).ok() } else { None }
}

/// Where the entry that starts at `start` lies.
pub fn entry_at(column: &[u8], start: usize) -> Option<Range<usize>> {
    let len = match *column.get(start)? {
        0 => UUID_BYTES,
        len => len.into(),
    };
    let end = start + 1 + len;
    (end <= column.len()).then_some(start..end)
}

/// Appends the text of an entry that [`entry_at`] has found.
pub fn render(entry: &[u8], out: &mut Vec<u8>) {
    match (entry[0], Uuid::from_slice(&entry[1..])) {
        (0, Ok(uuid)) => out.extend_from_slice(
            uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes(),
        ),
        _ => out.extend_from_slice(&entry[1..]),
    }
}
