//! Turns rows into entries. This is the one place that knows how the formats differ.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::{Attempt, Body, Entry, Position};
use crate::codec::Streams;
use crate::json::parse;
use crate::log::{Row, RowClass, SurfaceOp, unpack};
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
        let mut body = self.body(row).unwrap_or_else(|| match row.surface_op {
            Some(_) if !row.ignorable => Body::Unreadable { kind: row.kind.to_string() },
            _ => Body::Other,
        });
        match &mut body {
            Body::Attempt(attempt) => {
                if let Some(loose) = self.loose.take_if(|loose| loose.at == attempt.at) {
                    attempt.stream = loose.chunks.into_records();
                }
            }
            Body::StepEnd(_) | Body::TurnEnd { .. } => self.flush(&mut emit),
            _ if row.kind == "llm/retry" => self.flush(&mut emit),
            _ => {}
        }
        emit(Entry { seq: row.seq, time: row.time, body });
    }

    /// Gives up waiting for a message: chunks read so far become a failed attempt.
    pub fn flush(&mut self, mut emit: impl FnMut(Entry)) {
        if let Some(LooseChunks { at, chunks, last_seq, last_time, .. }) = self.loose.take() {
            let body = Body::Attempt(Attempt {
                at,
                stream: chunks.into_records(),
                stream_fault: None,
                message: None,
                op: SurfaceOp::Append,
                usage: None,
                interrupted: false,
            });
            emit(Entry { seq: last_seq, time: last_time, body });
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
    fn body(&self, row: &Row<'_>) -> Option<Body> {
        let field = |key: &str| parse::<Value>(row.data).ok()?.get_mut(key).map(Value::take);
        let op = row.surface_op.unwrap_or(SurfaceOp::Append);
        let message =
            |role| Some(Body::Message { message: message_of(row.data, role)?.into(), op });
        Some(match &*row.kind {
            "turn/start" => Body::TurnStart { turn: parse::<Position>(row.data).ok()?.turn },
            "turn/end" => Body::TurnEnd { reason: field("reason").unwrap_or_default() },
            "step/start" => Body::StepStart(parse(row.data).ok()?),
            "step/end" => Body::StepEnd(parse(row.data).ok()?),
            "user/message" | "steering/message" => message(Role::User)?,
            "system/message" => message(Role::System)?,
            "developer/message" => message(Role::Developer)?,
            "tool/result" => message(Role::Tool)?,
            "assistant/message" | "assistant/attempt" => Body::Attempt(self.attempt(row, op)?),
            "tool/call" => Body::ToolCall { call_id: parse::<CallData>(row.data).ok()?.call_id },
            "request/header" => Body::RequestHeader(parse(row.data).ok()?),
            "agent/inbox/spliced" => Body::Splice(parse(row.data).ok()?),
            "session/title" => Body::Title(field("title")?.as_str()?.to_owned()),
            "image/offload" => {
                let targets: Vec<OffloadTarget> = serde_json::from_value(field("targets")?).ok()?;
                Body::ImageOffload(targets.into_iter().map(|t| (t.seq, t.image_indexes)).collect())
            }
            "compaction/start" => Body::Compaction { open: true },
            "compaction/end" => Body::Compaction { open: false },
            "session/end-seed" => {
                Body::EndSeed { inherited: field("inherited") == Some(true.into()) }
            }
            _ => return None,
        })
    }

    fn attempt(&self, row: &Row<'_>, op: SurfaceOp) -> Option<Attempt> {
        fn build<S>(data: AttemptData<S>, op: SurfaceOp, stream: fn(S) -> Vec<Record>) -> Attempt {
            Attempt {
                at: Position { turn: data.turn, step: data.step },
                stream: stream(data.stream),
                stream_fault: None,
                message: data
                    .message
                    .map(|message| Message { role: Role::Assistant, ..message }.into()),
                op,
                usage: data.usage.and_then(|usage| parse(usage.get()).ok()),
                interrupted: data.interrupted == Some(true),
            }
        }
        let mut attempt = match (self.streams == Streams::Include).then(|| parse(row.data)) {
            Some(Ok(data)) => build(data, op, |stream| stream),
            unread => Attempt {
                stream_fault: unread.and_then(Result::err).map(|error| error.to_string()),
                ..build(parse(row.data).ok()?, op, |_: IgnoredAny| Vec::new())
            },
        };
        if row.kind == "assistant/message" && attempt.message.is_none() {
            attempt.message = Some(message_of(row.data, Role::Assistant)?.into());
        }
        Some(attempt)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallData {
    call_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OffloadTarget {
    seq: u64,
    image_indexes: Vec<usize>,
}

/// The message that `data` wraps or, for user messages and in the earliest logs, is.
fn message_of(data: &str, role: Role) -> Option<Message> {
    #[derive(Deserialize)]
    struct Wrapper {
        message: Option<Message>,
    }
    let mut message = parse::<Wrapper>(data).ok()?.message.or_else(|| parse(data).ok())?;
    message.role = role;
    if role == Role::Tool
        && let [Block::ToolResult { tool_call_id, content, is_error }] = &mut message.content[..]
    {
        message.tool_call_id = Some(std::mem::take(tool_call_id));
        message.is_error = Some(*is_error);
        message.content = std::mem::take(content);
    }
    Some(message)
}
