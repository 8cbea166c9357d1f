use dsh_storage::interchange::{ImportOptions, Status};
use serde_json::Value;

use crate::import::frames;
use crate::support::{Scratch, lines_of, sample_log};

/// The salvaged log, and the notes on it.
fn salvaged(input: impl AsRef<[u8]>) -> (String, String) {
    let scratch = Scratch::new();
    let outcome =
        scratch.import_with(ImportOptions { salvage: true, ..Default::default() }, input).remove(0);
    assert_eq!(outcome.status, Status::Imported, "{outcome:?}");
    (scratch.export("s"), outcome.notes.join("\n"))
}

/// The rules of order that upstream applies on loading.
fn assert_loads(log: &str) {
    let (mut turn, mut step, mut in_turn, mut in_step) = (0, 0, false, false);
    let (mut announced, mut called, mut has_system) = (Vec::new(), Vec::new(), false);
    for (seq, line) in log.lines().skip(1).enumerate() {
        let event: Value = serde_json::from_str(line).unwrap();
        let (kind, data) = (event["type"].as_str().unwrap(), &event["data"]);
        assert_eq!(event["seq"], seq);
        let holds = match kind {
            "turn/start" => {
                !std::mem::replace(&mut in_turn, true) && {
                    (turn, step) = (turn + 1, 0);
                    data["turn"] == turn
                }
            }
            "step/start" => {
                in_turn && !std::mem::replace(&mut in_step, true) && {
                    step += 1;
                    data["step"] == step
                }
            }
            "turn/end" => std::mem::take(&mut in_turn) && !in_step && data["turn"] == turn,
            "step/end" => std::mem::take(&mut in_step) && announced.is_empty(),
            "system/message" => {
                has_system = true;
                in_step
            }
            "user/message" => has_system,
            "assistant/message" => {
                announced.extend(
                    data["message"]["content"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .filter_map(|block| block.get("id").cloned()),
                );
                in_step && data["step"] == step
            }
            "tool/call" => {
                called.push(event["seq"].clone());
                announced.contains(&data["callId"])
            }
            "tool/result" => {
                announced.pop().as_ref() == Some(&data["message"]["toolCallId"])
                    && called.pop().as_ref() == Some(&event["sourceEventSeqs"][0])
            }
            _ => true,
        };
        assert!(holds, "seq {seq} is out of place in\n{log}");
    }
}

#[test]
fn a_sound_log_is_left_as_it_is() {
    let log = sample_log();
    assert_eq!(salvaged(&log), (log, String::new()));
}

#[test]
fn the_loss_of_any_one_or_three_lines_gives_a_log_that_loads() {
    let log = sample_log();
    let count = log.lines().count();
    for (first, lost) in
        (1..count).map(|at| (at, 1)).chain((1..count - 3).step_by(2).map(|at| (at, 3)))
    {
        let mut lines: Vec<_> = log.lines().collect();
        lines.splice(first..first + lost, ["{\"type\":\"cut sho"]);
        let (mended, notes) = salvaged(lines_of(&lines));
        assert!(notes.contains(&format!("dropped line {}", first + 1)), "{notes}");
        assert_loads(&mended);
        assert_eq!(mended.contains("welcome"), lines_of(&lines).contains("welcome"));
    }
}

#[test]
fn a_rewound_seq_keeps_the_later_branch() {
    let log = sample_log();
    let lines: Vec<_> = log.lines().collect();
    let stale = lines_of(&lines[..10]).replace("morning", "stale");
    let (mended, notes) = salvaged(stale + &lines_of(&lines[7..]));
    assert_eq!(mended, log);
    assert!(notes.contains("line 11: seq rewinds to 6"), "{notes}");
}

#[test]
fn one_wrong_seq_does_not_cost_the_events_before_it() {
    let log = sample_log();
    assert_eq!(salvaged(log.replace(r#""seq":21,"#, r#""seq":1,"#)).0, log);
}

#[test]
fn a_bad_frame_is_refused_and_with_salvage_dropped() {
    let log = sample_log();
    let mut frames = frames(&log);
    frames[7][30] ^= 0x10;
    assert!(
        Scratch::new().import(frames.concat())[0].code
            == Some(dsh_storage::interchange::FailureCode::Damaged)
    );
    let (mended, notes) = salvaged(frames.concat());
    assert!(notes.starts_with("dropped the zstd frame at byte"), "{notes}");
    assert_loads(&mended);
    assert_eq!(mended.lines().count(), log.lines().count() - 1);
}
