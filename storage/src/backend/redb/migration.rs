//! The files of a migration from format 1.
//!
//! The old file is only read, and the new one has a name that no release opens until it has been
//! verified. So at every moment the directory holds one whole store that some release opens.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Redb;
use super::disk::{DATABASE, DataDir, Disk, FORMAT_1_DATABASE};
use super::format1::Format1;
use crate::backend::{Backend, Result};

const UNVERIFIED_DATABASE: &str = "sessions.migrating";
/// An empty file which says that the old one is to be removed once the new one is in place.
const OLD_IS_OBSOLETE: &str = "sessions.migrated";

/// Dropping it before [`Self::finish`] leaves the directory as it was.
pub(crate) struct Migration {
    disk: Box<dyn Disk>,
}

/// The file of format 1 in `dir`, if there is one.
pub(crate) fn format_1_file(dir: &Path) -> Option<PathBuf> {
    let file = dir.join(FORMAT_1_DATABASE);
    file.exists().then_some(file)
}

impl Migration {
    /// Locks `dir`, if it has a migration to begin or to finish. `None` if it then has format 2.
    pub fn begin(dir: &Path) -> Result<Option<Self>> {
        let has = |name| dir.join(name).exists();
        if has(OLD_IS_OBSOLETE) || (has(FORMAT_1_DATABASE) && !has(DATABASE)) {
            Self::begin_on(Box::new(DataDir::lock_exclusive(dir)?))
        } else {
            Ok(None)
        }
    }

    pub(super) fn begin_on(disk: Box<dyn Disk>) -> Result<Option<Self>> {
        let migration = Self { disk };
        if migration.disk.has_database()? {
            migration.remove_obsolete_file();
            return Ok(None);
        }
        for leftover in [OLD_IS_OBSOLETE, UNVERIFIED_DATABASE] {
            migration.disk.sibling(leftover)?.remove()?;
        }
        Ok(migration.disk.sibling(FORMAT_1_DATABASE)?.has_database()?.then_some(migration))
    }

    pub fn open_old(&self) -> Result<Format1> {
        Format1::open(&*self.disk.sibling(FORMAT_1_DATABASE)?)
    }

    pub fn open_new(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Redb::open(self.disk.sibling(UNVERIFIED_DATABASE)?)?))
    }

    /// Puts the new file in place. It must be closed.
    pub fn finish(self, keep_old: bool) -> Result<()> {
        if !keep_old {
            self.disk.sibling(OLD_IS_OBSOLETE)?.create_empty()?;
        }
        self.disk.sibling(UNVERIFIED_DATABASE)?.rename_to(DATABASE)?;
        self.remove_obsolete_file();
        Ok(())
    }

    /// The store is whole either way, so a failure only leaves this for the next command.
    fn remove_obsolete_file(&self) {
        let remove = || {
            let mark = self.disk.sibling(OLD_IS_OBSOLETE)?;
            if mark.has_database()? {
                self.disk.sibling(FORMAT_1_DATABASE)?.remove()?;
            }
            mark.remove()
        };
        if let Err(error) = remove() {
            tracing::warn!(%error, "could not remove the file of format 1");
        }
    }
}

impl Drop for Migration {
    fn drop(&mut self) {
        self.disk.sibling(UNVERIFIED_DATABASE).and_then(|file| file.remove()).ok();
    }
}
