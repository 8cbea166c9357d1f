//! Reading sessions out of a damaged file. Events never change, so any sound copy of one will do,
//! be it in a pack, in a loose segment or in a page that was free.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::migration::decode_old_segment;
use super::open_packs::OpenPacks;
use super::{Result, blobs};
use crate::ContentId;
use crate::backend::{FoundSession, PackId, Remains, StrandId};
use crate::codec::{Pack, Rows, Segment};

pub(crate) struct Rescue {
    pub remains: Remains,
    /// For each strand and first seq, the sound packs that have such a member.
    packed: HashMap<StrandId, BTreeMap<u64, Vec<PackId>>>,
    open_packs: OpenPacks,
}

impl Rescue {
    pub fn open(path: &Path) -> Result<Self> {
        let remains = Remains::search(path)?;
        let mut rescue = Self { remains, packed: HashMap::new(), open_packs: OpenPacks::default() };
        for id in rescue.remains.pack_ids() {
            for (strand, first_seq) in rescue.pack(id).iter().flat_map(|pack| pack.members()) {
                rescue.packed.entry(strand).or_default().entry(first_seq).or_default().push(id);
            }
        }
        Ok(rescue)
    }

    fn pack(&self, id: PackId) -> Option<Arc<Pack>> {
        self.open_packs.get(id).or_else(|| {
            let pack = Arc::new(Pack::from_bytes(&self.remains.pack(id)?).ok()?);
            self.open_packs.add(id, pack.clone());
            Some(pack)
        })
    }

    pub fn blob(&self, id: ContentId) -> Option<Vec<u8>> {
        blobs::expand(id, &self.remains.blob(id)?).ok()
    }

    /// Calls `visit` with each line that is left, in order, and returns the seqs that are lost.
    pub fn for_each_line(
        &self,
        session: &FoundSession,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<Vec<Range<u64>>> {
        let (mut next, mut lost) = (0, Vec::new());
        let mut part_start = 0;
        for part in &session.parts {
            let mut starts = self.remains.segment_starts(part.strand);
            starts.extend(self.packed.get(&part.strand).into_iter().flat_map(BTreeMap::keys));
            for &start in starts.range(..part.end) {
                let Some((seqs, rows)) = self.longest_segment(part.strand, start) else { continue };
                let wanted = start.max(next).max(part_start)..seqs.end.min(part.end);
                if !wanted.is_empty() {
                    lost.extend((next < wanted.start).then_some(next..wanted.start));
                    next = wanted.end;
                    rows.try_for_each_line(wanted, &mut visit)?;
                }
            }
            part_start = part.end;
        }
        let end = session.parts.last().map_or(0, |own| own.end);
        lost.extend((next < end && end != u64::MAX).then_some(next..end));
        Ok(lost)
    }

    fn longest_segment(&self, strand: StrandId, first_seq: u64) -> Option<(Range<u64>, Rows)> {
        let with_seqs = |segment: Segment| Some((segment.seqs.clone(), segment.into_rows().ok()?));
        let loose = self.remains.segments(strand, first_seq).into_iter().filter_map(|bytes| {
            if self.remains.has_format_1() {
                decode_old_segment(&bytes, |id| Ok(self.blob(id))).ok()
            } else {
                with_seqs(Segment::from_bytes(&bytes).ok()?)
            }
        });
        let packs = self.packed.get(&strand).and_then(|packed| packed.get(&first_seq));
        let packed = packs.into_iter().flatten();
        let packed =
            packed.filter_map(|&id| with_seqs(self.pack(id)?.segment(strand, first_seq).ok()?));
        loose
            .chain(packed)
            .filter(|(seqs, _)| seqs.start == first_seq)
            .max_by_key(|(seqs, _)| seqs.end)
    }
}
