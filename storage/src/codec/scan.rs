//! Finds the parts of a row that belong in columns. The row is known to be valid JSON.

use std::ops::Range;

use super::ids;
use crate::log::{EventType, LineError, Row};
use crate::{ContentId, limits};

/// No shorter string is worth a marker.
const STRING_FROM_BYTES: usize = 6;
/// The texts of a stencil come again in the same order, which compresses best in the skeleton.
const STENCIL_STRING_FROM_BYTES: usize = 512;

#[derive(Default)]
pub struct Scan {
    /// In order, and not overlapping.
    pub cuts: Vec<(Range<usize>, Cut)>,
    pub attachments: Vec<ContentId>,
}

pub enum Cut {
    Seq,
    Time(i64),
    Gaps(Vec<i64>),
    SeqList(Vec<i64>),
    /// From the first token's text to the last one's.
    Tokens {
        block_index: i64,
        tokens: Vec<Range<usize>>,
        are_arguments: bool,
    },
    /// A string's text, without its quotes, or a whole list of tools.
    String {
        is_arguments: bool,
    },
    /// The same for an id.
    Id,
    StreamStart,
    StreamEnd,
    /// Cuts nothing: later tokens with this index belong to a new block.
    BlockStart(i64),
}

struct Scanner<'a> {
    row: &'a Row<'a>,
    json: &'a [u8],
    at: usize,
    depth: usize,
    /// The latest `type` and `index` seen, which say what a delta's text belongs to.
    last_type: &'a [u8],
    block_index: i64,
    /// A container whose end is awaited: its depth, and where it began if it is a list of tools.
    open: Option<(usize, Option<usize>)>,
    found: Scan,
}

pub fn scan(row: &Row<'_>) -> Result<Scan, LineError> {
    let json = row.line.as_bytes();
    let found = Scan::default();
    let mut scanner =
        Scanner { row, json, at: 0, depth: 0, last_type: b"", block_index: 0, open: None, found };
    while let Some(byte) = json.get(scanner.at) {
        match byte {
            b'"' => scanner.key_or_string(),
            b'{' | b'[' => scanner.enter()?,
            b'}' | b']' => scanner.leave(),
            _ => scanner.at += 1,
        }
    }
    Ok(scanner.found)
}

impl Scanner<'_> {
    fn enter(&mut self) -> Result<(), LineError> {
        self.at += 1;
        self.depth += 1;
        if self.depth > limits::NESTING {
            return Err(LineError(format!("JSON nesting is deeper than {}", limits::NESTING)));
        }
        Ok(())
    }

    fn leave(&mut self) {
        self.at += 1;
        self.depth -= 1;
        match self.open.take_if(|(depth, _)| *depth == self.depth) {
            Some((_, None)) => self.cut(self.at..self.at, Cut::StreamEnd),
            Some((_, Some(start))) => {
                self.found.cuts.retain(|(range, _)| range.start < start);
                self.cut(start..self.at, Cut::String { is_arguments: false });
            }
            None => {}
        }
    }

    fn cut(&mut self, range: Range<usize>, cut: Cut) {
        self.found.cuts.push((range, cut));
    }

    fn key_or_string(&mut self) {
        let text = string_at(self.json, self.at);
        let next = skip_space(self.json, text.end + 1);
        if self.json.get(next) == Some(&b':') {
            self.at = skip_space(self.json, next + 1);
            self.member(text);
        } else {
            self.string(text, b"");
        }
    }

    /// Looks at the value of `key`, and moves past it if it is wholly dealt with.
    fn member(&mut self, key: Range<usize>) {
        let (json, at) = (self.json, self.at);
        let name = &json[key.clone()];
        match (name, json[at]) {
            (_, b'"') => self.string(string_at(json, at), name),
            (b"time" | b"time0" | b"seq" | b"seq0" | b"index", _) => self.number(name),
            (b"dt" | b"sourceEventSeqs", b'[') => self.numbers(name),
            (b"texts" | b"args", b'[') => {
                if let Some((tokens, end)) = list_at(json, at, token_at) {
                    self.tokens(tokens, name == b"args");
                    self.at = end;
                }
            }
            (b"stream", b'[') if self.depth == 2 && self.row.kind.starts_with("assistant/") => {
                // A first member has no comma to take with it, so it stays.
                if let Some(before) = json[..key.start - 1].trim_ascii_end().strip_suffix(b",") {
                    self.cut(before.len()..before.len(), Cut::StreamStart);
                    self.open = Some((self.depth, None));
                }
            }
            (b"tools", b'[') if self.open.is_none() && self.row.is(EventType::RequestHeader) => {
                self.open = Some((self.depth, Some(at)));
            }
            _ => {}
        }
    }

    fn number(&mut self, key: &[u8]) {
        let Some((value, end)) = integer_at(self.json, self.at) else { return };
        match key {
            b"index" => {
                self.block_index = value;
                if self.last_type == b"block-start" {
                    self.cut(end..end, Cut::BlockStart(value));
                }
            }
            b"time" | b"time0" => self.cut(self.at..end, Cut::Time(value)),
            _ if u64::try_from(value) == Ok(self.row.seq) => self.cut(self.at..end, Cut::Seq),
            _ => {}
        }
        self.at = end;
    }

    fn numbers(&mut self, key: &[u8]) {
        let Some((values, end)) = list_at(self.json, self.at, integer_at) else { return };
        let inside = self.at + 1..end - 1;
        let is_earlier_seq =
            |value: &i64| u64::try_from(*value).is_ok_and(|seq| seq < self.row.seq);
        if key == b"dt" {
            self.cut(inside, Cut::Gaps(values));
        } else if values.iter().all(is_earlier_seq) {
            self.cut(inside, Cut::SeqList(values));
        }
        self.at = end;
    }

    fn string(&mut self, text: Range<usize>, key: &[u8]) {
        self.at = text.end + 1;
        match key {
            b"type" => self.last_type = &self.json[text],
            b"attachmentId" => {
                self.found.attachments.extend(ContentId::parse(&self.row.line[text]))
            }
            b"text" | b"argumentsDelta" if self.last_type.ends_with(b"-delta") => {
                self.tokens(vec![text], key != b"text");
            }
            _ if is_id(key, &self.json[text.clone()]) => self.cut(text, Cut::Id),
            _ if text.len() >= self.least_string_bytes(key) => {
                self.cut(text, Cut::String { is_arguments: key == b"arguments" });
            }
            _ => {}
        }
    }

    fn least_string_bytes(&self, key: &[u8]) -> usize {
        let has_stencils =
            self.row.is(EventType::RequestSent) || self.row.is(EventType::ResponseReceived);
        if has_stencils && key != b"signature" {
            STENCIL_STRING_FROM_BYTES
        } else {
            STRING_FROM_BYTES
        }
    }

    fn tokens(&mut self, tokens: Vec<Range<usize>>, are_arguments: bool) {
        if let (Some(first), Some(last)) = (tokens.first(), tokens.last()) {
            let block_index = self.block_index;
            self.cut(first.start..last.end, Cut::Tokens { block_index, tokens, are_arguments });
        }
    }
}

fn is_id(key: &[u8], text: &[u8]) -> bool {
    let is_named_so = key == b"id" || key.ends_with(b"Id");
    (is_named_so && ids::LENGTHS.contains(&text.len())) || ids::as_uuid(text).is_some()
}

fn skip_space(json: &[u8], at: usize) -> usize {
    json.len() - json[at..].trim_ascii_start().len()
}

/// The text of the string whose opening quote is at `quote`.
fn string_at(json: &[u8], quote: usize) -> Range<usize> {
    let mut end = quote + 1;
    while let Some(offset) = memchr::memchr2(b'"', b'\\', &json[end..]) {
        end += offset;
        if json[end] == b'"' {
            break;
        }
        end += 2;
    }
    quote + 1..end
}

fn token_at(json: &[u8], at: usize) -> Option<(Range<usize>, usize)> {
    let text = (json[at] == b'"').then(|| string_at(json, at))?;
    let end = text.end + 1;
    Some((text, end))
}

/// An integer and where it ends, provided that printing it gives the same spelling.
fn integer_at(json: &[u8], at: usize) -> Option<(i64, usize)> {
    let negative = json[at] == b'-';
    let start = at + usize::from(negative);
    let digits = json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let end = start + digits;
    if !(1..=16).contains(&digits) || matches!(json[end], b'.' | b'e' | b'E') {
        return None;
    }
    let size = json[start..end].iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0'));
    (size != 0 || !negative).then_some((if negative { -size } else { size }, end))
}

/// The items of a list with no white space, if `item` reads them all, and where the list ends.
fn list_at<T>(
    json: &[u8],
    mut at: usize,
    item: impl Fn(&[u8], usize) -> Option<(T, usize)>,
) -> Option<(Vec<T>, usize)> {
    let mut items = Vec::new();
    loop {
        let (value, end) = item(json, at + 1)?;
        items.push(value);
        at = end;
        match json[end] {
            b',' => {}
            b']' => return Some((items, end + 1)),
            _ => return None,
        }
    }
}
