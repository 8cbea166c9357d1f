//! Rows as bytes, in a snapshot or in the transaction being written.

use std::cell::OnceCell;
use std::mem::ManuallyDrop;

use redb::{
    AccessGuard, ReadOnlyTable, ReadTransaction, ReadableTable, Table, TableDefinition,
    WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::{frame, unframe};
use super::keys::{Fields, Key, KeyRange, TableId};
use super::salvage::visit_readable;
use crate::backend::{Result, StoreError};

pub(super) type Bytes = &'static [u8];

impl TableId {
    pub fn definition(self) -> TableDefinition<'static, Bytes, Bytes> {
        TableDefinition::new(match self {
            Self::Sessions => "sessions",
            Self::Data => "data",
            Self::Index => "index",
        })
    }
}

pub(super) struct Entry<'a>(AccessGuard<'a, Bytes>, AccessGuard<'a, Bytes>);

impl Entry<'_> {
    pub fn key(&self) -> &[u8] {
        self.0.value()
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields::of(self.key())
    }

    pub fn bytes(&self) -> &[u8] {
        self.1.value()
    }

    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        decode(self.key(), self.bytes())
    }
}

pub(super) fn encode(key: &Key, value: &impl Serialize) -> Vec<u8> {
    frame(&key.0, &postcard::to_stdvec(value).expect("stored types have known lengths"))
}

pub(super) fn decode<T: DeserializeOwned>(key: &[u8], framed: &[u8]) -> Result<T> {
    postcard::from_bytes(unframe(key, framed)?).map_err(StoreError::damaged)
}

/// For code that reads both snapshots and the transaction being written.
pub(super) trait TableSet {
    fn table(&self, id: TableId) -> Result<&impl ReadableTable<Bytes, Bytes>>;

    fn row(&self, key: &[u8]) -> Result<Option<AccessGuard<'_, Bytes>>> {
        Ok(self.table(TableId::of(key))?.get(key)?)
    }

    fn has(&self, key: &Key) -> Result<bool> {
        Ok(self.row(&key.0)?.is_some())
    }

    fn value<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.row(&key.0)?.map(|framed| decode(&key.0, framed.value())).transpose()
    }

    fn scan(&self, keys: KeyRange) -> Result<impl DoubleEndedIterator<Item = Result<Entry<'_>>>> {
        let entries = self.table(keys.table())?.range(keys.bounds())?;
        Ok(entries.map(|entry| Ok(entry.map(|(key, value)| Entry(key, value))?)))
    }

    /// One thing from the key of each row.
    fn collect<T>(&self, keys: KeyRange, read: impl Fn(Fields) -> Result<T>) -> Result<Vec<T>> {
        self.scan(keys)?.map(|entry| read(entry?.fields())).collect()
    }
}

/// A read transaction. Most reads need only one table, so each is opened on first use.
pub(super) struct Snapshot<'t> {
    txn: &'t ReadTransaction,
    tables: [OnceCell<ReadOnlyTable<Bytes, Bytes>>; 3],
}

impl<'t> Snapshot<'t> {
    pub fn new(txn: &'t ReadTransaction) -> Self {
        Self { txn, tables: Default::default() }
    }
}

impl TableSet for Snapshot<'_> {
    fn table(&self, id: TableId) -> Result<&impl ReadableTable<Bytes, Bytes>> {
        let cell = &self.tables[id as usize];
        if let Some(table) = cell.get() {
            return Ok(table);
        }
        let table = self.txn.open_table(id.definition())?;
        Ok(cell.get_or_init(|| table))
    }
}

/// What a transaction has written and removed.
#[derive(Default)]
pub(super) struct Changes {
    pub bytes: u64,
    /// Gathered only if this starts as `Some`.
    pub keys: Option<Vec<Vec<u8>>>,
}

impl Changes {
    fn note(&mut self, key: &[u8], value_len: usize) {
        self.bytes += (key.len() + value_len) as u64;
        if let Some(keys) = &mut self.keys {
            keys.push(key.to_vec());
        }
    }
}

/// Every table, open for writing.
pub(super) struct Tables<'t> {
    changes: &'t mut Changes,
    tables: [Table<'t, Bytes, Bytes>; 3],
}

impl TableSet for Tables<'_> {
    fn table(&self, id: TableId) -> Result<&impl ReadableTable<Bytes, Bytes>> {
        Ok(&self.tables[id as usize])
    }
}

impl<'t> Tables<'t> {
    pub fn open(txn: &'t WriteTransaction, changes: &'t mut Changes) -> Result<Self> {
        // If redb panics on one table's definition, dropping a table that is already open panics
        // again, and that would abort the process.
        let opened = TableId::ALL.map(|id| ManuallyDrop::new(txn.open_table(id.definition())));
        let [sessions, data, index] = opened.map(ManuallyDrop::into_inner);
        Ok(Self { changes, tables: [sessions?, data?, index?] })
    }

    pub fn insert_in(&mut self, table: TableId, key: &[u8], value: &[u8]) -> Result<()> {
        self.changes.note(key, value.len());
        self.tables[table as usize].insert(key, value)?;
        Ok(())
    }

    pub fn insert(&mut self, key: &Key, bytes: &[u8]) -> Result<()> {
        self.insert_in(TableId::of(&key.0), &key.0, bytes)
    }

    pub fn put(&mut self, key: &Key, value: &impl Serialize) -> Result<()> {
        self.insert(key, &encode(key, value))
    }

    pub fn remove(&mut self, key: &Key) -> Result<()> {
        if let Some(value) = self.tables[TableId::of(&key.0) as usize].remove(&key.0[..])? {
            self.changes.note(&key.0, value.value().len());
        }
        Ok(())
    }

    /// Adds or removes a row that is only a key.
    pub fn set(&mut self, key: &Key, is_present: bool) -> Result<()> {
        if is_present { self.insert(key, &[]) } else { self.remove(key) }
    }

    pub fn remove_all(&mut self, keys: KeyRange) -> Result<()> {
        self.remove_where(keys, |_| true)
    }

    pub fn remove_where(&mut self, keys: KeyRange, goes: impl Fn(&[u8]) -> bool) -> Result<()> {
        let table = &mut self.tables[keys.table() as usize];
        let stays = |key: &[u8], value: &[u8]| {
            let goes = goes(key);
            if goes {
                self.changes.note(key, value.len());
            }
            !goes
        };
        Ok(table.retain_in(keys.bounds(), stays)?)
    }

    /// Copies all that can be read, and returns whether that was everything.
    pub fn copy_from(&mut self, source: &ReadTransaction) -> Result<bool> {
        let mut is_whole = true;
        for id in TableId::ALL {
            let copy = &mut |key: &[u8], value: &[u8]| self.insert_in(id, key, value);
            is_whole &= visit_readable(source, id.definition(), copy)?;
        }
        Ok(is_whole)
    }

    /// Follows each table from its root to its end.
    pub fn read_last_entries(&self) -> Result<()> {
        self.tables.iter().try_for_each(|table| Ok(table.last().map(drop)?))
    }
}

/// Fails if redb cannot make sense of some page. Values are not checked.
pub(super) fn read_every_page(txn: &ReadTransaction) -> Result<()> {
    for id in TableId::ALL {
        for entry in txn.open_table(id.definition())?.iter()? {
            let (key, value) = entry?;
            std::hint::black_box((key.value(), value.value()));
        }
    }
    Ok(())
}
