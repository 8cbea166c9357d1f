//! Drives a protocol's decoder over a response body. The result always ends in one `finish`.

use std::collections::VecDeque;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use dsh_storage::log::ANSWERED_BY;
use dsh_storage::model::{Chunk, Failure, FinishReason, Usage};
use eventsource_stream::{EventStreamError, Eventsource};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use tokio::task::coop;

use super::guard::Guard;
use super::opening_block::SplitOpening;
use super::{Protocol, chat, failure, messages, responses};
use crate::limits;
use crate::wire::ChunkStream;

/// What even an empty event counts as, so that a flood of them ends.
const LEAST_EVENT_BYTES: usize = 256;
/// A replay state lies some levels deep in its event, and JSON readers refuse a line of over 128.
const MOST_REPLAY_DEPTH: usize = 48;

/// Chunks that are decoded and not yet passed on.
pub(super) type Out = VecDeque<Chunk>;

/// How an answer ended well.
pub(super) struct Finish {
    pub reason: FinishReason,
    pub replay_state: Value,
}

pub(super) trait Decoder: Send + 'static {
    /// Takes one event, whose data is `[DONE]` or starts as a JSON object. Says so if it is the last.
    fn event(&mut self, name: &str, data: &str, out: &mut Out) -> Result<Option<Finish>, Failure>;
    /// The body ended cleanly before any last event.
    fn end(&mut self, out: &mut Out) -> Result<Finish, Failure>;
    fn usage(&self) -> Option<Usage>;
}

/// Decodes the body of a successful response. `annotate` sees a failure before anyone else does.
pub fn decode(
    protocol: Protocol,
    model: &str,
    body: impl Stream<Item = Result<Bytes, Failure>> + Send + 'static,
    idle: Duration,
    annotate: impl Fn(&mut Failure) + Send + 'static,
) -> ChunkStream {
    let decoder: Box<dyn Decoder> = match protocol {
        Protocol::Messages => Box::new(SplitOpening::new(messages::Decoder::new(model))),
        Protocol::Chat => Box::new(chat::Decoder::new(model)),
        Protocol::Responses => Box::new(SplitOpening::new(responses::Decoder::new(model))),
    };
    decode_with(decoder, body, idle, annotate)
}

/// The same for a Chat Completions request that asked for several answers, of which it takes the first.
pub fn decode_first_answer(
    model: &str,
    body: impl Stream<Item = Result<Bytes, Failure>> + Send + 'static,
    idle: Duration,
    annotate: impl Fn(&mut Failure) + Send + 'static,
) -> ChunkStream {
    decode_with(Box::new(chat::Decoder::of_first_answer(model)), body, idle, annotate)
}

fn decode_with(
    mut decoder: Box<dyn Decoder>,
    body: impl Stream<Item = Result<Bytes, Failure>> + Send + 'static,
    idle: Duration,
    annotate: impl Fn(&mut Failure) + Send + 'static,
) -> ChunkStream {
    let mut events = Some(Guard::new(Box::pin(body), idle).eventsource());
    let (mut out, mut unseen_bytes) = (Out::new(), 0);
    let mut named_model = NamedModel::default();
    let chunks = stream::poll_fn(move |context| {
        while let (true, Some(source)) = (out.is_empty(), &mut events) {
            let turn = ready!(coop::poll_proceed(context));
            let outcome = match ready!(source.poll_next_unpin(context)) {
                Some(Ok(event)) => {
                    named_model.look_in(&event.data);
                    let outcome = take_event(&mut *decoder, &event.event, &event.data, &mut out);
                    // An event that yields no chunk escapes the attempt's own limit, and its pauses
                    // for other streams. Yet it may be kept, and it takes time.
                    if out.is_empty() {
                        unseen_bytes += event.data.len().max(LEAST_EVENT_BYTES);
                        turn.made_progress();
                    }
                    if unseen_bytes > limits::ATTEMPT_BYTES {
                        Err(failure::too_large())
                    } else {
                        outcome
                    }
                }
                Some(Err(EventStreamError::Transport(failure))) => Err(failure),
                Some(Err(_)) => Err(failure::malformed("it is not server-sent events")),
                None => decoder.end(&mut out).map(Some),
            };
            let Some(outcome) = outcome.transpose() else { continue };
            events = None;
            out.extend(decoder.usage().map(|usage| Chunk::Usage { usage: usage.into() }));
            out.push_back(match outcome {
                Ok(Finish { reason, mut replay_state }) => {
                    cut_below(&mut replay_state, MOST_REPLAY_DEPTH);
                    if let Some(model) = named_model.found.take() {
                        replay_state["response"][ANSWERED_BY] = model.into();
                    }
                    Chunk::Finish { reason, replay_state: Some(replay_state.into()) }
                }
                Err(mut failure) => {
                    annotate(&mut failure);
                    Chunk::failed(failure)
                }
            });
        }
        Poll::Ready(out.pop_front())
    });
    chunks.boxed()
}

/// The model that the provider names, which each protocol does in one of its first events.
#[derive(Default)]
struct NamedModel {
    found: Option<String>,
    events_seen: usize,
}

impl NamedModel {
    fn look_in(&mut self, data: &str) {
        const MOST_EVENTS: usize = 3;
        #[derive(Deserialize)]
        struct Names {
            model: Option<String>,
            #[serde(alias = "response")]
            message: Option<Box<Names>>,
        }
        self.events_seen += 1;
        if self.found.is_none() && self.events_seen <= MOST_EVENTS {
            let named = serde_json::from_str(data)
                .ok()
                .and_then(|it: Names| it.model.or_else(|| it.message?.model));
            self.found = named.filter(|name| (1..=256).contains(&name.len()));
        }
    }
}

/// Deals with what means the same in every protocol: errors, and keep-alives that come as events.
fn take_event(
    decoder: &mut dyn Decoder,
    name: &str,
    data: &str,
    out: &mut Out,
) -> Result<Option<Finish>, Failure> {
    match (name, data.trim_ascii()) {
        ("error", data) => Err(failure::classify(None, data)),
        ("ping", _) => Ok(None),
        (_, data) if data.starts_with('{') || data == "[DONE]" => decoder.event(name, data, out),
        ("message", data) if data.to_lowercase().contains("error") => {
            Err(failure::classify(None, data))
        }
        _ => Ok(None),
    }
}

/// Replaces with null whatever is nested more than `depth` levels down.
fn cut_below(value: &mut Value, depth: usize) {
    match (depth.checked_sub(1), value) {
        (Some(depth), Value::Array(items)) => items.iter_mut().for_each(|it| cut_below(it, depth)),
        (Some(depth), Value::Object(members)) => {
            members.values_mut().for_each(|it| cut_below(it, depth))
        }
        (Some(_), _) => {}
        (None, value) => *value = Value::Null,
    }
}

/// Opens the next of `blocks`, and returns its index.
pub(super) fn open_block(blocks: &mut u64, block_type: &str, out: &mut Out) -> u64 {
    out.push_back(Chunk::BlockStart { index: *blocks, block_type: block_type.to_owned() });
    *blocks += 1;
    *blocks - 1
}

/// Fills in the total, and gives `None` if nothing is known.
pub(super) fn totalled(usage: Usage) -> Option<Usage> {
    let counts = [
        usage.input_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_tokens,
    ];
    let total = counts.iter().flatten().copied().reduce(u64::saturating_add)?;
    let is_whole = usage.input_tokens.is_some() && usage.output_tokens.is_some();
    Some(Usage { total_tokens: is_whole.then_some(total), ..usage })
}
