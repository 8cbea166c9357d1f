//! Migrates the store that release 0.1 wrote, on a disk that fails at any point.

use super::Rig;
use super::faulty_disk::{FaultyDisk, Survivors};
use crate::backend::redb::disk::{DATABASE, FORMAT_1_DATABASE};
use crate::backend::{Migration, Result, StoreError};
use crate::interchange::{Format, Selection, export};
use crate::store::migration;

const RELEASED: &[u8] = include_bytes!("../../../../tests/fixtures/0.1/sessions.v1.redb.zst");
const EXPECTED: &str = include_str!("../../../../tests/fixtures/0.1/expected.jsonl");

fn released() -> Vec<u8> {
    zstd::decode_all(RELEASED).unwrap()
}

fn disk_of_format_1() -> FaultyDisk {
    let disk = FaultyDisk::default();
    disk.put_file(FORMAT_1_DATABASE, released());
    disk
}

fn migrate(disk: &FaultyDisk) -> Result<()> {
    if let Some(files) = Migration::begin_on(Box::new(disk.clone()))? {
        assert_eq!(migration::run(files, &mut |_| {})?.left_behind, []);
    }
    Ok(())
}

/// Until the new file is in place, the old one is untouched. A second try then succeeds.
fn assert_recovers(disk: &FaultyDisk, context: &str) {
    if disk.file(DATABASE).is_none() {
        assert!(disk.file(FORMAT_1_DATABASE) == Some(released()), "{context}");
    }
    migrate(disk).unwrap();
    assert_eq!(disk.names(), [DATABASE], "{context}");
    let (store, mut bundle) = (Rig::open(disk.clone()).unwrap(), Vec::new());
    store.close_abandoned_turns();
    let ids = Selection { all: true, ..Selection::default() }.resolve(&store).unwrap();
    export(&store, &ids, Format::Jsonl, &mut bundle).unwrap();
    assert!(bundle == EXPECTED.as_bytes(), "{context}");
}

#[test]
fn a_migration_survives_power_loss_at_any_write() {
    // Sessions share commits by chance, so the number of writes varies from run to run.
    for cut in 0.. {
        let disk = disk_of_format_1();
        disk.0.lock().cut = Some(cut);
        migrate(&disk).ok();
        let survivors = [Survivors::None, Survivors::All, Survivors::Random(cut as u64)][cut % 3];
        assert_recovers(&disk.after_power_loss(survivors), &format!("cut {cut}"));
        if disk.0.lock().writes <= cut {
            return assert!(cut > 50);
        }
    }
}

#[test]
fn a_migration_survives_a_disk_that_fills_at_any_point() {
    for room in (0..).step_by(32 << 10) {
        let disk = disk_of_format_1();
        disk.0.lock().capacity = Some(released().len() as u64 + room);
        let outcome = migrate(&disk);
        if let Err(error) = &outcome {
            assert!(matches!(error, StoreError::Unavailable(_)), "{room}: {error}");
            assert_eq!(disk.names(), [FORMAT_1_DATABASE], "{room}");
        }
        disk.0.lock().capacity = None;
        assert_recovers(&disk, &format!("{room} bytes of room"));
        if outcome.is_ok() {
            return assert!(room > 0);
        }
    }
}
