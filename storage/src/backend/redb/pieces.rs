//! A value of any size, as rows whose keys are its name and the number of a piece.
//!
//! The first piece starts with the value's frame head, and each later one repeats it. So a salvage
//! can tell which pieces belong together, when free pages hold those of earlier values too.

use super::disk::PAGE_BYTES;
use super::frame::{FRAME_HEAD, frame, unframe_owned};
use super::keys::Key;
use super::tables::{TableSet, Tables};
use crate::backend::Result;

/// What a page with one row holds besides that row's name and piece.
const LEAF_OVERHEAD: usize = 16;

/// redb rounds a value up to a power of two of pages, so it is cut into pieces that just fill four
/// pages or one.
pub(super) fn put_pieces(tables: &mut Tables, name: &Key, body: &[u8]) -> Result<()> {
    let filling =
        |pages: usize| pages * PAGE_BYTES as usize - LEAF_OVERHEAD - FRAME_HEAD - name.0.len();
    let framed = frame(&name.0, body);
    let head = &framed[..FRAME_HEAD];
    let large = body.chunks_exact(filling(4));
    let small = large.remainder().chunks(filling(1));
    let if_empty = body.is_empty().then_some(body);
    for (number, piece) in (0..).zip(large.chain(small).chain(if_empty)) {
        tables.insert(&name.clone().number(number), &[head, piece].concat())?;
    }
    Ok(())
}

pub(super) fn get_pieces(tables: &impl TableSet, name: &Key) -> Result<Option<Vec<u8>>> {
    let framed = join_pieces(tables, name)?;
    if framed.is_empty() { Ok(None) } else { unframe_owned(&name.0, framed).map(Some) }
}

/// The value in its frame, unchecked.
pub(super) fn join_pieces(tables: &impl TableSet, name: &Key) -> Result<Vec<u8>> {
    let mut framed = Vec::new();
    for piece in tables.scan(name.clone().all())? {
        let (piece, repeated) = (piece?, if framed.is_empty() { 0 } else { FRAME_HEAD });
        framed.extend_from_slice(piece.bytes().get(repeated..).unwrap_or_default());
    }
    Ok(framed)
}

/// The bytes of all the values whose names start like this.
pub(super) fn stored_len(tables: &impl TableSet, name: Key) -> Result<u64> {
    tables.scan(name.all())?.map(|piece| Ok(piece?.bytes().len() as u64)).sum()
}
