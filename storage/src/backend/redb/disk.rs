//! The files of a data directory, and its lock.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{Builder, ConcurrencyMode, Database, ReadOnlyDatabase};

use super::identity::{self, Identity};
use super::overlay::Overlay;
use super::reserve::{Reserve, file_size_limit};
use super::{free_pages, ownership};
use crate::backend::{Result, Size, StoreError};

/// The format is part of the file's name, so that a newer one is refused without being opened.
const FORMAT: u32 = 2;
pub(super) const DATABASE: &str = "sessions.v2.redb";
pub(super) const FORMAT_1_DATABASE: &str = "sessions.v1.redb";
pub(super) const DRAFT: &str = "sessions.draft";
/// The default is 1 GiB. The operating system caches the file anyway.
const CACHE_BYTES: usize = 4 << 20;
/// The size of redb's pages, which is fixed.
pub(super) const PAGE_BYTES: u64 = 4096;

/// Where the database lives. Tests put a disk that loses power behind it.
pub(super) trait Disk: Send + Sync {
    /// Another file of the same directory, under the same lock.
    fn sibling(&self, name: &'static str) -> io::Result<Box<dyn Disk>>;
    /// These three are on disk when they return. Removing a file that is not there is no error.
    fn create_empty(&self) -> io::Result<()>;
    fn rename_to(&self, name: &'static str) -> io::Result<()>;
    fn remove(&self) -> io::Result<()>;

    fn has_database(&self) -> io::Result<bool>;
    fn open(&self) -> Result<Database>;
    /// Opens the database with every write kept in memory.
    fn open_overlaid(&self) -> Result<Database>;
    /// Opens a database that was closed properly, without reading its list of free pages.
    fn open_tables_only(&self) -> Result<ReadOnlyDatabase>;
    /// Starts an empty database that may later take the real one's place.
    fn create_draft(&self) -> Result<Database>;
    /// Atomically puts the draft in place. That is on disk only after [`Self::sync_directory`].
    fn adopt_draft(&self) -> io::Result<()>;
    fn sync_directory(&self) -> io::Result<()>;
    fn discard_draft(&self);
    /// Gives the database a second name, under which it outlasts the adoption of a draft.
    fn keep_database(&self) -> io::Result<PathBuf>;
    fn size(&self) -> io::Result<Size>;
    fn free_bytes(&self) -> io::Result<u64>;

    /// Sets this much of the disk aside, or fails and keeps what it had.
    fn set_reserve(&self, bytes: u64) -> io::Result<()>;
    /// Gives the disk back the blocks under the closed database's free pages.
    fn release_free_pages(&self) -> Result<()>;
    /// Adds free pages to the closed database, if it is not allowed to grow as redb would have it.
    fn lengthen(&self) -> io::Result<()>;

    /// Remembers which file the database is, for `check_in_place`.
    fn note_opened(&self) -> io::Result<()>;
    fn note_own_write(&self) -> io::Result<()>;
    /// Fails if someone else has removed, replaced or overwritten the database or its directory.
    fn check_in_place(&self) -> Result<()>;
}

pub(super) fn builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

pub(super) struct DataDir {
    dir: PathBuf,
    name: &'static str,
    lock: File,
    /// Other readers may hold the lock too, so nothing in the directory is changed.
    is_shared: bool,
    opened: Mutex<Option<Identity>>,
    reserve: Mutex<Reserve>,
}

impl DataDir {
    pub fn lock_exclusive(dir: &Path) -> Result<Self> {
        let describe =
            |error: io::Error| StoreError::Unavailable(format!("{}: {error}", dir.display()));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(describe)?;
        // A directory that holds other things is not ours to close; our own files are private.
        if fs::read_dir(dir).map_err(describe)?.next().is_none() {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700)).ok();
        }
        Self::lock(dir, false)
    }

    /// `None` if there is no such directory.
    pub fn lock_shared(dir: &Path) -> Result<Option<Self>> {
        dir.exists().then(|| Self::lock(dir, true)).transpose()
    }

    fn lock(dir: &Path, is_shared: bool) -> Result<Self> {
        let lock = File::open(dir)?;
        let locked = if is_shared { lock.try_lock_shared() } else { lock.try_lock() };
        locked.map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::Locked(dir.to_owned()),
            TryLockError::Error(error) => error.into(),
        })?;
        for entry in fs::read_dir(dir)? {
            if let Some(format) = entry?.file_name().to_str().and_then(format_of)
                && format > FORMAT
            {
                return Err(StoreError::NewerFormat(format));
            }
        }
        Ok(Self::new(dir, DATABASE, lock, is_shared))
    }

    fn new(dir: &Path, name: &'static str, lock: File, is_shared: bool) -> Self {
        let (opened, reserve) = Default::default();
        Self { dir: dir.to_owned(), name, lock, is_shared, opened, reserve }
    }

    pub fn open_read_only(&self) -> Result<ReadOnlyDatabase> {
        Ok(builder().open_read_only(self.database())?)
    }

    fn database(&self) -> PathBuf {
        self.dir.join(self.name)
    }

    fn draft(&self) -> PathBuf {
        self.dir.join(DRAFT)
    }
}

fn format_of(file_name: &str) -> Option<u32> {
    file_name.strip_prefix("sessions.v")?.strip_suffix(".redb")?.parse().ok()
}

#[cfg(target_os = "linux")]
fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, flags, range.start, range.end - range.start)?)
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Disk for DataDir {
    fn sibling(&self, name: &'static str) -> io::Result<Box<dyn Disk>> {
        Ok(Box::new(Self::new(&self.dir, name, self.lock.try_clone()?, self.is_shared)))
    }

    fn create_empty(&self) -> io::Result<()> {
        File::create_new(self.database())?;
        self.lock.sync_all()
    }

    fn rename_to(&self, name: &'static str) -> io::Result<()> {
        fs::rename(self.database(), self.dir.join(name))?;
        self.lock.sync_all()
    }

    fn remove(&self) -> io::Result<()> {
        if self.has_database()? {
            fs::remove_file(self.database())?;
        }
        self.lock.sync_all()
    }

    fn has_database(&self) -> io::Result<bool> {
        self.database().try_exists()
    }

    fn open(&self) -> Result<Database> {
        if self.is_shared { self.open_overlaid() } else { Ok(builder().open(self.database())?) }
    }

    fn open_overlaid(&self) -> Result<Database> {
        let file = FileBackend::new(File::open(self.database())?);
        Ok(builder().create_with_backend(Overlay::new(file)?)?)
    }

    fn open_tables_only(&self) -> Result<ReadOnlyDatabase> {
        // A reader that expects a writer beside it leaves free pages to that writer.
        let mut builder = builder();
        builder.set_concurrency_mode(ConcurrencyMode::SingleWriter);
        Ok(builder.open_read_only(self.database())?)
    }

    fn create_draft(&self) -> Result<Database> {
        if self.is_shared {
            return Err(StoreError::Invalid("the store is read-only".to_owned()));
        }
        // Always a new file: the owner of whatever a link here points to must not be changed.
        self.discard_draft();
        let mut options = OpenOptions::new();
        let draft =
            options.read(true).write(true).create_new(true).mode(0o600).open(self.draft())?;
        let predecessors = [self.database(), self.dir.join(FORMAT_1_DATABASE)];
        match predecessors.iter().find_map(|path| fs::metadata(path).ok()) {
            Some(predecessor) => ownership::copy_from_file(&draft, &predecessor)?,
            None => ownership::copy_from_directory(&draft, &self.lock.metadata()?),
        }
        // redb syncs only data, and the owner must be on disk before the rename is.
        draft.sync_all()?;
        Ok(builder().create_with_backend(FileBackend::new(draft))?)
    }

    fn adopt_draft(&self) -> io::Result<()> {
        fs::rename(self.draft(), self.database())
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.lock.sync_all()
    }

    fn discard_draft(&self) {
        if !self.is_shared && identity::is_at(&self.lock, &self.dir).unwrap_or(false) {
            fs::remove_file(self.draft()).ok();
        }
    }

    fn keep_database(&self) -> io::Result<PathBuf> {
        let kept = self.dir.join(format!("sessions.damaged-{}", crate::now_ms()));
        fs::hard_link(self.database(), &kept)?;
        Ok(kept)
    }

    fn size(&self) -> io::Result<Size> {
        let file = fs::metadata(self.database())?;
        Ok(Size { len: file.len(), on_disk: file.blocks() * 512 })
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::fstatvfs(&self.lock)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn set_reserve(&self, bytes: u64) -> io::Result<()> {
        if self.is_shared { Ok(()) } else { self.reserve.lock().resize(&self.dir, bytes) }
    }

    fn release_free_pages(&self) -> Result<()> {
        if self.is_shared {
            return Ok(());
        }
        let file = OpenOptions::new().write(true).open(self.database())?;
        // A loss of power must not bring back an earlier commit, which used these pages.
        file.sync_data()?;
        for range in free_pages::find(FileBackend::new(File::open(self.database())?))? {
            punch_hole(&file, range)?;
        }
        Ok(file.sync_all()?)
    }

    /// redb grows a file only by doubling it, but takes up any pages that it finds added.
    fn lengthen(&self) -> io::Result<()> {
        const STEP: u64 = 256 * PAGE_BYTES;
        let len = self.size()?.len;
        let Some(limit) = file_size_limit() else { return Ok(()) };
        let longer = (len + STEP).min(limit - limit % PAGE_BYTES);
        if self.is_shared || longer <= len {
            return Ok(());
        }
        let file = OpenOptions::new().write(true).open(self.database())?;
        file.set_len(longer)?;
        file.sync_all()
    }

    fn note_opened(&self) -> io::Result<()> {
        *self.opened.lock() = Some(Identity::of(&self.database())?);
        Ok(())
    }

    fn note_own_write(&self) -> io::Result<()> {
        self.opened.lock().as_mut().map_or(Ok(()), Identity::note_own_write)
    }

    fn check_in_place(&self) -> Result<()> {
        let Some(opened) = &*self.opened.lock() else { return Ok(()) };
        let path = self.database();
        if identity::is_at(&self.lock, &self.dir)? && opened.is_still_at(&path)? {
            return Ok(());
        }
        Err(StoreError::Unavailable(format!(
            "{} was removed or replaced while in use; put it back, or export what you need and \
             restart",
            path.display()
        )))
    }
}
