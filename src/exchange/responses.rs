//! A response's bytes in the log. With its delta cut out, each event is mostly the same as the last.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsh_storage::log::{Attempt, Escaping, Part, ResponseReceived};
use dsh_storage::model::{Message, Record};
use memchr::memmem;

use super::spelling::{escaping_of, literals, spelled};
use super::stencil::{Hole, Quotes, block_text, cut, filled};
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
    quotes: &'a Quotes<'a>,
    answer_seq: u64,
    escaping: Option<Escaping>,
}

impl Cutter<'_> {
    fn holes(&mut self, event: &str, number: usize) -> Vec<Hole> {
        let (mut holes, mut member) = (Vec::new(), "");
        let (mut depth, mut end) = (0, 0);
        for at in literals(event) {
            let between = &event[std::mem::replace(&mut end, at.end)..at.start];
            depth += between.matches('{').count().cast_signed();
            depth -= between.matches('}').count().cast_signed();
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
                // Random padding, which would not compress. Further in, it is the model's own word.
                "obfuscation" if depth == 1 => Some(Part::Text("\"\"".to_owned())),
                member if DELTA_MEMBERS.contains(&member) => self.delta(literal),
                _ => None,
            };
            let part =
                part.or_else(|| match self.quotes.find(event, at.clone(), self.escaping)? {
                    Part::Quote(seq, index) if seq == self.answer_seq => {
                        Some(Part::Answer([index]))
                    }
                    part => Some(part),
                });
            holes.extend(part.map(|part| (at, part)));
        }
        holes
    }

    fn delta(&mut self, literal: &str) -> Option<Part> {
        let text: String = serde_json::from_str(literal).ok()?;
        let mut coming = self.deltas[self.seen..].iter().take(MOST_SKIPPED + 1);
        self.seen += coming.position(|(_, delta)| *delta == text)? + 1;
        // One that is escaped in another way must stay as it is.
        (spelled(&text, self.escaping) == literal)
            .then(|| Part::Delta(self.seen - 1 - std::mem::replace(&mut self.read, self.seen)))
    }
}

/// Fills in the body of `received`. `stream` is what was decoded from it.
pub fn describe_response(
    received: &mut ResponseReceived,
    body: &[u8],
    stream: &[Record],
    quotes: &Quotes<'_>,
    answer_seq: u64,
) {
    let Ok(body) = str::from_utf8(body) else {
        return received.base64 = Some(BASE64_STANDARD.encode(body));
    };
    let blank_line = if body.contains("\r\n\r\n") { "\r\n\r\n" } else { "\n\n" };
    let (deltas, escaping) = (deltas_of(stream), escaping_of(body));
    let mut cutter = Cutter { deltas, read: 0, seen: 0, quotes, answer_seq, escaping };
    received.escaping = escaping;
    let ends = memmem::find_iter(body.as_bytes(), blank_line).map(|at| at + blank_line.len());
    let mut start = 0;
    let events = ends.chain([body.len()]).map(|end| &body[std::mem::replace(&mut start, end)..end]);
    for (number, event) in events.filter(|event| !event.is_empty()).enumerate() {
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
    let (mut room, escaping) = (2 * limits::KEPT_RESPONSE_BYTES, received.escaping);
    for stencil in
        received.events.iter().flat_map(|(stencil, count)| std::iter::repeat_n(stencil, *count))
    {
        let (mut text, mut time) = (String::new(), None);
        for part in stencil {
            match part {
                Part::Answer([index]) => {
                    text += &spelled(block_text(attempt.message.as_ref()?, *index)?, escaping)
                }
                Part::EventNumber => text += &events.len().to_string(),
                Part::Delta(skipped) => {
                    let (arrived, delta) = deltas.nth(*skipped)?;
                    time = Some(arrived);
                    text += &spelled(delta, escaping);
                }
                other => text += &filled(other, messages, escaping)?,
            }
            room.checked_sub(text.len())?;
        }
        room = room.checked_sub(text.len().max(size_of::<Timed>()))?;
        events.push(Timed { time, bytes: text.into_bytes() });
    }
    Some(events)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_dropped_only_from_the_envelope() {
        let body = r#"{"obfuscation":"xyz","input":{"obfuscation":"high"}}"#;
        let mut received = ResponseReceived::default();
        describe_response(&mut received, body.as_bytes(), &[], &Quotes::default(), 0);
        let events = events_of(&received, &Attempt::default(), &HashMap::new()).unwrap();
        assert_eq!(events[0].bytes, body.replace("xyz", "").as_bytes());
    }
}
