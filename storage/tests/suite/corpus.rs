//! Logs that upstream wrote. They are not ours to ship, so `DSH_TEST_DATA` says where they are.

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use dsh_storage::codec::{Effort, Streams};
use dsh_storage::interchange::{Format, ImportOptions, Importer, Selection, Status, discover};
use dsh_storage::model::{Record, assemble, expand, pack};
use dsh_storage::view::Event;
use serde_json::Value;

use crate::support::Scratch;

fn logs_dir() -> PathBuf {
    Path::new(&std::env::var_os("DSH_TEST_DATA").expect("set DSH_TEST_DATA")).join("logs")
}

/// Each log's path, its bytes as found, and its text.
fn logs() -> Vec<(PathBuf, Vec<u8>, String)> {
    let files =
        walkdir::WalkDir::new(logs_dir()).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |path: PathBuf| {
        let bytes = fs::read(&path).ok()?;
        let text = match path.extension()?.to_str()? {
            "jsonl" => bytes.clone(),
            "zstd" => zstd::decode_all(&bytes[..]).unwrap(),
            _ => return None,
        };
        Some((path, bytes, String::from_utf8(text).unwrap()))
    };
    let logs: Vec<_> = files.filter_map(read).collect();
    assert_eq!(logs.len(), 119);
    logs
}

fn import_path(scratch: &Scratch, path: &Path) -> Vec<String> {
    let mut ids = Vec::new();
    let mut importer = Importer::new(scratch, ImportOptions::default(), |outcome| {
        assert_eq!(
            (outcome.status, outcome.missing_attachments.len()),
            (Status::Imported, 0),
            "{outcome:?}"
        );
        ids.extend(outcome.session_id);
    });
    for source in discover(&[path.to_owned()]).0 {
        importer.import(
            &source.path.display().to_string(),
            File::open(&source.path).unwrap(),
            source.home.as_deref(),
        );
    }
    importer.finish();
    ids
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn every_log_comes_back_byte_for_byte_and_its_attempts_assemble_to_their_messages() {
    let mut messages = 0;
    for (path, bytes, text) in logs() {
        let scratch = Scratch::new();
        let outcome = scratch.import(bytes).remove(0);
        assert_eq!(outcome.error, None, "{}", path.display());
        let id = outcome.session_id.unwrap();
        assert!(scratch.export(&id) == text, "{}", path.display());
        let check = |entry: dsh_storage::view::Entry| match entry.event {
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                assert_eq!(attempt.stream_fault, None);
                let Some(message) = attempt.message else { return };
                let assembled = assemble(&attempt.stream);
                let blocks = if attempt.interrupted {
                    assembled.visible_blocks()
                } else {
                    assembled.blocks()
                };
                assert_eq!(blocks, message.content, "{} at {}", path.display(), entry.seq);
                messages += 1;
            }
            Event::Unreadable { kind } => panic!("{}: cannot read {kind}", path.display()),
            _ => {}
        };
        scratch.session(&id).unwrap().entries(0..u64::MAX, Streams::Include, check).unwrap();
    }
    assert_eq!(messages, 688);
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn packing_gives_the_records_that_upstream_wrote() {
    let mut streams = 0;
    for (_, _, text) in logs().iter().filter(|(_, _, text)| text.contains(r#""version":4"#)) {
        for event in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let Some(theirs) = event["data"].get("stream") else { continue };
            let records: Vec<Record> = serde_json::from_value(theirs.clone()).unwrap();
            assert_eq!(&serde_json::to_value(pack(&expand(&records))).unwrap(), theirs);
            streams += 1;
        }
    }
    assert!(streams > 500, "{streams}");
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn both_archives_come_back_with_the_same_entries() {
    fn entries(zip: Vec<u8>) -> Vec<(String, Vec<u8>)> {
        let mut archive = zip::ZipArchive::new(Cursor::new(zip)).unwrap();
        let entry = |index| {
            let (mut entry, mut bytes) = (archive.by_index(index).ok()?, Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            Some((entry.name().unwrap().into_owned(), bytes))
        };
        (0..).map_while(entry).collect()
    }
    for path in ["v0/export.zip", "v4/export.zip"].map(|name| logs_dir().join(name)) {
        let scratch = Scratch::new();
        let family = Selection {
            ids: import_path(&scratch, &path)[..1].to_vec(),
            all: false,
            descendants: true,
        }
        .resolve(&scratch)
        .unwrap();
        let ours =
            scratch.export_as(&family.iter().map(String::as_str).collect::<Vec<_>>(), Format::Zip);
        assert!(entries(ours) == entries(fs::read(&path).unwrap()), "{}", path.display());
    }
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn the_two_archives_keep_their_own_children_though_their_roots_share_an_id() {
    for order in [["v4", "v0"], ["v0", "v4"]] {
        let scratch = Scratch::new();
        for version in order {
            let archive = fs::read(logs_dir().join(version).join("export.zip")).unwrap();
            let options = ImportOptions { new_id: true, ..ImportOptions::default() };
            let outcomes = scratch.import_with(options, archive);
            let ids: Vec<_> = outcomes.into_iter().map(|log| log.session_id.unwrap()).collect();
            assert_eq!(scratch.children(&ids[0]).unwrap(), ids[1..]);
        }
        assert_eq!(scratch.children("main").unwrap().len(), 1);
    }
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn whole_homes_import_with_their_attachments_and_every_session_can_be_forked() {
    for (home, sessions) in [("v0/sdk", 11), ("v3/sdk", 11), ("v4/sdk", 11), ("v4/web", 5)] {
        let scratch = Scratch::new();
        let ids = import_path(&scratch, &logs_dir().join(home));
        assert_eq!(ids.len(), sessions);
        ids.iter().for_each(|id| scratch.fork(id, None, &format!("{id}-fork")).unwrap());
        assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
    }
}

#[test]
#[ignore = "needs DSH_TEST_DATA"]
fn the_size_corpus_takes_less_than_half_of_upstreams_space() {
    const UPSTREAM: f64 = 2_907_563.0;
    let scratch = Scratch::new();
    import_path(&scratch, &logs_dir().join("long"));
    scratch.reclaim().unwrap();
    let imported = UPSTREAM / scratch.stats().unwrap().disk_bytes as f64;
    scratch.compact(Effort::Strong).unwrap();
    let compacted = UPSTREAM / scratch.stats().unwrap().file_bytes as f64;
    scratch.compact(Effort::Archive).unwrap();
    let archived = UPSTREAM / scratch.stats().unwrap().file_bytes as f64;
    let ratios =
        format!("{imported:.2}x imported, {compacted:.2}x compacted, {archived:.2}x archived");
    println!("{ratios}");
    assert!(imported > 2.0, "{ratios}");
    // The figures of docs/storage.md. The margin is for file systems that count blocks differently.
    for (measured, reported) in [(imported, 2.30), (compacted, 2.54), (archived, 2.95)] {
        assert!(measured >= 0.97 * reported, "{ratios}, but {reported}x is reported");
    }
}
