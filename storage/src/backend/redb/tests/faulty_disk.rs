//! A simulated disk for tests, which can lose power, fill up, or fail to read.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, Database, ReadOnlyDatabase, StorageBackend};

use crate::backend::redb::disk::{DATABASE, DRAFT, Disk, builder};
use crate::backend::redb::free_pages;
use crate::backend::redb::overlay::Overlay;
use crate::backend::{Result, Size};

const SECTOR: usize = 512;
const BLOCK: u64 = 4096;

#[derive(Clone, Debug, Default)]
struct File {
    synced: Vec<u8>,
    cached: Vec<u8>,
    /// The blocks that have been written. The rest are holes, which take no space.
    blocks: BTreeSet<u64>,
}

/// Which sectors written since the last sync reach the platter anyway.
#[derive(Clone, Copy, Debug)]
pub(super) enum Survivors {
    None,
    All,
    Random(u64),
}

#[derive(Debug, Default)]
pub(super) struct Platter {
    files: Vec<File>,
    names: BTreeMap<&'static str, usize>,
    pub writes: usize,
    /// The write at which the power fails.
    pub cut: Option<usize>,
    pub capacity: Option<u64>,
    pub fails_reads: bool,
    reserve: u64,
}

impl Platter {
    fn check_room_for(&self, more: u64) -> io::Result<()> {
        let Some(capacity) = self.capacity else { return Ok(()) };
        let blocks: usize = self.names.values().map(|&file| self.files[file].blocks.len()).sum();
        if blocks as u64 * BLOCK + self.reserve + more > capacity {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    fn create(&mut self, name: &'static str, file: File) -> usize {
        self.files.push(file);
        self.names.insert(name, self.files.len() - 1);
        self.files.len() - 1
    }

    fn spend(&mut self) -> io::Result<()> {
        self.writes += 1;
        match self.cut {
            Some(cut) if self.writes > cut => Err(io::Error::other("the power is off")),
            _ => Ok(()),
        }
    }
}

/// A platter, and the name of one file on it.
#[derive(Clone, Debug)]
pub(super) struct FaultyDisk(pub Arc<Mutex<Platter>>, &'static str);

impl Default for FaultyDisk {
    fn default() -> Self {
        Self(Arc::default(), DATABASE)
    }
}

impl FaultyDisk {
    fn database(&self) -> Backend {
        Backend(self.clone(), self.0.lock().names[self.1])
    }

    pub fn put_file(&self, name: &'static str, bytes: Vec<u8>) {
        let blocks = (0..(bytes.len() as u64).div_ceil(BLOCK)).collect();
        self.0.lock().create(name, File { synced: bytes.clone(), cached: bytes, blocks });
    }

    pub fn file(&self, name: &str) -> Option<Vec<u8>> {
        let platter = self.0.lock();
        platter.names.get(name).map(|&file| platter.files[file].cached.clone())
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.0.lock().names.keys().copied().collect()
    }

    pub fn after_power_loss(&self, survivors: Survivors) -> Self {
        let platter = self.0.lock();
        let settle = |File { synced, cached, blocks }: &File| {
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
            File { synced: bytes.clone(), cached: bytes, blocks: blocks.clone() }
        };
        let after = Self::default();
        for (name, &file) in &platter.names {
            after.0.lock().create(name, settle(&platter.files[file]));
        }
        after
    }
}

impl Disk for FaultyDisk {
    fn sibling(&self, name: &'static str) -> io::Result<Box<dyn Disk>> {
        Ok(Box::new(Self(self.0.clone(), name)))
    }

    fn create_empty(&self) -> io::Result<()> {
        let mut platter = self.0.lock();
        platter.spend()?;
        platter.create(self.1, File::default());
        Ok(())
    }

    fn rename_to(&self, name: &'static str) -> io::Result<()> {
        let mut platter = self.0.lock();
        platter.spend()?;
        let file = platter.names.remove(self.1).ok_or(io::ErrorKind::NotFound)?;
        platter.names.insert(name, file);
        Ok(())
    }

    fn remove(&self) -> io::Result<()> {
        let mut platter = self.0.lock();
        platter.spend()?;
        platter.names.remove(self.1);
        Ok(())
    }

    fn has_database(&self) -> io::Result<bool> {
        Ok(self.0.lock().names.contains_key(self.1))
    }

    fn open(&self) -> Result<Database> {
        Ok(builder().create_with_backend(self.database())?)
    }

    fn open_overlaid(&self) -> Result<Database> {
        Ok(builder().create_with_backend(Overlay::new(self.database())?)?)
    }

    fn open_tables_only(&self) -> Result<ReadOnlyDatabase> {
        Ok(builder().open_read_only_with_backend(self.database())?)
    }

    fn create_draft(&self) -> Result<Database> {
        let file = self.0.lock().create(DRAFT, File::default());
        Ok(builder().create_with_backend(Backend(self.clone(), file))?)
    }

    fn adopt_draft(&self) -> io::Result<()> {
        self.sibling(DRAFT)?.rename_to(self.1)
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.0.lock().spend()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn discard_draft(&self) {
        self.0.lock().names.remove(DRAFT);
    }

    fn size(&self) -> io::Result<Size> {
        // Sparse enough that closing trims it.
        Ok(Size { len: 1 << 20, on_disk: 0 })
    }

    fn keep_database(&self) -> io::Result<PathBuf> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn set_reserve(&self, bytes: u64) -> io::Result<()> {
        let mut platter = self.0.lock();
        if bytes > platter.reserve {
            platter.check_room_for(bytes - platter.reserve)?;
        }
        platter.reserve = bytes;
        Ok(())
    }

    fn release_free_pages(&self) -> Result<()> {
        let database = self.database();
        database.sync_data().map_err(io::Error::from)?;
        for range in free_pages::find(self.database())? {
            let punch = |file: &mut File| {
                file.cached[range.start as usize..range.end as usize].fill(0);
                file.blocks.retain(|block| !range.contains(&(block * BLOCK)));
            };
            database.change(punch).map_err(io::Error::from)?;
        }
        Ok(())
    }

    // Files here have no limit on their length, and nobody else can reach them.

    fn lengthen(&self) -> io::Result<()> {
        Ok(())
    }

    fn note_opened(&self) -> io::Result<()> {
        Ok(())
    }

    fn note_own_write(&self) -> io::Result<()> {
        Ok(())
    }

    fn check_in_place(&self) -> Result<()> {
        Ok(())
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
        if platter.fails_reads {
            return Err(io::Error::other("the sector cannot be read").into());
        }
        let bytes = platter.files[self.1].cached.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(|file| {
            file.cached.resize(len as usize, 0);
            file.blocks.retain(|block| block * BLOCK < len);
        })
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.change(|file| file.synced.clone_from(&file.cached))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        for block in offset / BLOCK..(offset + data.len() as u64).div_ceil(BLOCK) {
            let mut platter = self.0.0.lock();
            if !platter.files[self.1].blocks.contains(&block) {
                platter.check_room_for(BLOCK)?;
                platter.files[self.1].blocks.insert(block);
            }
        }
        self.change(|file| file.cached[offset as usize..][..data.len()].copy_from_slice(data))
    }
}
