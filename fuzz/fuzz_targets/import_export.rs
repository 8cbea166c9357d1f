//! Whatever imports can be read, and exports as it came. Whatever is salvaged imports.
#![no_main]

use std::sync::LazyLock;

use dsh::storage::Store;
use dsh::storage::interchange::{Format, ImportOptions, Importer, Outcome, export};

static STORE: LazyLock<Store> =
    LazyLock::new(|| Store::open(&tempfile::tempdir().unwrap().keep()).unwrap());

fn import(input: &[u8], options: ImportOptions) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let mut importer = Importer::new(&STORE, options, |outcome| outcomes.push(outcome));
    importer.import("input", input, None);
    importer.finish();
    outcomes
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let salvaged =
        import(input, ImportOptions { sync: false, salvage: true, dry_run: true, new_id: true });
    assert!(
        salvaged.iter().all(|outcome| outcome.session_id.is_none() || outcome.error.is_none()),
        "{salvaged:?}"
    );

    let outcomes = import(input, ImportOptions::default());
    if let [Outcome { session_id: Some(id), error: None, notes, .. }] = &outcomes[..] {
        let mut exported = Vec::new();
        export(&STORE, std::slice::from_ref(id), Format::Jsonl, &mut exported).unwrap();
        let is_unframed = |line: &[u8]| {
            line.starts_with(b"{")
                && line.ends_with(b"}\n")
                && !line.starts_with(br#"{"type":"attachment"#)
                // A settings line is written anew, and not at all if the log shows the same.
                && !String::from_utf8_lossy(line).contains(r#""settings""#)
        };
        if notes.is_empty() && input.split_inclusive(|byte| *byte == b'\n').all(is_unframed) {
            assert_eq!(String::from_utf8_lossy(&exported), String::from_utf8_lossy(input));
        }
        let session = STORE.session(id).unwrap();
        session.stats().unwrap();
        session.journal().unwrap().repair(&[]);
    }
    for id in STORE.ids_starting_with("", usize::MAX).unwrap() {
        STORE.delete(&id).wait().unwrap();
    }
});
