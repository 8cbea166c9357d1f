//! Migrating a store of format 1. Each session is read from the old file and written as an import
//! would write it. The new file takes over only once it has given every session back the same.

mod copy;
mod old_log;

use std::path::{Path, PathBuf};

use super::{Result, Store, StoreError};
use crate::backend::{Migration, format_1_file};
use copy::{Copied, Copier};
pub(super) use old_log::decode_old_segment;

/// How far a migration has come. Each session counts twice: as it is copied, and as it is verified.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

#[derive(Debug, Default)]
pub struct Migrated {
    pub sessions: u64,
    /// Why each damaged session was left in the old file. Any of these keeps that file.
    pub left_behind: Vec<StoreError>,
}

impl Store {
    /// Migrates `dir` if it holds a store of format 1, as opening it would, but with progress.
    /// After a failure or a kill the old store is as it was.
    pub fn migrate(dir: &Path, progress: &mut dyn FnMut(Progress)) -> Result<Option<Migrated>> {
        let outcome = Migration::begin(dir)
            .and_then(|migration| migration.map(|files| run(files, progress)).transpose());
        outcome.map_err(|error| explain(error, dir))
    }

    /// A file of format 1 that is no longer read, since it lies beside a newer one. A migration
    /// leaves it if it holds damaged sessions.
    pub fn unused_old_file(dir: &Path) -> Option<PathBuf> {
        format_1_file(dir)
    }

    pub(super) fn migrate_quietly(dir: &Path) -> Result<()> {
        for error in Self::migrate(dir, &mut |_| {})?.unwrap_or_default().left_behind {
            tracing::warn!(%error, "left behind in the file of format 1");
        }
        Ok(())
    }
}

pub(crate) fn run(files: Migration, progress: &mut dyn FnMut(Progress)) -> Result<Migrated> {
    let old = files.open_old()?;
    let (ids, is_listing_whole) = old.session_ids()?;
    let mut count = Progress { done: 0, total: 2 * ids.len() as u64 };
    progress(count);
    let mut advance = || {
        count.done += 1;
        progress(count);
    };
    let Copied { sessions, mut left_behind } = {
        let store = Store::on(files.open_new()?)?;
        let copied = Copier::new(&old, &store).copy_all(ids, &mut advance)?;
        // It is only tidying, and needs room for a third copy.
        store.reclaim().ok();
        copied
    };
    if !is_listing_whole {
        left_behind.push(StoreError::damaged("a page of its list of sessions cannot be read"));
    }
    {
        // Opened afresh, so that what is verified comes from the file.
        let store = Store::on(files.open_new()?)?;
        for session in &sessions {
            session.verify(&store)?;
            advance();
        }
    }
    drop(old);
    files.finish(!left_behind.is_empty())?;
    Ok(Migrated { sessions: sessions.len() as u64, left_behind })
}

fn explain(error: StoreError, dir: &Path) -> StoreError {
    let advice = match &error {
        StoreError::Locked(_) | StoreError::NewerFormat(_) => return error,
        StoreError::Unavailable(_) => format!(
            "Make {} writable, with room for a second copy of the store, or copy it to such a \
             place and use the copy",
            dir.display()
        ),
        _ => "Version 0.1 may still open it".to_owned(),
    };
    StoreError::CannotMigrate(format!(
        "this store has format 1 and must be migrated, but {error}. {advice}. It is unchanged"
    ))
}
