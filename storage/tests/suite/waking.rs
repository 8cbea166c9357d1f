//! What a session's next holder finds.

use dsh_storage::log::Summary;
use dsh_storage::model::Block;
use dsh_storage::now_ms;
use dsh_storage::view::{Hold, Journal, State, TurnProgress};

use crate::support::{Scratch, begin_turn, noise, tool_turn, turn};

fn summarise(journal: &mut Journal) {
    journal.start_summary();
    let all = 1..journal.state().surface().len();
    journal.finish_summary(all, Summary::default(), "So far.".to_owned());
}

fn as_json(state: State) -> serde_json::Value {
    let mut json = serde_json::json!(state);
    json["call_ids"].as_array_mut().unwrap().sort_by_key(ToString::to_string);
    json
}

#[test]
fn a_checkpoint_gives_the_state_that_the_log_does_to_a_session_and_its_forks() {
    let scratch = Scratch::new();
    for round in 0..2 {
        scratch.write("s", |journal| {
            tool_turn(journal);
            turn(journal, &noise(round, 20_000), "Noted.");
            summarise(journal);
            journal.checkpoint_if_due();
            assert!(journal.unsaved().checkpoint.is_some());
        });
        scratch.write("s", |journal| {
            turn(journal, "And?", "So.");
            journal.checkpoint_if_due();
            assert!(
                journal.unsaved().checkpoint.is_none(),
                "the replaced messages were read again"
            );
        });
    }
    scratch.fork("s", None, "fork").unwrap();
    let (saved, unsaved) =
        (scratch.session("fork").unwrap(), Scratch::holding(&scratch.export("fork")));
    for events in 0..=saved.info().events {
        let folded = unsaved.session("fork").unwrap().state_at(events).unwrap();
        assert_eq!(as_json(saved.state_at(events).unwrap()), as_json(folded), "at {events}");
    }
}

#[test]
fn a_cut_turn_goes_on_once_within_ten_minutes_or_while_its_calls_wait() {
    let minutes_ago = |minutes: i64| now_ms() - minutes * 60_000;
    let cut = |minutes| TurnProgress { saved_at: minutes_ago(minutes), ..TurnProgress::default() };
    let held = |hold, until| TurnProgress {
        held_calls: vec![("c".into(), hold)],
        calls_wait_until: minutes_ago(until),
        ..cut(30)
    };
    for (progress, goes_on) in [
        (Some(cut(9)), true),
        (Some(cut(11)), false),
        (Some(TurnProgress { was_resumed: true, ..cut(0) }), false),
        (Some(held(Hold::Approval, -1)), true),
        (Some(held(Hold::Result, 1)), false),
        (Some(held(Hold::Start, -1)), false),
        (None, false),
    ] {
        let scratch = Scratch::new();
        scratch.write("s", |journal| {
            begin_turn(journal, "", vec![Block::text("Go.")]);
            (journal.unsaved().active, journal.unsaved().progress) = (Some(true), progress.clone());
        });
        assert!(!scratch.take_lease("s").unwrap().journal.state().turn_open);
        scratch.close_abandoned_turns();
        let lease = scratch.take_lease_resuming("s", true).unwrap();
        let outcome = (lease.resumed.is_some(), lease.journal.state().turn_open);
        assert_eq!(outcome, (goes_on, goes_on), "{progress:?}");
    }
}
