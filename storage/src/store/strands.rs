//! The segments of a strand: finding, adding and cutting them.

use super::blobs::{self, Blob};
use super::{Result, StoreError};
use crate::ContentId;
use crate::backend::{Read, StrandId, WHOLE_STRAND, Write};
use crate::codec::{Effort, Encoded, Encoder, Rows, Segment, Streams};
use crate::log::Row;

/// A segment made ready to write, so that the transaction only copies it.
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

/// The segment that holds event `seq`.
pub(super) fn segment_at(txn: &dyn Read, strand: StrandId, seq: u64) -> Result<Segment> {
    let missing = || StoreError::damaged("its record is missing");
    let start = txn.segment_start(strand, seq)?.ok_or_else(missing)?;
    let bytes = txn.segment(strand, start)?.ok_or_else(missing)?;
    let segment = Segment::from_bytes(&bytes).map_err(StoreError::damaged)?;
    if segment.seqs.contains(&seq) { Ok(segment) } else { Err(missing()) }
}

/// A segment and its shared values. Decoding is left until the transaction has ended.
pub(super) struct Loaded {
    pub segment: Segment,
    shared: Vec<Vec<u8>>,
}

impl Loaded {
    pub fn at(txn: &dyn Read, strand: StrandId, seq: u64) -> Result<Self> {
        let segment = segment_at(txn, strand, seq)?;
        let shared =
            segment.shared.iter().map(|id| blobs::require(txn, *id)).collect::<Result<_>>()?;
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

impl dyn Write + '_ {
    /// Stores a segment, with the shared values that it uses.
    pub(super) fn add_segment(&mut self, strand: StrandId, segment: &NewSegment) -> Result<()> {
        for &(id, seq) in &segment.references {
            self.use_blob(strand, id, seq)?;
        }
        for blob in &segment.blobs {
            self.add_blob(blob)?;
        }
        self.put_segment(strand, segment.first_seq, &segment.bytes)
    }

    /// Removes whatever part of a strand no session needs any more.
    pub(super) fn release_strand(&mut self, strand: StrandId) -> Result<()> {
        self.lock_strand(strand)?;
        let keep = match self.longest_claim(strand)? {
            Some(WHOLE_STRAND) => return Ok(()),
            needed => needed.unwrap_or(0),
        };
        if keep > 0 {
            self.cut_segment(strand, keep)?;
        }
        self.remove_segments(strand, keep..=u64::MAX)?;
        self.clear_scratch(strand)?;
        self.release_blobs(strand, keep)?;
        if self.first_unsealed(strand)?.is_some_and(|first| first >= keep) {
            self.set_first_unsealed(strand, None)?;
        }
        self.set_staged(strand, false)
    }

    /// Rewrites the segment that spans `end`, if one does, to stop there.
    fn cut_segment(&mut self, strand: StrandId, end: u64) -> Result<()> {
        let loaded = match Loaded::at(self, strand, end - 1) {
            Ok(loaded) if loaded.segment.seqs.end > end => loaded,
            // A fork cannot read a damaged segment either, but its bytes are all that it has.
            Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
        let mut encoder = Encoder::default();
        loaded.copy_into(&mut encoder, end)?;
        let kept = NewSegment::from(encoder.finish(Effort::Quick).map_err(StoreError::damaged)?);
        self.remove_segments(strand, kept.first_seq..=kept.first_seq)?;
        self.add_segment(strand, &kept)
    }
}
