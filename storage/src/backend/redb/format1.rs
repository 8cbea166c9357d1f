//! Reading a file of store format 1. Its tables and rows are released bytes, and never change.

use std::collections::BTreeSet;

use redb::{ReadTransaction, ReadableTable, TableDefinition};
use serde::Deserialize;

use super::disk::Disk;
use super::frame::{unframe, unframe_owned};
use super::handle::Handle;
use super::panics::guarded;
use super::salvage::visit_readable;
use crate::ContentId;
use crate::backend::{Part, Result, SessionInfo, StoreError, StrandId};

type Bytes = &'static [u8];
/// Two numbers that name a value, and the number of one piece of it.
type Pieces = TableDefinition<'static, (u64, u64, u32), Bytes>;

/// Format 2 has a table of the same name and types.
pub(super) const SESSIONS: TableDefinition<Bytes, Bytes> = TableDefinition::new("sessions");
const RECENT: TableDefinition<(i64, Bytes), ()> = TableDefinition::new("recent");
const CHILDREN: TableDefinition<(Bytes, Bytes), ()> = TableDefinition::new("children");
const ACTIVE: TableDefinition<Bytes, ()> = TableDefinition::new("active");
pub(super) const SEGMENTS: Pieces = TableDefinition::new("records");
const SCRATCH: Pieces = TableDefinition::new("scratch");
const BLOBS: Pieces = TableDefinition::new("blobs");

pub(crate) struct OldSession {
    pub info: SessionInfo,
    pub header_line: String,
    /// The strands that hold its events, in order. The last is its own, and any may be empty.
    pub parts: Vec<Part>,
    pub settings: Option<ContentId>,
}

impl OldSession {
    pub(super) fn decode(id: &[u8], framed: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Row {
            id: String,
            version: u8,
            parent: Option<String>,
            title: Option<String>,
            created_at: i64,
            updated_at: i64,
            events: u64,
            header_line: String,
            inherited: Vec<(StrandId, u64)>,
            strand: StrandId,
            settings: Option<ContentId>,
        }
        let row: Row = postcard::from_bytes(unframe(id, framed)?).map_err(StoreError::damaged)?;
        let Row { id, version, parent, title, created_at, updated_at, events, .. } = row;
        let parts = row.inherited.into_iter().chain([(row.strand, events)]);
        Ok(Self {
            info: SessionInfo {
                id,
                version,
                parent,
                title,
                created_at,
                updated_at,
                // Format 1 does not say, and an earlier time could have it removed as idle.
                arrived_at: crate::now_ms(),
                events,
                ..SessionInfo::default()
            },
            header_line: row.header_line,
            parts: parts.map(|(strand, end)| Part { strand, end }).collect(),
            settings: row.settings,
        })
    }
}

/// What the checksum of a value in pieces covers besides the value.
pub(super) fn checked_name((first, second): (u64, u64)) -> [u8; 16] {
    (u128::from(first) << 64 | u128::from(second)).to_be_bytes()
}

/// A blob is named by the first half of its hash.
pub(super) fn blob_name(id: ContentId) -> (u64, u64) {
    let word = |at: usize| u64::from_be_bytes(std::array::from_fn(|byte| id.0[at + byte]));
    (word(0), word(8))
}

pub(super) const PIECE_KEY_BYTES: usize = 20;

/// The key of a piece as it lies in a page.
pub(super) fn piece_key((first, second): (u64, u64), number: u32) -> Vec<u8> {
    [&first.to_le_bytes()[..], &second.to_le_bytes(), &number.to_le_bytes()].concat()
}

pub(super) fn second_of_name(piece_key: &[u8]) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|byte| piece_key[8 + byte]))
}

/// Segments and blobs have keys of the same shape, but no seq is as large as half of a hash.
pub(super) fn is_blob_piece(piece_key: &[u8]) -> bool {
    second_of_name(piece_key) >> 40 != 0
}

/// The open file. Nothing is ever written to it, even if a kill has left it unclosed.
pub(crate) struct Format1 {
    txn: ReadTransaction,
    _handle: Handle,
}

impl Format1 {
    pub(super) fn open(disk: &dyn Disk) -> Result<Self> {
        let handle = Handle::open_untouched(disk, |txn| Ok(txn.open_table(SEGMENTS).map(drop)?))?;
        Ok(Self { txn: guarded(|| handle.begin_read())?, _handle: handle })
    }

    /// Every id that a readable page holds, and whether all pages could be read.
    pub fn session_ids(&self) -> Result<(BTreeSet<String>, bool)> {
        let mut ids = BTreeSet::new();
        let mut add = |id: &[u8]| {
            ids.insert(String::from_utf8_lossy(id).into_owned());
            Ok(())
        };
        let is_whole = visit_readable(&self.txn, SESSIONS, &mut |id, _| add(id))?;
        // The listing still has the ids of sessions whose own rows are lost.
        visit_readable(&self.txn, RECENT, &mut |(_, id), ()| add(id))?;
        Ok((ids, is_whole))
    }

    pub fn session(&self, id: &str) -> Result<OldSession> {
        guarded(|| {
            let sessions = self.txn.open_table(SESSIONS)?;
            let framed = sessions.get(id.as_bytes())?;
            let framed = framed.ok_or_else(|| StoreError::damaged("its row is missing"))?;
            OldSession::decode(id.as_bytes(), framed.value())
        })
    }

    pub fn is_active(&self, id: &str) -> Result<bool> {
        guarded(|| Ok(self.txn.open_table(ACTIVE)?.get(id.as_bytes())?.is_some()))
    }

    pub fn is_child(&self, parent: &str, id: &str) -> Result<bool> {
        let key = (parent.as_bytes(), id.as_bytes());
        guarded(|| Ok(self.txn.open_table(CHILDREN)?.get(key)?.is_some()))
    }

    /// The last segment that starts at `seq` or earlier.
    pub fn segment_at(&self, strand: StrandId, seq: u64) -> Result<Option<Vec<u8>>> {
        let start = guarded(|| {
            let table = self.txn.open_table(SEGMENTS)?;
            let last = table.range((strand, 0, 0)..=(strand, seq, u32::MAX))?.next_back();
            Ok(last.transpose()?.map(|(key, _)| key.value().1))
        })?;
        start.map_or(Ok(None), |start| self.value(SEGMENTS, (strand, start)))
    }

    pub fn scratch(&self, strand: StrandId, number: u64) -> Result<Option<Vec<u8>>> {
        self.value(SCRATCH, (strand, number))
    }

    pub fn blob(&self, id: ContentId) -> Result<Option<Vec<u8>>> {
        self.value(BLOBS, blob_name(id))
    }

    fn value(&self, table: Pieces, name: (u64, u64)) -> Result<Option<Vec<u8>>> {
        guarded(|| {
            let (table, mut framed) = (self.txn.open_table(table)?, Vec::new());
            for piece in table.range((name.0, name.1, 0)..=(name.0, name.1, u32::MAX))? {
                framed.extend_from_slice(piece?.1.value());
            }
            if framed.is_empty() {
                return Ok(None);
            }
            unframe_owned(&checked_name(name), framed).map(Some)
        })
    }
}
