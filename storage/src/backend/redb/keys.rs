//! The keys of rows: a byte that says what kind of row it is, then fields that sort as their values
//! do. `docs/storage.md` lists them.

use std::ops::Bound;

use crate::ContentId;
use crate::backend::{Result, StoreError};

/// Each table that holds anything costs pages of its own, so kinds share three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TableId {
    Sessions,
    Data,
    /// What can be worked out again from the other two, or lost with little harm.
    Index,
}

impl TableId {
    pub const ALL: [Self; 3] = [Self::Sessions, Self::Data, Self::Index];

    pub fn of(key: &[u8]) -> Self {
        match key.first() {
            Some(..0x10) => Self::Sessions,
            Some(..0x40) => Self::Data,
            _ => Self::Index,
        }
    }
}

/// The numbers are part of the format, and their ranges choose the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Session = 0x01,

    Counter = 0x10,
    Deletion = 0x11,
    Strand = 0x12,
    BlobUse = 0x13,
    PackInfo = 0x14,
    Ledger = 0x15,
    LedgerOfUser = 0x16,
    Grant = 0x17,
    Tombstone = 0x18,
    Segment = 0x20,
    Scratch = 0x21,
    Blob = 0x22,
    Pack = 0x23,
    Checkpoint = 0x24,
    Tally = 0x25,

    Active = 0x40,
    Unsealed = 0x41,
    Staged = 0x42,
    Recent = 0x43,
    Child = 0x44,
    Branch = 0x45,
    BlobUser = 0x46,
    User = 0x47,
    Metadata = 0x48,
    Fingerprint = 0x49,
    FingerprintOfStrand = 0x4a,
    Stamp = 0x4b,
}

impl Kind {
    pub fn key(self) -> Key {
        let mut bytes = Vec::with_capacity(32);
        bytes.push(self as u8);
        Key(bytes)
    }
}

/// A whole key, or the start that some keys share.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Key(pub Vec<u8>);

impl Key {
    /// Its length, then its bytes from the highest that is not zero.
    pub fn number(mut self, number: u64) -> Self {
        let bytes = &number.to_be_bytes()[number.leading_zeros() as usize / 8..];
        self.0.push(bytes.len() as u8);
        self.last(bytes)
    }

    pub fn time(self, time: i64) -> Self {
        self.last((time ^ i64::MIN).to_be_bytes())
    }

    pub fn hash(self, id: ContentId) -> Self {
        self.last(id.0)
    }

    /// Text that other fields follow.
    pub fn text(self, text: &str) -> Self {
        self.number(text.len() as u64).last(text)
    }

    /// A field that needs no length, as nothing follows it.
    pub fn last(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    /// Every key that starts like this.
    pub fn all(self) -> KeyRange {
        self.clone().through(self)
    }

    /// From this key to the last that starts with `last`.
    pub fn through(self, Self(mut last): Self) -> KeyRange {
        // The kind is never 0xff, so some byte is left to raise.
        while last.pop_if(|byte| *byte == u8::MAX).is_some() {}
        last.last_mut().into_iter().for_each(|byte| *byte += 1);
        self.until(Self(last))
    }

    /// From this key to just before `end`.
    pub fn until(self, end: Self) -> KeyRange {
        KeyRange { start: self.0, end: end.0 }
    }

    /// The first key after this one.
    pub fn next(self) -> Self {
        self.last([0])
    }
}

pub(super) struct KeyRange {
    start: Vec<u8>,
    end: Vec<u8>,
}

impl KeyRange {
    pub fn table(&self) -> TableId {
        TableId::of(&self.start)
    }

    pub fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Included(&self.start), Bound::Excluded(&self.end))
    }
}

/// Reads the fields of a key back, in the order in which [`Key`] added them.
pub(super) struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn of(key: &'a [u8]) -> Self {
        Self(key.get(1..).unwrap_or_default())
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*field)
    }

    fn with_length(&mut self, len: u64) -> Result<&'a [u8]> {
        self.0.split_off(..len as usize).ok_or_else(malformed)
    }

    pub fn number(&mut self) -> Result<u64> {
        let [len] = self.take()?;
        let bytes = self.with_length(len.into())?;
        Ok(bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn time(&mut self) -> Result<i64> {
        Ok(i64::from_be_bytes(self.take()?) ^ i64::MIN)
    }

    pub fn fingerprint(&mut self) -> Result<u128> {
        self.take().map(u128::from_be_bytes)
    }

    pub fn hash(&mut self) -> Result<ContentId> {
        self.take().map(ContentId)
    }

    pub fn text(&mut self) -> Result<String> {
        let len = self.number()?;
        Ok(String::from_utf8_lossy(self.with_length(len)?).into_owned())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The last field. Damage may have left it invalid as text.
    pub fn last(&self) -> String {
        String::from_utf8_lossy(self.0).into_owned()
    }
}

fn malformed() -> StoreError {
    StoreError::FileDamaged("a key is malformed".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_fields_do_and_give_them_back() {
        let numbers = [0, 1, 255, 256, 65_535, 1 << 40, u64::MAX];
        let fields = numbers.iter().flat_map(|&n| [i64::MIN, -1, 0, 7, i64::MAX].map(|t| (n, t)));
        let mut keys = Vec::new();
        for (number, time) in fields {
            let Key(key) = Kind::Recent.key().number(number).time(time).text("é").last("id");
            let mut read = Fields::of(&key);
            assert_eq!((read.number(), read.time()), (Ok(number), Ok(time)));
            assert_eq!((read.text().unwrap(), read.last()), ("é".into(), "id".into()));
            let range = Kind::Recent.key().number(number).all();
            assert!(range.start <= key && key < range.end);
            keys.push(key);
        }
        assert!(keys.is_sorted());
    }
}
