//! A response's bytes in the log. With its delta cut out, each event is mostly the same as the last.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::json;
use dsh_storage::log::{Attempt, Part, ResponseReceived};
use dsh_storage::model::{Message, Record};

use super::stencil::{Quotes, cut, literals, quoted};
use crate::limits;

const DELTA_MEMBERS: [&str; 8] = [
    "content",
    "text",
    "thinking",
    "reasoning",
    "reasoning_content",
    "arguments",
    "partial_json",
    "delta",
];
/// A decoder may part or join deltas, as it does around `<think>`.
const MOST_SKIPPED: usize = 4;

/// An event, and when it arrived if it has a delta.
pub struct Timed {
    pub time: Option<i64>,
    pub bytes: Vec<u8>,
}

fn deltas_of(stream: &[Record]) -> Vec<(i64, &str)> {
    let runs =
        stream.iter().filter_map(|it| if let Record::Run(run) = it { Some(run) } else { None });
    let deltas = runs.flat_map(|run| run.deltas()).map(|(time, delta)| (time, delta.text));
    deltas.filter(|(_, text)| !text.is_empty()).collect()
}

struct Cutter<'a> {
    deltas: Vec<(i64, &'a str)>,
    /// Where the reader of the stencils will be among the deltas, and where the response is.
    read: usize,
    seen: usize,
    quotes: &'a Quotes,
}

impl Cutter<'_> {
    fn holes(&mut self, event: &str, number: usize) -> Vec<(Range<usize>, Part)> {
        let (mut holes, mut member) = (Vec::new(), "");
        for at in literals(event) {
            let (literal, rest) = (&event[at.clone()], &event[at.end..]);
            if let Some(value) = rest.strip_prefix(':') {
                member = &literal[1..literal.len() - 1];
                let digits = value.trim_start_matches(' ');
                let start = event.len() - digits.len();
                let own = (member == "sequence_number").then(|| number.to_string());
                let own = own.filter(|own| digits.starts_with(own));
                holes.extend(own.map(|own| (start..start + own.len(), Part::EventNumber)));
                continue;
            }
            let part = match std::mem::take(&mut member) {
                // Random padding, which would not compress.
                "obfuscation" => Some(Part::Text("\"\"".to_owned())),
                member if DELTA_MEMBERS.contains(&member) => self.delta(literal),
                _ => None,
            };
            let part = part.or_else(|| self.quotes.find(event, at.clone()));
            holes.extend(part.map(|part| (at, part)));
        }
        holes
    }

    fn delta(&mut self, literal: &str) -> Option<Part> {
        let text: String = serde_json::from_str(literal).ok()?;
        let mut coming = self.deltas[self.seen..].iter().take(MOST_SKIPPED + 1);
        self.seen += coming.position(|(_, delta)| *delta == text)? + 1;
        // One that is escaped in another way must stay as it is.
        (json::to_string(&text) == literal)
            .then(|| Part::Delta(self.seen - 1 - std::mem::replace(&mut self.read, self.seen)))
    }
}

/// Fills in the body of `received`. `stream` is what was decoded from it.
pub fn describe_response(
    received: &mut ResponseReceived,
    body: &[u8],
    stream: &[Record],
    quotes: &Quotes,
) {
    let Ok(body) = str::from_utf8(body) else {
        return received.base64 = Some(BASE64_STANDARD.encode(body));
    };
    let blank_line = if body.contains("\r\n\r\n") { "\r\n\r\n" } else { "\n\n" };
    let mut cutter = Cutter { deltas: deltas_of(stream), read: 0, seen: 0, quotes };
    for (number, event) in body.split_inclusive(blank_line).enumerate() {
        let stencil = cut(event, cutter.holes(event, number));
        match received.events.last_mut() {
            Some((last, count)) if *last == stencil => *count += 1,
            _ => received.events.push((stencil, 1)),
        }
    }
}

/// The response again. `None` if it refers to something that the log lacks, or is past all bounds.
pub fn events_of(
    received: &ResponseReceived,
    attempt: &Attempt,
    messages: &HashMap<u64, Arc<Message>>,
) -> Option<Vec<Timed>> {
    if let Some(base64) = &received.base64 {
        return Some(vec![Timed { time: None, bytes: BASE64_STANDARD.decode(base64).ok()? }]);
    }
    let (mut deltas, mut events) = (deltas_of(&attempt.stream).into_iter(), Vec::new());
    let mut room = 2 * limits::KEPT_RESPONSE_BYTES;
    for stencil in
        received.events.iter().flat_map(|(stencil, count)| std::iter::repeat_n(stencil, *count))
    {
        let (mut text, mut time) = (String::new(), None);
        for part in stencil {
            match part {
                Part::Text(fixed) => text += fixed,
                Part::Quote(seq, index) => text += &quoted(messages.get(seq)?, *index)?,
                Part::Answer([index]) => text += &quoted(attempt.message.as_ref()?, *index)?,
                Part::Id { id } => text += &json::to_string(id),
                Part::EventNumber => text += &events.len().to_string(),
                Part::Delta(skipped) => {
                    let (arrived, delta) = deltas.nth(*skipped)?;
                    time = Some(arrived);
                    text += &json::to_string(delta);
                }
            }
            room.checked_sub(text.len())?;
        }
        room = room.checked_sub(text.len().max(size_of::<Timed>()))?;
        events.push(Timed { time, bytes: text.into_bytes() });
    }
    Some(events)
}
