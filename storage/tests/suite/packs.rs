//! Packing, and what an open store does by itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dsh_storage::codec::{Effort, PackBuilder};
use dsh_storage::interchange::rescue_store;
use dsh_storage::model::Block;
use dsh_storage::view::TurnEnd;

use crate::support::{Scratch, begin_turn, noise, turn};

/// Chats that all say much the same.
fn chats(count: u64) -> Scratch {
    let (scratch, common) = (Scratch::new(), noise(0, 3000));
    for number in 0..count {
        let prompt = noise(number + 1, 60);
        scratch.write(&format!("chat-{number:04}"), |journal| turn(journal, &prompt, &common));
    }
    scratch
}

fn disk_bytes(scratch: &Scratch) -> u64 {
    fs::metadata(scratch.file()).unwrap().blocks() * 512
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(90), "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn sessions_share_what_they_repeat_and_go_on_as_before() {
    let scratch = chats(100);
    let mut logs = scratch.logs();
    scratch.compact(Effort::Strong).unwrap();
    // One answer alone takes over 2,000 bytes.
    assert!(scratch.stats().unwrap().storage.stored() < 100 * 250);
    assert!(scratch.logs() == logs);

    scratch.fork("chat-0007", None, "fork").unwrap();
    for id in ["chat-0007", "fork"] {
        scratch.write(id, |journal| turn(journal, "And then?", "That is all."));
        logs.insert(id.to_owned(), scratch.export(id));
        scratch.seal(id).unwrap();
    }
    for _ in ["with a dead member", "without"] {
        assert!(scratch.logs() == logs);
        assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
        scratch.compact(Effort::Strong).unwrap();
    }
}

#[test]
fn deleting_a_session_costs_its_own_pack_and_leaves_none_of_its_text() {
    let scratch = chats(2 * PackBuilder::MOST_MEMBERS);
    scratch.compact(Effort::Quick).unwrap();
    assert_eq!(scratch.compact(Effort::Quick).unwrap().segments_rewritten, 0);
    scratch.delete("chat-0003").wait().unwrap();
    let repacked = scratch.compact(Effort::Quick).unwrap().segments_rewritten;
    assert_eq!(repacked, PackBuilder::MOST_MEMBERS - 1);
    assert!(!text_in_file(&scratch).contains(&noise(4, 60)));
    assert!(text_in_file(&scratch).contains(&noise(5, 60)));
}

/// The file's bytes, and what every zstd frame in its rows holds.
fn text_in_file(scratch: &Scratch) -> String {
    let file = fs::read(scratch.file()).unwrap();
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::write(copy.path(), &file).unwrap();
    let mut text = file.clone();
    for value in values_of(copy.path()) {
        for start in memchr::memmem::find_iter(&value, &[0x28, 0xb5, 0x2f, 0xfd]) {
            let mut frame = zstd::Decoder::with_buffer(&value[start..]).unwrap().single_frame();
            std::io::copy(&mut frame, &mut text).ok();
        }
    }
    String::from_utf8_lossy(&text).into_owned()
}

/// The bytes of all rows of each table, one after another.
fn values_of(file: &std::path::Path) -> Vec<Vec<u8>> {
    use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
    let database = redb::Database::open(file).unwrap();
    let txn = database.begin_read().unwrap();
    let joined = |name: &str| {
        let table = txn.open_table(TableDefinition::<&[u8], &[u8]>::new(name)).unwrap();
        table.iter().unwrap().flat_map(|row| row.unwrap().1.value().to_vec()).collect()
    };
    txn.list_tables().unwrap().map(|table| joined(table.name())).collect()
}

#[test]
fn an_idle_store_packs_itself_then_rests_and_erases_what_is_deleted() {
    let scratch = chats(300);
    let compacted = chats(300).compact(Effort::Strong).unwrap().bytes_after;
    eventually("it is nearly as small as if compacted", || {
        disk_bytes(&scratch) < compacted * 11 / 10
    });

    // An open file keeps its inode from being used again.
    let settled = fs::File::open(scratch.file()).unwrap();
    scratch.write("chat-0001", |journal| turn(journal, "Thanks.", "Gladly."));
    std::thread::sleep(Duration::from_secs(8));
    assert_eq!(settled.metadata().unwrap().nlink(), 1, "a small change led to a rewrite");

    // This one's packed events are dead already, since they were sealed again with the new ones.
    assert!(text_in_file(&scratch).contains(&noise(2, 60)));
    scratch.delete("chat-0001").wait().unwrap();
    eventually("the file is replaced", || settled.metadata().unwrap().nlink() == 0);
    assert!(!text_in_file(&scratch).contains(&noise(2, 60)));
    let mut bundle = Vec::new();
    rescue_store(&scratch.file(), &mut bundle, drop).unwrap();
    assert!(!String::from_utf8(bundle).unwrap().contains("chat-0001"));
}

#[test]
fn writes_deletes_and_reads_go_on_through_compactions_and_none_is_lost() {
    let (scratch, is_done) = (chats(40), AtomicBool::new(false));
    let mut logs = scratch.logs();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..12).for_each(|_| drop(scratch.compact(Effort::Quick).unwrap()));
            is_done.store(true, Ordering::Relaxed);
        });
        let mut rng = fastrand::Rng::with_seed(1);
        while !is_done.load(Ordering::Relaxed) {
            let id = format!("chat-{:04}", rng.u8(..40));
            if let Some(log) = logs.get(&id) {
                assert!(scratch.export(&id) == *log);
            }
            if rng.u8(..5) == 0 && logs.remove(&id).is_some() {
                scratch.delete(&id).wait().unwrap();
            } else {
                scratch.write(&id, |journal| turn(journal, "More.", &noise(rng.u64(..), 500)));
                scratch.seal(&id).unwrap();
                logs.insert(id.clone(), scratch.export(&id));
            }
        }
    });
    let scratch = scratch.reopened_after(drop);
    assert!(scratch.logs() == logs);
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
}

#[test]
fn a_system_prompt_that_keeps_changing_counts_towards_the_segment_and_packs_well() {
    let (scratch, system) = (Scratch::new(), noise(1, 100_000));
    scratch.write("s", |journal| {
        for day in 0..40 {
            begin_turn(journal, &format!("Day {day}. {system}"), vec![Block::text("Go.")]);
            journal.end_turn(&TurnEnd::Completed);
        }
    });
    let segments = scratch.compact(Effort::Quick).unwrap().segments_rewritten;
    assert!(segments >= 4, "4 MB lie in {segments} segments");
    assert!(scratch.stats().unwrap().storage.stored() < 400_000);
}

#[test]
fn deleting_a_packed_parent_erases_what_its_fork_did_not_inherit() {
    let (scratch, secret) = (Scratch::new(), noise(1, 60));
    scratch.write("parent", |journal| turn(journal, "Hello.", "Hi."));
    scratch.fork("parent", None, "fork").unwrap();
    scratch.write("parent", |journal| turn(journal, &secret, "Noted."));
    let fork = scratch.export("fork");
    scratch.compact(Effort::Quick).unwrap();
    scratch.delete("parent").wait().unwrap();
    assert!(scratch.export("fork") == fork && text_in_file(&scratch).contains(&secret));
    scratch.compact(Effort::Quick).unwrap();
    assert!(scratch.export("fork") == fork && !text_in_file(&scratch).contains(&secret));
}

#[test]
fn a_damaged_pack_costs_only_its_sessions_and_does_not_keep_the_store_busy() {
    let scratch = chats(PackBuilder::MOST_MEMBERS + 9);
    scratch.compact(Effort::Quick).unwrap();
    let scratch = scratch.reopened_after(|file| {
        let mut bytes = fs::read(&file).unwrap();
        let first_pack = memchr::memmem::find(&bytes, &[0x28, 0xb5, 0x2f, 0xfd]).unwrap();
        bytes[first_pack + 9] ^= 1;
        fs::write(file, bytes).unwrap();
    });
    let damaged = scratch.verify().unwrap().damaged_sessions;
    assert!([9, PackBuilder::MOST_MEMBERS].contains(&(damaged.len() as u64)));

    let written = || fs::metadata(scratch.file()).unwrap().modified().unwrap();
    eventually("nothing is written", || {
        let before = written();
        std::thread::sleep(Duration::from_secs(8));
        written() == before
    });
    damaged.iter().for_each(|id| scratch.delete(id).wait().unwrap());
    scratch.compact(Effort::Quick).unwrap();
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
}

#[test]
fn forks_keep_their_history_when_their_parents_are_deleted_while_their_pack_is_replaced() {
    let scratch = chats(60);
    let parents = Vec::from_iter((0..60).map(|number| format!("chat-{number:04}")));
    for id in &parents {
        scratch.fork(id, None, &format!("fork-of-{id}")).unwrap();
        scratch.write(id, |journal| turn(journal, "And then?", "That is all."));
    }
    scratch.compact(Effort::Quick).unwrap();
    let mut logs = scratch.logs();
    std::thread::scope(|scope| {
        let deleting = scope.spawn(|| {
            for id in &parents {
                scratch.delete(id).wait().unwrap();
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        while !deleting.is_finished() {
            scratch.compact(Effort::Strong).unwrap();
        }
    });
    logs.retain(|id, _| !parents.contains(id));
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
    assert!(scratch.logs() == logs);
}
