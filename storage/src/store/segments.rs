//! The segments of a strand: finding, adding and cutting them.

use super::{Result, StoreError};
use crate::ContentId;
use crate::backend::{Read, StrandId, Write};
use crate::codec::{Effort, Encoded, Encoder, Rows, Segment};
use crate::log::Row;

/// A segment made ready to write, so that the transaction only copies it.
pub(super) struct NewSegment {
    pub first_seq: u64,
    pub bytes: Vec<u8>,
    attachments: Vec<(ContentId, u64)>,
}

impl From<Encoded> for NewSegment {
    fn from(Encoded { segment, attachments }: Encoded) -> Self {
        Self {
            first_seq: segment.seqs.start,
            bytes: segment.to_bytes(),
            attachments: attachments.into_iter().collect(),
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

/// Adds the rows before `end` to another segment.
pub(super) fn copy_rows(rows: &Rows, end: u64, encoder: &mut Encoder) -> Result<()> {
    rows.try_for_each_line(0..end, |line| {
        Row::parse(line).and_then(|row| encoder.push(&row)).map_err(StoreError::damaged)
    })
}

impl dyn Write + '_ {
    /// Stores a segment, and notes the attachments that it names.
    pub(super) fn add_segment(&mut self, strand: StrandId, segment: &NewSegment) -> Result<()> {
        for &(id, seq) in &segment.attachments {
            self.use_blob(strand, id, seq)?;
        }
        self.put_segment(strand, segment.first_seq, &segment.bytes)
    }

    /// Removes a strand's events from seq `keep` on, and all else that only its session needed.
    pub(super) fn cut_strand(&mut self, strand: StrandId, keep: u64) -> Result<()> {
        self.lock_strand(strand)?;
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
        let segment = match segment_at(self, strand, end - 1) {
            Ok(segment) if segment.seqs.end > end => segment,
            // A fork cannot read a damaged segment either, but its bytes are all that it has.
            Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
        let mut encoder = Encoder::default();
        copy_rows(&segment.into_rows()?, end, &mut encoder)?;
        let kept = NewSegment::from(encoder.finish(Effort::Quick).map_err(StoreError::damaged)?);
        self.remove_segments(strand, kept.first_seq..=kept.first_seq)?;
        self.add_segment(strand, &kept)
    }
}
