use dsh_storage::StoreError;
use dsh_storage::codec::Streams;
use dsh_storage::model::{Chunk, Failure, Role, TimedChunk, expand};
use dsh_storage::store::{Append, PageRequest};
use dsh_storage::view::{Settled, Totals, TurnEnd};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::generate::{Happening, happenings, seeded, write_log};
use crate::support::{Scratch, answer, begin_turn, lines_of, sample_log, turn, words};

fn history(scratch: &Scratch, id: &str) -> Vec<(Role, String)> {
    let journal = scratch.session(id).unwrap().journal().unwrap();
    journal.state().surface().iter().map(|(_, message)| (message.role, message.text())).collect()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn every_format_tells_the_same_story(happenings in happenings()) {
        let scratch = Scratch::holding(&(0..=4).map(|version| write_log(&format!("v{version}"), version, &happenings)).collect::<String>());
        for id in ["v0", "v1", "v2", "v3"] {
            prop_assert_eq!(history(&scratch, id), history(&scratch, "v4"));
        }
    }
}

#[test]
fn whole_numbers_spelled_with_a_point_read_the_same() {
    let log = sample_log();
    let respelled = ["turn", "step", "index"].iter().fold(log.clone(), |log, key| {
        log.replace(&format!(r#""{key}":1,"#), &format!(r#""{key}":1.0,"#))
            .replace(r#""index":0,"#, r#""index":0e0,"#)
    });
    let [plain, respelled] = [log, respelled].map(|log| Scratch::holding(&log));
    assert_eq!(history(&respelled, "s"), history(&plain, "s"));
    let totals =
        |scratch: &Scratch| scratch.session("s").unwrap().stats_of(0..u64::MAX).unwrap().totals;
    assert_eq!(totals(&respelled), totals(&plain));
}

#[test]
fn a_replacement_takes_the_place_of_what_it_covers() {
    let prompt = |text: &str| Happening::Prompt(text.into());
    let log = write_log(
        "s",
        4,
        &[prompt("a"), prompt("b"), prompt("c"), Happening::Summary(1), prompt("d")],
    );
    let texts: Vec<_> =
        history(&Scratch::holding(&log), "s").into_iter().map(|(_, text)| text).collect();
    assert_eq!(texts, ["a", "In short.", "d"]);
}

#[test]
fn a_v0_attempt_is_found_by_its_message_or_any_chunk() {
    let chunks = expand(&words("one two three"));
    let scratch = Scratch::holding(&write_log(
        "s",
        0,
        &[Happening::Prompt("hi".into()), Happening::Answer(chunks.clone())],
    ));
    let session = scratch.session("s").unwrap();
    for seq in 3..=6 {
        assert_eq!(expand(&session.attempt(seq).unwrap().stream), chunks);
    }
    assert!(session.attempt(2).is_err());
    let page = session.page_from(4..6, Streams::Include, usize::MAX).unwrap();
    let event = json!({"type": "assistant/chunk", "seq": 4, "time": chunks[1].time, "data": {"turn": 1, "step": 1, "chunk": chunks[1].chunk}});
    assert_eq!((page.events.len(), &page.events[0]), (2, &event.to_string()));
}

#[test]
fn a_fork_of_an_old_format_is_v4_with_the_same_history() {
    let story = [
        Happening::Prompt("hi".into()),
        Happening::Answer(expand(&words("hello there"))),
        Happening::NextTurn,
        Happening::Prompt("and?".into()),
    ];
    let scratch = Scratch::holding(&write_log("old", 0, &story));
    scratch.fork("old", None, "new").unwrap();
    assert_eq!(scratch.session("new").unwrap().info().version, 4);
    assert_eq!(history(&scratch, "new")[1..], history(&scratch, "old"));
}

#[test]
fn pages_are_capped_by_messages_and_bytes_and_join_up() {
    let log = sample_log();
    let scratch = Scratch::holding(&log);
    let session = scratch.session("s").unwrap();
    for (max_messages, max_bytes) in [(1, usize::MAX), (3, usize::MAX), (99, 700), (99, 0)] {
        let (mut events, mut before) = (Vec::new(), None);
        while before != Some(0) {
            let page = session
                .page(PageRequest { before, max_messages, max_bytes, streams: Streams::Include })
                .unwrap();
            assert!(page.events.len() == 1 || page.events.concat().len() <= max_bytes);
            let is_message = |event: &&String| {
                event.starts_with(r#"{"type":"user/"#)
                    || event.starts_with(r#"{"type":"assistant/m"#)
            };
            assert!(page.events.iter().filter(is_message).count() <= max_messages);
            before = Some(page.seqs.start);
            events.splice(0..0, page.events);
        }
        assert_eq!(events, log.lines().skip(1).collect::<Vec<_>>());
    }
}

#[test]
fn streams_are_left_out_on_request() {
    let scratch = Scratch::holding(&sample_log());
    let read = |streams| -> Value {
        serde_json::from_str(
            &scratch.session("s").unwrap().page_from(6..7, streams, 1).unwrap().events[0],
        )
        .unwrap()
    };
    let mut whole = read(Streams::Include);
    assert!(whole["data"].as_object_mut().unwrap().shift_remove("stream").is_some());
    assert_eq!(read(Streams::Omit), whole);
}

#[test]
fn a_retry_does_not_reset_the_time_to_first_token() {
    let scratch = Scratch::new();
    let at = |time, chunk| TimedChunk { time, chunk };
    scratch.write("s", |journal| {
        journal.freeze_time(Some(1000));
        begin_turn(journal, "", Vec::new());
        let thought = Chunk::ReasoningDelta { index: 0, text: "hm".into() };
        let failed = [
            at(1050, Chunk::text(0, "")),
            at(1100, thought),
            at(1150, Chunk::failed(Failure::new("SERVER", "no"))),
        ];
        journal.settle(&Settled::failed(&dsh_storage::model::pack(&failed)));
        journal.freeze_time(Some(2000));
        let usage = serde_json::from_value(
            json!({"type": "usage", "usage": {"inputTokens": 5, "outputTokens": 9}}),
        )
        .unwrap();
        answer(
            journal,
            &dsh_storage::model::pack(&[at(1700, Chunk::text(0, "Hi")), at(1900, usage)]),
        );
        journal.end_turn(&TurnEnd::Completed);
    });
    let (stats, _) = scratch.session("s").unwrap().stats().unwrap();
    let expected = Totals {
        turns: 1,
        steps: 1,
        llm_ms: 1000,
        ttft_ms: 100,
        ttft_steps: 1,
        first_text_ms: 700,
        first_text_steps: 1,
        decode_ms: 900,
        decode_tokens: 9,
        deltas: 3,
        input_tokens: 5,
        output_tokens: 9,
        ..Totals::default()
    };
    assert_eq!(stats.totals, expected);
    let times: Vec<_> = stats
        .attempts
        .iter()
        .map(|a| (a.outcome.name(), a.first_delta_ms, a.first_text_ms, a.end_ms))
        .collect();
    assert_eq!(times, [("failed", Some(100), None, 0), ("answered", Some(700), Some(700), 1000)]);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn figures_from_a_stored_tally_are_those_that_reading_the_log_gives(
        story in happenings(), version in 0_u8..5,
    ) {
        let scratch = Scratch::holding(&write_log("s", version, &story));
        let session = scratch.session("s").unwrap();
        let mut read = Vec::new();
        session.entries(0..u64::MAX, Streams::Include, |entry| {
            read.extend(entry.event.into_attempt().map(|attempt| {
                let failure = attempt.finish().and_then(|reason| reason.failure()).cloned();
                (entry.seq, attempt.at.step, attempt.outcome(), failure)
            }));
        }).unwrap();
        let (tallied, usage) = session.stats().unwrap();
        let listed = tallied.attempts.iter().map(|it| (it.seq, it.step, it.outcome, it.failure.clone()));
        prop_assert_eq!(listed.collect::<Vec<_>>(), read);
        prop_assert_eq!(usage.jsonl, scratch.export("s").len() as u64);
        // The first event starts a turn, and adds to no figure.
        prop_assert_eq!(json!(session.stats_of(1..u64::MAX).unwrap()), json!(tallied));
    }
}

#[test]
fn a_stale_writer_and_an_unreadable_event_are_refused() {
    let log = sample_log();
    let scratch = Scratch::holding(&log);
    let mut stale = scratch.session("s").unwrap().journal().unwrap();
    scratch.write("s", |journal| turn(journal, "First.", "Yes."));
    turn(&mut stale, "Second.", "No.");
    assert!(matches!(scratch.append(stale.take()).wait(), Err(StoreError::Conflict(_))));

    let next = scratch.session("s").unwrap().info().events;
    for line in ["{".to_owned(), json!({"type": "x", "seq": next + 1, "time": 0}).to_string()] {
        let append = Append { lines: vec![line], ..Append::new("s", next) };
        assert!(matches!(scratch.append(append).wait(), Err(StoreError::Invalid(_))));
    }
    assert!(scratch.export("s").starts_with(&lines_of(&log.lines().collect::<Vec<_>>())));
}

#[test]
fn listing_pages_through_sessions_by_their_last_event() {
    let scratch = Scratch::new();
    for (id, time) in [("a", 30), ("b", 10), ("c", 20), ("b", 40)] {
        scratch.write(id, |journal| {
            journal.freeze_time(Some(time));
            turn(journal, &format!("About {id}\n at {time}"), "Fine.");
        });
    }
    let first = scratch.list(None, 2).unwrap();
    let rest = scratch.list(first.next_cursor.as_deref(), 2).unwrap();
    let titles: Vec<_> = first
        .sessions
        .iter()
        .chain(&rest.sessions)
        .map(|info| info.title.as_deref().unwrap())
        .collect();
    assert_eq!(
        (titles, rest.next_cursor),
        (vec!["About b at 10", "About a at 30", "About c at 20"], None)
    );
}

#[test]
fn a_seed_of_prompts_alone_still_counts_as_inherited() {
    let header =
        json!({"type": "session", "version": 0, "id": "s", "createdAt": 1, "seedLength": 1});
    let prompt = json!({"type": "user/message", "seq": 0, "time": 1, "data": {"content": []}});
    let scratch = Scratch::holding(&format!("{header}\n{prompt}\n"));
    assert_eq!(scratch.session("s").unwrap().stats().unwrap().0.inherited, Some(Totals::default()));
}
