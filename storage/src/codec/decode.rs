//! Puts rows together again. All checking happens in [`Rows::new`]; rendering cannot fail.

use std::ops::Range;
use std::sync::Arc;

use super::{Columns, MARKER, Marker, TOKEN_END, Undecodable, entries, ids, text};
use crate::limits;
use crate::log::RowClass;

/// Whether a reader wants the token streams of attempts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streams {
    Include,
    Omit,
}

/// Where one row is, and what can be told of it without rendering it.
#[derive(Clone, Debug)]
pub struct RowIndex {
    pub seqs: Range<u64>,
    pub class: RowClass,
    parts: Range<usize>,
}

enum Part {
    Skeleton(Range<usize>),
    Number(i64),
    Seqs(Range<u64>),
    Gaps(Range<usize>),
    Tokens(Range<usize>),
    Joined(Range<usize>),
    Minified(Range<usize>),
    String(Range<usize>),
    Id(Range<usize>),
    Shared(usize),
    StreamStart,
    StreamEnd,
    Annex,
}

/// A decoded segment, from which any row can be rendered on its own.
pub struct Rows {
    columns: Columns,
    shared: Vec<Arc<[u8]>>,
    index: Vec<RowIndex>,
    parts: Vec<Part>,
}

impl Rows {
    pub(super) fn new(
        seqs: Range<u64>,
        columns: Columns,
        shared: Vec<Arc<[u8]>>,
    ) -> Result<Self, Undecodable> {
        let mut resolver = Resolver::new(&columns, seqs.start);
        resolver.run().ok_or(Undecodable)?;
        let Resolver { index, parts, shared_used, row, .. } = resolver;
        if row.end != seqs.end || shared_used != shared.len() {
            return Err(Undecodable);
        }
        Ok(Self { columns, shared, index, parts })
    }

    pub fn index(&self) -> &[RowIndex] {
        &self.index
    }

    /// The row that holds event `seq`.
    pub fn find(&self, seq: u64) -> Option<&RowIndex> {
        let row = self.index.get(self.index.partition_point(|row| row.seqs.end <= seq))?;
        row.seqs.contains(&seq).then_some(row)
    }

    /// Calls `visit` with the text of each row that lies within `seqs`.
    pub fn try_for_each_line<E: From<Undecodable>>(
        &self,
        seqs: Range<u64>,
        mut visit: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut line = Vec::new();
        let is_within = |row: &&RowIndex| seqs.start <= row.seqs.start && row.seqs.end <= seqs.end;
        for row in self.index.iter().filter(is_within) {
            line.clear();
            self.render(row, Streams::Include, &mut line);
            visit(simdutf8::basic::from_utf8(&line).map_err(|_| Undecodable)?)?;
        }
        Ok(())
    }

    /// Each streamed block's text, still escaped, with the position of the row that has its last token.
    pub fn streamed_blocks(&self) -> impl Iterator<Item = (usize, Vec<u8>)> {
        let blocks = entries(&self.columns.tokens);
        let mut last_rows = vec![0; blocks.len()];
        for (position, row) in self.index.iter().enumerate() {
            for part in &self.parts[row.parts.clone()] {
                if let Part::Tokens(tokens) = part {
                    last_rows[blocks.partition_point(|block| block.end < tokens.end)] = position;
                }
            }
        }
        last_rows.into_iter().zip(blocks).map(|(position, block)| {
            let mut joined = Vec::new();
            text::join(&self.columns.tokens[block], &mut joined);
            (position, joined)
        })
    }

    /// Appends the text of one of this segment's rows, without a line ending.
    pub fn render(&self, row: &RowIndex, streams: Streams, out: &mut Vec<u8>) {
        self.render_parts(&self.parts[row.parts.clone()], streams, out);
    }

    /// What was kept with the row by [`super::Encoder::push_annex`].
    pub fn annex(&self, row: &RowIndex) -> Option<String> {
        let parts = &self.parts[row.parts.clone()];
        let (start, mut json) =
            (parts.iter().position(|part| matches!(part, Part::Annex))?, Vec::new());
        self.render_parts(&parts[start + 1..], Streams::Include, &mut json);
        String::from_utf8(json).ok()
    }

    fn render_parts(&self, parts: &[Part], streams: Streams, out: &mut Vec<u8>) {
        let Columns { skeleton, tokens, strings, gaps, .. } = &self.columns;
        let mut parts = parts.iter();
        while let Some(part) = parts.next() {
            match part {
                Part::Skeleton(range) => out.extend_from_slice(&skeleton[range.clone()]),
                Part::Number(number) => write_numbers([*number], out),
                Part::Seqs(seqs) => write_numbers(seqs.clone(), out),
                Part::Gaps(range) => {
                    write_numbers(gaps[range.clone()].iter().map(|gap| gap.cast_signed()), out);
                }
                Part::Tokens(range) => text::list(&tokens[range.clone()], out),
                Part::Joined(range) => text::join(&tokens[range.clone()], out),
                Part::Minified(range) => {
                    let mut joined = Vec::new();
                    text::join(&tokens[range.clone()], &mut joined);
                    text::minify(&joined, out);
                }
                Part::String(range) => out.extend_from_slice(&strings[range.clone()]),
                Part::Id(range) => ids::render(&self.columns.ids[range.clone()], out),
                Part::Shared(position) => out.extend_from_slice(&self.shared[*position]),
                Part::StreamStart if streams == Streams::Omit => {
                    parts.find(|part| matches!(part, Part::StreamEnd));
                }
                Part::StreamStart | Part::StreamEnd => {}
                Part::Annex => break,
            }
        }
    }
}

fn write_numbers(numbers: impl IntoIterator<Item: itoa::Integer>, out: &mut Vec<u8>) {
    let mut digits = itoa::Buffer::new();
    for (position, number) in numbers.into_iter().enumerate() {
        if position > 0 {
            out.push(b',');
        }
        // Most are one digit long, too short to repay a call to copy them.
        digits.format(number).bytes().for_each(|digit| out.push(digit));
    }
}

/// Walks the skeleton once and turns each marker into a place in its column.
struct Resolver<'a> {
    columns: &'a Columns,
    blocks: Vec<Range<usize>>,
    /// For each block, where its next unused token starts.
    next_token: Vec<usize>,
    strings: Vec<Range<usize>>,
    /// The ids that have been met so far.
    ids: Vec<Range<usize>>,
    times: std::slice::Iter<'a, i64>,
    counts: std::slice::Iter<'a, u64>,
    gaps_used: usize,
    strings_used: usize,
    shared_used: usize,
    last_block: usize,
    clock: i64,
    row: Range<u64>,
    /// Never 0.
    run_len: usize,
    index: Vec<RowIndex>,
    parts: Vec<Part>,
}

impl<'a> Resolver<'a> {
    fn new(columns: &'a Columns, first_seq: u64) -> Self {
        let blocks = entries(&columns.tokens);
        Self {
            columns,
            next_token: blocks.iter().map(|block| block.start).collect(),
            blocks,
            strings: entries(&columns.strings),
            ids: Vec::new(),
            times: columns.times.iter(),
            counts: columns.counts.iter(),
            gaps_used: 0,
            strings_used: 0,
            shared_used: 0,
            last_block: 0,
            clock: 0,
            row: first_seq..first_seq,
            run_len: 1,
            index: Vec::new(),
            parts: Vec::new(),
        }
    }

    fn run(&mut self) -> Option<()> {
        let skeleton = &self.columns.skeleton;
        let mut rest = &skeleton[..];
        while let [MARKER, encoded @ ..] = rest {
            let (marker, after) = postcard::take_from_bytes(encoded).ok()?;
            self.resolve(marker)?;
            let start = skeleton.len() - after.len();
            let len = memchr::memchr(MARKER, after).unwrap_or(after.len());
            if len > 0 {
                self.parts.push(Part::Skeleton(start..start + len));
            }
            self.index.last_mut()?.parts.end = self.parts.len();
            rest = &after[len..];
        }
        rest.is_empty().then_some(())
    }

    fn resolve(&mut self, marker: Marker) -> Option<()> {
        let part = match marker {
            Marker::Row(class) => return self.start_row(class),
            Marker::Count => return self.count().map(|count| self.run_len = count),
            Marker::Seq => Part::Number(self.row.start.cast_signed()),
            Marker::Time => {
                self.clock = self.clock.wrapping_add(*self.times.next()?);
                Part::Number(self.clock)
            }
            Marker::Gaps => {
                let range = self.gaps_used..self.gaps_used + self.run_len - 1;
                let gaps = self.columns.gaps.get(range.clone())?;
                self.clock = gaps.iter().fold(self.clock, |at, gap| at.wrapping_add_unsigned(*gap));
                self.gaps_used = range.end;
                Part::Gaps(range)
            }
            Marker::Tokens(step) => {
                let end = self.block(step)?.end;
                let start = self.next_token[self.last_block];
                let len = tokens_len(&self.columns.tokens[start..end], self.run_len)?;
                self.next_token[self.last_block] += len;
                Part::Tokens(start..start + len)
            }
            Marker::Joined(step) => Part::Joined(self.block(step)?),
            Marker::Minified(step) => Part::Minified(self.block(step)?),
            Marker::String => {
                self.strings_used += 1;
                Part::String(self.strings.get(self.strings_used - 1)?.clone())
            }
            Marker::StringAgain(back) => Part::String(
                self.strings.get(self.strings_used.checked_sub(back as usize)?)?.clone(),
            ),
            Marker::Id => {
                let start = self.ids.last().map_or(0, |last| last.end);
                let entry = ids::entry_at(&self.columns.ids, start)?;
                self.ids.push(entry.clone());
                Part::Id(entry)
            }
            Marker::IdAgain(back) => {
                Part::Id(self.ids.get(self.ids.len().checked_sub(back as usize)?)?.clone())
            }
            Marker::Shared => {
                self.shared_used += 1;
                Part::Shared(self.shared_used - 1)
            }
            Marker::SeqRun => {
                let start = self.row.start.checked_sub(*self.counts.next()?)?;
                let end = start.checked_add(self.count()? as u64)?;
                if end > self.row.start {
                    return None;
                }
                Part::Seqs(start..end)
            }
            Marker::StreamStart => Part::StreamStart,
            Marker::StreamEnd => Part::StreamEnd,
            Marker::Annex => Part::Annex,
        };
        self.parts.push(part);
        Some(())
    }

    fn start_row(&mut self, class: RowClass) -> Option<()> {
        self.run_len = if class == RowClass::Packed { self.count()? } else { 1 };
        self.row = self.row.end..self.row.end.checked_add(self.run_len as u64)?;
        let parts = self.parts.len()..self.parts.len();
        self.index.push(RowIndex { seqs: self.row.clone(), class, parts });
        Some(())
    }

    /// The next count, which cannot exceed the bytes of a line.
    fn count(&mut self) -> Option<usize> {
        let count = usize::try_from(*self.counts.next()?).ok()?;
        (1..=limits::LINE_BYTES).contains(&count).then_some(count)
    }

    fn block(&mut self, step: i64) -> Option<Range<usize>> {
        self.last_block = self.last_block.checked_add_signed(isize::try_from(step).ok()?)?;
        self.blocks.get(self.last_block).cloned()
    }
}

/// The bytes taken by the first `count` tokens.
fn tokens_len(tokens: &[u8], mut count: usize) -> Option<usize> {
    const STRIDE: usize = 256;
    // Counting boundaries a stride at a time is vectorised; finding each one is not.
    let mut skipped = 0;
    while count > STRIDE / 4 {
        let Some(stride) = tokens.get(skipped..skipped + STRIDE) else { break };
        let boundaries = memchr::memchr_iter(TOKEN_END, stride).count();
        if boundaries >= count {
            break;
        }
        count -= boundaries;
        skipped += STRIDE;
    }
    memchr::memchr_iter(TOKEN_END, &tokens[skipped..]).nth(count - 1).map(|end| skipped + end + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::ENTRY_END;

    #[test]
    fn a_marker_before_the_first_row_is_an_error() {
        for marker in [Marker::Gaps, Marker::Tokens(0), Marker::Seq] {
            let skeleton = postcard::to_extend(&marker, vec![MARKER]).unwrap();
            let columns =
                Columns { skeleton, tokens: vec![TOKEN_END, ENTRY_END], ..Columns::default() };
            assert!(Rows::new(0..0, columns, Vec::new()).is_err());
        }
    }
}
