//! Several segments compressed together, so that each gains from what the others repeat.
//!
//! Each column of a pack is that column of every member, one after another. Long strings are the
//! exception: the pack holds each once, and a member lists those that it uses.

use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::column::{Compressed, from_bytes};
use super::segment::compressed_boundary_share;
use super::{Columns, Segment, Sizes, Undecodable, entries};
use crate::limits;

/// The columns in which each member has a stretch of its own.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Skeleton,
    Tokens,
    Ids,
    /// For each of the member's strings, 0 for the pack's next one, or else its position plus 1.
    StringUses,
    Gaps,
    Times,
    Counts,
}

pub(super) const LANES: usize = 7;

/// The stored form.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub members: Compressed,
    pub strings: Compressed,
    pub lanes: [Compressed; LANES],
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Member {
    pub strand: u64,
    pub seqs: Range<u64>,
    pub lane_lens: [u32; LANES],
    /// How many strings it is the first to use.
    pub new_strings: u32,
    /// The length of all the strings that it uses.
    pub string_bytes: u32,
}

/// A member, and where its parts start.
struct Placed {
    member: Member,
    lane_starts: [usize; LANES],
    first_new_string: usize,
}

/// A pack that has been decompressed.
pub struct Pack {
    /// In order of strand and seq.
    members: Vec<Placed>,
    strings: Vec<u8>,
    string_places: Vec<Range<usize>>,
    lanes: [Vec<u8>; LANES],
    stored_len: usize,
    stored_lane_lens: [usize; LANES],
    boundary_share: OnceLock<f64>,
}

pub(super) struct OpenMember<'a> {
    pack: &'a Pack,
    placed: &'a Placed,
}

impl<'a> OpenMember<'a> {
    pub fn lane(&self, lane: Lane) -> &'a [u8] {
        let (lane, Placed { member, lane_starts, .. }) = (lane as usize, self.placed);
        &self.pack.lanes[lane][lane_starts[lane]..][..member.lane_lens[lane] as usize]
    }

    /// Each with its position in the pack, and its end mark.
    pub fn strings(&self) -> Result<Vec<(usize, &'a [u8])>, Undecodable> {
        let mut new_strings = self.placed.first_new_string..;
        let string = |string_use: usize| {
            let position = string_use.checked_sub(1).or_else(|| new_strings.next())?;
            let place = self.pack.string_places.get(position)?;
            Some((position, &self.pack.strings[place.start..=place.end]))
        };
        let uses = from_bytes::<Vec<usize>>(self.lane(Lane::StringUses))?;
        uses.into_iter().map(string).collect::<Option<_>>().ok_or(Undecodable)
    }
}

impl Pack {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Undecodable> {
        let stored: Stored = from_bytes(bytes)?;
        let (mut members, mut lane_ends, mut string_count) = (Vec::new(), [0; LANES], 0);
        for member in from_bytes::<Vec<Member>>(&stored.members.expand()?)? {
            let (lane_starts, first_new_string) = (lane_ends, string_count);
            lane_ends =
                std::array::from_fn(|lane| lane_ends[lane] + member.lane_lens[lane] as usize);
            string_count += member.new_strings as usize;
            members.push(Placed { member, lane_starts, first_new_string });
        }
        members.sort_by_key(|placed| (placed.member.strand, placed.member.seqs.start));

        let stored_lane_lens = stored.lanes.each_ref().map(|lane| lane.bytes.len());
        let mut lanes: [Vec<u8>; LANES] = Default::default();
        for (lane, stored) in lanes.iter_mut().zip(stored.lanes) {
            *lane = stored.expand()?;
        }
        if lanes.each_ref().map(Vec::len) != lane_ends {
            return Err(Undecodable);
        }
        let strings = stored.strings.expand()?;
        Ok(Self {
            members,
            string_places: entries(&strings),
            strings,
            lanes,
            stored_len: bytes.len(),
            stored_lane_lens,
            boundary_share: OnceLock::new(),
        })
    }

    /// The memory that it takes.
    pub fn plain_len(&self) -> usize {
        self.strings.len() + self.lanes.iter().map(Vec::len).sum::<usize>()
    }

    /// The strand and the first seq of each member.
    pub fn members(&self) -> impl Iterator<Item = (u64, u64)> {
        self.members.iter().map(|placed| (placed.member.strand, placed.member.seqs.start))
    }

    fn find(&self, strand: u64, first_seq: u64) -> Result<&Placed, Undecodable> {
        let name = |placed: &Placed| (placed.member.strand, placed.member.seqs.start);
        let position = self.members.binary_search_by_key(&(strand, first_seq), name);
        Ok(&self.members[position.map_err(|_| Undecodable)?])
    }

    pub(super) fn member(
        &self,
        strand: u64,
        first_seq: u64,
    ) -> Result<OpenMember<'_>, Undecodable> {
        Ok(OpenMember { pack: self, placed: self.find(strand, first_seq)? })
    }

    pub(super) fn string_count(&self) -> usize {
        self.string_places.len()
    }

    /// A member, as a plain segment.
    pub fn segment(&self, strand: u64, first_seq: u64) -> Result<Segment, Undecodable> {
        let open = self.member(strand, first_seq)?;
        let (member, lane, mut strings) = (&open.placed.member, |lane| open.lane(lane), Vec::new());
        for (_, string) in open.strings()? {
            strings.extend_from_slice(string);
            if strings.len() > limits::LINE_BYTES.min(member.string_bytes as usize) {
                return Err(Undecodable);
            }
        }
        let columns = Columns {
            skeleton: lane(Lane::Skeleton).to_vec(),
            tokens: lane(Lane::Tokens).to_vec(),
            strings,
            gaps: from_bytes(lane(Lane::Gaps))?,
            times: from_bytes(lane(Lane::Times))?,
            counts: from_bytes(lane(Lane::Counts))?,
            ids: lane(Lane::Ids).to_vec(),
        };
        Ok(Segment::plain(member.seqs.clone(), columns))
    }

    /// A member's share of the stored bytes, in proportion to its share of the plain ones.
    pub fn sizes(&self, strand: u64, first_seq: u64) -> Result<Sizes, Undecodable> {
        let member = &self.find(strand, first_seq)?.member;
        let share_of = |lane: Lane| {
            let lane = lane as usize;
            let plain_share =
                f64::from(member.lane_lens[lane]) / self.lanes[lane].len().max(1) as f64;
            self.stored_lane_lens[lane] as f64 * plain_share
        };
        let other_plain = |member: &Member| {
            f64::from(member.lane_lens[Lane::Skeleton as usize]) + f64::from(member.string_bytes)
        };
        let all_other_plain: f64 = self.members.iter().map(|it| other_plain(&it.member)).sum();
        let timed =
            [Lane::Tokens, Lane::Gaps, Lane::Times].map(|it| self.stored_lane_lens[it as usize]);
        let other_stored = self.stored_len - timed.iter().sum::<usize>();

        let tokens = share_of(Lane::Tokens);
        let all_tokens = &self.lanes[Lane::Tokens as usize];
        let boundaries =
            tokens * self.boundary_share.get_or_init(|| compressed_boundary_share(all_tokens));
        Ok(Sizes {
            text: (tokens - boundaries) as u64,
            boundaries: boundaries as u64,
            times: (share_of(Lane::Gaps) + share_of(Lane::Times)) as u64,
            other: (other_stored as f64 * other_plain(member) / all_other_plain) as u64,
        })
    }
}
