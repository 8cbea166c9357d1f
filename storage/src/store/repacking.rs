//! Making new packs out of old ones and loose segments. Each new pack is one commit, which moves its
//! members' placements and removes the old packs that it has emptied.

use std::ops::Range;

use rayon::prelude::*;

use super::packing::{OldPack, Purpose};
use super::segments::{Found, segment_from};
use super::{Commit, Result, Store, StoreError};
use crate::backend::{PackId, PackInfo, Placement, StrandId};
use crate::codec::{Effort, Pack, PackBuilder, Segment};

#[derive(Default)]
struct NewPack {
    builder: PackBuilder,
    /// The strand, the seqs and the plain length of each.
    members: Vec<(StrandId, Range<u64>, u64)>,
    replaces: Vec<PackId>,
}

impl NewPack {
    fn push(&mut self, strand: StrandId, segment: Segment) -> Result<()> {
        self.members.push((strand, segment.seqs.clone(), segment.plain_len()));
        Ok(self.builder.push(strand, segment)?)
    }
}

struct Packer<'a> {
    store: &'a Store,
    effort: Effort,
    /// How many packs are compressed side by side.
    threads: usize,
    filling: NewPack,
    full: Vec<NewPack>,
    packed: u64,
}

impl Store {
    /// Returns the number of segments packed. The caller holds the lock on upkeep.
    pub(super) fn pack(&self, purpose: Purpose) -> Result<u64> {
        let plan = self.plan_packing(purpose)?;
        // Work that nobody waits for stays on its own thread, which has a low priority.
        let threads = match purpose {
            Purpose::Routine | Purpose::Erasure => 1,
            Purpose::AfterImport | Purpose::Compaction(_) => rayon::current_num_threads(),
        };
        let (filling, full) = Default::default();
        let mut packer =
            Packer { store: self, effort: purpose.effort(), threads, filling, full, packed: 0 };
        plan.packs.iter().try_for_each(|pack| packer.add_pack(pack))?;
        plan.loose
            .iter()
            .try_for_each(|&(strand, first_seq)| packer.add_loose(strand, first_seq))?;
        packer.full.push(std::mem::take(&mut packer.filling));
        packer.store_full_packs()?;
        Ok(packer.packed)
    }

    /// A pack, and the strand and first seq of each member that is still placed in it.
    fn live_members(&self, id: PackId) -> Result<(Pack, Vec<(StrandId, u64)>)> {
        let bytes = self.backend.read(|txn| txn.pack(id))?;
        let pack = Pack::from_bytes(&bytes.unwrap_or_default())?;
        let mut live = Vec::new();
        for (strand, first_seq) in pack.members() {
            let found = self.backend.read(|txn| segment_from(txn, strand, first_seq));
            match found {
                Ok(Some(Found::Packed { place, .. })) if place.pack == id => {}
                Ok(_) => continue,
                // Keeping the member gives it a new placement, which mends the damaged one.
                Err(StoreError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
            live.push((strand, first_seq));
        }
        Ok((pack, live))
    }

    fn store_pack(&self, new: NewPack, effort: Effort) -> Result<Commit<()>> {
        let NewPack { builder, members, replaces } = new;
        if members.is_empty() && replaces.is_empty() {
            return Ok(Commit::ready(Ok(())));
        }
        let (id, weight) = (self.backend.new_number()?, builder.weight());
        let bytes = builder.finish(effort, &self.closing)?;
        let info = PackInfo {
            effort,
            members: members.len() as u64,
            members_len: members.iter().map(|(.., plain_len)| plain_len).sum(),
            weight,
            stored_len: bytes.len() as u64,
        };
        Ok(self.backend.submit(Box::new(move |txn| {
            for (strand, seqs, plain_len) in members.iter().cloned() {
                txn.lock_strand(strand)?;
                // Events never change, so a member is right if its segment still has the same seqs.
                match segment_from(txn, strand, seqs.start) {
                    Ok(Some(found)) if found.seqs() == seqs => {}
                    Err(StoreError::Damaged { .. }) => {}
                    Ok(_) => continue,
                    Err(error) => return Err(error),
                }
                txn.remove_segments(strand, seqs.start..=seqs.start)?;
                txn.put_placement(
                    strand,
                    seqs.start,
                    Placement { pack: id, end: seqs.end, plain_len },
                )?;
            }
            replaces.iter().try_for_each(|&old| txn.remove_pack(old))?;
            if members.is_empty() { Ok(()) } else { txn.put_pack(id, &info, &bytes) }
        })))
    }
}

impl Packer<'_> {
    /// All of a pack's members go into one new pack, so that one commit can replace it.
    fn add_pack(&mut self, old: &OldPack) -> Result<()> {
        let (pack, members) = match self.store.live_members(old.id) {
            Ok(found) => found,
            // `verify` names a damaged pack's sessions, and it goes once they have been deleted.
            Err(StoreError::Damaged { .. }) => {
                self.filling.replaces.extend((old.live_members == 0).then_some(old.id));
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        self.make_room(members.len() as u64, old.weight())?;
        self.filling.replaces.push(old.id);
        members
            .into_iter()
            .try_for_each(|(strand, seq)| self.filling.push(strand, pack.segment(strand, seq)?))
    }

    fn add_loose(&mut self, strand: StrandId, first_seq: u64) -> Result<()> {
        let found = self.store.backend.read(|txn| segment_from(txn, strand, first_seq))?;
        // It may have been deleted, or sealed again with more, since it was chosen.
        let Some(Found::Loose(segment)) = found else { return Ok(()) };
        let Ok(segment) = segment.into_plain() else { return Ok(()) };
        self.make_room(1, self.filling.builder.added_weight(&segment))?;
        self.filling.push(strand, segment)
    }

    fn make_room(&mut self, members: u64, weight: u64) -> Result<()> {
        self.store.closing.check()?;
        if !self.filling.builder.has_room(members, weight) {
            self.full.push(std::mem::take(&mut self.filling));
        }
        if self.full.len() >= self.threads { self.store_full_packs() } else { Ok(()) }
    }

    fn store_full_packs(&mut self) -> Result<()> {
        let full = std::mem::take(&mut self.full);
        self.packed += full.iter().map(|pack| pack.members.len() as u64).sum::<u64>();
        let store = |pack| self.store.store_pack(pack, self.effort)?.wait();
        if self.threads > 1 {
            full.into_par_iter().try_for_each(store)
        } else {
            full.into_iter().try_for_each(store)
        }
    }
}
