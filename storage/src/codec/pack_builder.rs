//! Gathers segments into a [`Pack`].

use std::collections::HashMap;
use std::io;

use super::column::{Compressed, to_bytes};
use super::pack::{LANES, Lane, Member, Stored};
use super::{ENTRY_END, Effort, Pack, Segment, Undecodable, entries};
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

impl PackBuilder {
    /// Reading one member costs decompressing the whole pack, so this trades size against the time
    /// to open a session.
    pub const MOST_BYTES: u64 = 3 << 20;
    /// This also bounds how many sessions one damaged byte can cost.
    pub const MOST_MEMBERS: u64 = 256;

    pub fn member_count(&self) -> u64 {
        self.members.len() as u64
    }

    /// Its size before compression, with each string counted once.
    pub fn plain_len(&self) -> u64 {
        (self.strings.len() + self.lanes.iter().map(Vec::len).sum::<usize>()) as u64
    }

    /// Whether so many more members, of so many bytes, are within the limits.
    pub fn has_room(&self, members: u64, plain_len: u64) -> bool {
        self.members.is_empty()
            || (self.member_count() + members <= Self::MOST_MEMBERS
                && self.plain_len() + plain_len <= Self::MOST_BYTES)
    }

    /// About how much a plain segment would add, given the strings that the pack has already.
    pub fn added_len(&self, segment: &Segment) -> u64 {
        let strings = segment.plain_strings();
        let places = entries(strings).into_iter();
        let known =
            places.filter(|place| self.string_positions.contains_key(&strings[place.clone()]));
        segment.plain_len() - known.map(|place| place.len() as u64).sum::<u64>()
    }

    /// Adds a segment of no more than [`Self::MOST_BYTES`], whether or not there is room.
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
