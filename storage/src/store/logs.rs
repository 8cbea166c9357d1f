//! The segments of a log: finding, adding and cutting them.

use redb::ReadableTable;

use super::blobs::{self, Blob};
use super::tables::{Bytes, LogId, PieceKey, Tables, get_pieces, put_pieces, remove_pieces};
use super::{Result, StoreError};
use crate::ContentId;
use crate::codec::{Effort, Encoded, Encoder, Rows, Segment, Streams};
use crate::log::Row;

/// A segment made ready to write, so that the writer thread only copies it.
pub(super) struct NewSegment {
    pub first_seq: u64,
    pub bytes: Vec<u8>,
    blobs: Vec<Blob>,
    references: Vec<(ContentId, u64)>,
}

impl NewSegment {
    /// The memory that it holds, with its shared values.
    pub fn held_bytes(&self) -> usize {
        self.bytes.len() + self.blobs.iter().map(|blob| blob.compressed.len()).sum::<usize>()
    }
}

impl From<Encoded> for NewSegment {
    fn from(Encoded { segment, shared, references }: Encoded) -> Self {
        Self {
            first_seq: segment.seqs.start,
            bytes: segment.to_bytes(),
            blobs: shared.into_values().map(|value| Blob::new(&value)).collect(),
            references: references.into_iter().collect(),
        }
    }
}

/// The first seq of the segment that would hold event `seq`.
pub(super) fn segment_start(
    records: &impl ReadableTable<PieceKey, Bytes>,
    log: LogId,
    seq: u64,
) -> Result<Option<u64>> {
    let last = records.range((log, 0, 0)..=(log, seq, u32::MAX))?.next_back().transpose()?;
    Ok(last.map(|(key, _)| key.value().1))
}

/// The first seq of the first segment that starts at `seq` or later.
pub(super) fn next_segment_start(
    records: &impl ReadableTable<PieceKey, Bytes>,
    log: LogId,
    seq: u64,
) -> Result<Option<u64>> {
    let first = records.range((log, seq, 0)..=(log, u64::MAX, u32::MAX))?.next().transpose()?;
    Ok(first.map(|(key, _)| key.value().1))
}

/// The segment that holds event `seq`.
pub(super) fn segment_at(
    records: &impl ReadableTable<PieceKey, Bytes>,
    log: LogId,
    seq: u64,
) -> Result<Segment> {
    let missing = || StoreError::damaged("its record is missing");
    let start = segment_start(records, log, seq)?.ok_or_else(missing)?;
    let bytes = get_pieces(records, (log, start))?.ok_or_else(missing)?;
    let segment = Segment::from_bytes(&bytes).map_err(StoreError::damaged)?;
    if segment.seqs.contains(&seq) { Ok(segment) } else { Err(missing()) }
}

/// A segment and its shared values. Decoding is left until the transaction has ended.
pub(super) struct Loaded {
    pub segment: Segment,
    shared: Vec<Vec<u8>>,
}

impl Loaded {
    pub fn at<T: ReadableTable<PieceKey, Bytes>>(
        records: &T,
        blobs: &T,
        log: LogId,
        seq: u64,
    ) -> Result<Self> {
        let segment = segment_at(records, log, seq)?;
        let shared =
            segment.shared.iter().map(|id| blobs::require(blobs, *id)).collect::<Result<_>>()?;
        Ok(Self { segment, shared })
    }

    pub fn decode(self) -> Result<Rows> {
        self.segment.into_rows(self.shared).map_err(StoreError::damaged)
    }

    /// Adds the rows before `end` to another segment.
    pub fn copy_into(self, encoder: &mut Encoder, end: u64) -> Result<()> {
        let rows = self.decode()?;
        let mut line = Vec::new();
        for row in rows.index().iter().take_while(|row| row.seqs.end <= end) {
            line.clear();
            rows.render(row, Streams::Include, &mut line);
            let text = str::from_utf8(&line).map_err(StoreError::damaged)?;
            Row::parse(text).and_then(|row| encoder.push(&row)).map_err(StoreError::damaged)?;
        }
        Ok(())
    }
}

impl Tables<'_> {
    pub fn put_segment(&mut self, log: LogId, segment: &NewSegment) -> Result<()> {
        for &(id, seq) in &segment.references {
            self.use_blob(log, id, seq)?;
        }
        for blob in &segment.blobs {
            self.put_blob(blob)?;
        }
        put_pieces(&mut self.records, (log, segment.first_seq), &segment.bytes)
    }

    /// The seq up to which some session still needs a log.
    pub fn needed_of(&self, log: LogId) -> Result<Option<u64>> {
        let mut needed = None;
        for reader in self.readers.range((log, &[][..])..(log.saturating_add(1), &[][..]))? {
            needed = needed.max(Some(reader?.1.value()));
            if needed == Some(u64::MAX) {
                break;
            }
        }
        Ok(needed)
    }

    /// Removes whatever part of a log no session needs any more.
    pub fn release_log(&mut self, log: LogId) -> Result<()> {
        let keep = match self.needed_of(log)? {
            Some(u64::MAX) => return Ok(()),
            needed => needed.unwrap_or(0),
        };
        if keep > 0 {
            self.cut_segment(log, keep)?;
        }
        remove_pieces(&mut self.records, log, keep..=u64::MAX)?;
        remove_pieces(&mut self.scratch, log, 0..=u64::MAX)?;
        self.release_blobs(log, keep)?;
        if self.unsealed.get(log)?.is_some_and(|first| first.value() >= keep) {
            self.unsealed.remove(log)?;
        }
        self.staged.remove(log)?;
        Ok(())
    }

    /// Rewrites the segment that spans `end`, if one does, to stop there.
    fn cut_segment(&mut self, log: LogId, end: u64) -> Result<()> {
        let loaded = match Loaded::at(&self.records, &self.blobs, log, end - 1) {
            Ok(loaded) if loaded.segment.seqs.end > end => loaded,
            // A fork cannot read a damaged segment either, but its bytes are all that it has.
            Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
        let mut encoder = Encoder::default();
        loaded.copy_into(&mut encoder, end)?;
        let kept = NewSegment::from(encoder.finish(Effort::Quick).map_err(StoreError::damaged)?);
        remove_pieces(&mut self.records, log, kept.first_seq..=kept.first_seq)?;
        self.put_segment(log, &kept)
    }
}
