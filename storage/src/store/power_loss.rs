//! Cuts the power under the real redb at every write of a workload. Killing a process leaves the
//! operating system's cache intact, so only a simulated disk can show this.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, Database, StorageBackend};

use super::disk::{Disk, FileSize, builder};
use super::{Result, Store};
use crate::codec::Effort;
use crate::interchange::{Format, ImportOptions, Importer, export};
use crate::log::Header;
use crate::model::{Chunk, TimedChunk, pack};
use crate::view::{Settled, TurnEnd};

const SECTOR: usize = 512;

#[derive(Clone, Debug, Default)]
struct File {
    synced: Vec<u8>,
    cached: Vec<u8>,
}

/// Which sectors written since the last sync reach the platter anyway.
#[derive(Clone, Copy, Debug)]
enum Survivors {
    None,
    All,
    Random(u64),
}

#[derive(Debug, Default)]
struct Platter {
    files: Vec<File>,
    database: Option<usize>,
    draft: Option<usize>,
    writes: usize,
    /// The write at which the power fails.
    cut: Option<usize>,
}

impl Platter {
    fn spend(&mut self) -> io::Result<()> {
        self.writes += 1;
        match self.cut {
            Some(cut) if self.writes > cut => Err(io::Error::other("the power is off")),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default)]
struct FaultyDisk(Arc<Mutex<Platter>>);

impl FaultyDisk {
    fn after_power_loss(&self, survivors: Survivors) -> Self {
        let platter = self.0.lock();
        let settle = |File { synced, cached }: &File| {
            let mut bytes =
                if matches!(survivors, Survivors::All) { cached.clone() } else { synced.clone() };
            if let Survivors::Random(seed) = survivors {
                let mut rng = fastrand::Rng::with_seed(seed);
                bytes.resize(if rng.bool() { cached.len() } else { synced.len() }, 0);
                for (kept, written) in bytes.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)) {
                    if rng.bool() && kept.len() == written.len() {
                        kept.copy_from_slice(written);
                    }
                }
            }
            File { synced: bytes.clone(), cached: bytes }
        };
        let files: Vec<_> =
            platter.database.map(|file| settle(&platter.files[file])).into_iter().collect();
        let database = platter.database.map(|_| 0);
        Self(Arc::new(Mutex::new(Platter { files, database, ..Platter::default() })))
    }
}

impl Disk for FaultyDisk {
    fn open(&self) -> Result<Option<Database>> {
        let file = self.0.lock().database;
        Ok(file
            .map(|file| builder().create_with_backend(Backend(self.clone(), file)))
            .transpose()?)
    }

    fn create_draft(&self) -> Result<Database> {
        let file = {
            let mut platter = self.0.lock();
            platter.files.push(File::default());
            let file = platter.files.len() - 1;
            *platter.draft.insert(file)
        };
        Ok(builder().create_with_backend(Backend(self.clone(), file))?)
    }

    fn adopt_draft(&self) -> io::Result<()> {
        let mut platter = self.0.lock();
        platter.spend()?;
        platter.database = platter.draft.take();
        Ok(())
    }

    fn discard_draft(&self) {}

    fn size(&self) -> io::Result<FileSize> {
        // Sparse enough that closing trims it.
        Ok(FileSize { len: 1 << 20, on_disk: 0 })
    }
}

#[derive(Debug)]
struct Backend(FaultyDisk, usize);

impl Backend {
    fn change(&self, change: impl FnOnce(&mut File)) -> Result<(), BackendError> {
        let mut platter = self.0.0.lock();
        platter.spend()?;
        change(&mut platter.files[self.1]);
        Ok(())
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.0.lock().files[self.1].cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let platter = self.0.0.lock();
        let bytes = platter.files[self.1].cached.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(|file| file.cached.resize(len as usize, 0))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(|file| file.synced.clone_from(&file.cached))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.change(|file| file.cached[offset as usize..][..data.len()].copy_from_slice(data))
    }
}

fn answer(store: &Store, id: &str, words: usize) -> Result<()> {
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

fn import(store: &Store) -> Result<()> {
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
    error.map_or(Ok(()), |error| Err(super::StoreError::Unavailable(error)))
}

const WORKLOAD: [fn(&Store) -> Result<()>; 10] = [
    |store| store.create(Header::new("a", 1), Some("settings".to_owned())).wait(),
    |store| answer(store, "a", 3000),
    |store| store.seal("a"),
    import,
    |store| store.fork("a", Some(2), "fork"),
    |store| answer(store, "a", 10),
    |store| store.seal("a"),
    |store| store.delete("a").wait(),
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
    let store = Store::open_on(Box::new(sound.clone())).unwrap();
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
        let acknowledged = Store::open_on(Box::new(disk.clone()))
            .map_or(0, |store| WORKLOAD.iter().take_while(|step| step(&store).is_ok()).count());
        for survivors in [Survivors::None, Survivors::All, Survivors::Random(cut as u64)] {
            let store = Store::open_on(Box::new(disk.after_power_loss(survivors))).unwrap();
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
    let store = Store::open_on(Box::new(disk.clone())).unwrap();
    store.create(Header::new("a", 1), None).wait().unwrap();
    disk.0.lock().cut = Some(0);
    assert!(matches!(answer(&store, "a", 5), Err(super::StoreError::Unavailable(_))));
    assert!(store.fault().is_some());

    disk.0.lock().cut = None;
    while store.fault().is_some() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    answer(&store, "a", 5).unwrap();
    assert_eq!(store.session("a").unwrap().info().events, 5);
}
