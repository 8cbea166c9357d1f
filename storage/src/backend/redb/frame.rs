//! A stored value stands behind a version and a checksum, since redb checks nothing on a read.

use crate::backend::{Result, StoreError};

const FRAME_VERSION: u8 = 1;
/// A version byte and a CRC-32.
pub(super) const FRAME_HEAD: usize = 5;

/// Covers the key too, so that a value found under the wrong one is noticed.
fn checksum(key: &[u8], version: u8, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [key, &[version], body].iter().for_each(|bytes| hasher.update(bytes));
    hasher.finalize()
}

pub(super) fn frame(key: &[u8], body: &[u8]) -> Vec<u8> {
    [&[FRAME_VERSION][..], &checksum(key, FRAME_VERSION, body).to_le_bytes(), body].concat()
}

pub(super) fn unframe<'a>(key: &[u8], framed: &'a [u8]) -> Result<&'a [u8]> {
    let (&[version, a, b, c, d], body) = framed
        .split_first_chunk::<FRAME_HEAD>()
        .ok_or_else(|| StoreError::damaged("a record is cut short"))?;
    if checksum(key, version, body) != u32::from_le_bytes([a, b, c, d]) {
        return Err(StoreError::damaged("a record fails its checksum"));
    }
    if version > FRAME_VERSION {
        return Err(StoreError::NewerFormat(version.into()));
    }
    Ok(body)
}

pub(super) fn unframe_owned(key: &[u8], mut framed: Vec<u8>) -> Result<Vec<u8>> {
    unframe(key, &framed)?;
    framed.drain(..FRAME_HEAD);
    Ok(framed)
}
