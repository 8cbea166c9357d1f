//! A round trip cannot notice the writer and the reader changing together, so each release's
//! store is checked in and never regenerated. `docs/development.md` says what they hold.

use std::fs;
use std::path::{Path, PathBuf};

use dsh_storage::codec::{Effort, Streams};
use dsh_storage::interchange::{Format, Selection};
use dsh_storage::view::Label;

use crate::support::{Scratch, turn};

/// The store that release 0.1 wrote.
pub fn released_file() -> Vec<u8> {
    zstd::decode_all(&include_bytes!("../fixtures/0.1/sessions.v1.redb.zst")[..]).unwrap()
}

pub fn released_bundle() -> String {
    include_str!("../fixtures/0.1/expected.jsonl").to_owned()
}

fn open(release: &Path) -> Scratch {
    let mut files = fs::read_dir(release).unwrap().map(|entry| entry.unwrap().path());
    let packed = files.find(|path| path.extension().is_some_and(|it| it == "zst")).unwrap();
    let store = zstd::decode_all(fs::File::open(&packed).unwrap()).unwrap();
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(packed.file_stem().unwrap()), store).unwrap();
    let scratch = Scratch::open(dir, None);
    scratch.close_abandoned_turns();
    scratch
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

#[test]
fn every_released_store_exports_the_same_bundle() {
    let releases = fs::read_dir(fixtures()).unwrap();
    let releases: Vec<_> = releases.map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        let scratch = open(&release);
        let ids = Selection { all: true, ..Selection::default() }.resolve(&scratch).unwrap();
        for _ in ["as released", "compacted"] {
            let bundle = scratch
                .export_as(&ids.iter().map(String::as_str).collect::<Vec<_>>(), Format::Jsonl);
            assert_eq!(
                String::from_utf8(bundle).unwrap(),
                fs::read_to_string(release.join("expected.jsonl")).unwrap()
            );
            assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
            scratch.compact(Effort::Strong).unwrap();
        }
        scratch.write("live", |journal| turn(journal, "Still there?", "Yes."));
    }
}

#[test]
fn a_store_of_format_2_keeps_what_is_beside_its_logs() {
    let scratch = open(&fixtures().join("0.2"));
    let ledger = scratch.ledger(Some("user-1"), 0..=u64::MAX).unwrap();
    assert_eq!(Vec::from_iter(ledger.iter().map(|row| row.charge.used.output_tokens)), [504]);
    assert_eq!(scratch.labelled(Label::User("user-1")).unwrap().len(), 2);
    let session = scratch.session("asked").unwrap();
    let seq = session.stats().unwrap().0.attempts[0].seq;
    let request = session.cursor(Streams::Omit).annex(seq).unwrap().unwrap();
    assert!(request.contains("include_usage"), "{request}");
}
