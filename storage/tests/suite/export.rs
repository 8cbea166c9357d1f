//! Exports of a store that is changing.

use std::io::{Cursor, Read};
use std::sync::atomic::{AtomicBool, Ordering};

use dsh_storage::interchange::{Exporter, Format, Item, Reason, Selection, export};

use crate::support::{Scratch, image_turn, noise, sample_log, turn};

#[test]
fn a_session_that_keeps_being_deleted_is_exported_whole_or_not_at_all() {
    let source = Scratch::new();
    source.write("s", |journal| {
        image_turn(journal, "", b"pixels");
        // Reading this leaves time for a delete before the image is fetched.
        turn(journal, "Go.", &noise(1, 100_000));
        journal.unsaved().settings = Some(r#"{"model":"m"}"#.to_owned());
    });
    let (whole, scratch, is_over) = (source.export("s"), Scratch::new(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..20 {
                scratch.import(&whole);
                scratch.delete("s").wait().unwrap();
            }
            is_over.store(true, Ordering::Relaxed);
        });
        while !is_over.load(Ordering::Relaxed) {
            for item in (Selection { all: true, ..Selection::default() }).read(&scratch).unwrap() {
                let item = item.unwrap();
                if let Item::LeftOut(left_out) = &item {
                    assert_eq!(left_out.reason, Reason::Deleted, "{left_out}");
                    continue;
                }
                let mut bundle = Vec::new();
                let mut exporter = Exporter::new(Format::Jsonl, &mut bundle).unwrap();
                exporter.add(item).unwrap();
                exporter.finish().unwrap();
                assert!(bundle == whole.as_bytes());
            }
        }
    });
}

#[test]
fn an_archive_whose_export_failed_cannot_be_opened() {
    let (scratch, mut archive) = (Scratch::holding(&sample_log()), Vec::new());
    let ids = ["s", "missing"].map(str::to_owned);
    assert!(export(&scratch, &ids, Format::Zip, &mut archive).is_err());
    assert!(archive.starts_with(b"PK"));
    assert!(zip::ZipArchive::new(Cursor::new(archive)).is_err());
}

/// Reads as `funzip` and Java's `ZipInputStream` do: from the front, finding each entry's end by
/// inflating it, and then expecting its checksum and sizes in 32 bits each.
#[test]
fn an_archive_can_be_read_as_a_stream() {
    let scratch = Scratch::new();
    scratch.write("s", |journal| image_turn(journal, "", b"pixels"));
    let archive = scratch.export_as(&["s"], Format::Zip);
    let (mut rest, mut entries) = (&archive[..], 0);
    while rest.starts_with(b"PK\x03\x04") {
        let field = |at: usize| usize::from(u16::from_le_bytes([rest[at], rest[at + 1]]));
        let mut inflater =
            flate2::bufread::DeflateDecoder::new(&rest[30 + field(26) + field(28)..]);
        let mut content = Vec::new();
        inflater.read_to_end(&mut content).unwrap();
        let figures = [crc32fast::hash(&content), inflater.total_in() as u32, content.len() as u32];
        let descriptor = [b"PK\x07\x08", figures.map(u32::to_le_bytes).as_flattened()].concat();
        rest = inflater.into_inner().strip_prefix(&descriptor[..]).unwrap();
        entries += 1;
    }
    assert!(entries == 2 && rest.starts_with(b"PK\x01\x02"));
}
