//! Any segments come back from a pack, and decoding a damaged pack never panics.
//!
//! The input is rows, then a NUL and the damage to do. A row that does not follow the one before
//! starts a new member.
#![no_main]

use dsh::storage::codec::{Effort, Encoder, Pack, PackBuilder, Streams};
use dsh::storage::log::Row;
use dsh::storage::stop::Stop;

fn decode(stored: &[u8]) {
    let Ok(pack) = Pack::from_bytes(stored) else { return };
    for (strand, first_seq) in pack.members() {
        pack.sizes(strand, first_seq).ok();
        let Ok(rows) = pack.segment(strand, first_seq).and_then(|it| it.into_rows()) else {
            continue;
        };
        // The store knows from its checksum that a seq is real; a wild one would take long to print.
        for row in rows.index().iter().filter(|row| row.seqs.start < 1 << 16) {
            rows.render(row, Streams::Include, &mut Vec::new());
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    decode(input);
    let (text, damage) =
        input.split_at(input.iter().position(|byte| *byte == 0).unwrap_or(input.len()));
    let text = String::from_utf8_lossy(text);
    let is_storable = |row: &Row| Encoder::default().push(row).is_ok();
    let rows: Vec<_> =
        text.lines().filter_map(|line| Row::parse(line).ok()).filter(is_storable).collect();
    let members: Vec<_> = rows.chunk_by(|a, b| a.end() == b.seq).collect();

    let mut builder = PackBuilder::default();
    for (strand, rows) in (0..).zip(&members) {
        let mut encoder = Encoder::default();
        rows.iter().for_each(|row| encoder.push(row).unwrap());
        builder.push(strand, encoder.finish(Effort::Plain).unwrap().segment).unwrap();
    }
    let mut stored = builder.finish(Effort::Quick, &Stop::default()).unwrap();
    let pack = Pack::from_bytes(&stored).unwrap();
    for (strand, rows) in (0..).zip(&members) {
        let decoded = pack.segment(strand, rows[0].seq).unwrap().into_rows().unwrap();
        assert_eq!(decoded.index().len(), rows.len());
        for (place, row) in decoded.index().iter().zip(*rows) {
            let mut line = Vec::new();
            decoded.render(place, Streams::Include, &mut line);
            assert_eq!(line, row.line.as_bytes());
        }
    }

    for [high, low, byte] in damage.as_chunks().0 {
        let at = usize::from(u16::from_be_bytes([*high, *low])) % stored.len();
        stored[at] = *byte;
    }
    decode(&stored);
});
