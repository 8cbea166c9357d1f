//! The tables, and the framing of their values. `docs/storage.md` describes both.

use std::mem::ManuallyDrop;

use redb::{ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction};

use super::salvage::copy_table;
use super::{Result, StoreError};

pub(super) type LogId = u64;
/// Two numbers that name a value, and the number of one piece of it.
pub(super) type PieceKey = (u64, u64, u32);
pub(super) type Bytes = &'static [u8];
/// Session ids are bytes in keys, since redb panics on a damaged `&str`.
type Id = &'static [u8];
type Hash = [u8; 32];

macro_rules! tables {
    ($($(#[$doc:meta])* $constant:ident, $field:ident: $key:ty => $value:ty;)*) => {
        $($(#[$doc])*
        pub(super) const $constant: TableDefinition<$key, $value> =
            TableDefinition::new(stringify!($field));)*

        /// Every table, open for writing.
        pub(super) struct Tables<'t> {
            $(pub $field: Table<'t, $key, $value>,)*
        }

        impl<'t> Tables<'t> {
            pub fn open(txn: &'t WriteTransaction) -> Result<Self> {
                // If redb panics on one table's definition, dropping a table that is already open
                // panics again, and that would abort the process.
                $(let $field = ManuallyDrop::new(txn.open_table($constant));)*
                $(let $field = ManuallyDrop::into_inner($field);)*
                Ok(Self { $($field: $field?,)* })
            }

            /// Copies all that can be read, and returns whether that was everything.
            pub fn copy_from(&mut self, source: &ReadTransaction) -> Result<bool> {
                let mut is_whole = true;
                $(is_whole &= copy_table(source, $constant, &mut self.$field)?;)*
                Ok(is_whole)
            }

            /// Follows each table from its root to its end, where most writes go.
            pub fn read_last_entries(&self) -> Result<()> {
                $(self.$field.last()?;)*
                Ok(())
            }
        }

        /// Fails if redb cannot make sense of some page. Values are not checked.
        pub(super) fn read_every_page(txn: &ReadTransaction) -> Result<()> {
            $(for entry in txn.open_table($constant)?.iter()? {
                let (key, value) = entry?;
                std::hint::black_box((key.value(), value.value()));
            })*
            Ok(())
        }
    };
}

tables! {
    /// Each session's header, summary and chain of logs.
    SESSIONS, sessions: Id => Bytes;
    /// Sessions by the time of their last event.
    RECENT, recent: (i64, Id) => ();
    /// (parent, child)
    CHILDREN, children: (Id, Id) => ();
    /// Sessions with a turn running or prompts waiting.
    ACTIVE, active: Id => ();
    /// (log, first seq): a segment, be it one new event or many sealed ones.
    RECORDS, records: PieceKey => Bytes;
    /// (log, session): the seq up to which that session needs the log.
    READERS, readers: (LogId, Id) => u64;
    /// The first seq of a log that is not sealed yet.
    UNSEALED, unsealed: LogId => u64;
    /// Logs that an import is still writing.
    STAGED, staged: LogId => ();
    /// (log, number): the tokens of the attempt in flight.
    SCRATCH, scratch: PieceKey => Bytes;
    /// Attachments and shared values, under the first half of their hash.
    BLOBS, blobs: PieceKey => Bytes;
    /// (log, blob): the first seq that refers to it.
    BLOB_USES, blob_uses: (LogId, Hash) => u64;
    /// The same the other way round. A blob lives while it has a row here.
    BLOB_USERS, blob_users: (Hash, LogId) => ();
}

const RECORD_VERSION: u8 = 1;
/// A version byte and a CRC-32.
const FRAME_HEAD: usize = 5;

/// Covers the key too, so that a value found under the wrong one is noticed. redb checks nothing
/// on an ordinary read.
fn checksum(key: &[u8], version: u8, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [key, &[version], body].iter().for_each(|bytes| hasher.update(bytes));
    hasher.finalize()
}

pub(super) fn frame(key: &[u8], body: &[u8]) -> Vec<u8> {
    [&[RECORD_VERSION][..], &checksum(key, RECORD_VERSION, body).to_le_bytes(), body].concat()
}

pub(super) fn unframe<'a>(key: &[u8], framed: &'a [u8]) -> Result<&'a [u8]> {
    let (&[version, a, b, c, d], body) = framed
        .split_first_chunk::<FRAME_HEAD>()
        .ok_or_else(|| StoreError::damaged("a record is cut short"))?;
    if checksum(key, version, body) != u32::from_le_bytes([a, b, c, d]) {
        return Err(StoreError::damaged("a record fails its checksum"));
    }
    if version > RECORD_VERSION {
        return Err(StoreError::NewerFormat(version.into()));
    }
    Ok(body)
}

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
    unframe(&name_bytes(name), &framed)?;
    framed.drain(..FRAME_HEAD);
    Ok(Some(framed))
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

pub(super) fn id_text(id: &[u8]) -> String {
    String::from_utf8_lossy(id).into_owned()
}
