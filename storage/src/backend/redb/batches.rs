//! Reading a whole table a batch at a time. Each batch has a snapshot of its own, since an open one
//! keeps the pages that writers free from being used again.

use std::ops::Bound;

use redb::ReadableTable;

use super::engine::Engine;
use super::keys::TableId;
use crate::backend::{Result, StoreError};

const BATCH_BYTES: usize = 4 << 20;

/// Keys and values, in order.
pub(super) type Batch = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) fn for_each_batch(
    engine: &Engine,
    table: TableId,
    mut visit: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    let mut after = None;
    loop {
        let mut batch = read_batch(engine, table, after.as_deref())?;
        if batch.is_empty() {
            return Ok(());
        }
        visit(&batch)?;
        after = batch.pop().map(|(key, _)| key);
    }
}

fn read_batch(engine: &Engine, table: TableId, after: Option<&[u8]>) -> Result<Batch> {
    engine.read(|txn| {
        let (mut batch, mut bytes) = (Batch::new(), 0);
        let keys = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        for entry in txn.open_table(table.definition())?.range(keys)? {
            let (key, value) = entry?;
            let (key, value) = (key.value(), value.value());
            let previous = batch.last().map(|(key, _)| &key[..]).or(after);
            // A batch that went on from a damaged key would skip rows, or repeat them for ever.
            if previous.is_some_and(|previous| previous >= key) {
                return Err(StoreError::FileDamaged("its keys are out of order".to_owned()));
            }
            if bytes >= BATCH_BYTES {
                break;
            }
            bytes += key.len() + value.len();
            batch.push((key.to_vec(), value.to_vec()));
        }
        Ok(batch)
    })
}
