//! Encodes the frames of an attempt in flight.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use dsh_storage::json::to_string;
use dsh_storage::log::{EventType, Position, short_id};
use dsh_storage::model::{Record, TimedChunk, pack};
use serde::{Deserialize, Serialize};

use super::frames::{ActiveAttempt, AttemptFrame, Frame, MuxFrame, Settlement};

/// Names an attempt in each of its frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptName {
    session_id: String,
    attempt_id: String,
    /// The session's next seq when it began, so a later attempt has a higher one.
    revision: u64,
    at: Position,
    /// The text of each `chunk` frame, up to the value of its `index`.
    chunk_prefix: String,
}

impl AttemptName {
    pub fn new(session_id: &str, revision: u64, at: Position) -> Self {
        let attempt_id = short_id();
        let chunk_prefix = format!(
            r#"{{"type":"assistant/stream","sessionId":{},"frame":{{"type":"chunk","attemptId":"{attempt_id}","revision":{revision},"index":"#,
            to_string(session_id)
        );
        Self { session_id: session_id.to_owned(), attempt_id, revision, at, chunk_prefix }
    }

    fn encode(&self, frame: AttemptFrame<'_>) -> Frame {
        MuxFrame::Stream { session_id: &self.session_id, frame }.encode()
    }

    pub fn start(&self) -> Frame {
        let Position { turn, step } = self.at;
        self.encode(AttemptFrame::Start {
            attempt_id: &self.attempt_id,
            revision: self.revision,
            turn,
            step,
        })
    }

    /// `settled` is the type and seq of its event, or `None` if it could not be saved.
    pub fn end(&self, chunks: u64, settled: Option<(EventType, u64)>) -> Frame {
        let outcome = match settled {
            Some((event_type, seq)) => Settlement::Committed { event_type, seq },
            None => Settlement::Abandoned,
        };
        self.encode(AttemptFrame::End {
            attempt_id: &self.attempt_id,
            revision: self.revision,
            index: chunks,
            outcome,
        })
    }

    /// The attempt so far, for a viewer who joins now.
    pub fn snapshot(&self, next_index: u64, stream: Vec<Record>) -> ActiveAttempt {
        let Position { turn, step } = self.at;
        ActiveAttempt {
            attempt_id: self.attempt_id.clone(),
            revision: self.revision,
            turn,
            step,
            next_index,
            stream,
        }
    }
}

/// Chunks that were ready together. The first viewer to want either form encodes it for all.
#[derive(Debug)]
pub struct Batch {
    attempt: Arc<AttemptName>,
    first_index: u64,
    chunks: Vec<TimedChunk>,
    one_each: OnceLock<Vec<Frame>>,
    packed: OnceLock<Frame>,
}

impl Batch {
    pub(super) fn new(
        attempt: Arc<AttemptName>,
        first_index: u64,
        chunks: Vec<TimedChunk>,
    ) -> Self {
        Self { attempt, first_index, chunks, one_each: OnceLock::new(), packed: OnceLock::new() }
    }

    pub fn chunks(&self) -> &[TimedChunk] {
        &self.chunks
    }

    /// Roughly what its deltas take.
    pub(super) fn bytes(&self) -> usize {
        let text = |timed: &TimedChunk| timed.chunk.delta().map_or(0, |delta| delta.text.len());
        self.chunks.iter().map(|timed| size_of::<TimedChunk>() + text(timed)).sum()
    }

    pub fn frames(&self, packed: bool) -> &[Frame] {
        if !packed {
            return self.one_each.get_or_init(|| self.encode_each());
        }
        std::slice::from_ref(self.packed.get_or_init(|| {
            self.attempt.encode(AttemptFrame::Chunks {
                attempt_id: &self.attempt.attempt_id,
                revision: self.attempt.revision,
                index: self.first_index,
                stream: pack(&self.chunks),
            })
        }))
    }

    /// This runs for every token, so each [`AttemptFrame::Chunk`] is built by hand, in one buffer.
    fn encode_each(&self) -> Vec<Frame> {
        let prefix = self.attempt.chunk_prefix.as_str();
        let mut text = Vec::with_capacity(self.chunks.len() * (prefix.len() + 100));
        let (mut ends, mut digits) =
            (Vec::with_capacity(self.chunks.len()), [itoa::Buffer::new(); 2]);
        for (index, TimedChunk { time, chunk }) in (self.first_index..).zip(&self.chunks) {
            let [index_digits, time_digits] = &mut digits;
            let (index, time) = (index_digits.format(index), time_digits.format(*time));
            for part in [prefix, index, r#","time":"#, time, r#","chunk":"#] {
                text.extend_from_slice(part.as_bytes());
            }
            serde_json::to_writer(&mut text, chunk).expect("map keys are strings");
            text.extend_from_slice(b"}}");
            ends.push(text.len());
        }
        let (text, mut start) = (Bytes::from(text), 0);
        let frame = |end| Frame::try_from(text.slice(std::mem::replace(&mut start, end)..end));
        ends.into_iter().map(frame).collect::<Result<_, _>>().expect("JSON is UTF-8")
    }
}

#[cfg(test)]
mod tests {
    use dsh_storage::model::{Chunk, Failure};

    use super::*;

    #[test]
    fn chunk_frames_built_by_hand_are_the_typed_ones() {
        let name = Arc::new(AttemptName::new("a\"b", 7, Position { turn: 1, step: 2 }));
        let chunks = vec![
            TimedChunk { time: -1, chunk: Chunk::text(0, "é\n") },
            TimedChunk { time: 12, chunk: Chunk::failed(Failure::new("SERVER", "no")) },
        ];
        let typed = (9..).zip(&chunks).map(|(index, TimedChunk { time, chunk })| {
            let attempt_id = &name.attempt_id;
            name.encode(AttemptFrame::Chunk { attempt_id, revision: 7, index, time: *time, chunk })
        });
        let typed: Vec<_> = typed.collect();
        assert_eq!(Batch::new(name, 9, chunks).frames(false), typed);
    }
}
