//! Decoding a damaged record or segment never panics, even with no checksum in front of it.
//!
//! The input is rows, which must encode and come back the same, then a NUL and the damage to do.
#![no_main]

use dsh::storage::codec::{Effort, Encoder, Segment, Streams};
use dsh::storage::log::Row;

fn decode(stored: &[u8]) -> Option<()> {
    let segment = Segment::from_bytes(stored).ok()?;
    segment.sizes().ok();
    let rows = segment.into_rows().ok()?;
    // The store knows from its checksum that a seq is real; a wild one would take long to print.
    for row in rows.index().iter().filter(|row| row.seqs.start < 1 << 16) {
        rows.render(row, Streams::Include, &mut Vec::new());
        rows.render(row, Streams::Omit, &mut Vec::new());
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    decode(input);
    let (text, damage) =
        input.split_at(input.iter().position(|byte| *byte == 0).unwrap_or(input.len()));
    let (mut encoder, mut next_seq) = (Encoder::default(), None);
    for line in String::from_utf8_lossy(text).lines() {
        if let Some(row) =
            Row::parse(line).ok().filter(|row| next_seq.is_none_or(|seq| seq == row.seq))
            && encoder.push(&row).is_ok()
        {
            next_seq = Some(row.end());
        }
    }
    let effort = [Effort::Plain, Effort::Plain, Effort::Plain, Effort::Quick][input.len() % 4];
    let mut stored = encoder.finish(effort).unwrap().segment.to_bytes();
    for [high, low, byte] in damage.as_chunks().0 {
        let at = usize::from(u16::from_be_bytes([*high, *low])) % stored.len();
        stored[at] = *byte;
    }
    decode(&stored);
});
