use dsh_storage::model::{Assembler, Block, Record, TimedChunk, assemble, expand, pack};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::generate::{seeded, timed_chunks};
use crate::support::{Scratch, answer};

fn fold(chunks: &[TimedChunk]) -> Assembler {
    let mut assembler = Assembler::default();
    chunks.iter().for_each(|timed| assembler.push(&timed.chunk));
    assembler
}

fn timed(chunks: Value) -> Vec<TimedChunk> {
    let chunks: Vec<_> = serde_json::from_value(chunks).unwrap();
    (0..).zip(chunks).map(|(time, chunk)| TimedChunk { time, chunk }).collect()
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn packing_keeps_every_boundary_and_time(chunks in timed_chunks()) {
        prop_assert_eq!(expand(&pack(&chunks)), chunks);
    }

    #[test]
    fn packing_does_not_change_the_message(chunks in timed_chunks()) {
        prop_assert_eq!(assemble(&pack(&chunks)), fold(&chunks));
    }

    #[test]
    fn the_last_chunks_can_be_taken_from_their_records(chunks in timed_chunks(), cut: prop::sample::Index) {
        let mut accumulator = dsh_storage::model::Accumulator::default();
        chunks.iter().for_each(|timed| accumulator.push(timed.time, &timed.chunk));
        let cut = cut.index(chunks.len() + 1);
        prop_assert_eq!(expand(&accumulator.last(chunks.len() - cut)), &chunks[cut..]);
    }

    #[test]
    fn records_survive_json(chunks in timed_chunks()) {
        let records = pack(&chunks);
        let json = serde_json::to_string(&records).unwrap();
        prop_assert_eq!(serde_json::from_str::<Vec<Record>>(&json).unwrap(), records);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn attempts_survive_the_store_loose_and_sealed(attempts in proptest::collection::vec(timed_chunks(), 20)) {
        let scratch = Scratch::new();
        let seqs: Vec<_> = scratch.write("s", |journal| attempts.iter().map(|chunks| answer(journal, &pack(chunks))).collect());
        for _ in ["loose", "sealed"] {
            for (&seq, chunks) in seqs.iter().zip(&attempts) {
                let stored = scratch.session("s").unwrap().attempt(seq).unwrap();
                prop_assert_eq!(&expand(&stored.stream), chunks);
                prop_assert_eq!(assemble(&stored.stream), fold(chunks));
                prop_assert_eq!(&stored.message.unwrap().content, &fold(chunks).blocks());
            }
            scratch.seal("s").unwrap();
        }
    }
}

#[test]
fn the_first_block_end_wins_and_slots_keep_their_order_of_mention() {
    let chunks = timed(json!([
        {"type": "text-delta", "index": 7, "text": "draft"},
        {"type": "tool-call-delta", "index": 2, "id": "c", "name": "ls", "argumentsDelta": "{"},
        {"type": "block-end", "index": 7, "block": {"type": "text", "text": "final"}},
        {"type": "text-delta", "index": 7, "text": "late"},
        {"type": "block-end", "index": 7, "block": {"type": "text", "text": "second"}},
        {"type": "tool-call-delta", "index": 2, "id": "c", "name": "", "argumentsDelta": "}"},
        {"type": "block-start", "index": 5, "blockType": "tool-call"},
    ]));
    let expected = json!([
        {"type": "text", "text": "final"},
        {"type": "tool-call", "id": "c", "name": "ls", "arguments": "{}"},
        {"type": "tool-call", "id": "call-5", "name": "", "arguments": ""},
    ]);
    assert_eq!(json!(fold(&chunks).blocks()), expected);
}

#[test]
fn the_output_cap_drops_tool_calls_and_their_replay_state() {
    let assembler = fold(&timed(json!([
        {"type": "block-end", "index": 0, "block": {"type": "tool-call", "id": "c", "name": "ls", "arguments": "{}"}},
        {"type": "text-delta", "index": 1, "text": "so"},
        {"type": "finish", "reason": {"kind": "max-tokens"}, "replayState": {"blocks": ["call", "text"]}},
    ])));
    assert_eq!(assembler.blocks(), [Block::text("so")]);
    assert_eq!(assembler.replay_state(), Some(json!({"blocks": ["text"]})));
}

#[test]
fn a_cancel_keeps_only_visible_text() {
    let assembler = fold(&timed(json!([
        {"type": "reasoning-delta", "index": 0, "text": "hm"},
        {"type": "text-delta", "index": 1, "text": " \n"},
        {"type": "tool-call-delta", "index": 2, "id": "c", "argumentsDelta": "{}"},
    ])));
    assert_eq!(assembler.visible_blocks(), [Block::Reasoning { text: "hm".into() }]);
}

#[test]
fn a_name_sent_only_once_gives_two_runs() {
    let chunks = timed(json!([
        {"type": "tool-call-delta", "index": 0, "id": "c", "name": "ls", "argumentsDelta": ""},
        {"type": "tool-call-delta", "index": 0, "id": "c", "argumentsDelta": "{"},
        {"type": "tool-call-delta", "index": 0, "id": "c", "argumentsDelta": "}"},
    ]));
    let expected = r#"[{"type":"tool-call-chunks","time0":0,"index":0,"dt":[],"id":"c","name":"ls","args":[""]},{"type":"tool-call-chunks","time0":1,"index":0,"dt":[1],"id":"c","args":["{","}"]}]"#;
    assert_eq!(serde_json::to_string(&pack(&chunks)).unwrap(), expected);
}

#[test]
fn malformed_runs_are_rejected() {
    for run in [
        json!({"type": "text-chunks", "time0": 0, "index": 0, "dt": [], "texts": []}),
        json!({"type": "text-chunks", "time0": 0, "index": 0, "dt": [1], "texts": ["a"]}),
        json!({"type": "text-chunks", "time0": 1, "index": 0, "dt": [(1i64 << 53) - 1], "texts": ["a", "b"]}),
        json!({"type": "tool-call-chunks", "time0": 0, "index": 0, "dt": [], "id": "", "args": ["a"]}),
        json!({"type": "video-chunks", "time0": 0, "index": 0, "dt": [], "texts": ["a"]}),
    ] {
        assert!(serde_json::from_value::<Record>(run.clone()).is_err(), "{run}");
    }
}
