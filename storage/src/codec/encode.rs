//! Takes rows apart into columns, keeping each text once.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::scan::{Cut, Scan, scan};
use super::{Columns, ENTRY_END, Effort, MARKER, Marker, Segment, Streams, TOKEN_END, ids, text};
use crate::ContentId;
use crate::log::{EventType, LineError, Row, RowClass};

/// Shorter strings, such as names and roles, compress better among the keys around them.
const OWN_ENTRY_FROM_BYTES: usize = 48;
/// How many blocks may await more tokens at once. Bounds the search for a string's block.
const OPEN_BLOCKS: usize = 64;
/// About the most that one segment holds before compression. Reading one event costs decoding
/// its whole segment, so this trades size against the time to open a session.
const SEGMENT_BYTES: usize = 1 << 20;

/// A segment, and what the store must keep beside it.
pub struct Encoded {
    pub segment: Segment,
    /// Every attachment that the rows name, with the first seq that does so.
    pub attachments: BTreeMap<ContentId, u64>,
}

#[derive(Clone, Copy)]
enum Known {
    Joined(usize),
    Minified(usize),
    String(u32),
}

struct OpenBlock {
    index: i64,
    entry: usize,
    text_len: usize,
    are_arguments: bool,
}

/// Encodes consecutive rows as one segment.
#[derive(Default)]
pub struct Encoder {
    seqs: Range<u64>,
    columns: Columns,
    blocks: Vec<Vec<u8>>,
    open: Vec<OpenBlock>,
    known: HashMap<Box<[u8]>, Known>,
    string_count: u32,
    token_bytes: usize,
    last_block: usize,
    clock: i64,
    /// The position of each entry in the ids column.
    known_ids: HashMap<Box<[u8]>, u32>,
    attachments: BTreeMap<ContentId, u64>,
    checksum: crc32fast::Hasher,
    at_step_end: bool,
    longest_line: usize,
}

impl Encoder {
    /// Adds the row that follows the previous one.
    pub fn push(&mut self, row: &Row<'_>) -> Result<(), LineError> {
        let mut found = scan(row)?;
        if self.is_empty() {
            self.seqs.start = row.seq;
        }
        self.seqs.end = row.end();
        self.at_step_end = row.is(EventType::StepEnd);
        for id in found.attachments.drain(..) {
            self.attachments.entry(id).or_insert(row.seq);
        }
        self.mark(Marker::Row(row.class));
        if row.class == RowClass::Packed {
            self.columns.counts.push(row.span);
        }
        self.add(row, found);
        Ok(())
    }

    /// Keeps some JSON with the last row, which only [`super::Rows::annex`] gives back.
    pub fn push_annex(&mut self, json: &str) -> Result<(), LineError> {
        let annex = Row::of_annex(json, self.seqs.end - 1)?;
        let found = scan(&annex)?;
        self.mark(Marker::Annex);
        self.add(&annex, found);
        Ok(())
    }

    fn add(&mut self, row: &Row<'_>, found: Scan) {
        let json = row.line.as_bytes();
        self.longest_line = self.longest_line.max(json.len());
        self.checksum.update(json);
        // Tokens go first, since a message precedes the stream that it repeats.
        let mut entries = self.store_tokens(json, &found.cuts).into_iter();
        let (mut copied, mut run_len) = (0, row.span);
        for (range, cut) in found.cuts {
            self.columns.skeleton.extend_from_slice(&json[copied..range.start]);
            copied = range.end;
            match cut {
                Cut::Seq => self.mark(Marker::Seq),
                Cut::Time(time) => self.time(time),
                Cut::Gaps(gaps) => {
                    self.set_run_len(&mut run_len, gaps.len() + 1);
                    self.gaps(&gaps);
                }
                Cut::Tokens { tokens, .. } => {
                    self.set_run_len(&mut run_len, tokens.len());
                    self.mark_block(Marker::Tokens, entries.next().unwrap_or_default());
                }
                Cut::SeqList(seqs) => self.seq_list(row.seq, &seqs),
                Cut::String { is_arguments } => self.string(&json[range], is_arguments),
                Cut::Id => self.id(&json[range]),
                Cut::StreamStart => self.mark(Marker::StreamStart),
                Cut::StreamEnd => self.mark(Marker::StreamEnd),
                Cut::BlockStart(_) => {}
            }
        }
        self.columns.skeleton.extend_from_slice(&json[copied..]);
    }

    pub fn is_empty(&self) -> bool {
        self.seqs.is_empty()
    }

    /// True once the segment should end. A v0 attempt spans many rows and is stored once only if
    /// they share a segment, so the end of a step is preferred.
    pub fn is_full(&self) -> bool {
        let bytes = self.columns.plain_len() + self.token_bytes;
        bytes >= if self.at_step_end { SEGMENT_BYTES } else { SEGMENT_BYTES * 3 / 2 }
    }

    /// Ends the segment, having checked that it decodes to the rows that went in.
    pub fn finish(mut self, effort: Effort) -> Result<Encoded, LineError> {
        // A line may be 128 MiB, so no copy of its text is kept, or regrown, without need.
        drop(self.known);
        self.columns.tokens.reserve_exact(self.token_bytes + self.blocks.len());
        for block in self.blocks {
            self.columns.tokens.extend_from_slice(&block);
            self.columns.tokens.push(ENTRY_END);
        }
        let plain = Segment::plain(self.seqs, self.columns);
        let mut checksum = crc32fast::Hasher::new();
        if let Ok(rows) = plain.clone().into_rows() {
            let mut line = Vec::with_capacity(self.longest_line);
            for row in rows.index() {
                line.clear();
                rows.render(row, Streams::Include, &mut line);
                checksum.update(&line);
                checksum.update(rows.annex(row).unwrap_or_default().as_bytes());
            }
        }
        if checksum.finalize() != self.checksum.finalize() {
            return Err("the events would not decode as they came, so they were not stored".into());
        }
        let segment = plain.compress(effort).map_err(|error| LineError(error.to_string()))?;
        Ok(Encoded { segment, attachments: self.attachments })
    }

    fn mark(&mut self, marker: Marker) {
        self.columns.skeleton.push(MARKER);
        postcard::to_io(&marker, &mut self.columns.skeleton).expect("a vector takes any bytes");
    }

    fn mark_block(&mut self, marker: fn(i64) -> Marker, entry: usize) {
        self.mark(marker(entry as i64 - self.last_block as i64));
        self.last_block = entry;
    }

    /// Adds the row's tokens to their blocks, and returns the block of each run.
    fn store_tokens(&mut self, json: &[u8], cuts: &[(Range<usize>, Cut)]) -> Vec<usize> {
        let mut entries = Vec::new();
        for (_, cut) in cuts {
            match cut {
                Cut::BlockStart(index) => self.open.retain(|block| block.index != *index),
                Cut::Tokens { block_index, tokens, are_arguments } => {
                    let position = self.open_block(*block_index, *are_arguments);
                    let block = &mut self.open[position];
                    let entry = &mut self.blocks[block.entry];
                    for token in tokens {
                        entry.extend_from_slice(&json[token.clone()]);
                        entry.push(TOKEN_END);
                        block.text_len += token.len();
                        self.token_bytes += token.len() + 1;
                    }
                    entries.push(block.entry);
                }
                _ => {}
            }
        }
        entries
    }

    fn open_block(&mut self, index: i64, are_arguments: bool) -> usize {
        self.open.iter().position(|block| block.index == index).unwrap_or_else(|| {
            if self.open.len() == OPEN_BLOCKS {
                self.open.remove(0);
            }
            self.open.push(OpenBlock {
                index,
                entry: self.blocks.len(),
                text_len: 0,
                are_arguments,
            });
            self.blocks.push(Vec::new());
            self.open.len() - 1
        })
    }

    fn set_run_len(&mut self, current: &mut u64, len: usize) {
        if *current != len as u64 {
            *current = len as u64;
            self.columns.counts.push(*current);
            self.mark(Marker::Count);
        }
    }

    fn time(&mut self, time: i64) {
        self.columns.times.push(time.wrapping_sub(self.clock));
        self.clock = time;
        self.mark(Marker::Time);
    }

    fn gaps(&mut self, gaps: &[i64]) {
        self.columns.gaps.extend(gaps.iter().map(|gap| gap.cast_unsigned()));
        self.clock = gaps.iter().fold(self.clock, |clock, gap| clock.wrapping_add(*gap));
        self.mark(Marker::Gaps);
    }

    fn seq_list(&mut self, row_seq: u64, seqs: &[i64]) {
        for (position, run) in seqs.chunk_by(|a, b| a + 1 == *b).enumerate() {
            if position > 0 {
                self.columns.skeleton.push(b',');
            }
            self.columns.counts.extend([row_seq - run[0].cast_unsigned(), run.len() as u64]);
            self.mark(Marker::SeqRun);
        }
    }

    fn string(&mut self, text: &[u8], is_arguments: bool) {
        let known = self.known.get(text).copied();
        match self.close_block(text, is_arguments && known.is_none()).or(known) {
            Some(Known::Joined(entry)) => self.mark_block(Marker::Joined, entry),
            Some(Known::Minified(entry)) => self.mark_block(Marker::Minified, entry),
            Some(Known::String(entry)) => self.mark(Marker::StringAgain(self.string_count - entry)),
            None if text.len() < OWN_ENTRY_FROM_BYTES => {
                self.columns.skeleton.extend_from_slice(text);
            }
            None => {
                self.known.insert(text.into(), Known::String(self.string_count));
                self.string_count += 1;
                self.columns.strings.reserve(text.len() + 1);
                self.columns.strings.extend_from_slice(text);
                self.columns.strings.push(ENTRY_END);
                self.mark(Marker::String);
            }
        }
    }

    /// Finds the open block that `text` repeats. Once referred to, a block may not grow.
    fn close_block(&mut self, text: &[u8], may_be_minified: bool) -> Option<Known> {
        let (position, known) =
            self.open.iter().enumerate().rev().find_map(|(position, block)| {
                let try_minified =
                    may_be_minified && block.are_arguments && block.text_len > text.len();
                if block.text_len != text.len() && !try_minified {
                    return None;
                }
                let (mut joined, mut minified) = (Vec::new(), Vec::new());
                text::join(&self.blocks[block.entry], &mut joined);
                if try_minified {
                    text::minify(&joined, &mut minified);
                    (minified == text).then_some((position, Known::Minified(block.entry)))
                } else {
                    (joined == text).then_some((position, Known::Joined(block.entry)))
                }
            })?;
        self.open.remove(position);
        self.known.insert(text.into(), known);
        Some(known)
    }

    fn id(&mut self, id: &[u8]) {
        let count = self.known_ids.len() as u32;
        if let Some(&position) = self.known_ids.get(id) {
            return self.mark(Marker::IdAgain(count - position));
        }
        self.known_ids.insert(id.into(), count);
        ids::push(&mut self.columns.ids, id);
        self.mark(Marker::Id);
    }
}
