//! Migrating format 1. The backend's own tests cut the power under it, and fill its disk.

use std::fs;
use std::path::Path;

use dsh_storage::{Store, StoreError};
use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::TempDir;

use crate::fixture::released_file;
use crate::generate::seeded;
use crate::support::Scratch;

const OLD: &str = "sessions.v1.redb";

fn directory_with(file: &[u8]) -> TempDir {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(OLD), file).unwrap();
    dir
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn opened(dir: TempDir) -> Scratch {
    Scratch::open(dir, None)
}

#[test]
fn a_migration_reports_its_progress_and_leaves_only_the_new_file() {
    let (dir, mut steps) = (directory_with(&released_file()), Vec::new());
    let migrated = Store::migrate(dir.path(), &mut |step| steps.push((step.done, step.total)));
    let migrated = migrated.unwrap().unwrap();
    let total = 2 * migrated.sessions;
    assert_eq!(steps, Vec::from_iter((0..=total).map(|done| (done, total))));
    assert_eq!(migrated.left_behind, []);
    assert_eq!(names_in(dir.path()), ["sessions.v2.redb"]);
    assert!(Store::migrate(dir.path(), &mut |_| {}).unwrap().is_none());
}

#[test]
fn an_old_file_that_turns_up_beside_a_new_one_is_left_alone() {
    let scratch = Scratch::new().reopened_after(|file| {
        fs::write(file.with_file_name(OLD), released_file()).unwrap();
    });
    assert_eq!(scratch.session_count(), Ok(0));
    assert_eq!(Store::unused_old_file(scratch.dir.path()), Some(scratch.dir.path().join(OLD)));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn damage_anywhere_never_changes_a_session_and_one_that_is_left_out_keeps_the_old_file(
        page: Index, place: Index, wipes_page: bool,
    ) {
        let mut file = released_file();
        let sound = opened(directory_with(&file)).logs();
        let used: Vec<_> = file.chunks_mut(4096).filter(|page| page[0] != 0).collect();
        let page = page.index(used.len());
        let page = used.into_iter().nth(page).unwrap();
        if wipes_page {
            page.fill(0);
        } else {
            let len = page.iter().rposition(|&byte| byte != 0).unwrap();
            page[place.index(len)] ^= 0x10;
        }

        let dir = directory_with(&file);
        let left_behind = match Store::migrate(dir.path(), &mut |_| {}) {
            Ok(migrated) => migrated.unwrap().left_behind,
            Err(error) => {
                prop_assert!(matches!(error, StoreError::CannotMigrate(_)) && error.to_string().contains("--salvage"), "{error}");
                prop_assert_eq!(names_in(dir.path()), [OLD]);
                return Ok(());
            }
        };
        let kept = fs::read(dir.path().join(OLD)).ok();
        prop_assert!(kept == (!left_behind.is_empty()).then_some(file));
        let found = opened(dir).logs();
        for (id, log) in &sound {
            let is_named = left_behind.iter().any(|error| error.to_string().contains(&format!("{id:?}")));
            prop_assert!(found.get(id) == Some(log) || (is_named && !found.contains_key(id)), "{id}: {left_behind:?}");
        }
    }
}
