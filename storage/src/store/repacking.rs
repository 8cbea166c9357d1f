//! Making new packs out of old ones and loose segments. Each new pack is one commit, which moves its
//! members' placements and removes the old packs that it has emptied.

use std::ops::Range;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::packing::{OldPack, Purpose};
use super::segments::{Found, copy_rows, segment_from, shortened};
use super::upkeep::Upkeep;
use super::{Commit, Result, Store, StoreError};
use crate::backend::{Change, PackId, PackInfo, Placement, StrandId};
use crate::codec::{Effort, Encoder, Pack, PackBuilder, Segment};

/// Routine packing stops after this long, so that an erasure is not kept waiting.
const LONGEST_ROUTINE: Duration = Duration::from_secs(60);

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
    upkeep: &'a mut Upkeep,
    purpose: Purpose,
    /// How many packs are compressed side by side.
    threads: usize,
    filling: NewPack,
    full: Vec<NewPack>,
    packed: u64,
}

impl Store {
    /// Returns the number of segments packed.
    pub(super) fn pack(&self, upkeep: &mut Upkeep, purpose: Purpose) -> Result<u64> {
        let (plan, started) = (self.plan_packing(upkeep, purpose)?, Instant::now());
        let may_go_on = || {
            purpose != Purpose::Routine
                || (started.elapsed() < LONGEST_ROUTINE && !self.upkeep.is_awaited())
        };
        // Work that nobody waits for stays on its own thread, which has a low priority.
        let threads = match purpose {
            Purpose::Routine | Purpose::Erasure | Purpose::MakingRoom => 1,
            Purpose::AfterImport | Purpose::Compaction(_) => rayon::current_num_threads(),
        };
        let (filling, full) = Default::default();
        let mut packer = Packer { store: self, upkeep, purpose, threads, filling, full, packed: 0 };
        for pack in plan.packs.iter().take_while(|_| may_go_on()) {
            packer.add_pack(pack)?;
        }
        for &(strand, first_seq) in plan.loose.iter().take_while(|_| may_go_on()) {
            packer.add_loose(strand, first_seq)?;
        }
        packer.full.push(std::mem::take(&mut packer.filling));
        packer.store_full_packs()?;
        Ok(packer.packed)
    }

    /// The strand and seqs of each member that is still placed in the pack.
    fn live_members(&self, id: PackId, pack: &Pack) -> Result<Vec<(StrandId, Range<u64>)>> {
        let mut live = Vec::new();
        for (strand, first_seq) in pack.members() {
            if let Some(Found::Packed { place, .. }) =
                self.backend.read(|txn| segment_from(txn, strand, first_seq))?
                && place.pack == id
            {
                live.push((strand, first_seq..place.end));
            }
        }
        Ok(live)
    }

    fn store_pack(&self, new: NewPack, purpose: Purpose) -> Result<Commit<()>> {
        let NewPack { builder, members, replaces } = new;
        if members.is_empty() && replaces.is_empty() {
            return Ok(Commit::ready(Ok(())));
        }
        let (id, weight, effort) = (self.backend.new_number()?, builder.weight(), purpose.effort());
        let bytes = builder.finish(effort, &self.closing)?;
        let info = PackInfo {
            effort,
            members: members.len() as u64,
            members_len: members.iter().map(|(.., plain_len)| plain_len).sum(),
            weight,
            stored_len: bytes.len() as u64,
        };
        let is_shared = self.roster().is_some();
        let change: Change = Box::new(move |txn| {
            for (strand, seqs, plain_len) in members.iter().cloned() {
                txn.lock_strand(strand)?;
                // Events never change, so a member is right if its segment still has the same seqs.
                let end = match segment_from(txn, strand, seqs.start) {
                    Ok(Some(found)) if found.seqs() == seqs => seqs.end,
                    // Its session has been deleted meanwhile, and a fork still needs the start of it.
                    Ok(Some(Found::Packed { place, .. })) if replaces.contains(&place.pack) => {
                        txn.note_deletion(None)?;
                        place.end
                    }
                    // Another node may have finished erasing it, and this pack brings it back.
                    Ok(_) if is_shared => {
                        txn.note_deletion(None)?;
                        continue;
                    }
                    Ok(_) | Err(StoreError::Damaged { .. }) => continue,
                    Err(error) => return Err(error),
                };
                txn.remove_segments(strand, seqs.start..=seqs.start)?;
                let whole = Placement { pack: id, end: seqs.end, plain_len };
                txn.put_placement(strand, seqs.start, shortened(whole, seqs.start, end))?;
            }
            replaces.iter().try_for_each(|&old| txn.remove_pack(old))?;
            if members.is_empty() { Ok(()) } else { txn.put_pack(id, &info, &bytes) }
        });
        Ok(match purpose {
            Purpose::MakingRoom => self.backend.submit_removal(change),
            _ => self.backend.submit(change),
        })
    }
}

impl Packer<'_> {
    /// All of a pack's members go into one new pack, so that one commit can replace it.
    fn add_pack(&mut self, old: &OldPack) -> Result<()> {
        let bytes = self.store.backend.read(|txn| txn.pack(old.id));
        // Another node has replaced it.
        if bytes == Ok(None) && self.store.roster().is_some() {
            return Ok(());
        }
        let pack = match bytes.and_then(|bytes| Ok(Pack::from_bytes(&bytes.unwrap_or_default())?)) {
            Err(StoreError::Damaged { .. }) if old.live_members == 0 => {
                self.filling.replaces.push(old.id);
                return Ok(());
            }
            pack => pack,
        };
        let (members, pack) = match pack
            .and_then(|pack| Ok((self.store.live_members(old.id, &pack)?, pack)))
        {
            Ok(found) => found,
            // Either the pack or a placement is damaged. It stays, as a salvage may want it.
            Err(error @ StoreError::Damaged { .. }) => {
                tracing::warn!(
                    %error,
                    "a pack cannot be replaced, and so keeps any deleted text, until the sessions \
                     that `dsh verify` names are deleted"
                );
                self.upkeep.damaged_packs.insert(old.id);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        self.make_room(members.len() as u64, old.weight())?;
        self.filling.replaces.push(old.id);
        for (strand, seqs) in members {
            let mut segment = pack.segment(strand, seqs.start)?;
            if segment.seqs.end > seqs.end {
                let mut encoder = Encoder::default();
                copy_rows(&segment.into_rows()?, seqs.end, &mut encoder)?;
                segment = encoder.finish(Effort::Plain)?.segment;
            }
            self.filling.push(strand, segment)?;
        }
        Ok(())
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
        let store = |pack| self.store.store_pack(pack, self.purpose)?.wait();
        if self.threads > 1 {
            full.into_par_iter().try_for_each(store)
        } else {
            full.into_iter().try_for_each(store)
        }
    }
}
