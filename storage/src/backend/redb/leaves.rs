//! Finding rows in a file that redb cannot open, by looking at every page.
//!
//! A leaf starts with the byte 1, a spare byte and the number of its rows. Then come the offset at
//! which each key ends, unless keys have a fixed length, the same for the values, the keys, and the
//! values. Free pages keep their old rows and other pages may look like leaves, so whatever is
//! found here counts only once a checksum agrees.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::disk::PAGE_BYTES;
use super::frame::unframe;

const LEAF: u8 = 1;
/// Enough for the largest row, which is that of a session with the longest header.
const LARGEST_LEAF: usize = 4 << 20;
/// Bounds the search for a value among the versions of its pieces, for each version of the first.
const MOST_WRONG_TURNS: usize = 1024;

/// One version of a row.
#[derive(Clone, Copy)]
pub(super) struct Version {
    offset: u64,
    len: usize,
    /// Only to tell versions apart.
    pub checksum: u32,
    /// redb still reaches this version from the root of its table.
    pub is_live: bool,
}

/// Every version of every row that was found, by key.
#[derive(Default)]
pub(super) struct FoundRows(pub BTreeMap<Vec<u8>, Vec<Version>>);

impl FoundRows {
    pub fn search(file: &File, key_len: Option<usize>) -> io::Result<Self> {
        let (mut found, file_len) = (Self::default(), file.metadata()?.len());
        for offset in (PAGE_BYTES..file_len).step_by(PAGE_BYTES as usize) {
            let read = |len: usize| read_at(file, offset, len.min((file_len - offset) as usize));
            // A sector that cannot be read costs only its own rows.
            let Ok(mut page) = read(PAGE_BYTES as usize) else { continue };
            let Some(rows) = rows_of_leaf(&page, key_len) else { continue };
            let end = rows.iter().map(|(_, value)| value.end).max().unwrap_or(0);
            if end > page.len() {
                page = read(end).unwrap_or(page);
            }
            for (key, value) in rows {
                if let (Some(key), Some(bytes)) = (page.get(key), page.get(value.clone())) {
                    let (offset, len) = (offset + value.start as u64, bytes.len());
                    found.add(
                        key,
                        Version { offset, len, checksum: crc32fast::hash(bytes), is_live: false },
                    );
                }
            }
        }
        Ok(found)
    }

    fn add(&mut self, key: &[u8], version: Version) {
        let versions = self.0.entry(key.to_vec()).or_default();
        if versions.iter().all(|known| known.checksum != version.checksum) {
            versions.push(version);
        }
    }

    /// The keys that start with `prefix`, in order.
    pub fn keys<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let keys = self.0.range(prefix.to_vec()..).map(|(key, _)| &key[..]);
        keys.take_while(move |key| key.starts_with(prefix))
    }

    fn versions(&self, file: &File, key: &[u8]) -> Vec<(Version, Vec<u8>)> {
        let read =
            |version: &Version| Some((*version, read_at(file, version.offset, version.len).ok()?));
        self.0.get(key).into_iter().flatten().filter_map(read).collect()
    }

    /// The live version of a row if `decode` takes it, and otherwise every version that it takes.
    pub fn decoded<T>(
        &self,
        file: &File,
        key: &[u8],
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> Vec<T> {
        let versions = self.versions(file, key);
        match versions.iter().find(|(version, _)| version.is_live).and_then(|(_, row)| decode(row))
        {
            Some(live) => vec![live],
            None => versions.iter().filter_map(|(_, row)| decode(row)).collect(),
        }
    }

    /// The same for a value in pieces. Its checksum covers `name`, and each later piece repeats the
    /// first `repeated` bytes of the first.
    pub fn values(
        &self,
        file: &File,
        name: &[u8],
        repeated: usize,
        key_of: impl Fn(u32) -> Vec<u8>,
    ) -> Vec<Vec<u8>> {
        let pieces = (0..).map(|number| self.versions(file, &key_of(number)));
        let pieces: Vec<_> = pieces.take_while(|versions| !versions.is_empty()).collect();
        let Some((firsts, later)) = pieces.split_first() else { return Vec::new() };
        let value_from = |first| complete(name, first, later, repeated);
        match firsts.iter().find(|(version, _)| version.is_live).and_then(value_from) {
            Some(live) => vec![live],
            None => firsts.iter().filter_map(value_from).collect(),
        }
    }
}

type Piece = (Version, Vec<u8>);

/// Looks for the versions of the later pieces that belong with `first`. In format 1 nothing marks
/// them, so a live one is tried first, and then the one that lies nearest.
fn complete(name: &[u8], first: &Piece, later: &[Vec<Piece>], repeated: usize) -> Option<Vec<u8>> {
    let mark = first.1.get(..repeated)?;
    let (mut framed, mut choices) = (mark.to_vec(), vec![(0, repeated, first)]);
    for _ in 0..later.len() + MOST_WRONG_TURNS {
        let (number, offset_in_value, (version, piece)) = choices.pop()?;
        framed.truncate(offset_in_value);
        framed.extend_from_slice(&piece[repeated..]);
        // Only a piece that about fills its pages has others after it.
        let next = later.get(number).filter(|_| piece.len() > PAGE_BYTES as usize - 128);
        let mut next: Vec<_> =
            next.into_iter().flatten().filter(|it| it.1.starts_with(mark)).collect();
        // Checking after each of a large value's long pieces would take quadratic time.
        if (next.is_empty() || piece.len() <= PAGE_BYTES as usize)
            && let Ok(value) = unframe(name, &framed)
        {
            return Some(value.to_vec());
        }
        next.sort_by_key(|(it, _)| {
            (it.is_live, std::cmp::Reverse(it.offset.abs_diff(version.offset)))
        });
        choices.extend(next.into_iter().map(|piece| (number + 1, framed.len(), piece)));
    }
    None
}

fn read_at(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

type Stretch = std::ops::Range<usize>;

/// Where each row's key and value would lie, if the page starts a leaf.
fn rows_of_leaf(page: &[u8], key_len: Option<usize>) -> Option<Vec<(Stretch, Stretch)>> {
    let (&[LEAF, _, low, high], rest) = page.split_first_chunk()? else { return None };
    let count = usize::from(u16::from_le_bytes([low, high]));
    let stored_ends = if key_len.is_some() { count } else { 2 * count };
    let stored = rest.as_chunks().0.get(..stored_ends)?.iter();
    let first_key = 4 + 4 * stored_ends;
    let fixed =
        key_len.into_iter().flat_map(|len| (1..=count).map(move |row| first_key + row * len));
    let stored = stored.map(|end| u32::from_le_bytes(*end) as usize);
    let bounds: Vec<_> = [first_key].into_iter().chain(fixed).chain(stored).collect();
    let rows = (0..count)
        .map(|row| (bounds[row]..bounds[row + 1], bounds[count + row]..bounds[count + row + 1]));
    Some(rows.filter(|(key, value)| key.end <= value.start && value.end <= LARGEST_LEAF).collect())
}
