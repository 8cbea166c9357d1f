//! Runs the tests that are JavaScript, in `tests/browser`.

use dsh::storage::model::{assemble, pack};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::generate::{seeded, timed_chunks};
use crate::support::in_repository;

fn node(script: &str) -> std::process::Command {
    let mut command = std::process::Command::new("node");
    command.arg(in_repository(script)).env("DSH_BINARY", env!("CARGO_BIN_EXE_dsh"));
    command
}

#[test]
#[ignore = "needs node"]
fn the_pages_fold_agrees_with_the_assembler() {
    let mut runner = TestRunner::new(seeded(1));
    let case = |_| {
        let chunks = timed_chunks().new_tree(&mut runner).unwrap().current();
        json!({"stream": pack(&chunks), "blocks": assemble(&pack(&chunks)).blocks(), "chunks": chunks})
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, (0..2000).map(case).collect::<serde_json::Value>().to_string()).unwrap();
    assert!(
        node("tests/browser/fold.test.js")
            .env("DSH_CASES", file.path())
            .status()
            .unwrap()
            .success()
    );
}

#[test]
#[ignore = "needs npm ci and Chromium"]
fn the_page_works_in_chromium() {
    for subject in ["page", "truth", "actions", "finding", "looks"] {
        assert!(
            node(&format!("tests/browser/{subject}.test.js")).status().unwrap().success(),
            "{subject}"
        );
    }
}

#[test]
#[ignore = "needs npm ci and Chromium"]
fn an_exported_page_works_with_no_server() {
    assert!(node("tests/browser/shared.test.js").status().unwrap().success());
}

#[test]
#[ignore = "needs npm ci"]
fn the_ai_sdks_chat_works_unmodified() {
    assert!(node("tests/browser/ai-sdk.test.js").status().unwrap().success());
}

#[test]
#[ignore = "needs npm ci and Chromium"]
fn the_example_assistant_works_in_chromium() {
    assert!(node("tests/browser/assistant.test.js").status().unwrap().success());
}
