//! The files of a data directory, and its lock.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use redb::backends::FileBackend;
use redb::{Builder, Database, ReadOnlyDatabase};

use super::{Result, StoreError};

/// The format is part of the file's name, so that a newer one is refused without being opened.
const FORMAT: u32 = 1;
/// The default is 1 GiB. The operating system caches the file anyway.
const CACHE_BYTES: usize = 8 << 20;

/// Where the database lives. Tests put a disk that loses power behind it.
pub(super) trait Disk: Send + Sync {
    /// `None` if there is no database yet.
    fn open(&self) -> Result<Option<Database>>;
    /// Starts an empty database that may later take the real one's place.
    fn create_draft(&self) -> Result<Database>;
    /// Atomically puts the closed draft in place.
    fn adopt_draft(&self) -> io::Result<()>;
    fn discard_draft(&self);
    fn size(&self) -> io::Result<FileSize>;
}

/// The file is sparse, so its length says little of the disk that it takes.
#[derive(Clone, Copy)]
pub(super) struct FileSize {
    pub len: u64,
    pub on_disk: u64,
}

pub(super) fn builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

pub(super) struct DataDir {
    dir: PathBuf,
    _lock: File,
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
        Self::lock(dir, File::try_lock)
    }

    /// `None` if there is no such directory.
    pub fn lock_shared(dir: &Path) -> Result<Option<Self>> {
        dir.exists().then(|| Self::lock(dir, File::try_lock_shared)).transpose()
    }

    fn lock(dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<Self> {
        let lock = File::open(dir)?;
        try_lock(&lock).map_err(|error| match error {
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
        Ok(Self { dir: dir.to_owned(), _lock: lock })
    }

    pub fn open_read_only(&self) -> Result<ReadOnlyDatabase> {
        Ok(builder().open_read_only(self.database())?)
    }

    fn database(&self) -> PathBuf {
        self.dir.join(format!("sessions.v{FORMAT}.redb"))
    }

    fn draft(&self) -> PathBuf {
        self.dir.join("sessions.draft")
    }
}

fn format_of(file_name: &str) -> Option<u32> {
    file_name.strip_prefix("sessions.v")?.strip_suffix(".redb")?.parse().ok()
}

impl Disk for DataDir {
    fn open(&self) -> Result<Option<Database>> {
        let path = self.database();
        Ok(path.try_exists()?.then(|| builder().open(path)).transpose()?)
    }

    fn create_draft(&self) -> Result<Database> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        Ok(builder().create_with_backend(FileBackend::new(options.open(self.draft())?))?)
    }

    fn adopt_draft(&self) -> io::Result<()> {
        fs::rename(self.draft(), self.database())?;
        File::open(&self.dir)?.sync_all()
    }

    fn discard_draft(&self) {
        fs::remove_file(self.draft()).ok();
    }

    fn size(&self) -> io::Result<FileSize> {
        let file = fs::metadata(self.database())?;
        Ok(FileSize { len: file.len(), on_disk: file.blocks() * 512 })
    }
}
