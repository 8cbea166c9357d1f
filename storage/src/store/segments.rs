//! The segments of a strand: finding, adding and cutting them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::open_packs::OpenPacks;
use super::{Result, StoreError};
use crate::ContentId;
use crate::backend::{PackId, Placement, Read, StoredSegment, StrandId, Write};
use crate::codec::{Effort, Encoded, Encoder, Pack, Rows, Segment, Sizes, Undecodable};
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

/// A segment, as far as its own row tells.
pub(super) enum Found {
    Loose(Segment),
    Packed { first_seq: u64, place: Placement },
}

impl Found {
    fn new(first_seq: u64, stored: StoredSegment) -> Result<Self> {
        Ok(match stored {
            StoredSegment::Loose(bytes) => Self::Loose(Segment::from_bytes(&bytes)?),
            StoredSegment::Packed(place) => Self::Packed { first_seq, place },
        })
    }

    pub fn seqs(&self) -> Range<u64> {
        match self {
            Self::Loose(segment) => segment.seqs.clone(),
            Self::Packed { first_seq, place } => *first_seq..place.end,
        }
    }

    pub fn plain_len(&self) -> u64 {
        match self {
            Self::Loose(segment) => segment.plain_len(),
            Self::Packed { place, .. } => place.plain_len,
        }
    }
}

fn missing() -> StoreError {
    StoreError::damaged("its record is missing")
}

/// The segment that starts at `first_seq`, if one does.
pub(super) fn segment_from(
    txn: &dyn Read,
    strand: StrandId,
    first_seq: u64,
) -> Result<Option<Found>> {
    txn.segment(strand, first_seq)?.map(|stored| Found::new(first_seq, stored)).transpose()
}

/// The segment that holds event `seq`.
pub(super) fn segment_at(txn: &dyn Read, strand: StrandId, seq: u64) -> Result<Found> {
    first_holding(&mut txn.segments_at(strand, seq, 0)?.into_iter(), seq)
}

fn first_holding(run: &mut impl Iterator<Item = (u64, StoredSegment)>, seq: u64) -> Result<Found> {
    let (first_seq, stored) = run.next().ok_or_else(missing)?;
    Some(Found::new(first_seq, stored)?).filter(|it| it.seqs().contains(&seq)).ok_or_else(missing)
}

/// All that decoding a segment needs, read in one snapshot. Decoding is left until that has ended.
pub(super) struct Loaded<'a> {
    pub seqs: Range<u64>,
    strand: StrandId,
    source: Source,
    open_packs: &'a OpenPacks,
}

enum Source {
    Loose(Segment),
    OpenPack(Arc<Pack>),
    StoredPack(PackId, Vec<u8>),
}

impl<'a> Loaded<'a> {
    pub fn at(
        txn: &dyn Read,
        open_packs: &'a OpenPacks,
        strand: StrandId,
        seq: u64,
    ) -> Result<Self> {
        Ok(Self::with_next(txn, open_packs, strand, seq, 0)?.0)
    }

    /// Also gives up to `ahead` loose segments that follow it.
    pub fn with_next(
        txn: &dyn Read,
        open_packs: &'a OpenPacks,
        strand: StrandId,
        seq: u64,
        ahead: u64,
    ) -> Result<(Self, VecDeque<Segment>)> {
        let mut run = txn.segments_at(strand, seq, ahead)?.into_iter();
        let found = first_holding(&mut run, seq)?;
        // Damage is reported when its own turn comes.
        let next = run.map_while(|(_, stored)| match stored {
            StoredSegment::Loose(bytes) => Segment::from_bytes(&bytes).ok(),
            StoredSegment::Packed(_) => None,
        });
        let seqs = found.seqs();
        let source = match found {
            Found::Loose(segment) => Source::Loose(segment),
            Found::Packed { place, .. } => match open_packs.get(place.pack) {
                Some(pack) => Source::OpenPack(pack),
                None => Source::StoredPack(place.pack, txn.pack(place.pack)?.ok_or_else(missing)?),
            },
        };
        Ok((Self { seqs, strand, source, open_packs }, next.collect()))
    }

    pub fn into_rows(self) -> Result<Rows> {
        Ok(self.into_segment()?.into_rows()?)
    }

    pub fn into_segment(self) -> Result<Segment> {
        self.decode(Ok, Pack::segment)
    }

    pub fn sizes(self) -> Result<Sizes> {
        self.decode(|segment| segment.sizes(), Pack::sizes)
    }

    fn decode<T>(
        self,
        loose: fn(Segment) -> Result<T, Undecodable>,
        packed: fn(&Pack, StrandId, u64) -> Result<T, Undecodable>,
    ) -> Result<T> {
        let pack = match self.source {
            Source::Loose(segment) => return Ok(loose(segment)?),
            Source::OpenPack(pack) => pack,
            Source::StoredPack(id, bytes) => {
                let pack = Arc::new(Pack::from_bytes(&bytes)?);
                self.open_packs.add(id, pack.clone());
                pack
            }
        };
        Ok(packed(&pack, self.strand, self.seqs.start)?)
    }
}

/// The place of a member's events before `end`. The shorter length marks the rest as dead.
pub(super) fn shortened(place: Placement, start: u64, end: u64) -> Placement {
    Placement { end, plain_len: place.plain_len * (end - start) / (place.end - start), ..place }
}

/// Adds the rows before `end` to another segment.
pub(super) fn copy_rows(rows: &Rows, end: u64, encoder: &mut Encoder) -> Result<()> {
    let mut index = rows.index().iter();
    rows.try_for_each_line(0..end, |line| {
        encoder
            .push(&Row::parse(line).map_err(StoreError::damaged)?)
            .map_err(StoreError::damaged)?;
        let annex = index.next().and_then(|row| rows.annex(row));
        annex.map_or(Ok(()), |annex| encoder.push_annex(&annex)).map_err(StoreError::damaged)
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
        self.remove_checkpoint(strand)?;
        self.set_tally(strand, None)?;
        self.release_blobs(strand, keep)?;
        self.remove_fingerprints(strand, keep)?;
        if self.first_unsealed(strand)?.is_some_and(|first| first >= keep) {
            self.set_first_unsealed(strand, None)?;
        }
        self.set_staged(strand, false)
    }

    /// Makes the segment that spans `end`, if one does, stop there.
    fn cut_segment(&mut self, strand: StrandId, end: u64) -> Result<()> {
        let found = match segment_at(self, strand, end - 1) {
            Ok(found) if found.seqs().end > end => found,
            // A fork cannot read a damaged segment either, but its bytes are all that it has.
            Ok(_) | Err(StoreError::Damaged { .. }) => return Ok(()),
            Err(error) => return Err(error),
        };
        let start = found.seqs().start;
        self.remove_segments(strand, start..=start)?;
        match found {
            Found::Loose(segment) => {
                let mut encoder = Encoder::default();
                copy_rows(&segment.into_rows()?, end, &mut encoder)?;
                let kept = encoder.finish(Effort::Quick).map_err(StoreError::damaged)?;
                self.add_segment(strand, &kept.into())
            }
            // Decoding the pack would hold the writer up.
            Found::Packed { place, .. } => {
                self.put_placement(strand, start, shortened(place, start, end))
            }
        }
    }
}
