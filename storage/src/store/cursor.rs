//! Reading a session's rows, and the entries and attempts that they make.

use std::collections::VecDeque;
use std::ops::Range;

use super::segments::Loaded;
use super::{Result, Session, StoreError};
use crate::backend::Read;
use crate::codec::{RowIndex, Rows, Segment, Streams};
use crate::log::{Row, RowClass, Version};
use crate::view::{Attempt, Entry, Reader};

/// Until it is sealed, each commit is a segment, so a cursor that reads in order asks for many at once.
const SEGMENTS_AHEAD: u64 = 256;

/// Reads rows in any order, holding one decoded segment and no transaction.
pub struct Cursor<'s> {
    session: Session<'s>,
    streams: Streams,
    /// The segment, and the seqs that may be read from it: a parent's later events are not ours.
    current: Option<(Rows, Range<u64>)>,
    /// Segments of the same strand that follow it.
    next: VecDeque<Segment>,
    text: Vec<u8>,
}

/// One row, as JSON text.
pub struct Line<'a> {
    pub seqs: Range<u64>,
    pub class: RowClass,
    pub text: &'a str,
}

impl<'s> Cursor<'s> {
    pub(super) fn new(session: Session<'s>, streams: Streams) -> Self {
        Self { session, streams, current: None, next: VecDeque::new(), text: Vec::new() }
    }

    /// The row that holds event `seq`, without rendering it.
    pub fn locate(&mut self, seq: u64) -> Result<RowIndex> {
        let current = self.current.as_ref().filter(|(_, seqs)| seqs.contains(&seq));
        if let Some(row) = current.and_then(|(rows, _)| rows.find(seq)) {
            return Ok(row.clone());
        }
        let loaded = self.load(seq)?;
        let (rows, _) = self.current.insert(loaded);
        rows.find(seq).cloned().ok_or_else(|| self.session.damaged("its row is missing", Some(seq)))
    }

    fn load(&mut self, seq: u64) -> Result<(Rows, Range<u64>)> {
        let session = &self.session;
        let (strand, seqs) = session
            .part_at(seq)?
            .ok_or_else(|| StoreError::Invalid(format!("there is no seq {seq}")))?;
        let goes_on = self.current.as_ref().is_some_and(|(rows, within)| {
            *within == seqs && seq.checked_sub(1).is_some_and(|last| rows.find(last).is_some())
        });
        let rows = match self.next.pop_front().filter(|next| goes_on && next.seqs.contains(&seq)) {
            Some(next) => next.into_rows().map_err(StoreError::from),
            None => {
                let ahead = if goes_on { SEGMENTS_AHEAD } else { 0 };
                let load =
                    |txn: &dyn Read| Loaded::with_next(txn, session.open_packs, strand, seq, ahead);
                let loaded;
                (loaded, self.next) = session.read(Some(seq), load)?;
                loaded.into_rows()
            }
        };
        Ok((rows.map_err(|error| error.at(&session.info().id, Some(seq)))?, seqs))
    }

    /// The row that holds event `seq`.
    pub fn line(&mut self, seq: u64) -> Result<Line<'_>> {
        self.render(seq).map(|(line, _)| line)
    }

    /// What was kept with event `seq` through [`super::Append::annexes`].
    pub fn annex(&mut self, seq: u64) -> Result<Option<String>> {
        let row = self.locate(seq)?;
        Ok(self.current.as_ref().and_then(|(rows, _)| rows.annex(&row)))
    }

    /// The row that holds event `seq`, parsed.
    pub fn row(&mut self, seq: u64) -> Result<Row<'_>> {
        let (line, session) = self.render(seq)?;
        Row::parse(line.text).map_err(|error| session.damaged(error, Some(seq)))
    }

    fn render(&mut self, seq: u64) -> Result<(Line<'_>, &Session<'_>)> {
        let row = self.locate(seq)?;
        self.text.clear();
        if let Some((rows, _)) = &self.current {
            rows.render(&row, self.streams, &mut self.text);
        }
        let text = simdutf8::basic::from_utf8(&self.text)
            .map_err(|error| self.session.damaged(error, Some(seq)))?;
        Ok((Line { seqs: row.seqs, class: row.class, text }, &self.session))
    }

    /// Before `talk_from`, messages and tool results are passed over: they are most of the work.
    pub(super) fn entries(
        &mut self,
        talk_from: u64,
        seqs: Range<u64>,
        mut visit: impl FnMut(Entry),
    ) -> Result<()> {
        let (mut reader, mut seq) = (Reader::new(self.streams), seqs.start);
        while seq < seqs.end.min(self.session.info().events) {
            let RowIndex { seqs, class, .. } = self.locate(seq)?;
            let is_talk = matches!(class, RowClass::Message | RowClass::ToolResult);
            let is_omitted = self.streams == Streams::Omit && class.is_stream();
            if !is_omitted && (seq >= talk_from || !is_talk) {
                reader.push(&self.row(seq)?, &mut visit);
            }
            seq = seqs.end;
        }
        reader.flush(visit);
        Ok(())
    }

    /// See [`Session::attempt`]. The cursor must include streams.
    pub(super) fn attempt(&mut self, seq: u64) -> Result<Attempt> {
        let no_attempt = || StoreError::Invalid(format!("there is no attempt at seq {seq}"));
        if seq >= self.session.info().events {
            return Err(no_attempt());
        }
        let spans_events = Version(self.session.info().version).has_chunk_events();
        let seqs = if spans_events { self.step_around(seq)? } else { seq..seq + 1 };
        let is_chunk = spans_events && self.locate(seq)?.class.is_stream();
        let mut found = None;
        self.entries(0, seqs, |entry| {
            if let Some(attempt) = entry.event.into_attempt()
                && (entry.seq == seq || (is_chunk && entry.seq > seq))
            {
                found.get_or_insert(attempt);
            }
        })?;
        found.ok_or_else(no_attempt)?.with_whole_stream(seq).map_err(StoreError::Invalid)
    }

    /// The events between the nearest messages on either side of `seq`, and the later message.
    fn step_around(&mut self, seq: u64) -> Result<Range<u64>> {
        let Range { mut start, mut end } = self.locate(seq)?.seqs;
        while end < self.session.info().events && self.locate(end - 1)?.class != RowClass::Message {
            end = self.locate(end)?.seqs.end;
        }
        while start > 0 && self.locate(start - 1)?.class != RowClass::Message {
            start = self.locate(start - 1)?.seqs.start;
        }
        Ok(start..end)
    }
}
