use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use dsh_storage::codec::Effort;
use dsh_storage::interchange::{Format, Selection, export};
use dsh_storage::log::Header;
use dsh_storage::view::Inbox;
use dsh_storage::{ContentId, Store, StoreError};

use crate::support::{Scratch, begin_turn, image_turn, noise, turn, words};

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
    let report = scratch.verify().unwrap();
    assert_eq!(report.faults, [fault]);
    assert!(report.damaged_sessions == ["hurt"] && !report.file_damaged);
    scratch.write("sound", |journal| turn(journal, "Still there?", "Yes."));
    scratch.compact(Effort::Strong).unwrap();
    scratch.delete("hurt").wait().unwrap();
    assert_eq!(scratch.verify().unwrap().faults, [""; 0]);
}

#[test]
fn a_backup_has_a_session_that_the_listing_has_lost() {
    let scratch = two_sessions();
    let time = scratch.session("hurt").unwrap().info().updated_at.to_be_bytes();
    let scratch =
        scratch.reopened_after(|file| flip_within(&file, &[&time[6..], b"hurt"].concat()));
    assert!(scratch.list(None, 9).unwrap().sessions.iter().all(|info| info.id != "hurt"));
    let selected = Selection { all: true, ..Selection::default() }.resolve(&scratch).unwrap();
    assert!(selected.contains(&"hurt".to_owned()));
}

#[test]
fn compact_finds_an_attachment_whose_key_is_damaged() {
    let (scratch, image) = (Scratch::new(), b"an image");
    scratch.write("s", |journal| image_turn(journal, "", image));
    scratch.compact(Effort::Quick).unwrap();
    let id = ContentId::of(image);
    const BLOB_KEY: u8 = 0x22;
    let hex = id.to_string();
    let byte = |at: usize| u8::from_str_radix(&hex[hex.len() - 64 + 2 * at..][..2], 16).unwrap();
    let key: Vec<_> = [BLOB_KEY].into_iter().chain((0..32).map(byte)).collect();
    let scratch = scratch.reopened_after(|file| flip_within(&file, &key));
    assert_eq!(scratch.attachment(id).unwrap(), None);
    let error = dsh_storage::interchange::Parcel::read(&scratch, "s").err().unwrap();
    assert!(error.to_string().contains("mislaid"), "{error}");
    scratch.compact(Effort::Quick).unwrap();
    assert_eq!(scratch.attachment(id).unwrap().unwrap(), image);
}

#[test]
fn a_store_of_format_1_under_the_new_name_is_refused_with_advice() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("sessions.v2.redb"), crate::fixture::released_file()).unwrap();
    let error = Store::open(dir.path()).err().unwrap().to_string();
    assert!(error.contains("rename it to sessions.v1.redb"), "{error}");
}

#[test]
fn a_session_whose_summary_is_damaged_is_listed_and_can_be_deleted() {
    let scratch = two_sessions().reopened_after(|file| {
        // Only in the session's row does the title follow its length.
        flip_within(&file, b"\x01\x0dOpening words")
    });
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
    let (file, Scratch { store, dir, .. }) = (scratch.file(), scratch);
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
        drop(store);
        // A write may fail too, but never as a bug of ours.
        if let Ok(store) = Store::open(dir.path()) {
            let written = create(&store, "new");
            assert!(!matches!(written, Err(StoreError::Internal(_))), "byte {at}: {written:?}");
        }
    }
    assert!(noticed > 50);
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("sessions.v3.redb"), "from the future").unwrap();
    assert_eq!(Store::open(dir.path()).err(), Some(StoreError::NewerFormat(3)));
    assert_eq!(Store::open_for_reading(dir.path()).err(), Some(StoreError::NewerFormat(3)));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_writer_excludes_everyone_and_readers_exclude_only_writers() {
    let Scratch { store, dir, .. } = Scratch::new();
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Locked(_))));
    assert!(matches!(Store::open_for_reading(dir.path()), Err(StoreError::Locked(_))));
    drop(store);
    let _readers = [(); 2].map(|()| Store::open_for_reading(dir.path()).unwrap());
    assert!(matches!(Store::open(dir.path()), Err(StoreError::Locked(_))));
}

#[test]
fn taking_a_lease_rescues_the_attempt_in_flight_but_leaves_an_imported_open_turn_alone() {
    let scratch = Scratch::new();
    scratch.write("live", |journal| {
        begin_turn(journal, "", Vec::new());
        journal.enqueue(Inbox::NextTurn, dsh_storage::model::Message::user(Vec::new()));
        journal.unsaved().active = Some(true);
    });
    let imported = scratch.export("live").replacen("live", "imported", 1);
    scratch.import(&imported);
    scratch.save_in_flight("live", None, 0, &words("half an ")).wait().unwrap();
    scratch.save_in_flight("live", None, 1, &words("answer")).wait().unwrap();

    let before = scratch.export("live");
    let scratch = scratch.reopened_after(drop);
    assert_eq!(scratch.export("live"), before, "opening ends no turn");
    let mut lease = scratch.take_lease("imported").unwrap();
    assert!(!lease.is_active && lease.journal.take().lines.is_empty());

    // The second holder finds nothing left to repair.
    scratch.close_abandoned_turns();
    scratch.close_abandoned_turns();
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

fn create(store: &Store, id: &str) -> Result<(), StoreError> {
    store.create(Header::new(id, 1), None).wait()
}

#[test]
fn a_store_taken_away_acknowledges_no_write_and_leaves_its_successor_alone() {
    let Scratch { store, dir: backup, .. } = two_sessions();
    drop(store);
    let successor = fs::read(backup.path().join("sessions.v2.redb")).unwrap();
    let removals: [fn(&Path, &Path); 4] = [
        |_, file| fs::remove_file(file).unwrap(),
        |dir, _| fs::remove_dir_all(dir).unwrap(),
        |dir, _| fs::rename(dir, dir.with_file_name("moved")).unwrap(),
        // The file stays, and is overwritten in place, as by `cp`.
        |_, _| {},
    ];
    for remove in removals {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("data");
        let file = dir.join("sessions.v2.redb");
        let store = Store::open(&dir).unwrap();
        create(&store, "early").unwrap();
        remove(&dir, &file);
        fs::create_dir_all(&dir).unwrap();
        fs::write(&file, &successor).unwrap();

        let refusal = create(&store, "late").unwrap_err();
        assert!(refusal.to_string().contains("removed or replaced"), "{refusal}");
        assert_eq!(store.fault(), Some(refusal));
        assert!(store.delete("early").wait().is_err());
        assert!(store.compact(Effort::Quick).is_err());
        drop(store);
        assert!(fs::read(&file).unwrap() == successor);
    }
}

#[test]
fn a_store_that_is_moved_away_and_back_takes_writes_again() {
    let scratch = two_sessions();
    let aside = scratch.dir.path().join("aside");
    fs::rename(scratch.file(), &aside).unwrap();
    assert!(create(&scratch, "new").is_err());
    fs::rename(&aside, scratch.file()).unwrap();
    while scratch.fault().is_some() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    create(&scratch, "new").unwrap();
}

#[test]
fn a_new_database_file_has_the_owner_and_mode_of_the_old_one_or_the_owner_of_its_directory() {
    let access = |path: &Path| {
        let found = fs::metadata(path).unwrap();
        (found.uid(), found.gid(), found.mode() & 0o777)
    };
    let dir = tempfile::tempdir().unwrap();
    // Only root can give a file away. For anyone else, this checks the mode.
    let (user, group) = match access(dir.path()) {
        (0, ..) => (54321, 54322),
        (user, group, _) => (user, group),
    };
    chown(dir.path(), Some(user), Some(group)).unwrap();
    let scratch = Scratch::open(dir, None);
    assert_eq!(access(&scratch.file()), (user, group, 0o600));

    fs::set_permissions(scratch.file(), fs::Permissions::from_mode(0o640)).unwrap();
    scratch.compact(Effort::Quick).unwrap();
    assert_eq!(access(&scratch.file()), (user, group, 0o640));

    let compacted = fs::File::open(scratch.file()).unwrap();
    scratch.write("large", |journal| turn(journal, &noise(1, 1 << 20), "Yes."));
    scratch.delete("large").wait().unwrap();
    scratch.reclaim().unwrap();
    assert_eq!(compacted.metadata().unwrap().nlink(), 0, "the file was not replaced");
    assert_eq!(access(&scratch.file()), (user, group, 0o640));
}

/// A compacted file of sixty sessions, and the log of each.
fn file_of_many_sessions() -> (Vec<u8>, Vec<(String, Vec<u8>)>) {
    let scratch = Scratch::new();
    let ids: Vec<_> = (0..60).map(|number| format!("session-{number:02}")).collect();
    for (seed, id) in (0..).zip(&ids) {
        scratch.write(id, |journal| turn(journal, &noise(seed, 1200), "Yes."));
    }
    scratch.compact(Effort::Strong).unwrap();
    let logs = ids.iter().map(|id| (id.clone(), try_export(&scratch, id).unwrap())).collect();
    let (file, Scratch { store, dir: _dir, .. }) = (scratch.file(), scratch);
    drop(store);
    (fs::read(file).unwrap(), logs)
}

#[test]
fn whichever_page_is_zeroed_failing_writes_are_reported_and_compact_keeps_all_that_is_readable() {
    let (sound, logs) = file_of_many_sessions();
    let pages = sound.len() / 4096;
    // Two pages at once leave a readable stretch between them.
    let pairs = (1..pages - 4).step_by(3).map(|page| vec![page, page + 4]);
    let (mut mended, mut beyond_repair) = (0, 0);
    for zeroed in (1..pages).map(|page| vec![page]).chain(pairs) {
        let dir = tempfile::tempdir().unwrap();
        let mut bytes = sound.clone();
        zeroed.iter().for_each(|page| bytes[page * 4096..][..4096].fill(0));
        fs::write(dir.path().join("sessions.v2.redb"), bytes).unwrap();
        let store = match Store::open(dir.path()) {
            Ok(store) => store,
            Err(error) => {
                assert!(error.to_string().contains("restore a backup"), "{zeroed:?}: {error}");
                beyond_repair += 1;
                continue;
            }
        };
        let is_readable =
            |(id, log): &&(String, Vec<u8>)| try_export(&store, id).as_ref() == Ok(log);
        let readable: Vec<_> = logs.iter().filter(is_readable).collect();
        let report = store.verify().unwrap();
        let mut writes = vec![create(&store, "new")];
        writes.extend(logs.iter().step_by(10).map(|(id, _)| store.delete(id).wait()));
        if let Some(Err(error)) = writes.iter().find(|write| write.is_err()) {
            assert!(matches!(error, StoreError::FileDamaged(_)), "{zeroed:?}: {error}");
            assert!(report.file_damaged && store.fault().is_some(), "{zeroed:?}: {report:?}");
        }
        if !report.file_damaged {
            continue;
        }
        assert_eq!(report.damaged_sessions, [""; 0], "{zeroed:?}");

        drop(store);
        let store = Store::open(dir.path()).unwrap_or_else(|error| panic!("{zeroed:?}: {error}"));
        let kept = store.compact(Effort::Strong).unwrap().damaged_file;
        assert!(readable.len() == logs.len() || kept.unwrap().exists(), "{zeroed:?}");
        // Those whose number ends in 0 may have been deleted above.
        for (id, log) in readable.into_iter().filter(|(id, _)| !id.ends_with('0')) {
            assert!(try_export(&store, id).as_ref() == Ok(log), "{zeroed:?}: {id}");
        }
        for id in store.verify().unwrap().damaged_sessions {
            store.delete(&id).wait().unwrap();
        }
        create(&store, "newer").unwrap();
        assert_eq!(store.verify().unwrap().faults, [""; 0], "{zeroed:?}");
        mended += 1;
    }
    // Only the page that says where the tables are is beyond repair, alone or in a pair.
    assert!(mended > 20 && beyond_repair <= 3, "{mended} mended, {beyond_repair} not");
}

#[test]
fn a_panic_inside_redb_is_damage_and_keeps_its_message() {
    let scratch = two_sessions().reopened_after(|file| {
        let mut bytes = fs::read(&file).unwrap();
        for page in bytes.chunks_mut(4096) {
            if memchr::memmem::find(page, b"Zyxwvutsrq").is_some() {
                // The number of entries in a leaf, which now run off the end of the page.
                page[2..4].fill(0xff);
            }
        }
        fs::write(file, bytes).unwrap();
    });
    let error = try_export(&scratch, "hurt").unwrap_err();
    let (place, message) = error.split_once("redb cannot read a page: ").expect(&error);
    assert!(place.contains("damaged") && message.len() > 10, "{error}");
}
