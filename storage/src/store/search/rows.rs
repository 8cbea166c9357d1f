//! Finds the matches among one segment's rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Pattern;
use crate::codec::{RowIndex, Rows, Streams};
use crate::json;
use crate::log::{EventType, Row, RowClass};
use crate::model::{Block, Role};
use crate::view::Reader;

/// Which part of its event a match is in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = MatchedPart)]
pub enum Place {
    Text,
    Reasoning,
    Arguments,
    /// What an attempt had said when it failed or was cut.
    Unfinished,
}

/// The first match in an event.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SearchMatch)]
pub struct Match {
    pub seq: u64,
    pub time: i64,
    pub role: Role,
    #[serde(rename = "in")]
    pub place: Place,
    pub excerpt: String,
}

fn line_of(rows: &Rows, row: &RowIndex) -> String {
    let mut line = Vec::new();
    rows.render(row, Streams::Omit, &mut line);
    String::from_utf8(line).unwrap_or_default()
}

/// `ends_log` says that no row comes after `seqs`.
pub(super) fn matches_in(
    rows: &Rows,
    seqs: &Range<u64>,
    ends_log: bool,
    pattern: &Pattern,
) -> Vec<Match> {
    let mut found = Vec::new();
    for row in rows.index().iter().filter(|row| seqs.contains(&row.seqs.start)) {
        if matches!(row.class, RowClass::Message | RowClass::ToolResult) {
            found.extend(in_message(&line_of(rows, row), pattern));
        }
    }
    let mut last_attempt = None;
    for (position, block) in rows.streamed_blocks() {
        let row = &rows.index()[position];
        if row.class == RowClass::Message
            || !seqs.contains(&row.seqs.start)
            || !pattern.may_be_in(&block)
        {
            continue;
        }
        let text = String::from_utf8_lossy(&json::unescaped(&block)).into_owned();
        if let Some(end) = end_without_message(rows, position, ends_log)
            && let Some(excerpt) = pattern.excerpt(&text, true)
            && last_attempt.replace(end) != Some(end)
        {
            let time = Row::parse(&line_of(rows, row)).map_or(0, |row| row.time);
            found.push(Match {
                seq: row.seqs.start,
                time,
                role: Role::Assistant,
                place: Place::Unfinished,
                excerpt,
            });
        }
    }
    found
}

fn in_message(line: &str, pattern: &Pattern) -> Option<Match> {
    let row = pattern.may_be_in(line.as_bytes()).then(|| Row::parse(line).ok())??;
    let mut found = None;
    Reader::new(Streams::Omit).push(&row, |entry| {
        let Some(message) = entry.said() else { return };
        let in_block = |block: &Block| match block {
            Block::Text { text } => {
                Some((Place::Text, pattern.excerpt(text, message.role == Role::Tool)?))
            }
            Block::Reasoning { text } => Some((Place::Reasoning, pattern.excerpt(text, false)?)),
            Block::ToolCall(call) => {
                Some((Place::Arguments, pattern.excerpt(&call.arguments, true)?))
            }
            _ => None,
        };
        found = message.content.iter().find_map(in_block).map(|(place, excerpt)| Match {
            seq: entry.seq,
            time: entry.time,
            role: message.role,
            place,
            excerpt,
        });
    });
    found
}

/// Where the attempt that has tokens at `position` ends, unless that is in a message. In formats v0 and
/// v1 it is some rows later.
fn end_without_message(rows: &Rows, position: usize, ends_log: bool) -> Option<usize> {
    const ENDINGS: [EventType; 4] =
        [EventType::AssistantAttempt, EventType::Retry, EventType::StepEnd, EventType::TurnEnd];
    let later = rows.index().iter().enumerate().skip(position);
    for (position, row) in later.filter(|(_, row)| !row.class.is_stream()) {
        let line = line_of(rows, row);
        let row = Row::parse(&line).ok()?;
        if row.is(EventType::AssistantMessage) {
            return None;
        }
        if ENDINGS.into_iter().any(|ending| row.is(ending)) {
            return Some(position);
        }
    }
    ends_log.then_some(rows.index().len())
}
