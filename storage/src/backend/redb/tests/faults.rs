//! Faults that tests cannot cause from outside: a disk out of blocks, failing reads, and bugs.

use std::time::{Duration, Instant};

use super::Rig;
use super::faulty_disk::FaultyDisk;
use super::power_loss::answer;
use crate::Store;
use crate::backend::redb::keys::Kind;
use crate::backend::redb::tables::{Snapshot, Tables};
use crate::backend::{Read, Result, StoreError, Write};
use crate::log::Header;

fn store_on(disk: &FaultyDisk) -> Rig {
    Rig::open(disk.clone()).unwrap()
}

/// Adds sessions of about `bytes` each until one is refused, and returns the others' ids.
fn fill(store: &Store, prefix: &str, bytes: usize) -> Vec<String> {
    let mut ids = Vec::new();
    loop {
        let id = format!("{prefix}{}", ids.len());
        let mut rng = fastrand::Rng::with_seed((bytes + ids.len()) as u64);
        let settings = (0..bytes).map(|_| rng.alphanumeric()).collect();
        match store.create(Header::new(&id, 1), Some(settings)).wait() {
            Ok(()) => ids.push(id),
            Err(StoreError::Unavailable(_)) => return ids,
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn deletes_work_on_a_disk_that_the_store_has_filled_and_make_room_for_writes() {
    for (capacity, session_bytes) in [(5 << 20, 9_000), (6 << 20, 100_000), (11 << 20, 900_000)] {
        let disk = FaultyDisk::default();
        disk.0.lock().capacity = Some(capacity);
        let store = store_on(&disk);
        for round in ["a", "b"] {
            let ids = fill(&store, round, session_bytes);
            assert!(ids.len() > 3 && store.fault().is_some());
            for id in ids.iter().rev().skip(1) {
                store.delete(id).wait().unwrap();
            }
            let started = Instant::now();
            while let Some(fault) = store.fault() {
                assert!(started.elapsed() < Duration::from_secs(60), "{fault}");
                std::thread::sleep(Duration::from_millis(20));
            }
            answer(&store, ids.last().unwrap(), 5).unwrap();
        }
        assert_eq!(store.verify().unwrap().faults, [""; 0]);
    }
}

#[test]
fn a_few_deletes_by_one_process_make_room_for_the_next_however_often_the_disk_fills() {
    let disk = FaultyDisk::default();
    disk.0.lock().capacity = Some(12 << 20);
    for round in 0..6 {
        let ids = fill(&store_on(&disk), &format!("{round}-"), 40_000 + round * 1000);
        assert!(ids.len() > 30, "round {round}");
        let store = store_on(&disk);
        let deletes: Vec<_> = ids.iter().take(50).map(|id| store.delete(id)).collect();
        deletes.into_iter().for_each(|delete| delete.wait().unwrap());
    }
    assert_eq!(store_on(&disk).verify().unwrap().faults, [""; 0]);
}

#[test]
fn a_panic_of_our_own_is_an_internal_error_that_harms_nothing_else() {
    let store = store_on(&FaultyDisk::default());
    let bug = StoreError::Internal("a bug in step 2".to_owned());
    let step = 2;
    // Holds the writer until the next three changes are waiting, so that they share a batch.
    let (release, released) = std::sync::mpsc::channel::<()>();
    let held = store.engine.submit_alone(move |_| Ok(released.recv().is_ok()));
    let before = store.create(Header::new("before", 1), None);
    let buggy = store.engine.submit(move |tables: &mut Tables| {
        tables.set_active("half done", true)?;
        panic!("a bug in step {step}")
    });
    let after = store.create(Header::new("after", 1), None);
    release.send(()).unwrap();
    assert_eq!(held.wait(), Ok(true));
    assert_eq!([before.wait(), buggy.wait(), after.wait()], [Ok(()), Err(bug.clone()), Ok(())]);

    let read: Result<()> = store.engine.read(|_| panic!("a bug in step 2"));
    assert_eq!(read.map_err(|error| error.at("before", None)), Err(bug.clone()));
    let alone = store.engine.submit_alone::<()>(|_| panic!("a bug in step 2"));
    assert_eq!(alone.wait(), Err(bug));

    assert_eq!((store.fault(), store.active_sessions()), (None, Ok(Vec::new())));
    assert_eq!(store.verify().unwrap().faults, [""; 0]);
}

#[test]
fn verify_blames_no_session_for_a_failing_disk() {
    let disk = FaultyDisk::default();
    let store = store_on(&disk);
    store.create(Header::new("a", 1), None).wait().unwrap();
    answer(&store, "a", 3000).unwrap();
    drop(store);
    let store = store_on(&disk);
    disk.0.lock().fails_reads = true;

    let report = store.verify().unwrap();
    assert!(report.faults[0].contains("the sector cannot be read"), "{report:?}");
    assert!(!report.file_damaged && report.damaged_sessions.is_empty(), "{report:?}");
}

#[test]
fn a_gap_in_an_index_is_not_the_sessions_damage_and_compact_fills_it() {
    let store = store_on(&FaultyDisk::default());
    store.create(Header::new("a", 1), None).wait().unwrap();
    store.engine.submit(|tables| tables.remove_all(Kind::Recent.key().all())).wait().unwrap();

    let report = store.verify().unwrap();
    assert!(report.file_damaged && report.damaged_sessions.is_empty(), "{report:?}");
    store.compact(crate::codec::Effort::Quick).unwrap();
    assert_eq!(store.verify().unwrap().faults, [""; 0]);
    assert_eq!(store.list(None, 9).unwrap().sessions.len(), 1);
}

#[test]
fn deleting_packed_sessions_makes_room_on_a_full_disk() {
    let disk = FaultyDisk::default();
    let mut store = store_on(&disk);
    let ids: Vec<_> = (0..24).map(|number| format!("packed-{number}")).collect();
    for (number, id) in ids.iter().enumerate() {
        store.create(Header::new(id, 1), None).wait().unwrap();
        answer(&store, id, 30_000 + number).unwrap();
    }
    store.compact(crate::codec::Effort::Quick).unwrap();
    disk.0.lock().capacity = Some(8 << 20);
    fill(&store, "filler", 50_000);

    store.store.start_workers().unwrap();
    ids.iter().skip(1).for_each(|id| store.delete(id).wait().unwrap());
    let started = Instant::now();
    while store.fault().is_some()
        || store.engine.read(|txn| Snapshot::new(txn).packs()).unwrap().len() > 1
    {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(20));
    }
    answer(&store, &ids[0], 5).unwrap();
    assert_eq!(store.verify().unwrap().faults, [""; 0]);
}
