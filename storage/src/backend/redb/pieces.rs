//! A value of any size, as rows whose keys are its name and the number of a piece.

use super::disk::PAGE_BYTES;
use super::frame::{frame, unframe_owned};
use super::keys::Key;
use super::tables::{TableSet, Tables};
use crate::backend::Result;

/// What a page with one row holds besides that row's name and piece.
const LEAF_OVERHEAD: usize = 16;

/// redb rounds a value up to a power of two of pages, so it is cut into pieces that just fill four
/// pages or one.
pub(super) fn put_pieces(tables: &mut Tables, name: &Key, body: &[u8]) -> Result<()> {
    let filling = |pages: usize| pages * PAGE_BYTES as usize - LEAF_OVERHEAD - name.0.len();
    let framed = frame(&name.0, body);
    let large = framed.chunks_exact(filling(4));
    let small = large.remainder().chunks(filling(1));
    for (number, piece) in (0..).zip(large.chain(small)) {
        tables.insert(&name.clone().number(number), piece)?;
    }
    Ok(())
}

pub(super) fn get_pieces(tables: &impl TableSet, name: &Key) -> Result<Option<Vec<u8>>> {
    let mut framed = Vec::new();
    for piece in tables.scan(name.clone().all())? {
        framed.extend_from_slice(piece?.bytes());
    }
    if framed.is_empty() { Ok(None) } else { unframe_owned(&name.0, framed).map(Some) }
}

/// The bytes of all the values whose names start like this.
pub(super) fn stored_len(tables: &impl TableSet, name: Key) -> Result<u64> {
    tables.scan(name.all())?.map(|piece| Ok(piece?.bytes().len() as u64)).sum()
}
