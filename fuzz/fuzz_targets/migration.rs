//! However the store of release 0.1 is damaged, neither a migration nor a salvage gives a wrong event,
//! and a migration that leaves a session out keeps the old file.
//!
//! Each three bytes of the input name a place among the file's bytes that are not zero, and its new value.
#![no_main]

use std::collections::HashSet;
use std::sync::LazyLock;

use dsh::storage::interchange::{Format, export, rescue_store};
use dsh::storage::{Store, StoreError};

const RELEASED: &[u8] = include_bytes!("../../storage/tests/fixtures/0.1/sessions.v1.redb.zst");
const EXPECTED: &str = include_str!("../../storage/tests/fixtures/0.1/expected.jsonl");

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| zstd::decode_all(RELEASED).unwrap());
static PLACES: LazyLock<Vec<usize>> =
    LazyLock::new(|| (0..FILE.len()).filter(|&at| FILE[at] != 0).collect());
static LINES: LazyLock<HashSet<&str>> = LazyLock::new(|| EXPECTED.lines().collect());

fn assert_events_are_known(bundle: Vec<u8>) {
    for line in String::from_utf8(bundle).unwrap().lines().filter(|line| line.contains(r#""seq"#)) {
        assert!(LINES.contains(line), "{line}");
    }
}

libfuzzer_sys::fuzz_target!(
    // The store catches redb's panics on damaged pages, but the fuzzer's hook would abort at them.
    init: drop(std::panic::take_hook()),
    |input: &[u8]| {
        let mut file = FILE.clone();
        for [high, low, byte] in input.as_chunks().0.iter().take(8) {
            file[PLACES[usize::from(u16::from_be_bytes([*high, *low])) % PLACES.len()]] = *byte;
        }
        let dir = tempfile::tempdir().unwrap();
        let old = dir.path().join("sessions.v1.redb");
        std::fs::write(&old, file).unwrap();

        let mut rescued = Vec::new();
        rescue_store(&old, &mut rescued, drop).ok();
        assert_events_are_known(rescued);

        match Store::migrate(dir.path(), &mut |_| {}) {
            Err(StoreError::CannotMigrate(_)) => assert!(old.exists()),
            outcome => {
                outcome.unwrap();
                let (store, mut bundle) = (Store::open(dir.path()).unwrap(), Vec::new());
                let ids = store.ids_starting_with("", usize::MAX).unwrap();
                let sessions = EXPECTED.matches(r#"{"type":"session","#).count();
                assert!(ids.len() == sessions || old.exists());
                export(&store, &ids, Format::Jsonl, &mut bundle).unwrap();
                assert_events_are_known(bundle);
            }
        }
    }
);
