use std::fs;
use std::path::Path;

use dsh_storage::codec::Effort;
use dsh_storage::interchange::{Format, export};
use dsh_storage::view::Inbox;
use dsh_storage::{Store, StoreError};

use crate::support::{Scratch, begin_turn, noise, turn, words};

fn flip_within(file: &Path, needle: &[u8]) {
    let mut bytes = fs::read(file).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&bytes, needle).collect();
    assert!(!places.is_empty());
    places.iter().for_each(|at| bytes[at + 2] ^= 1);
    fs::write(file, bytes).unwrap();
}

fn try_export(store: &Store, id: &str) -> Result<Vec<u8>, String> {
    let mut out = Vec::new();
    export(store, &[id.to_owned()], Format::Jsonl, &mut out)
        .map(|()| out)
        .map_err(|error| error.to_string())
}

fn two_sessions() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("hurt", |journal| turn(journal, "Opening words", "Zyxwvutsrq."));
    scratch.write("sound", |journal| turn(journal, "Hello.", "Hi."));
    scratch
}

#[test]
fn a_flipped_byte_names_its_session_and_seq_and_the_session_can_be_deleted() {
    let scratch = two_sessions().reopened_after(|file| flip_within(&file, b"Zyxwvutsrq"));
    let fault = r#"session "hurt" is damaged at seq 6: a record fails its checksum"#;
    assert_eq!(try_export(&scratch, "hurt"), Err(fault.to_owned()));
    assert_eq!(scratch.verify().unwrap().faults, [fault]);
    scratch.write("sound", |journal| turn(journal, "Still there?", "Yes."));
    scratch.compact(Effort::Strong).unwrap();
    scratch.delete("hurt").wait().unwrap();
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
}

#[test]
fn a_session_whose_summary_is_damaged_is_listed_and_can_be_deleted() {
    let scratch = two_sessions().reopened_after(|file| flip_within(&file, br#""id":"hurt""#));
    let damaged: Vec<_> =
        scratch.list(None, 9).unwrap().sessions.into_iter().filter(|info| info.damaged).collect();
    assert_eq!((damaged.len(), &damaged[0].id[..]), (1, "hurt"));
    scratch.delete("hurt").wait().unwrap();
    scratch.delete("sound").wait().unwrap();
    assert_eq!(scratch.stats().unwrap().storage.stored(), 0);
}

#[test]
fn no_flipped_byte_anywhere_gives_a_wrong_answer_or_a_panic() {
    let scratch = Scratch::new();
    for seed in 0..4 {
        scratch.write(&format!("s{seed}"), |journal| turn(journal, "Go.", &noise(seed, 6000)));
    }
    scratch.compact(Effort::Strong).unwrap();
    let logs: Vec<_> =
        (0..4).map(|seed| scratch.export(&format!("s{seed}")).into_bytes()).collect();
    let (file, Scratch { store, dir }) = (scratch.file(), scratch);
    drop(store);
    let (sound, mut rng, mut noticed) = (fs::read(&file).unwrap(), fastrand::Rng::with_seed(7), 0);
    for round in 0..400 {
        // Half of them hit the start of a page, where its structure is.
        let at = rng.usize(..sound.len() / 4096) * 4096
            + rng.usize(..if round % 2 == 0 { 64 } else { 4096 });
        let mut bytes = sound.clone();
        bytes[at] ^= 1 << rng.u8(..8);
        fs::write(&file, bytes).unwrap();
        let Ok(store) = Store::open_for_reading(dir.path()) else { continue };
        for (seed, log) in logs.iter().enumerate() {
            match try_export(&store, &format!("s{seed}")) {
                Ok(exported) => assert!(exported == *log, "byte {at}"),
                Err(_) => noticed += 1,
            }
        }
    }
    assert!(noticed > 50);
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("sessions.v2.redb"), "from the future").unwrap();
    assert_eq!(Store::open(dir.path()).err(), Some(StoreError::NewerFormat(2)));
    assert_eq!(Store::open_for_reading(dir.path()).err(), Some(StoreError::NewerFormat(2)));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_writer_excludes_everyone_and_readers_exclude_only_writers() {
    let Scratch { store, dir } = Scratch::new();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Locked(_))));
    assert!(matches!(Store::open_for_reading(dir.path()), Err(StoreError::Locked(_))));
    drop(store);
    let _readers = [(); 2].map(|()| Store::open_for_reading(dir.path()).unwrap());
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Locked(_))));
}

#[test]
fn opening_rescues_the_attempt_in_flight_but_leaves_an_imported_open_turn_alone() {
    let scratch = Scratch::new();
    scratch.write("live", |journal| {
        begin_turn(journal, "", Vec::new());
        journal.enqueue(Inbox::NextTurn, dsh_storage::model::Message::user(Vec::new()));
        journal.unsaved().active = Some(true);
    });
    let imported = scratch.export("live").replacen("live", "imported", 1);
    scratch.import(&imported);
    scratch.save_in_flight("live", 0, &words("half an ")).wait().unwrap();
    scratch.save_in_flight("live", 1, &words("answer")).wait().unwrap();

    let scratch = scratch.reopened_after(drop).reopened_after(drop);
    let log = scratch.export("live");
    let tail: Vec<_> = log.lines().skip(8).collect();
    assert!(
        tail[0].contains(r#""assistant/attempt""#)
            && tail[0].contains(r#"["half ","an ","answer"]"#)
    );
    assert!(tail.len() == 3 && tail[2].contains("interrupted"));
    assert_eq!(scratch.active_sessions().unwrap(), ["live"]);
    assert_eq!(scratch.export("imported"), imported);
}
