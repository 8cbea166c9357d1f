//! What is stored once, and what a delete leaves.

use dsh_storage::codec::Effort;
use dsh_storage::model::{Block, Chunk, TimedChunk, ToolCall, expand};
use dsh_storage::view::Inbox;
use dsh_storage::{ContentId, model::Message};
use serde_json::Value;

use crate::generate::{Happening, write_log};
use crate::support::{Scratch, begin_turn, image_turn, noise, tool_turn, turn, words};

const LEN: usize = 60_000;

fn stored(scratch: &Scratch) -> usize {
    scratch.stats().unwrap().storage.stored() as usize
}

#[test]
fn an_answer_is_stored_once_in_every_format_even_if_its_arguments_were_minified() {
    let text = noise(1, LEN);
    let delta = |piece: &str| Chunk::ToolCallDelta {
        index: 0,
        id: "c".into(),
        name: None,
        arguments_delta: piece.into(),
    };
    let call = ToolCall {
        id: "c".into(),
        name: "write".into(),
        arguments: format!(r#"{{"text":"{text}\" "}}"#),
    };
    let end = Chunk::BlockEnd { index: 0, block: Block::ToolCall(call).into() };
    let streamed = format!(r#"{{"text": "{text}\" "}}"#);
    let call_chunks = streamed
        .split_inclusive(' ')
        .map(delta)
        .chain([end])
        .map(|chunk| TimedChunk { time: 0, chunk });
    for chunks in [expand(&words(&text)), call_chunks.collect()] {
        for version in [0, 4] {
            let scratch =
                Scratch::holding(&write_log("s", version, &[Happening::Answer(chunks.clone())]));
            assert!(stored(&scratch) < LEN, "v{version}: {}", stored(&scratch));
        }
    }
}

#[test]
fn prompts_and_images_are_stored_once_and_go_with_their_last_user() {
    let (scratch, system, image) = (Scratch::new(), noise(1, LEN), noise(2, LEN));
    for id in ["a", "b", "c"] {
        scratch.write(id, |journal| image_turn(journal, &system, image.as_bytes()));
    }
    scratch.compact(Effort::Quick).unwrap();
    assert!(stored(&scratch) < 2 * LEN);
    for id in ["a", "b", "c"] {
        assert!(scratch.has_attachment(ContentId::of(image.as_bytes())).unwrap());
        scratch.delete(id).wait().unwrap();
    }
    assert_eq!(stored(&scratch), 0);
}

#[test]
fn a_fork_shares_its_parent_whether_made_here_or_imported() {
    let scratch = Scratch::new();
    scratch.write("parent", |journal| turn(journal, "Go.", &noise(1, LEN)));
    let alone = stored(&scratch);
    scratch.fork("parent", None, "fork").unwrap();
    assert!(stored(&scratch) < alone + 1000);
    assert!(stored(&Scratch::holding(&(scratch.export("parent") + &scratch.export("fork")))) < LEN);
}

#[test]
fn a_fork_in_mid_turn_closes_it_and_drops_waiting_prompts() {
    let scratch = Scratch::new();
    scratch.write("parent", |journal| {
        journal.enqueue(Inbox::NextTurn, Message::user(vec![Block::text("Later.")]));
        tool_turn(journal);
    });
    scratch.fork("parent", Some(7), "fork").unwrap();
    let (parent, fork) = (scratch.export("parent"), scratch.export("fork"));
    assert!(fork.lines().skip(1).take(8).eq(parent.lines().skip(1).take(8)));
    let added: Vec<Value> =
        fork.lines().skip(9).map(|line| serde_json::from_str(line).unwrap()).collect();
    let kinds: Vec<_> = added.iter().map(|event| event["type"].as_str().unwrap()).collect();
    assert_eq!(
        kinds,
        [
            "session/end-seed",
            "tool/call",
            "tool/result",
            "step/end",
            "turn/end",
            "agent/inbox/spliced"
        ]
    );
    assert_eq!(
        (&added[0]["data"]["inherited"], &added[4]["data"]["reason"]["kind"]),
        (&true.into(), &"forked".into())
    );
    assert!(fork.lines().next().unwrap().contains(r#""parentSession":"parent","isSeeded":true"#));
}

#[test]
fn deleted_text_is_gone_from_the_file_after_compaction_but_a_fork_keeps_its_part() {
    let (scratch, secret) = (Scratch::new(), "x9Qz7LmW2vKp4RtY");
    scratch.write("parent", |journal| turn(journal, "Hello.", "Hi."));
    scratch.fork("parent", None, "fork").unwrap();
    scratch.write("parent", |journal| begin_turn(journal, "Be brief.", vec![Block::text(secret)]));
    let (fork, in_file) = (scratch.export("fork"), || {
        memchr::memmem::find(&scratch.file_bytes(), secret.as_bytes()).is_some()
    });
    assert!(in_file());
    scratch.seal("parent").unwrap();
    scratch.delete("parent").wait().unwrap();
    scratch.compact(Effort::Strong).unwrap();
    assert!(!in_file());
    assert_eq!(scratch.export("fork"), fork);
}

#[test]
fn a_quiet_session_is_sealed_without_being_asked() {
    let scratch = Scratch::new();
    scratch.write("s", |journal| turn(journal, "Go.", &"the same words again ".repeat(3000)));
    let (log, loose) = (scratch.export("s"), stored(&scratch));
    let sealed = (0..300).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        stored(&scratch) < loose / 10
    });
    assert!(sealed);
    assert_eq!(scratch.export("s"), log);
}

#[test]
fn a_chain_of_forks_takes_space_in_proportion_to_its_depth_and_goes_with_its_last_fork() {
    let scratch = Scratch::new();
    scratch.write("0", |journal| turn(journal, "Go.", "Gone."));
    let mut sizes = Vec::new();
    for depth in 1..=300 {
        scratch.fork(&(depth - 1).to_string(), None, &depth.to_string()).unwrap();
        if depth % 100 == 0 {
            sizes.push(scratch.compact(Effort::Quick).unwrap().bytes_after);
        }
    }
    assert!(sizes[2] - sizes[1] < 100 * 600, "{sizes:?}");

    let exported: usize = (0..=300).map(|depth| scratch.export(&depth.to_string()).len()).sum();
    let stats = scratch.stats().unwrap();
    assert_eq!((stats.storage.jsonl, stats.totals.turns), (exported as u64, 1));
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);

    let deepest = scratch.export("300");
    (0..300).for_each(|depth| scratch.delete(&depth.to_string()).wait().unwrap());
    assert_eq!(scratch.export("300"), deepest);
    scratch.delete("300").wait().unwrap();
    assert_eq!(stored(&scratch), 0);
}

#[test]
fn the_stores_totals_are_the_sum_of_its_sessions_own_wherever_they_were_forked() {
    let scratch = Scratch::holding(&crate::support::sample_log());
    scratch.write("s", |journal| {
        journal.start_turn();
        for _ in 0..2 {
            journal.start_step();
            journal.end_step();
        }
    });
    let mut expected = scratch.session("s").unwrap().stats().unwrap().0.totals;
    for seq in 0..scratch.session("s").unwrap().info().events {
        scratch.fork("s", Some(seq), &seq.to_string()).unwrap();
        expected += &scratch.session(&seq.to_string()).unwrap().stats().unwrap().0.own.unwrap();
    }
    assert_eq!(scratch.stats().unwrap().totals, expected);
}
