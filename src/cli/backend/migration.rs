//! Shows a migration of the store as it goes.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use dsh_storage::store::{Migrated, Progress};
use dsh_storage::{Store, StoreError};
use indicatif::ProgressBar;

use crate::cli::terminal::note;

/// Without a terminal to draw a bar on, progress is a line this often.
const REPORT_EVERY: Duration = Duration::from_secs(2);

pub fn migrate(dir: &Path) -> Result<(), StoreError> {
    let (mut bar, mut reported) = (None, Instant::now());
    let outcome = Store::migrate(dir, &mut |Progress { done, total }| {
        let bar = bar.get_or_insert_with(|| {
            note(format_args!("migrating {} to store format 2", dir.display()));
            ProgressBar::new(total)
        });
        bar.set_position(done);
        if reported.elapsed() >= REPORT_EVERY && !std::io::stderr().is_terminal() {
            reported = Instant::now();
            note(format_args!("migrating: {}%", 100 * done / total.max(1)));
        }
    });
    bar.iter().for_each(ProgressBar::finish_and_clear);
    if let Some(Migrated { sessions, left_behind }) = outcome? {
        left_behind.iter().for_each(|error| note(format_args!("not migrated: {error}")));
        note(format_args!("migrated {sessions} sessions"));
    }
    Ok(())
}

/// Says so if the directory has an old file, in which a user may think that their sessions are.
pub fn mention_unused_file(dir: &Path) {
    if let Some(file) = Store::unused_old_file(dir) {
        note(format_args!(
            "{} is kept, but no longer read. `dsh import --salvage` takes what it can from it, \
             including sessions that you have deleted since. Then move or remove it.",
            file.display()
        ));
    }
}
