//! Choosing what to pack.
//!
//! A pack never changes. When a member is deleted, or sealed again with newer events, only its
//! placement goes, and the member stays in the pack as *dead* until the pack is replaced. Nothing
//! keeps count of that: a survey of the placements finds it.

use std::collections::HashMap;

use super::segments::{Found, segment_from};
use super::upkeep::Upkeep;
use super::{Result, Store, StoreError};
use crate::backend::{PackId, PackInfo, StrandId};
use crate::codec::{Effort, PackBuilder};

/// After an import, larger segments are left loose, since they gain little for the time.
const SMALL_SEGMENT_BYTES: u64 = 256 << 10;
/// A half-empty pack is taken in if it is at most this many times the size of what is being packed
/// anyway. That bounds how often a byte is written again.
const GROWTH: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Quickly, and only what is worth it.
    AfterImport,
    /// Only what is worth it.
    Routine,
    /// The same, and every dead member goes.
    Erasure,
    /// On a full disk: only what gives back more room than it costs to try.
    MakingRoom,
    /// As small as can be, at this effort.
    Compaction(Effort),
}

impl Purpose {
    pub fn effort(self) -> Effort {
        match self {
            Self::AfterImport => Effort::Quick,
            Self::Routine | Self::Erasure | Self::MakingRoom => Effort::Strong,
            Self::Compaction(effort) => effort,
        }
    }
}

/// What goes into new packs.
#[derive(Default)]
pub(super) struct Plan {
    pub packs: Vec<OldPack>,
    /// Each one's strand and first seq.
    pub loose: Vec<(StrandId, u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct OldPack {
    pub id: PackId,
    pub info: PackInfo,
    pub live_members: u64,
    live_len: u64,
}

impl OldPack {
    fn live_part_of(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.live_len as f64 / self.info.members_len.max(1) as f64) as u64
    }

    fn dead_bytes(&self) -> u64 {
        self.info.stored_len.saturating_sub(self.live_part_of(self.info.stored_len))
    }

    /// About what its live members will add to a new pack. They may still use a dead one's strings.
    pub fn weight(&self) -> u64 {
        self.live_part_of(2 * self.info.weight).min(self.info.weight)
    }

    fn is_half_empty(&self) -> bool {
        self.live_members <= PackBuilder::MOST_MEMBERS / 2
            && self.weight() <= PackBuilder::MOST_WEIGHT / 2
    }
}

/// For a pack whose info is damaged. It looks full and stale, so the next erasure replaces it.
const UNKNOWN_INFO: PackInfo = PackInfo {
    effort: Effort::Strong,
    members: u64::MAX,
    members_len: 0,
    weight: PackBuilder::MOST_WEIGHT,
    stored_len: 0,
};

impl Store {
    pub(super) fn plan_packing(&self, upkeep: &Upkeep, purpose: Purpose) -> Result<Plan> {
        let store_bytes = self.backend.size()?.on_disk;
        let Plan { packs: mut others, loose } = self.survey()?;
        if purpose == Purpose::MakingRoom {
            others.retain(|pack| must_be_replaced(pack, purpose));
            others.sort_by_key(|pack| pack.live_members);
            return Ok(Plan { packs: others, loose: Vec::new() });
        }
        if matches!(purpose, Purpose::AfterImport | Purpose::Routine) {
            others
                .retain(|pack| pack.live_members == 0 || !upkeep.damaged_packs.contains(&pack.id));
        }
        let (mut loose, mut gathered) = self.packable(loose, purpose)?;
        let is_compaction = matches!(purpose, Purpose::Compaction(_));
        if !is_compaction && gathered < (store_bytes / 50).clamp(16 << 10, 1 << 20) {
            (loose, gathered) = (Vec::new(), 0);
        }

        let mut packs: Vec<_> =
            others.extract_if(.., |pack| must_be_replaced(pack, purpose)).collect();
        if purpose == Purpose::Routine {
            packs.extend(take_most_wasteful(&mut others, store_bytes / 32));
        }
        gathered += packs.iter().map(|pack| pack.live_part_of(pack.info.stored_len)).sum::<u64>();

        others.retain(|pack| pack.is_half_empty() && pack.info.effort <= purpose.effort());
        others.sort_by_key(|pack| pack.info.stored_len);
        let takes_all = is_compaction && (gathered > 0 || others.len() > 1);
        for pack in others {
            if takes_all || pack.info.stored_len <= GROWTH * gathered {
                gathered += pack.info.stored_len;
                packs.push(pack);
            }
        }
        packs.sort_by_key(|pack| pack.id);
        Ok(Plan { packs, loose })
    }

    /// Every pack, and every segment that is in none.
    fn survey(&self) -> Result<Plan> {
        self.backend.read(|txn| {
            let (mut loose, mut live) = (Vec::new(), HashMap::<PackId, (u64, u64)>::new());
            txn.segments(&mut |strand, first_seq, place| match place {
                Some(place) => {
                    let (members, len) = live.entry(place.pack).or_default();
                    *members += 1;
                    *len += place.plain_len;
                }
                None => loose.push((strand, first_seq)),
            })?;
            let packs = txn.packs()?.into_iter().map(|(id, info)| {
                let (live_members, live_len) = live.remove(&id).unwrap_or_default();
                OldPack { id, info: info.unwrap_or(UNKNOWN_INFO), live_members, live_len }
            });
            Ok(Plan { packs: packs.collect(), loose })
        })
    }

    /// The segments that are sealed, sound and not too large, and the bytes that they take.
    fn packable(
        &self,
        loose: Vec<(StrandId, u64)>,
        purpose: Purpose,
    ) -> Result<(Vec<(StrandId, u64)>, u64)> {
        let largest = match purpose {
            Purpose::AfterImport => SMALL_SEGMENT_BYTES,
            _ => PackBuilder::LARGEST_MEMBER_BYTES,
        };
        let (mut packable, mut bytes) = (Vec::new(), 0);
        for (strand, first_seq) in loose {
            self.closing.check()?;
            match self.backend.read(|txn| segment_from(txn, strand, first_seq)) {
                Ok(Some(Found::Loose(segment)))
                    if segment.effort() != Effort::Plain && segment.plain_len() <= largest =>
                {
                    packable.push((strand, first_seq));
                    bytes += segment.to_bytes().len() as u64;
                }
                Ok(_) | Err(StoreError::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok((packable, bytes))
    }
}

fn must_be_replaced(pack: &OldPack, purpose: Purpose) -> bool {
    let has_dead_members =
        pack.live_members < pack.info.members || pack.live_len < pack.info.members_len;
    match purpose {
        _ if pack.live_members == 0 => true,
        Purpose::AfterImport => false,
        Purpose::Routine => pack.info.effort < Effort::Strong,
        Purpose::MakingRoom => pack.dead_bytes() >= 32 << 10,
        Purpose::Erasure => has_dead_members,
        Purpose::Compaction(effort) => has_dead_members || pack.info.effort != effort,
    }
}

/// Takes out the packs that are most dead, until the dead members of the rest are within `allowed`.
fn take_most_wasteful(packs: &mut Vec<OldPack>, allowed: u64) -> Vec<OldPack> {
    packs.sort_by_key(|pack| 1000 * pack.dead_bytes() / pack.info.stored_len.max(1));
    let (mut taken, mut dead) = (Vec::new(), packs.iter().map(OldPack::dead_bytes).sum::<u64>());
    while let Some(pack) = packs.pop_if(|_| dead > allowed) {
        dead -= pack.dead_bytes();
        taken.push(pack);
    }
    taken
}
