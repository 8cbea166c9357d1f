//! Inputs that are small, or simple, and would cost a great deal.

use std::io::Write;

use dsh_storage::interchange::{FailureCode, ImportOptions, Status};
use dsh_storage::limits;
use dsh_storage::log::Header;

use crate::support::{Scratch, sample_log};

fn header(id: &str) -> String {
    format!("{}\n", Header::new(id, 1).line())
}

#[test]
fn a_good_log_is_imported_after_more_failures_than_are_listed() {
    let outcomes = Scratch::new().import("{\"type\":\"session\"}\n".repeat(150) + &header("good"));
    let ending: Vec<_> = outcomes[100..].iter().map(|log| (log.status, log.unlisted)).collect();
    assert_eq!(ending, [(Status::Imported, None), (Status::Failed, Some(50))]);
}

#[test]
fn salvage_gives_up_before_it_makes_up_events_without_end() {
    let far_apart = |n: u64| {
        let (seq, turn) = (n * 2 + 1, (n + 1) * 9999);
        format!(
            "{{\"type\":\"turn/start\",\"seq\":{seq},\"time\":1,\"data\":{{\"turn\":{turn}}}}}\n"
        )
    };
    let log = header("s") + &(0..1000).map(far_apart).collect::<String>();
    let options = ImportOptions { salvage: true, ..ImportOptions::default() };
    let outcome = Scratch::new().import_with(options, log).remove(0);
    assert!(outcome.error.unwrap().contains("would be made up"));
    assert!(outcome.notes.len() <= limits::REPORTED_NOTES + 1);
}

#[test]
fn lines_around_the_length_at_which_imports_take_turns_come_back_the_same() {
    let event = |(seq, len): (usize, usize)| {
        let start = format!("{{\"type\":\"note\",\"seq\":{seq},\"time\":1,\"data\":\"");
        format!("{start}{}\"}}\n", "a".repeat(len - start.len() - 3))
    };
    const LIGHT: usize = limits::LIGHT_LINE_BYTES;
    let lengths = [LIGHT - 1, LIGHT, LIGHT + 1, 99, 2 * LIGHT, 2 * LIGHT + 1];
    let log = header("s") + &lengths.into_iter().enumerate().map(event).collect::<String>();
    let scratch = Scratch::holding(log.trim_end());
    assert!(scratch.export("s") == log);
    assert_eq!(scratch.import(&log)[0].status, Status::Unchanged);
}

/// One frame whose size is not known beforehand, as `zstd --long` makes of a pipe.
fn with_window(window_log: u32, text: &str) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(window_log).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_file_compressed_with_a_wide_window_is_still_read() {
    let log = sample_log();
    let (first, rest) = log.split_at(log.len() / 2);
    let wide_later = [with_window(20, first), with_window(30, rest)].concat();
    for input in [with_window(27, &log), with_window(30, &log), with_window(31, &log), wide_later] {
        for salvage in [false, true] {
            let scratch = Scratch::new();
            scratch.import_with(ImportOptions { salvage, ..ImportOptions::default() }, &input);
            assert_eq!(scratch.export("s"), log);
        }
    }
}

#[test]
fn a_frame_that_outgrows_the_window_we_hold_is_refused_but_not_as_damaged() {
    let blank_lines = (" ".repeat(100_000) + "\n").repeat(90);
    let outgrown = [with_window(20, &header("s")), with_window(30, &blank_lines)].concat();
    // The header of a frame that is one window of 1 GiB.
    let declared = vec![0x28, 0xB5, 0x2F, 0xFD, 0xA0, 0, 0, 0, 0x40, 0, 0, 0];
    for (input, cause) in [(outgrown, "more than 8 MiB"), (declared, "more than 128 MiB")] {
        let outcome = Scratch::new().import(input).remove(0);
        assert_eq!(outcome.code, Some(FailureCode::Other), "{outcome:?}");
        assert!(outcome.error.unwrap().contains(cause));
    }
}

#[test]
fn a_child_that_waits_for_its_parent_keeps_its_line_numbers_and_its_torn_tail() {
    let scratch = Scratch::holding(&header("parent"));
    let child = |id| format!("{}\n", Header::new("parent", 1).fork(id, 2).line());
    let outcomes = scratch.import(child("torn") + "{\"type\":");
    assert!(outcomes[0].notes[0].starts_with("torn tail"));
    let outcomes = scratch.import(header("other") + &child("bad") + "\n\noops\n");
    assert!(outcomes[1].error.as_ref().unwrap().starts_with("line 5: not valid JSON"));
}

#[test]
fn a_line_of_millions_of_values_is_refused_unless_it_is_an_answer() {
    let scratch = Scratch::new();
    let many = "0,".repeat(limits::LINE_VALUES);
    let error_of = |id, kind: &str, time: &str, data: &str| {
        let event = format!("{{\"type\":\"{kind}\",\"seq\":0,\"time\":{time},\"data\":{data}}}\n");
        scratch.import(header(id) + &event).remove(0).error
    };
    let (list, text) = (format!("[{many}0]"), format!(r#""\\\"{many}""#));
    assert!(error_of("list", "note", "1", &list).unwrap().contains("1000000 JSON values"));
    assert!(error_of("time", "note", &text, "0").unwrap().contains("a time is a string"));
    assert_eq!(error_of("text", "note", "1", &text), None);
    assert_eq!(error_of("answer", "assistant/attempt", "1", &list), None);
}
