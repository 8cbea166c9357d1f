//! Cuts the power under the real redb at every write of a workload. Killing a process leaves the
//! operating system's cache intact, so only a simulated disk can show this.

use std::collections::BTreeMap;

use super::Rig;
use super::faulty_disk::{FaultyDisk, Survivors};
use crate::Store;
use crate::backend::{Result, StoreError};
use crate::codec::Effort;
use crate::interchange::{Format, ImportOptions, Importer, export};
use crate::log::Header;
use crate::model::{Chunk, TimedChunk, pack};
use crate::view::{Settled, TurnEnd};

pub(super) fn answer(store: &Store, id: &str, words: usize) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(words as u64);
    let word = |time| TimedChunk { time, chunk: Chunk::text(0, format!(" {}", rng.u32(..))) };
    let mut journal = store.session(id)?.journal()?;
    journal.freeze_time(Some(5));
    journal.start_turn();
    journal.start_step();
    journal.settle(&Settled::failed(&pack(&(0..words as i64).map(word).collect::<Vec<_>>())));
    journal.end_turn(&TurnEnd::Completed);
    store.append(journal.take()).wait()
}

fn import(store: &Rig) -> Result<()> {
    let log = format!(
        "{}\n{}\n",
        Header::new("imported", 1).line(),
        r#"{"type":"note","seq":0,"time":2}"#
    );
    let mut error = None;
    let mut importer =
        Importer::new(store, ImportOptions::default(), |outcome| error = outcome.error);
    importer.import("log", log.as_bytes(), None);
    importer.finish();
    error.map_or(Ok(()), |error| Err(StoreError::Unavailable(error)))
}

fn release_free_pages(store: &Rig) -> Result<()> {
    store.engine.submit_alone(|engine| engine.reopen_after(|disk| disk.release_free_pages())).wait()
}

const WORKLOAD: [fn(&Rig) -> Result<()>; 12] = [
    |store| store.create(Header::new("a", 1), Some("settings".to_owned())).wait(),
    |store| answer(store, "a", 3000),
    |store| store.seal("a"),
    import,
    |store| store.fork("a", Some(2), "fork"),
    // The rest goes on from a pack, cuts a member of it, and replaces it.
    |store| store.compact(Effort::Quick).map(drop),
    |store| answer(store, "a", 10),
    |store| store.seal("a"),
    |store| store.delete("a").wait(),
    release_free_pages,
    |store| store.compact(Effort::Quick).map(drop),
    |store| answer(store, "fork", 20),
];

/// Each session's events. Headers are left out, as a fork's holds the time.
fn contents(store: &Store) -> BTreeMap<String, String> {
    let events = |id: String| {
        let mut log = Vec::new();
        export(store, std::slice::from_ref(&id), Format::Jsonl, &mut log).unwrap();
        (id, String::from_utf8(log).unwrap().split_once('\n').unwrap().1.to_owned())
    };
    store.ids_starting_with("", usize::MAX).unwrap().into_iter().map(events).collect()
}

#[test]
fn acknowledged_changes_survive_power_loss_at_any_write_and_others_are_whole_or_absent() {
    let sound = FaultyDisk::default();
    let store = Rig::open(sound.clone()).unwrap();
    let mut stages = vec![contents(&store)];
    for step in WORKLOAD {
        step(&store).unwrap();
        stages.push(contents(&store));
    }
    drop(store);

    let writes = sound.0.lock().writes;
    assert!(writes > 200);
    for cut in 0..writes {
        let disk = FaultyDisk::default();
        disk.0.lock().cut = Some(cut);
        let acknowledged = Rig::open(disk.clone())
            .map_or(0, |store| WORKLOAD.iter().take_while(|step| step(&store).is_ok()).count());
        for survivors in [Survivors::None, Survivors::All, Survivors::Random(cut as u64)] {
            let store = Rig::open(disk.after_power_loss(survivors)).unwrap();
            let found = contents(&store);
            assert!(
                stages[acknowledged..].iter().take(2).any(|stage| *stage == found),
                "cut {cut}, {survivors:?}"
            );
            assert_eq!(store.verify().unwrap().faults, [""; 0], "cut {cut}, {survivors:?}");
        }
    }
}

#[test]
fn writes_are_refused_while_the_disk_fails_and_resume_by_themselves() {
    let disk = FaultyDisk::default();
    let store = Rig::open(disk.clone()).unwrap();
    store.create(Header::new("a", 1), None).wait().unwrap();
    disk.0.lock().cut = Some(0);
    assert!(matches!(answer(&store, "a", 5), Err(StoreError::Unavailable(_))));
    assert!(store.fault().is_some());

    disk.0.lock().cut = None;
    while store.fault().is_some() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    answer(&store, "a", 5).unwrap();
    assert_eq!(store.session("a").unwrap().info().events, 5);
}
