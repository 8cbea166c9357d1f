//! Writes v4 events in an order that upstream loads. Each one is read back into the [`State`], so
//! a writer's idea of a session is always what a later reader's will be.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Append, Inbox, Position, Reader, Splice, State};
use crate::codec::Streams;
use crate::log::Row;
use crate::model::{Block, Failure, Message, Record, Role, ToolCall, Usage};
use crate::{json, now_ms};

/// A session's state, and the events added to it that are not stored yet.
pub struct Journal {
    state: State,
    unsaved: Append,
    /// Set while writing events that reuse an earlier time.
    frozen_time: Option<i64>,
}

/// How an attempt ended.
#[derive(Serialize)]
pub struct Settled<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<&'a Message>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<&'a Usage>,
    pub stream: &'a [Record],
}

impl<'a> Settled<'a> {
    pub fn failed(stream: &'a [Record]) -> Self {
        Self { message: None, interrupted: false, usage: None, stream }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum TurnEnd {
    Completed,
    MaxTokens,
    Error(Failure),
    Cancelled,
    /// The process stopped, or could not write.
    Interrupted,
    Forked,
}

impl TurnEnd {
    fn to_json(&self) -> Value {
        match self {
            Self::Completed => json!({"kind": "completed"}),
            Self::MaxTokens => json!({"kind": "max-tokens"}),
            Self::Error(failure) => json!({"kind": "error", "error": failure}),
            Self::Cancelled => json!({"kind": "aborted", "reason": {"kind": "user"}}),
            Self::Interrupted => json!({"kind": "interrupted"}),
            Self::Forked => json!({"kind": "forked"}),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a, Data> {
    #[serde(rename = "type")]
    kind: &'a str,
    seq: u64,
    time: i64,
    data: Data,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_event_seqs: Option<[u64; 1]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    surface_op: Option<Value>,
}

#[derive(Serialize)]
struct InStep<Data> {
    #[serde(flatten)]
    at: Position,
    #[serde(flatten)]
    data: Data,
}

impl Journal {
    pub fn new(session_id: &str, state: State) -> Self {
        Self { unsaved: Append::new(session_id, state.next_seq), state, frozen_time: None }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// What the next commit will hold, for adding attachments or settings to it.
    pub fn unsaved(&mut self) -> &mut Append {
        &mut self.unsaved
    }

    /// Hands over everything written since the last call.
    pub fn take(&mut self) -> Append {
        let next = Append::new(&self.unsaved.session_id, self.state.next_seq);
        std::mem::replace(&mut self.unsaved, next)
    }

    /// Gives the coming events this time, or with `None` the wall clock's.
    pub fn freeze_time(&mut self, time: Option<i64>) {
        self.frozen_time = time;
    }

    /// Writes an event that is not a message, and returns its seq.
    pub fn event(&mut self, kind: &str, data: impl Serialize) -> u64 {
        self.write(kind, data, None, None)
    }

    /// The same, with the current turn and step put first in its data.
    pub fn step_event(&mut self, kind: &str, data: impl Serialize) -> u64 {
        self.event(kind, InStep { at: self.state.at, data })
    }

    fn write(
        &mut self,
        kind: &str,
        data: impl Serialize,
        surface_op: Option<Value>,
        cites: Option<u64>,
    ) -> u64 {
        let (seq, time) = (self.state.next_seq, self.frozen_time.unwrap_or_else(now_ms));
        let source_event_seqs = cites.map(|cited| [cited]);
        self.push_line(json::to_string(&Event {
            kind,
            seq,
            time,
            data,
            source_event_seqs,
            surface_op,
        }));
        seq
    }

    /// Adds a finished line. One that is not valid is left for the store to refuse.
    pub(crate) fn push_line(&mut self, line: String) {
        if let Ok(row) = Row::parse(&line) {
            Reader::new(Streams::Omit).push(&row, |entry| self.state.apply(entry));
            (self.state.next_seq, self.state.last_time) = (row.end(), row.time);
        }
        self.unsaved.lines.push(line);
    }

    fn step_message(&mut self, kind: &str, data: impl Serialize, cites: Option<u64>) -> u64 {
        self.write(kind, InStep { at: self.state.at, data }, Some("append".into()), cites)
    }

    pub fn start_turn(&mut self) {
        self.event("turn/start", json!({"turn": self.state.at.turn + 1}));
    }

    pub fn start_step(&mut self) {
        self.event("step/start", Position { step: self.state.at.step + 1, ..self.state.at });
    }

    pub fn enqueue(&mut self, target: Inbox, prompt: Message) {
        let start = self.state.inbox(target).len();
        let splice =
            Splice { target, start, removed_count: None, inserted: vec![prompt], outcome: None };
        self.event("agent/inbox/spliced", splice);
    }

    /// Takes up to `count` prompts from the front of a queue, to be answered.
    pub fn dequeue(&mut self, target: Inbox, count: usize) -> Vec<Message> {
        let taken: Vec<_> = self.state.inbox(target).iter().take(count).cloned().collect();
        self.remove_prompts(target, 0..taken.len(), None);
        taken
    }

    /// Removes prompts that will not be answered.
    pub fn withdraw(&mut self, target: Inbox, positions: std::ops::Range<usize>) {
        self.remove_prompts(target, positions, Some("canceled".to_owned()));
    }

    pub(crate) fn remove_prompts(
        &mut self,
        target: Inbox,
        positions: std::ops::Range<usize>,
        outcome: Option<String>,
    ) {
        if !positions.is_empty() {
            let (start, removed_count) = (positions.start, Some(positions.len()));
            let splice = Splice { target, start, removed_count, inserted: Vec::new(), outcome };
            self.event("agent/inbox/spliced", splice);
        }
    }

    /// Makes `prompt` the system prompt, unless it is already. Needs an open step.
    pub fn set_system_prompt(&mut self, prompt: &str) {
        let surface = self.state.surface();
        if !surface.is_empty() && self.state.system_prompt() == prompt {
            return;
        }
        let data = InStep { at: self.state.at, data: json!({"message": Message::system(prompt)}) };
        let mut systems = surface.iter().filter(|(_, message)| message.role == Role::System);
        let (op, cites) = match (systems.next(), systems.next()) {
            (Some(&(seq, _)), None) => {
                (json!({"op": "replace", "startSeq": seq, "endSeq": seq}), Some(seq))
            }
            // The format allows none once the history has begun without one.
            (None, _) if !surface.is_empty() => return,
            _ => ("append".into(), None),
        };
        self.write("system/message", data, Some(op), cites);
    }

    pub fn user_message(&mut self, message: &Message) -> u64 {
        self.write("user/message", message, Some("append".into()), None)
    }

    /// Sets the title: one taken from the prompt at `from_prompt`, or else one chosen by the user.
    pub fn title(&mut self, title: &str, from_prompt: Option<u64>) {
        let kind = if from_prompt.is_some() { "fallback" } else { "user" };
        let seqs = from_prompt.as_slice();
        self.event(
            "session/title",
            json!({"title": title, "messageSeqs": seqs, "source": {"kind": kind}}),
        );
    }

    /// Ends an attempt, and returns the seq of its event.
    pub fn settle(&mut self, attempt: &Settled<'_>) -> u64 {
        self.unsaved.settles_attempt = true;
        match attempt.message {
            Some(_) => self.step_message("assistant/message", attempt, None),
            None => self.step_event("assistant/attempt", attempt),
        }
    }

    /// Records that a call is about to run. `extra` holds further keys for its data.
    pub fn tool_call(&mut self, call: &ToolCall, extra: Map<String, Value>) -> u64 {
        let mut data = Map::new();
        for (key, value) in
            [("callId", &call.id), ("name", &call.name), ("arguments", &call.arguments)]
        {
            data.insert(key.to_owned(), value.as_str().into());
        }
        data.extend(extra);
        self.step_event("tool/call", data)
    }

    /// Answers an open call. `error` is the name and code of a failure that is not the tool's own.
    pub fn tool_result(&mut self, message: &Message, error: Option<(&str, &str)>) {
        let call_id = message.tool_call_id.as_ref();
        let open =
            self.state.open_calls.iter().find(|open| Some(&open.call.id) == call_id).cloned();
        let cites = open
            .map(|open| open.logged_at.unwrap_or_else(|| self.tool_call(&open.call, Map::new())));
        let mut data = json!({"message": message});
        if let Some((name, code)) = error {
            data["error"] = json!({"name": name, "code": code});
        }
        self.step_message("tool/result", data, cites);
    }

    /// Ends the open step, if any, first giving each call that has no result one that says so.
    pub fn end_step(&mut self) {
        self.close_step("interrupted");
    }

    fn close_step(&mut self, cause: &str) {
        if self.state.step_open {
            self.close_open_calls(cause);
            self.event("step/end", self.state.at);
        }
    }

    pub(crate) fn forget_open_calls(&mut self) {
        self.state.open_calls.clear();
    }

    pub(crate) fn close_open_calls(&mut self, cause: &str) {
        const UNKNOWN: &str = "The turn ended before this call's result was recorded. It may or \
                               may not have taken effect; check before repeating it.";
        for open in self.state.open_calls.clone() {
            let mut result = Message::tool_result(&open.call.id, vec![Block::text(UNKNOWN)], true);
            let seq = self.state.next_seq + u64::from(open.logged_at.is_none());
            result.id = format!("{cause}-tool-result-{}-{seq}", open.call.id);
            self.tool_result(&result, Some(("ToolOutcomeUnknownError", "TOOL_OUTCOME_UNKNOWN")));
        }
    }

    /// Ends the open turn, if any, and its step.
    pub fn end_turn(&mut self, end: &TurnEnd) {
        if self.state.turn_open {
            self.close_step(if *end == TurnEnd::Forked { "forked" } else { "interrupted" });
            self.event("turn/end", json!({"turn": self.state.at.turn, "reason": end.to_json()}));
        }
    }

    /// Closes whatever a crash left open. `rescued` is the attempt that was in flight.
    pub fn repair(&mut self, rescued: &[Record]) {
        let last_chunk = rescued.last().and_then(|record| match record {
            Record::Chunk(timed) => Some(timed.time),
            Record::Run(run) => run.times().last().copied(),
        });
        self.freeze_time(Some(last_chunk.unwrap_or(self.state.last_time)));
        if self.state.step_open && !rescued.is_empty() {
            self.settle(&Settled::failed(rescued));
        }
        if self.state.compaction_open {
            self.event("session/end-seed", Map::new());
        }
        self.end_turn(&TurnEnd::Interrupted);
        self.freeze_time(None);
    }

    /// Marks everything so far as inherited by a fork, which starts idle.
    pub(crate) fn end_inheritance(&mut self) {
        self.freeze_time((self.state.next_seq > 0).then_some(self.state.last_time));
        self.event("session/end-seed", json!({"inherited": true}));
        self.end_turn(&TurnEnd::Forked);
        // The parent answers the prompts that were waiting; the fork must not do so again.
        for inbox in [Inbox::NextTurn, Inbox::NextStep] {
            self.withdraw(inbox, 0..self.state.inbox(inbox).len());
        }
    }
}
