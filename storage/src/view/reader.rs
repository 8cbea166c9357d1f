//! Turns rows into entries. Whatever the format, the events come out in their v4 shape.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Entry;
use crate::codec::Streams;
use crate::json::parse;
use crate::log::tolerant::{self, or_default};
use crate::log::{
    Attempt, CallError, Event, EventType, Position, Row, RowClass, StepMessage, SurfaceOp,
    ToolResult, TurnStarted, Unread, UserMessage, Version, unpack,
};
use crate::model::{Accumulator, Block, Chunk, Message, Record, Role};

/// Reads rows in order. In formats v0 and v1 an attempt spans many, so it has state.
pub struct Reader {
    streams: Streams,
    loose: Option<LooseChunks>,
}

/// The chunk events of a v0 or v1 attempt that has not ended yet.
struct LooseChunks {
    at: Position,
    chunks: Accumulator,
    last_seq: u64,
    last_time: i64,
    finished: bool,
}

#[derive(Deserialize)]
#[serde(bound = "Stream: DeserializeOwned + Default")]
struct AttemptData<Stream> {
    #[serde(default)]
    turn: u64,
    #[serde(default)]
    step: u64,
    message: Option<Message>,
    usage: Option<Box<serde_json::value::RawValue>>,
    interrupted: Option<bool>,
    #[serde(default)]
    stream: Stream,
}

impl Reader {
    pub fn new(streams: Streams) -> Self {
        Self { streams, loose: None }
    }

    pub fn push(&mut self, row: &Row<'_>, mut emit: impl FnMut(Entry)) {
        if row.class.is_stream() {
            if self.streams == Streams::Include {
                self.push_chunks(row, &mut emit);
            }
            return;
        }
        let mut event = self.event(row);
        match &mut event {
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                if let Some(loose) = self.loose.take_if(|loose| loose.at == attempt.at) {
                    attempt.stream = loose.chunks.into_records();
                }
            }
            Event::StepEnd(_) | Event::TurnEnd(_) | Event::Retry(_) => self.flush(&mut emit),
            _ => {}
        }
        let op = row.surface_op.unwrap_or(SurfaceOp::Append);
        emit(Entry { seq: row.seq, time: row.time, op, event });
    }

    /// What one row says by itself. The chunks of a v0 or v1 attempt need [`Self::push`].
    pub fn event(&self, row: &Row<'_>) -> Event {
        match self.known_event(row) {
            Some(event) => event,
            None if row.surface_op.is_some() && !row.ignorable => {
                Event::Unreadable { kind: row.kind.to_string() }
            }
            None => Event::Other,
        }
    }

    /// Gives up waiting for a message: chunks read so far become a failed attempt.
    pub fn flush(&mut self, mut emit: impl FnMut(Entry)) {
        if let Some(LooseChunks { at, chunks, last_seq, last_time, .. }) = self.loose.take() {
            let stream = chunks.into_records();
            let event = Event::AssistantAttempt(Attempt { at, stream, ..Attempt::default() });
            emit(Entry { seq: last_seq, time: last_time, op: SurfaceOp::Append, event });
        }
    }

    fn push_chunks(&mut self, row: &Row<'_>, emit: &mut impl FnMut(Entry)) {
        #[derive(Deserialize)]
        struct ChunkData {
            turn: u64,
            step: u64,
            chunk: Chunk,
        }
        if row.class == RowClass::Packed {
            for event in unpack(row).unwrap_or_default() {
                Row::parse(&event).iter().for_each(|row| self.push_chunks(row, emit));
            }
            return;
        }
        let Ok(ChunkData { turn, step, chunk }) = parse(row.data) else { return };
        let at = Position { turn, step };
        if self.loose.as_ref().is_some_and(|loose| loose.finished || loose.at != at) {
            self.flush(&mut *emit);
        }
        let mut chunks = self.loose.take().map(|loose| loose.chunks).unwrap_or_default();
        chunks.push(row.time, &chunk);
        let finished = matches!(chunk, Chunk::Finish { .. });
        self.loose =
            Some(LooseChunks { at, chunks, last_seq: row.seq, last_time: row.time, finished });
    }

    /// `None` for a type that we do not know, or data that does not fit its type.
    fn known_event(&self, row: &Row<'_>) -> Option<Event> {
        let event_type = match &*row.kind {
            // The earliest logs have a type of their own for a prompt that joins a running turn.
            "steering/message" => EventType::UserMessage,
            name => EventType::named(name)?,
        };
        let data = row.data;
        Some(match event_type {
            EventType::TurnStart => {
                Event::TurnStart(TurnStarted { turn: parse::<Position>(data).ok()?.turn })
            }
            EventType::TurnEnd => Event::TurnEnd(tolerant::parse(data)),
            EventType::StepStart => Event::StepStart(parse(data).ok()?),
            EventType::StepEnd => Event::StepEnd(parse(data).ok()?),
            EventType::Splice => Event::Splice(parse(data).ok()?),
            EventType::SystemMessage => Event::SystemMessage(step_message(data, Role::System)?),
            EventType::DeveloperMessage => {
                Event::DeveloperMessage(step_message(data, Role::Developer)?)
            }
            EventType::UserMessage => {
                Event::UserMessage(UserMessage(step_message(data, Role::User)?.message))
            }
            EventType::RequestHeader => Event::RequestHeader(tolerant::parse(data)),
            EventType::RequestContext => Event::RequestContext(tolerant::parse(data)),
            EventType::AssistantMessage => {
                let mut attempt = self.attempt(data)?;
                if attempt.message.is_none() {
                    attempt.message = Some(step_message(data, Role::Assistant)?.message);
                }
                Event::AssistantMessage(attempt)
            }
            EventType::AssistantAttempt => Event::AssistantAttempt(self.attempt(data)?),
            EventType::Retry => Event::Retry(tolerant::parse(data)),
            EventType::RetryStarted => Event::RetryStarted(tolerant::parse(data)),
            EventType::RequestSent => Event::RequestSent(parse(data).ok()?),
            EventType::ResponseReceived => Event::ResponseReceived(parse(data).ok()?),
            EventType::Notice => Event::Notice(parse(data).ok()?),
            EventType::ToolCall => Event::ToolCall(tolerant::parse_with("callId", data)?),
            EventType::ToolResult => Event::ToolResult(tool_result(data)?),
            EventType::Title => Event::Title(tolerant::parse_with("title", data)?),
            EventType::EndSeed => Event::EndSeed(tolerant::parse(data)),
            EventType::ImageOffload => Event::ImageOffload(parse(data).ok()?),
            EventType::SummaryStart => Event::SummaryStart(tolerant::parse(data)),
            EventType::Summary => Event::Summary(tolerant::parse(data)),
            EventType::SummaryEnd => Event::SummaryEnd(tolerant::parse(data)),
            EventType::Prune => Event::Prune(Unread(())),
        })
    }

    /// An attempt whose stream is malformed still has its message.
    fn attempt(&self, data: &str) -> Option<Attempt> {
        let mut stream_fault = None;
        if self.streams == Streams::Include {
            match parse::<AttemptData<Vec<Record>>>(data) {
                Ok(whole) => return Some(whole.into_attempt(|stream| stream)),
                Err(error) => stream_fault = Some(error.to_string()),
            }
        }
        let rest = parse::<AttemptData<IgnoredAny>>(data).ok()?;
        Some(Attempt { stream_fault, ..rest.into_attempt(|_| Vec::new()) })
    }
}

impl<Stream> AttemptData<Stream> {
    fn into_attempt(self, records: fn(Stream) -> Vec<Record>) -> Attempt {
        Attempt {
            at: Position { turn: self.turn, step: self.step },
            message: self
                .message
                .map(|message| Message { role: Role::Assistant, ..message }.into()),
            interrupted: self.interrupted == Some(true),
            usage: self.usage.and_then(|usage| parse(usage.get()).ok()),
            stream: records(self.stream),
            stream_fault: None,
        }
    }
}

/// The message of an event in a log of an older format, in the shape that v4 gives messages.
/// `None` in a v4 log, where the event holds that shape already.
pub fn upgraded_message(version: Version, line: &str) -> Option<Arc<Message>> {
    if version.is_current() {
        return None;
    }
    let row = Row::parse(line).ok()?;
    Reader::new(Streams::Omit).event(&row).message().cloned()
}

/// The data of any event that has a message.
#[derive(Deserialize)]
struct MessageData {
    #[serde(default, deserialize_with = "or_default")]
    turn: u64,
    #[serde(default, deserialize_with = "or_default")]
    step: u64,
    message: Option<Message>,
    #[serde(default, deserialize_with = "or_default")]
    error: Option<CallError>,
}

/// The message that `data` wraps or, for user messages and in the earliest logs, is.
fn message_of(wrapped: Option<Message>, data: &str, role: Role) -> Option<Message> {
    let message = wrapped.or_else(|| parse(data).ok())?;
    Some(Message { role, ..message })
}

fn step_message(data: &str, role: Role) -> Option<StepMessage> {
    let MessageData { turn, step, message, .. } = parse(data).ok()?;
    Some(StepMessage { turn, step, message: message_of(message, data, role)?.into() })
}

fn tool_result(data: &str) -> Option<ToolResult> {
    let MessageData { turn, step, message, error } = parse(data).ok()?;
    let mut message = message_of(message, data, Role::Tool)?;
    // Formats up to v3 wrap the result in a block of its own.
    if let [Block::ToolResult { tool_call_id, content, is_error }] = &mut message.content[..] {
        message.tool_call_id = Some(std::mem::take(tool_call_id));
        message.is_error = Some(*is_error);
        message.content = std::mem::take(content);
    }
    Some(ToolResult { turn, step, message: message.into(), error })
}
