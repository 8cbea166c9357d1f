//! What the store needs of a database: typed rows, read in a snapshot and written in a transaction.
//!
//! A backend keeps rows and their indexes, and notices damage to them. What the rows mean, and
//! which of them change together, is decided once in [`crate::store`].

mod commit;
mod error;
mod postgres;
mod read;
mod redb;
mod roster;
mod rows;
mod session_row;
mod write;

use std::path::PathBuf;
use std::time::Instant;

use crate::stop::Stop;

pub(crate) use self::redb::{
    Format1, FoundSession, Migration, OldSession, Remains, format_1_file, is_store_file,
    open_directory, open_directory_for_reading,
};
pub use commit::Commit;
pub use error::{Result, StoreError};
pub(crate) use postgres::open_database;
pub(crate) use read::{Query, Read};
pub use roster::{Member, NodeId, Roster};
pub use rows::{GrantKey, SessionInfo};
pub(crate) use rows::{
    PackId, PackInfo, Part, Placement, StoredSegment, StoredSession, Strand, StrandId,
};
pub(crate) use write::Write;

/// A change shares its transaction with the rest of a batch and cannot be rolled back alone, so it
/// must make every check before its first write. It may run again if the batch fails.
pub(crate) type Change = Box<dyn FnMut(&mut dyn Write) -> Result<()> + Send>;

/// An open database. Dropping it finishes the changes that have been submitted.
pub(crate) trait Backend: Send + Sync {
    /// Runs `work` on one snapshot. Keep it short: an open snapshot stops space from being reused.
    fn snapshot(&self, work: &mut dyn FnMut(&dyn Read) -> Result<()>) -> Result<()>;
    /// Queues a change. Changes take effect in the order in which they were submitted.
    fn submit(&self, change: Change) -> Commit<()>;
    /// The same, but it keeps its order only among the changes that are submitted for this session.
    fn submit_for(&self, _session_id: &str, change: Change) -> Commit<()> {
        self.submit(change)
    }
    /// As [`Self::submit`], for a change that frees space, which is tried even while the disk is full.
    fn submit_removal(&self, change: Change) -> Commit<()>;
    /// An id for a strand or a pack that none has ever had, and that nobody else is given.
    fn new_number(&self) -> Result<StrandId>;

    /// `None` unless other processes can use the database too.
    fn roster(&self) -> Option<&dyn Roster> {
        None
    }
    /// The work that stopped processes have left. The store asks before its first change or, if there
    /// is a roster, now and then.
    fn chores(&self) -> Result<Chores>;
    /// Why writes are being refused, if they are.
    fn fault(&self) -> Option<StoreError>;
    fn size(&self) -> Result<Size>;

    /// Whatever is wrong with the database's own structure, or would stop a write.
    fn check_structure(&self) -> Vec<StoreError>;
    /// Looks for damage that reading every row does not show. It cannot say whose the damage is.
    fn check_integrity(&self) -> Result<()>;

    /// Fills any gaps in the rows that only repeat what others say.
    fn mend_indexes(&self) -> Result<()>;
    /// For [`StoreError::FileDamaged`]: leaves out what cannot be read, while writes wait. If that
    /// loses anything, it returns where the old data has been kept.
    fn mend_file(&self) -> Result<Option<PathBuf>>;

    fn activity(&self) -> Activity;
    /// What [`Size::on_disk`] would be after [`Self::rewrite`]. It may read every row.
    fn size_if_rewritten(&self, stop: &Stop) -> Result<u64>;
    /// Gives free space back, with whatever removed rows have left in it, while writes go on. It also
    /// drops the [`Read::deletions`] up to the time `erased`.
    fn rewrite(&self, erased: Option<i64>, stop: &Stop) -> Result<()>;
}

impl dyn Backend + '_ {
    /// [`Backend::snapshot`], for work that has a result.
    pub fn read<T>(&self, mut work: impl FnMut(&dyn Read) -> Result<T>) -> Result<T> {
        let mut value = None;
        self.snapshot(&mut |txn| {
            value = Some(work(txn)?);
            Ok(())
        })?;
        value.ok_or_else(|| StoreError::Internal("the backend skipped a read".to_owned()))
    }
}

#[derive(Default)]
pub(crate) struct Chores {
    /// Staged strands whose import will never finish.
    pub abandoned: Vec<StrandId>,
    /// Strands with events that nobody is about to seal.
    pub unsealed: Vec<StrandId>,
}

/// What this process has written since it opened the database.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub last_commit: Instant,
    /// The size of all the rows that it has added and removed.
    pub changed_bytes: u64,
}

/// A file may be sparse, so its length says little of the disk that it takes.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub len: u64,
    pub on_disk: u64,
}
