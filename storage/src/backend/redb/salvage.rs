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
    let mut scanner = Scanner { source: &source, visit };
    let (mut gaps, mut is_whole) = (vec![Gap::default()], true);
    while let Some(mut gap) = gaps.pop() {
        if survives(|| scanner.forwards(&mut gap))? {
            continue;
        }
        is_whole = false;
        survives(|| scanner.backwards(&mut gap))?;
        // A scan cannot step over a damaged page, and sound ones may lie between two such pages.
        if let Some(key) = scanner.visit_any_within(&gap)? {
            gaps.push(Gap { after: Some(key.clone()), before: gap.before });
            gaps.push(Gap { after: gap.after, before: Some(key) });
        }
    }
    Ok(is_whole)
}

/// The keys that have not been visited, between two that have.
#[derive(Default)]
struct Gap {
    after: Option<Encoded>,
    before: Option<Encoded>,
}

impl Gap {
    fn holds<K: Key>(&self, key: &[u8]) -> bool {
        self.after.as_ref().is_none_or(|after| K::compare(key, after).is_gt())
            && self.before.as_ref().is_none_or(|before| K::compare(key, before).is_lt())
    }
}

fn excluding<K: Key>(key: &Option<Encoded>) -> Bound<K::SelfType<'_>> {
    key.as_ref().map_or(Bound::Unbounded, |key| Bound::Excluded(K::from_bytes(key)))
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
}

impl<K: Key + 'static, V: Value + 'static> Scanner<'_, K, V> {
    fn forwards(&mut self, gap: &mut Gap) -> Result<()> {
        let (after, before) = (gap.after.clone(), gap.before.clone());
        for entry in self.source.range((excluding::<K>(&after), excluding::<K>(&before)))? {
            let (key, value) = entry?;
            (self.visit)(key.value(), value.value())?;
            let key = encode::<K>(&key.value());
            if gap.holds::<K>(&key) {
                gap.after = Some(key);
            }
        }
        Ok(())
    }

    fn backwards(&mut self, gap: &mut Gap) -> Result<()> {
        let before = gap.before.clone();
        for entry in self.source.range((Bound::Unbounded, excluding::<K>(&before)))?.rev() {
            let (key, value) = entry?;
            let encoded = encode::<K>(&key.value());
            if !gap.holds::<K>(&encoded) {
                break;
            }
            (self.visit)(key.value(), value.value())?;
            gap.before = Some(encoded);
        }
        Ok(())
    }

    /// Looks for a sound page under each key that is one byte away from an end of the gap. Visits
    /// one entry of it, and returns that entry's key.
    fn visit_any_within(&mut self, gap: &Gap) -> Result<Option<Encoded>> {
        let zeros = vec![0; K::fixed_width().unwrap_or(VARIED_KEY_BYTES)];
        let ends = [&gap.after, &gap.before].map(|end| end.as_ref().unwrap_or(&zeros));
        for candidate in ends.into_iter().flat_map(|end| variations(end)) {
            // Changing the length inside a composite key can leave something that is no key.
            let is_key = guarded(|| Ok(encode::<K>(&K::from_bytes(&candidate)) == candidate));
            if is_key != Ok(true) || !gap.holds::<K>(&candidate) {
                continue;
            }
            let mut found = None;
            survives(|| {
                if let Some(entry) = self.source.range(K::from_bytes(&candidate)..)?.next() {
                    let (key, value) = entry?;
                    let encoded = encode::<K>(&key.value());
                    if gap.holds::<K>(&encoded) {
                        (self.visit)(key.value(), value.value())?;
                        found = Some(encoded);
                    }
                }
                Ok(())
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }
}

fn variations(key: &[u8]) -> impl Iterator<Item = Encoded> {
    let places = 0..key.len().min(VARIED_KEY_BYTES);
    places.flat_map(move |at| {
        (0..=u8::MAX).map(move |byte| [&key[..at], &[byte], &key[at + 1..]].concat())
    })
}

fn encode<K: Key>(key: &K::SelfType<'_>) -> Encoded {
    K::as_bytes(key).as_ref().to_vec()
}
