//! The ways in which a database can be open.

use redb::{Database, ReadOnlyDatabase, ReadTransaction, ReadableDatabase};

use super::disk::Disk;
use super::panics::{drop_as_if_panicking, guarded};
use crate::backend::{Result, StoreError};

pub(super) enum Handle {
    Writable(Database),
    /// Opened so that nothing reaches the file.
    Overlaid(Overlaid),
    ReadOnly(ReadOnlyDatabase),
    /// It could not be opened again after a failure.
    Closed(StoreError),
}

pub(super) struct Overlaid(Option<Database>);

impl Drop for Overlaid {
    /// Closing properly would commit, which is of no use here and may panic on a damaged page.
    fn drop(&mut self) {
        drop_as_if_panicking(self.0.take());
    }
}

impl Handle {
    pub fn closed() -> Self {
        Self::Closed(closed())
    }

    /// Opens a file that may be damaged, without changing it. An overlay opens one that was not
    /// closed, and a reader one whose list of free pages is what is damaged.
    pub fn open_untouched(
        disk: &dyn Disk,
        find_tables: impl Fn(&ReadTransaction) -> Result<()>,
    ) -> Result<Self> {
        let checked = |handle: Self| find_tables(&handle.begin_read()?).map(|()| handle);
        let overlaid = || checked(Self::Overlaid(Overlaid(Some(disk.open_overlaid()?))));
        let read_only = || checked(Self::ReadOnly(disk.open_tables_only()?));
        match guarded(overlaid).or_else(|error| guarded(read_only).or(Err(error))) {
            Err(StoreError::FileDamaged(cause)) => Err(StoreError::damaged(format!(
                "{cause}; restore a backup, or move the file out of its directory and give it to \
                 `dsh import --salvage`"
            ))),
            outcome => outcome,
        }
    }

    pub fn begin_read(&self) -> Result<ReadTransaction> {
        match self {
            Self::Writable(database) | Self::Overlaid(Overlaid(Some(database))) => {
                Ok(database.begin_read()?)
            }
            Self::Overlaid(Overlaid(None)) => Err(closed()),
            Self::ReadOnly(database) => Ok(database.begin_read()?),
            Self::Closed(error) => Err(error.clone()),
        }
    }

    pub fn writable(&self) -> Result<&Database> {
        match self {
            Self::Writable(database) => Ok(database),
            Self::Overlaid(_) | Self::ReadOnly(_) => {
                Err(StoreError::Invalid("the store is read-only".to_owned()))
            }
            Self::Closed(error) => Err(error.clone()),
        }
    }
}

fn closed() -> StoreError {
    StoreError::Unavailable("the database is closed".to_owned())
}
