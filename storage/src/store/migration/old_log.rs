//! The events and blobs of a format 1 file.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use crate::ContentId;
use crate::backend::{Format1, Part, Result, StoreError};
use crate::codec::{Rows, format1};
use crate::store::blobs;

pub(super) fn blob(old: &Format1, id: ContentId) -> Result<Option<Vec<u8>>> {
    old.blob(id)?.map(|compressed| blobs::expand(id, &compressed)).transpose()
}

/// A segment's seqs and rows. `find` gives the values that it shared, each of which is loaded once.
pub(crate) fn decode_old_segment(
    bytes: &[u8],
    find: impl Fn(ContentId) -> Result<Option<Vec<u8>>>,
) -> Result<(Range<u64>, Rows)> {
    let segment = format1::Segment::from_bytes(bytes)?;
    let mut loaded = HashMap::<_, Arc<[u8]>>::new();
    for &id in &segment.shared {
        if let Entry::Vacant(entry) = loaded.entry(id) {
            entry.insert(find(id)?.ok_or_else(|| blobs::missing(id))?.into());
        }
    }
    let shared = segment.shared.iter().map(|id| loaded[id].clone()).collect();
    Ok((segment.seqs.clone(), segment.into_rows(shared)?))
}

/// Calls `visit` with each line of a session from seq `from` on.
pub(super) fn for_each_line(
    old: &Format1,
    parts: &[Part],
    mut from: u64,
    mut visit: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let missing = || StoreError::damaged("a record is missing");
    for part in parts {
        while from < part.end {
            let bytes = old.segment_at(part.strand, from)?.ok_or_else(missing)?;
            let (seqs, rows) = decode_old_segment(&bytes, |id| blob(old, id))?;
            if !seqs.contains(&from) {
                return Err(missing());
            }
            let end = seqs.end.min(part.end);
            rows.try_for_each_line(from..end, &mut visit)?;
            from = end;
        }
    }
    Ok(())
}
