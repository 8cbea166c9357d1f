//! One prompt's events and tokens, as the chunks of a UI message stream. All its steps make one message.

use std::collections::{BTreeMap, HashSet};

use dsh_storage::json;
use dsh_storage::log::{CallStarted, Executor, ToolResult};
use dsh_storage::model::{Block, Chunk, DeltaKind, Message, expand};
use dsh_storage::view::{Entry, Event, TurnEnd};
use serde_json::{Value, json};

use super::is_open;
use super::messages::{CallOutcome, answer_id, input_of};
use crate::ops::{Needs, Waiting};
use crate::session::News;
use crate::users::Caller;

/// A tool call that is in the client's copy of the message.
pub(super) struct SeenCall {
    pub id: String,
    pub has_result: bool,
}

pub(super) struct Reply {
    caller: Caller,
    unsent: String,
    is_over: bool,
    step: Step,
    /// The last part that the client has is a tool call.
    ends_in_call: bool,
    /// The parts of the attempt in flight, by block, each with its kind and the bytes sent so far.
    streamed: BTreeMap<u64, (&'static str, usize)>,
    /// The calls that have no result.
    open_calls: HashSet<String>,
    /// The calls whose approval has been asked for.
    asked: HashSet<String>,
    /// The calls whose results the client has.
    answered: HashSet<String>,
    /// The calls whose results are about to be replayed, and which the client must not run again.
    finished: HashSet<String>,
}

/// How far the message's last step has come.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// The message has not been started.
    NoMessage,
    None,
    Answering,
    Answered,
}

impl Reply {
    pub fn new(caller: Caller) -> Self {
        let (unsent, streamed, open_calls, asked, answered, finished) = Default::default();
        Self {
            caller,
            unsent,
            is_over: false,
            step: Step::NoMessage,
            ends_in_call: false,
            streamed,
            open_calls,
            asked,
            answered,
            finished,
        }
    }

    pub fn take_unsent(&mut self) -> Option<String> {
        (!self.unsent.is_empty()).then(|| std::mem::take(&mut self.unsent))
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    fn send(&mut self, chunk: Value) {
        self.unsent.extend(["data: ", &chunk.to_string(), "\n\n"]);
    }

    /// Tells what has happened so far, less what the client has `seen`: all up to the last of those calls.
    pub fn replay(&mut self, exchange: Vec<Entry>, seen: &[SeenCall]) {
        let results =
            exchange.iter().filter_map(|entry| entry.event.message()?.tool_call_id.clone());
        self.finished = results.collect();
        self.answered =
            seen.iter().filter(|call| call.has_result).map(|call| call.id.clone()).collect();
        let is_ending = |entry: &Entry| matches!(entry.event, Event::TurnEnd(_));
        // A retry goes on with the same message, so only the last turn can end it.
        let last_ending = exchange.iter().rposition(is_ending).filter(|_| !is_open(&exchange));
        let mut start_len = None;
        for (position, entry) in exchange.into_iter().enumerate() {
            let is_seen = matches!(&entry.event, Event::ToolCall(call) if seen.iter().any(|it| it.id == call.call_id));
            if !is_ending(&entry) || Some(position) == last_ending {
                self.take_event(entry);
            }
            let start_len = *start_len.get_or_insert(self.unsent.len());
            if is_seen {
                self.unsent.truncate(start_len);
            }
        }
    }

    pub fn take(&mut self, news: News) {
        match news {
            News::Event(entry) => self.take_event(*entry),
            News::Chunks(batch) => batch.chunks().iter().for_each(|it| self.take_chunk(&it.chunk)),
            News::Joined { is_running: false, .. } => self.fail("the turn is not running"),
            News::Joined { waiting, attempt, .. } => {
                self.discard_attempt();
                expand(&attempt.unwrap_or_default())
                    .iter()
                    .for_each(|it| self.take_chunk(&it.chunk));
                self.take_waiting(&waiting);
            }
            News::Waiting(waiting) => self.take_waiting(&waiting),
        }
    }

    fn take_event(&mut self, entry: Entry) {
        if self.step == Step::NoMessage {
            self.send(json!({"type": "start", "messageId": answer_id(entry.seq)}));
            self.step = Step::None;
        }
        match entry.event {
            Event::AssistantMessage(attempt) => {
                attempt.message.iter().for_each(|it| self.take_answer(it))
            }
            Event::AssistantAttempt(_) => self.discard_attempt(),
            Event::ToolCall(call) => self.take_call(call),
            Event::ToolResult(result) => self.take_result(&result),
            Event::TurnEnd(ended) => self.end(&ended.reason),
            _ => {}
        }
    }

    fn start_step(&mut self) {
        if self.step == Step::Answered {
            self.send(json!({"type": "finish-step"}));
        }
        if std::mem::replace(&mut self.step, Step::Answering) != Step::Answering {
            self.send(json!({"type": "start-step"}));
        }
    }

    fn take_chunk(&mut self, chunk: &Chunk) {
        match chunk.delta() {
            Some(delta) if delta.kind == DeltaKind::Text => {
                self.say(delta.index, "text", delta.text)
            }
            Some(delta) if delta.kind == DeltaKind::Reasoning => {
                self.say(delta.index, "reasoning", delta.text)
            }
            _ => {}
        }
    }

    fn say(&mut self, block: u64, kind: &'static str, text: &str) {
        if text.is_empty() {
            return;
        }
        if !self.streamed.contains_key(&block) {
            self.start_step();
            self.ends_in_call = false;
            self.send(json!({"type": format!("{kind}-start"), "id": block.to_string()}));
        }
        let (kind, bytes) = self.streamed.entry(block).or_insert((kind, 0));
        *bytes += text.len();
        // This runs for every token, so the chunk is built by hand.
        let delta = json::to_string(text);
        self.unsent += &format!(
            "data: {{\"type\":\"{kind}-delta\",\"id\":\"{block}\",\"delta\":{delta}}}\n\n"
        );
    }

    fn discard_attempt(&mut self) {
        if !std::mem::take(&mut self.streamed).is_empty() {
            self.send(json!({"type": "reset-step"}));
        }
    }

    fn take_answer(&mut self, answer: &Message) {
        let said = answer.content.iter().filter_map(|block| match block {
            Block::Text { text } => Some(("text", text)),
            Block::Reasoning { text } => Some(("reasoning", text)),
            _ => None,
        });
        let said: Vec<_> = said.filter(|(_, text)| !text.is_empty()).collect();
        // The tokens may have been missed, or overruled by the provider at the end.
        if !said.iter().map(|(kind, text)| (*kind, text.len())).eq(self.streamed.values().copied())
        {
            self.discard_attempt();
            (0..).zip(said).for_each(|(block, (kind, text))| self.say(block, kind, text));
        }
        self.start_step();
        for (block, (kind, _)) in std::mem::take(&mut self.streamed) {
            self.send(json!({"type": format!("{kind}-end"), "id": block.to_string()}));
        }
        self.step = Step::Answered;
    }

    fn take_call(&mut self, CallStarted { call_id, name, arguments, executor, .. }: CallStarted) {
        let mut chunk = json!({"type": "tool-input-available", "toolCallId": call_id, "toolName": name, "input": input_of(&arguments)});
        let is_clients_to_run = self.caller.may_answer(&name) && !self.finished.contains(&call_id);
        if executor != Some(Executor::Host)
            && !(executor == Some(Executor::Client) && is_clients_to_run)
        {
            // This keeps the client's `onToolCall` from being called.
            chunk["providerExecuted"] = true.into();
        }
        self.send(chunk);
        self.open_calls.insert(call_id);
        self.ends_in_call = true;
    }

    fn take_result(&mut self, result: &ToolResult) {
        let id = result.message.tool_call_id.clone().unwrap_or_default();
        if !self.open_calls.remove(&id) || self.answered.contains(&id) {
            return;
        }
        self.send(match CallOutcome::of(result) {
            CallOutcome::Output(output) => {
                json!({"type": "tool-output-available", "toolCallId": id, "output": output})
            }
            CallOutcome::Error(text) => {
                json!({"type": "tool-output-error", "toolCallId": id, "errorText": text})
            }
            CallOutcome::Denied => json!({"type": "tool-output-denied", "toolCallId": id}),
        });
    }

    /// The client posts its answers only once this stream has ended. So it ends when nobody else has
    /// anything left to do.
    fn take_waiting(&mut self, Waiting { calls, .. }: &Waiting) {
        let is_own = |call: &&crate::ops::WaitingCall| {
            self.open_calls.contains(&call.call_id) && self.caller.may_answer(&call.name)
        };
        let own: Vec<_> = calls.iter().filter(is_own).collect();
        for call in own.iter().filter(|call| call.needs == Needs::Approval) {
            if self.asked.insert(call.call_id.clone()) {
                self.send(json!({"type": "tool-approval-request", "toolCallId": call.call_id, "approvalId": call.call_id}));
            }
        }
        if !own.is_empty() && own.len() == self.open_calls.len() {
            self.finish("tool-calls");
        }
    }

    fn end(&mut self, reason: &TurnEnd) {
        // A message that ends in answered calls would be posted again by itself, for ever. Only a
        // step with a part in it changes that.
        if self.ends_in_call && !matches!(reason, TurnEnd::Error(_) | TurnEnd::Interrupted) {
            self.start_step();
            ["text-start", "text-end"]
                .map(|edge| json!({"type": edge, "id": "0"}))
                .into_iter()
                .for_each(|it| self.send(it));
        }
        match reason {
            TurnEnd::Completed => self.finish("stop"),
            TurnEnd::MaxTokens => self.finish("length"),
            TurnEnd::Error(failure) => self.fail(&format!("{}: {}", failure.code, failure.message)),
            TurnEnd::Cancelled => {
                self.send(json!({"type": "abort"}));
                self.finish("other");
            }
            _ => self.fail("the answer was interrupted"),
        }
    }

    fn finish(&mut self, reason: &str) {
        if !matches!(self.step, Step::NoMessage | Step::None) {
            self.send(json!({"type": "finish-step"}));
        }
        self.close(json!({"type": "finish", "finishReason": reason}));
    }

    pub fn fail(&mut self, message: &str) {
        self.close(json!({"type": "error", "errorText": message}));
    }

    fn close(&mut self, last: Value) {
        self.send(last);
        self.unsent += "data: [DONE]\n\n";
        self.is_over = true;
    }
}
