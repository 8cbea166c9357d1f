//! The tables, which `docs/storage.md` describes.

use std::cell::OnceCell;
use std::mem::ManuallyDrop;
use std::ops::Range;

use redb::{
    ReadOnlyTable, ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction,
};

use super::salvage::visit_readable;
use crate::ContentId;
use crate::backend::{Result, StrandId};

/// Two numbers that name a value, and the number of one piece of it.
pub(super) type PieceKey = (u64, u64, u32);
pub(super) type Bytes = &'static [u8];
/// Session ids are bytes in keys, since redb panics on a damaged `&str`.
type Id = &'static [u8];
type Hash = [u8; 32];

macro_rules! tables {
    ($($(#[$doc:meta])* $constant:ident, $field:ident in $name:literal: $key:ty => $value:ty;)*) => {
        $($(#[$doc])*
        pub(super) const $constant: TableDefinition<$key, $value> =
            TableDefinition::new($name);)*

        /// Every table, for code that reads both snapshots and the transaction being written.
        pub(super) trait TableSet {
            $(#[allow(dead_code, reason = "not every table is read both ways")]
            fn $field(&self) -> Result<&impl ReadableTable<$key, $value>>;)*
        }

        /// A read transaction. Most reads need one or two tables, so each is opened on first use.
        pub(super) struct Snapshot<'t> {
            txn: &'t ReadTransaction,
            $($field: OnceCell<ReadOnlyTable<$key, $value>>,)*
        }

        impl<'t> Snapshot<'t> {
            pub fn new(txn: &'t ReadTransaction) -> Self {
                Self { txn, $($field: OnceCell::new(),)* }
            }
        }

        impl TableSet for Snapshot<'_> {
            $(fn $field(&self) -> Result<&impl ReadableTable<$key, $value>> {
                if let Some(table) = self.$field.get() {
                    return Ok(table);
                }
                let table = self.txn.open_table($constant)?;
                Ok(self.$field.get_or_init(|| table))
            })*
        }

        impl TableSet for Tables<'_> {
            $(fn $field(&self) -> Result<&impl ReadableTable<$key, $value>> {
                Ok(&self.$field)
            })*
        }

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
                $(is_whole &= visit_readable(source, $constant, &mut |key, value| Ok(self.$field.insert(key, value).map(drop)?))?;)*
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

// The quoted names are those in the file, and cannot change.
tables! {
    /// Each session's header, info and chain of strands.
    SESSIONS, sessions in "sessions": Id => Bytes;
    /// Sessions by the time of their last event.
    RECENT, recent in "recent": (i64, Id) => ();
    /// (parent, child)
    LINEAGE, lineage in "children": (Id, Id) => ();
    /// Sessions with a turn running or prompts waiting.
    ACTIVE, active in "active": Id => ();
    /// (strand, first seq): a segment, be it one new event or many sealed ones.
    SEGMENTS, segments in "records": PieceKey => Bytes;
    /// (strand, session): the seq up to which that session needs the strand.
    CLAIMS, claims in "readers": (StrandId, Id) => u64;
    /// The first seq of a strand that is not sealed yet.
    UNSEALED, unsealed in "unsealed": StrandId => u64;
    /// Strands that an import is still writing.
    STAGED, staged in "staged": StrandId => ();
    /// (strand, number): the tokens of the attempt in flight.
    IN_FLIGHT, in_flight in "scratch": PieceKey => Bytes;
    /// Attachments and shared values, under the first half of their hash.
    BLOBS, blobs in "blobs": PieceKey => Bytes;
    /// (strand, blob): the first seq that refers to it.
    BLOB_USES, blob_uses in "blob_uses": (StrandId, Hash) => u64;
    /// The same the other way round. A blob lives while it has a row here.
    BLOB_USERS, blob_users in "blob_users": (Hash, StrandId) => ();
}

/// Half of the hash is the key. The store checks the whole, so a collision is never a wrong answer.
pub(super) fn blob_name(id: ContentId) -> (u64, u64) {
    let word = |at: usize| u64::from_be_bytes(std::array::from_fn(|byte| id.0[at + byte]));
    (word(0), word(8))
}

/// The keys of every claim on a strand.
pub(super) fn claims_on(strand: StrandId) -> Range<(StrandId, Id)> {
    (strand, &[][..])..(strand.saturating_add(1), &[][..])
}

pub(super) fn id_text(id: &[u8]) -> String {
    String::from_utf8_lossy(id).into_owned()
}
