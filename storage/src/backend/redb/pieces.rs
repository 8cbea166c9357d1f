//! How a value is stored: behind a version and a checksum, and cut into pieces that fill pages.

use redb::{ReadableTable, Table};

use super::frame::{frame, unframe_owned};
use super::tables::{Bytes, PieceKey};
use crate::backend::Result;

fn name_bytes((a, b): (u64, u64)) -> [u8; 16] {
    (u128::from(a) << 64 | u128::from(b)).to_be_bytes()
}

/// Stores a value of any size. redb rounds a value up to a power of two of pages, so it is cut
/// into pieces that just fill four pages or one.
pub(super) fn put_pieces(
    table: &mut Table<PieceKey, Bytes>,
    name: (u64, u64),
    body: &[u8],
) -> Result<()> {
    const LEAF_OVERHEAD: usize = 32;
    const LARGE: usize = 4 * 4096 - LEAF_OVERHEAD;
    const SMALL: usize = 4096 - LEAF_OVERHEAD;
    let framed = frame(&name_bytes(name), body);
    let large = framed.chunks_exact(LARGE);
    let small = large.remainder().chunks(SMALL);
    for (number, piece) in (0..).zip(large.chain(small)) {
        table.insert((name.0, name.1, number), piece)?;
    }
    Ok(())
}

pub(super) fn get_pieces(
    table: &impl ReadableTable<PieceKey, Bytes>,
    name: (u64, u64),
) -> Result<Option<Vec<u8>>> {
    let mut framed = Vec::new();
    for piece in table.range((name.0, name.1, 0)..=(name.0, name.1, u32::MAX))? {
        framed.extend_from_slice(piece?.1.value());
    }
    if framed.is_empty() {
        return Ok(None);
    }
    unframe_owned(&name_bytes(name), framed).map(Some)
}

/// Removes the values named `(first, n)` for each `n` in `seconds`, without reading them.
pub(super) fn remove_pieces(
    table: &mut Table<PieceKey, Bytes>,
    first: u64,
    seconds: std::ops::RangeInclusive<u64>,
) -> Result<()> {
    let keys = (first, *seconds.start(), 0)..=(first, *seconds.end(), u32::MAX);
    Ok(table.retain_in(keys, |_, _| false)?)
}
