//! Settings: gone once they are replaced, and carried by an export only if the log lacks them.

use dsh_storage::ContentId;
use dsh_storage::codec::Effort;
use dsh_storage::interchange::{ImportOptions, Status};

use crate::support::{Scratch, sample_log, turn};

fn configure(scratch: &Scratch, id: &str, settings: &str) {
    scratch.write(id, |journal| journal.unsaved().settings = Some(settings.to_owned()));
}

fn settings_line(settings: &str) -> String {
    format!("{{\"type\":\"settings\",\"settings\":{settings}}}\n")
}

#[test]
fn replaced_settings_leave_the_file_once_no_fork_has_them() {
    const SECRET: &str = r#"{"system":"x9Qz7LmW2vKp4RtY"}"#;
    let scratch = Scratch::new();
    let is_in_file = || {
        scratch.compact(Effort::Quick).unwrap();
        memchr::memmem::find(&scratch.file_bytes(), SECRET.as_bytes()).is_some()
    };
    configure(&scratch, "s", SECRET);
    scratch.write("s", |journal| turn(journal, "Hello.", "Hi."));
    scratch.fork("s", None, "fork").unwrap();
    configure(&scratch, "s", "{}");
    assert!(is_in_file());
    assert_eq!(scratch.session("fork").unwrap().settings().unwrap().unwrap(), SECRET);
    configure(&scratch, "fork", "{}");
    assert!(!is_in_file());
}

#[test]
fn settings_that_a_longer_log_replaces_are_removed() {
    let (log, old) = (sample_log(), r#"{"model":"old"}"#);
    let start: String = log.split_inclusive('\n').take(9).collect();
    let scratch = Scratch::holding(&(start + &settings_line(old)));
    assert!(scratch.has_attachment(ContentId::of(old.as_bytes())).unwrap());
    assert!(scratch.import(&log)[0].notes[0].contains("settings replace"));
    assert!(!scratch.has_attachment(ContentId::of(old.as_bytes())).unwrap());
    assert_eq!(scratch.export("s"), log);
}

#[test]
fn a_reader_that_is_overtaken_by_a_change_of_settings_sees_no_damage() {
    let scratch = Scratch::new();
    configure(&scratch, "s", "old");
    let session = scratch.session("s").unwrap();
    configure(&scratch, "s", "new");
    assert_eq!(session.settings().unwrap().unwrap(), "new");
}

#[test]
fn a_settings_line_comes_back_with_the_same_bytes_even_through_salvage() {
    let bundle = sample_log() + &settings_line(r#"{ "temperature": 1.50, "later": "\ud83d" }"#);
    for salvage in [false, true] {
        let scratch = Scratch::new();
        let outcomes =
            scratch.import_with(ImportOptions { salvage, ..Default::default() }, &bundle);
        assert_eq!(outcomes[0].notes, [""; 0]);
        assert_eq!(scratch.export("s"), bundle);
    }
}

#[test]
fn settings_that_the_service_could_not_use_are_refused_by_name() {
    let scratch = Scratch::new();
    for (settings, cause) in [
        (r#"{"temperature":"hot"}"#, r#""temperature" is not valid"#),
        (r#"{"tools":[{"name":"mcp__files__read"}]}"#, r#""tools" is not valid"#),
        ("[]", "expected a map"),
    ] {
        let outcome = scratch.import(sample_log() + &settings_line(settings)).remove(0);
        assert_eq!(outcome.status, Status::Failed);
        assert!(outcome.error.as_ref().unwrap().contains(cause), "{outcome:?}");
    }
}
