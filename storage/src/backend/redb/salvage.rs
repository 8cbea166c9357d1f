//! Reading what can still be read of a table that has damaged pages.

use std::ops::Bound;

use redb::{Key, ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, Value};

use super::panics::guarded;
use crate::backend::{Result, StoreError};

/// How much of a key is varied to find a way past a damaged page.
const VARIED_KEY_BYTES: usize = 48;

/// A key as redb encodes it, which lets one routine serve every table.
type Encoded = Vec<u8>;

type Visit<'a, K, V> =
    &'a mut dyn FnMut(<K as Value>::SelfType<'_>, <V as Value>::SelfType<'_>) -> Result<()>;

/// Visits every entry that can be read, and returns whether that was all of them. Keys come in
/// order and once each, except near a damaged page.
pub(super) fn visit_readable<K: Key + 'static, V: Value + 'static>(
    txn: &ReadTransaction,
    table: TableDefinition<K, V>,
    visit: Visit<'_, K, V>,
) -> Result<bool> {
    let source = match guarded(|| Ok(txn.open_table(table)?)) {
        Err(StoreError::FileDamaged(_)) => return Ok(false),
        opened => opened?,
    };
    let mut scanner = Scanner { source: &source, visit, reached: None };
    if survives(|| scanner.forwards_from(None))? {
        return Ok(true);
    }
    loop {
        // A scan cannot step over a damaged page, so it starts afresh at some later key. The
        // entries between the damage and that key are then read backwards.
        let restart = scanner.next_readable_key()?;
        survives(|| scanner.backwards_from(restart.as_deref()))?;
        let Some(restart) = restart else { return Ok(false) };
        scanner.reached = Some(restart.clone());
        if survives(|| scanner.forwards_from(Some(&restart)))? {
            return Ok(false);
        }
    }
}

/// False if `work` met a damaged page.
fn survives(work: impl FnOnce() -> Result<()>) -> Result<bool> {
    match guarded(work) {
        Ok(()) => Ok(true),
        Err(StoreError::FileDamaged(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

struct Scanner<'a, K: Key + 'static, V: Value + 'static> {
    source: &'a ReadOnlyTable<K, V>,
    visit: Visit<'a, K, V>,
    /// The greatest key that has been dealt with.
    reached: Option<Encoded>,
}

impl<K: Key + 'static, V: Value + 'static> Scanner<'_, K, V> {
    fn forwards_from(&mut self, start: Option<&[u8]>) -> Result<()> {
        let start = start.map_or(Bound::Unbounded, |key| Bound::Included(K::from_bytes(key)));
        for entry in self.source.range((start, Bound::Unbounded))? {
            let (key, value) = entry?;
            (self.visit)(key.value(), value.value())?;
            let key = encode::<K>(&key.value());
            if self.is_ahead(&key) {
                self.reached = Some(key);
            }
        }
        Ok(())
    }

    fn backwards_from(&mut self, end: Option<&[u8]>) -> Result<()> {
        let end = end.map_or(Bound::Unbounded, |key| Bound::Excluded(K::from_bytes(key)));
        for entry in self.source.range((Bound::Unbounded, end))?.rev() {
            let (key, value) = entry?;
            if !self.is_ahead(&encode::<K>(&key.value())) {
                break;
            }
            (self.visit)(key.value(), value.value())?;
        }
        Ok(())
    }

    fn is_ahead(&self, key: &[u8]) -> bool {
        self.reached.as_ref().is_none_or(|reached| K::compare(key, reached).is_gt())
    }

    /// The nearest key that leads to a sound page, of those one byte away from the last reached.
    fn next_readable_key(&self) -> Result<Option<Encoded>> {
        let zeros = vec![0; K::fixed_width().unwrap_or(VARIED_KEY_BYTES)];
        let base = self.reached.as_ref().unwrap_or(&zeros);
        let mut candidates = Vec::new();
        for at in 0..base.len().min(VARIED_KEY_BYTES) {
            for byte in 0..=u8::MAX {
                let mut key = base.clone();
                key[at] = byte;
                // Changing the length inside a composite key can leave something that is no key.
                let is_usable = guarded(|| Ok(encode::<K>(&K::from_bytes(&key)) == key));
                if is_usable == Ok(true) && self.is_ahead(&key) {
                    candidates.push(key);
                }
            }
        }
        candidates.sort_by(|a, b| K::compare(a, b));
        for key in candidates {
            let look = || {
                self.source.range(K::from_bytes(&key)..)?.next().transpose()?;
                Ok(())
            };
            if survives(look)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }
}

fn encode<K: Key>(key: &K::SelfType<'_>) -> Encoded {
    K::as_bytes(key).as_ref().to_vec()
}
