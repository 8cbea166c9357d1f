//! Events in pages of bounded size. Packed rows come out as the chunk events that they stand for.

use std::ops::Range;

use super::{Cursor, Result, Session};
use crate::codec::Streams;
use crate::log::{Row, RowClass, unpack};

#[derive(Clone, Copy, Debug)]
pub struct PageRequest {
    /// The page ends just before this seq, or else at the newest event.
    pub before: Option<u64>,
    /// The most user and assistant messages that it holds.
    pub max_messages: usize,
    /// Exceeded only by a page of one row.
    pub max_bytes: usize,
    pub streams: Streams,
}

#[derive(Debug, Default)]
pub struct Page {
    /// JSON text, oldest first.
    pub events: Vec<String>,
    /// The seqs that it covers. Chunk events among them may have been left out.
    pub seqs: Range<u64>,
}

impl Session<'_> {
    /// The newest events that fit the request.
    pub fn page(&self, request: PageRequest) -> Result<Page> {
        let end = request.before.unwrap_or(u64::MAX).min(self.info().events);
        let (mut cursor, mut page) =
            (self.cursor(request.streams), Page { events: Vec::new(), seqs: end..end });
        let (mut messages, mut bytes) = (0, 0);
        while let Some(seq) = page.seqs.start.checked_sub(1) {
            let row = cursor.locate(seq)?;
            if request.streams == Streams::Include || !row.class.is_stream() {
                messages += usize::from(row.class == RowClass::Message);
                if messages > request.max_messages {
                    break;
                }
                let events = self.events_of(&mut cursor, row.seqs.start..seq + 1)?;
                bytes += events.iter().map(String::len).sum::<usize>();
                if bytes > request.max_bytes && !page.events.is_empty() {
                    break;
                }
                page.events.extend(events.into_iter().rev());
            }
            page.seqs.start = row.seqs.start;
        }
        page.events.reverse();
        Ok(page)
    }

    /// The oldest events of `seqs`, up to about `max_bytes` of them.
    pub fn page_from(&self, seqs: Range<u64>, streams: Streams, max_bytes: usize) -> Result<Page> {
        let end = seqs.end.min(self.info().events);
        let mut cursor = self.cursor(streams);
        let (mut page, mut bytes) = (Page { events: Vec::new(), seqs: seqs.start..seqs.start }, 0);
        while page.seqs.end < end && bytes < max_bytes {
            let row = cursor.locate(page.seqs.end)?;
            let wanted = page.seqs.end..row.seqs.end.min(end);
            page.seqs.end = wanted.end;
            if streams == Streams::Include || !row.class.is_stream() {
                let events = self.events_of(&mut cursor, wanted)?;
                bytes += events.iter().map(String::len).sum::<usize>();
                page.events.extend(events);
            }
        }
        Ok(page)
    }

    /// The events `seqs`, all of which lie in one row.
    fn events_of(&self, cursor: &mut Cursor<'_>, seqs: Range<u64>) -> Result<Vec<String>> {
        let line = cursor.line(seqs.start)?;
        if line.class != RowClass::Packed {
            return Ok(vec![line.text.to_owned()]);
        }
        let events = Row::parse(line.text).and_then(|row| unpack(&row));
        let events = events.map_err(|error| self.damaged(error, Some(seqs.start)))?;
        Ok(line
            .seqs
            .zip(events)
            .filter(|(seq, _)| seqs.contains(seq))
            .map(|(_, event)| event)
            .collect())
    }
}
