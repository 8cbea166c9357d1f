//! What `import --salvage` gets out of a store's file that no longer opens.

use std::collections::BTreeMap;
use std::fs;

use dsh_storage::codec::Effort;
use dsh_storage::interchange::{ImportOptions, rescue_store};

use crate::fixture::{released_bundle, released_file};
use crate::support::{Scratch, image_turn, noise, turn};

/// A store with packed, sealed and plain events, a fork, an image and a deleted session.
fn file_and_logs() -> (Vec<u8>, BTreeMap<String, String>) {
    let scratch = Scratch::new();
    for seed in 0..6 {
        scratch.write(&format!("s{seed}"), |journal| turn(journal, "Go.", &noise(seed, 9000)));
    }
    scratch.compact(Effort::Quick).unwrap();
    scratch.write("s1", |journal| turn(journal, "More.", &noise(7, 50_000)));
    scratch.seal("s1").unwrap();
    scratch.fork("s1", None, "fork").unwrap();
    scratch.write("s2", |journal| {
        image_turn(journal, "", noise(8, 30_000).as_bytes());
        journal.unsaved().settings = Some(r#"{"temperature":0.5}"#.to_owned());
    });
    scratch.delete("s0").wait().unwrap();
    // Taken while it is open, as a kill would leave it: closing would tidy the free pages away.
    let logs = scratch.logs();
    (fs::read(scratch.file()).unwrap(), logs)
}

fn rescued(file: &[u8]) -> (Scratch, Vec<String>) {
    let (scratch, mut bundle, mut losses) = (Scratch::new(), Vec::new(), Vec::new());
    let path = scratch.dir.path().join("damaged");
    fs::write(&path, file).unwrap();
    if rescue_store(&path, &mut bundle, |loss| losses.push(loss)).is_ok() {
        scratch.import_with(ImportOptions { salvage: true, ..ImportOptions::default() }, bundle);
    }
    (scratch, losses)
}

#[test]
fn a_file_that_is_a_byte_short_or_has_lost_its_header_gives_up_every_session_but_the_deleted() {
    let (file, logs) = file_and_logs();
    let headless = [&[0; 4096], &file[4096..]].concat();
    for (damaged, warnings) in [(&file[..file.len() - 1], 0), (&headless, 1)] {
        let (scratch, losses) = rescued(damaged);
        assert!(scratch.logs() == logs);
        assert!(
            losses.len() == warnings && losses.iter().all(|loss| loss.contains("not yet erased"))
        );
    }
}

#[test]
fn whichever_page_is_lost_each_session_comes_back_whole_or_its_loss_is_reported() {
    let (file, logs) = file_and_logs();
    let mut whole = Vec::new();
    for page in (1..file.len() / 4096).filter(|page| file[page * 4096] != 0) {
        let mut damaged = file.clone();
        damaged[page * 4096..][..4096].fill(0);
        let (scratch, losses) = rescued(&damaged);
        let found = scratch.logs();
        assert!(found.keys().all(|id| logs.contains_key(id)), "page {page}: {:?}", found.keys());
        for (id, log) in &logs {
            let is_reported = losses.iter().any(|loss| loss.contains(&format!("{id:?}")));
            // With its newest row lost, a session comes back as it was a commit earlier.
            let is_earlier = found.get(id).is_some_and(|found| {
                found.lines().all(|line| log.lines().any(|known| known == line))
            });
            assert!(is_earlier || is_reported, "page {page}: {id}");
            whole.push(found.get(id) == Some(log));
        }
    }
    assert!(whole.iter().filter(|&&is_whole| is_whole).count() > whole.len() * 3 / 4);
}

#[test]
fn a_file_of_format_1_gives_up_its_sessions_too() {
    let file = released_file();
    let (scratch, losses) = rescued(&file[..file.len() - 1]);
    assert_eq!(losses, [""; 0]);
    let (found, expected) = (scratch.logs(), Scratch::holding(&released_bundle()).logs());
    assert!(found.keys().eq(expected.keys()));
    for (id, log) in &found {
        // The turn that the kill cut stays open, as it does in any import.
        assert!(*log == expected[id] || id == "live", "{id}");
    }
}

#[test]
fn a_long_segment_is_found_among_the_pieces_of_its_earlier_versions() {
    let scratch = Scratch::new();
    for (seed, len) in [(1, 300_000), (2, 200_000), (3, 200_000)] {
        scratch.write("s", |journal| turn(journal, "Go.", &noise(seed, len)));
        scratch.seal("s").unwrap();
    }
    let file = fs::read(scratch.file()).unwrap();
    for damaged in [&file[..file.len() - 1], &[&[0; 4096], &file[4096..]].concat()] {
        assert!(rescued(damaged).0.logs() == scratch.logs());
    }
}
