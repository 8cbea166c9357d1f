//! A round trip cannot notice the writer and the reader changing together, so each release's
//! store is checked in and never regenerated. `docs/development.md` says what they hold.

use std::fs;
use std::path::Path;

use dsh_storage::codec::Effort;
use dsh_storage::interchange::{Format, Selection};

use crate::support::{Scratch, turn};

/// The store that release 0.1 wrote.
pub fn released_file() -> Vec<u8> {
    zstd::decode_all(&include_bytes!("../fixtures/0.1/sessions.v1.redb.zst")[..]).unwrap()
}

pub fn released_bundle() -> String {
    include_str!("../fixtures/0.1/expected.jsonl").to_owned()
}

#[test]
fn every_released_store_exports_the_same_bundle() {
    let releases =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap();
    let releases: Vec<_> = releases.map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        let store = zstd::decode_all(fs::File::open(release.join("sessions.v1.redb.zst")).unwrap())
            .unwrap();
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("sessions.v1.redb"), store).unwrap();
        let scratch = Scratch::open(dir, None);
        scratch.close_abandoned_turns();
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
