//! Gathers segments into a [`Pack`].

use std::collections::HashMap;
use std::io;

use super::column::{Compressed, to_bytes};
use super::pack::{LANES, Lane, Member, Stored};
use super::{Columns, ENTRY_END, Effort, Pack, Segment, Undecodable, entries};
use crate::stop::Stop;

#[derive(Default)]
pub struct PackBuilder {
    members: Vec<Member>,
    /// Of each member as a plain segment.
    checksums: Vec<u32>,
    strings: Vec<u8>,
    string_positions: HashMap<Box<[u8]>, usize>,
    lanes: [Vec<u8>; LANES],
}

/// A skeleton is mostly long repeats, which are fast to decompress, and tokens are short ones.
fn weight(skeleton: usize, tokens: usize, others: usize) -> u64 {
    (skeleton / 4 + 2 * tokens + others) as u64
}

impl PackBuilder {
    /// Reading one member costs decompressing the whole pack, so this trades size against the time
    /// to open a session. See [`Self::weight`].
    pub const MOST_WEIGHT: u64 = 2304 << 10;
    /// A larger segment, such as one huge event, is better left on its own.
    pub const LARGEST_MEMBER_BYTES: u64 = 2 << 20;
    /// This also bounds how many sessions one damaged byte can cost.
    pub const MOST_MEMBERS: u64 = 256;

    /// A measure of the time to decompress it, in bytes of ordinary text.
    pub fn weight(&self) -> u64 {
        let [skeleton, tokens, others @ ..] = self.lanes.each_ref().map(Vec::len);
        weight(skeleton, tokens, self.strings.len() + others.iter().sum::<usize>())
    }

    /// Whether so many more members, of so much weight, are within the limits.
    pub fn has_room(&self, members: u64, weight: u64) -> bool {
        self.members.is_empty()
            || (self.members.len() as u64 + members <= Self::MOST_MEMBERS
                && self.weight() + weight <= Self::MOST_WEIGHT)
    }

    /// About how much weight a plain segment would add, given the strings that the pack has already.
    pub fn added_weight(&self, segment: &Segment) -> u64 {
        let Some(Columns { skeleton, tokens, strings, gaps, ids, .. }) = segment.plain_columns()
        else {
            return segment.plain_len();
        };
        let places = entries(strings).into_iter();
        let new =
            places.filter(|place| !self.string_positions.contains_key(&strings[place.clone()]));
        let new_strings: usize = new.map(|place| place.len()).sum();
        weight(skeleton.len(), tokens.len(), new_strings + gaps.len() + ids.len())
    }

    /// Adds a segment of no more than [`Self::LARGEST_MEMBER_BYTES`], whether or not there is room.
    pub fn push(&mut self, strand: u64, segment: Segment) -> Result<(), Undecodable> {
        let segment = segment.into_plain()?;
        self.checksums.push(crc32fast::hash(&segment.to_bytes()));
        let (seqs, columns) = (segment.seqs.clone(), segment.into_columns()?);
        let (mut uses, strings_before) = (Vec::new(), self.string_positions.len());
        for place in entries(&columns.strings) {
            uses.push(self.use_string(&columns.strings[place]));
        }
        let mut lane_lens = [0; LANES];
        for (lane, bytes) in [
            (Lane::Skeleton, columns.skeleton),
            (Lane::Tokens, columns.tokens),
            (Lane::Ids, columns.ids),
            (Lane::StringUses, to_bytes(&uses)),
            (Lane::Gaps, to_bytes(&columns.gaps)),
            (Lane::Times, to_bytes(&columns.times)),
            (Lane::Counts, to_bytes(&columns.counts)),
        ] {
            lane_lens[lane as usize] = bytes.len() as u32;
            self.lanes[lane as usize].extend(bytes);
        }
        let new_strings = (self.string_positions.len() - strings_before) as u32;
        let string_bytes = columns.strings.len() as u32;
        self.members.push(Member { strand, seqs, lane_lens, new_strings, string_bytes });
        Ok(())
    }

    /// The entry of [`Lane::StringUses`] for a string, which is added if it is new.
    fn use_string(&mut self, string: &[u8]) -> usize {
        if let Some(position) = self.string_positions.get(string) {
            return position + 1;
        }
        self.string_positions.insert(string.into(), self.string_positions.len());
        self.strings.extend_from_slice(string);
        self.strings.push(ENTRY_END);
        0
    }

    /// The stored form, having checked that it gives every member back.
    pub fn finish(self, effort: Effort, stop: &Stop) -> io::Result<Vec<u8>> {
        drop(self.string_positions);
        let text = |plain: &[u8]| Compressed::text(plain, effort, stop);
        let numbers = |plain: &[u8]| Compressed::numbers(plain, effort, stop);
        let [skeleton, tokens, ids, string_uses, gaps, times, counts] = &self.lanes;
        let bytes = to_bytes(&Stored {
            members: numbers(&to_bytes(&self.members))?,
            strings: text(&self.strings)?,
            lanes: [
                text(skeleton)?,
                text(tokens)?,
                text(ids)?,
                numbers(string_uses)?,
                numbers(gaps)?,
                numbers(times)?,
                numbers(counts)?,
            ],
        });
        let pack = Pack::from_bytes(&bytes).map_err(io::Error::other)?;
        for (member, checksum) in self.members.iter().zip(self.checksums) {
            let segment =
                pack.segment(member.strand, member.seqs.start).map_err(io::Error::other)?;
            if crc32fast::hash(&segment.to_bytes()) != checksum {
                return Err(io::Error::other("a pack would not decode as it came"));
            }
        }
        Ok(bytes)
    }
}
