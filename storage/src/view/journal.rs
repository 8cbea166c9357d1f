//! Writes v4 events in an order that upstream loads. Each one is read back into the [`State`], so
//! a writer's idea of a session is always what a later reader's will be.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::charge::day_of;
use super::repair::last_chunk_time;
use super::{Append, Charge, OpenCall, Reader, State, Used};
use crate::codec::Streams;
use crate::log::{
    Attempt, CallError, CallStarted, EndSeed, Event, EventType, Executor, HeaderReason, Inbox,
    LoggedEvent, Position, RequestContext, RequestHeader, RequestSetup, Row, Splice, StepMessage,
    SurfaceOp, Title, TitleSource, ToolResult, TurnEnd, TurnEnded, TurnStarted, UserMessage,
};
use crate::model::{Block, Message, Record, Role, ToolCall, Usage};
use crate::{json, now_ms};

/// A session's state, and the events added to it that are not stored yet.
pub struct Journal {
    pub(super) state: State,
    unsaved: Append,
    /// Set while writing events that reuse an earlier time.
    frozen_time: Option<i64>,
    next_annex: Option<String>,
}

/// How an attempt ended.
pub struct Settled<'a> {
    pub message: Option<&'a Message>,
    pub interrupted: bool,
    pub usage: Option<&'a Usage>,
    pub stream: &'a [Record],
}

impl<'a> Settled<'a> {
    pub fn failed(stream: &'a [Record]) -> Self {
        Self { message: None, interrupted: false, usage: None, stream }
    }

    /// The type of the event that will settle the attempt.
    pub fn event_type(&self) -> EventType {
        match self.message {
            Some(_) => EventType::AssistantMessage,
            None => EventType::AssistantAttempt,
        }
    }
}

impl Journal {
    pub fn new(session_id: &str, state: State) -> Self {
        Self {
            unsaved: Append::new(session_id, state.next_seq),
            state,
            frozen_time: None,
            next_annex: None,
        }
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
        let next = Append { fence: self.unsaved.fence, ..next };
        std::mem::replace(&mut self.unsaved, next)
    }

    /// Gives the coming events this time, or with `None` the wall clock's.
    pub fn freeze_time(&mut self, time: Option<i64>) {
        self.frozen_time = time;
    }

    /// Writes an event, and returns its seq. Its message, if any, goes at the end of the history.
    ///
    /// # Panics
    /// On [`Event::Other`] and [`Event::Unreadable`], which have no data to write.
    pub fn write(&mut self, event: Event) -> u64 {
        let surface_op = event.message().map(|_| SurfaceOp::Append);
        self.write_citing(event, surface_op, Vec::new())
    }

    pub(super) fn write_citing(
        &mut self,
        event: Event,
        surface_op: Option<SurfaceOp>,
        source_event_seqs: Vec<u64>,
    ) -> u64 {
        let seq = self.state.next_seq;
        let time = self.frozen_time.unwrap_or_else(now_ms);
        let line =
            json::to_string(&LoggedEvent { seq, time, event, source_event_seqs, surface_op });
        self.push_line(line);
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

    pub fn start_turn(&mut self) {
        self.write(Event::TurnStart(TurnStarted { turn: self.state.at.turn + 1 }));
    }

    pub fn start_step(&mut self) {
        self.write(Event::StepStart(Position { step: self.state.at.step + 1, ..self.state.at }));
    }

    /// Sees to it that a step is open which has had no answer.
    pub fn await_answer(&mut self, system: &str) {
        if self.state.step_answered {
            self.end_step();
        }
        if !self.state.turn_open {
            self.start_turn();
        }
        if !self.state.step_open {
            self.start_step();
            self.set_system_prompt(system);
        }
    }

    pub fn enqueue(&mut self, target: Inbox, prompt: Message) {
        let start = self.state.inbox(target).len();
        let splice =
            Splice { target, start, removed_count: None, inserted: vec![prompt], outcome: None };
        self.write(Event::Splice(splice));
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
            self.write(Event::Splice(splice));
        }
    }

    /// Makes `prompt` the system prompt, unless it is already. Needs an open step.
    pub fn set_system_prompt(&mut self, prompt: &str) {
        let surface = self.state.surface();
        if !surface.is_empty() && self.state.system_prompt() == prompt {
            return;
        }
        let mut systems = surface.iter().filter(|(_, message)| message.role == Role::System);
        let (op, cites) = match (systems.next(), systems.next()) {
            (Some(&(seq, _)), None) => (SurfaceOp::Replace { start: seq, end: seq }, Some(seq)),
            // The format allows none once the history has begun without one.
            (None, _) if !surface.is_empty() => return,
            _ => (SurfaceOp::Append, None),
        };
        let Position { turn, step } = self.state.at;
        let message = Arc::new(Message::system(prompt));
        self.write_citing(
            Event::SystemMessage(StepMessage { turn, step, message }),
            Some(op),
            Vec::from_iter(cites),
        );
    }

    /// Writes the request's header and context, unless the log's latest still hold.
    pub fn set_request_header(
        &mut self,
        header: RequestSetup,
        chosen: Option<Map<String, Value>>,
        system_changed: bool,
    ) {
        let route_of = |RequestSetup { config, .. }: &RequestSetup| RequestContext {
            provider: config.provider.clone(),
            model: config.model.clone(),
        };
        let latest = self.state.request_header.as_ref();
        let reason = match latest {
            None => HeaderReason::Initial,
            Some(latest) if latest.header != header || latest.chosen != chosen => {
                HeaderReason::Change
            }
            Some(_) if system_changed => HeaderReason::Series,
            Some(_) => return,
        };
        let context = route_of(&header);
        let rerouted = latest.is_none_or(|latest| route_of(&latest.header) != context);
        self.write(Event::RequestHeader(RequestHeader { header, reason, chosen }));
        if rerouted {
            self.write(Event::RequestContext(context));
        }
    }

    pub fn user_message(&mut self, message: &Message) -> u64 {
        self.write(Event::UserMessage(UserMessage(Arc::new(message.clone()))))
    }

    /// Sets the title: one taken from the prompt at `from_prompt`, or else one chosen by the user.
    pub fn title(&mut self, title: &str, from_prompt: Option<u64>) {
        let kind = if from_prompt.is_some() { "fallback" } else { "user" };
        self.write(Event::Title(Title {
            title: title.to_owned(),
            message_seqs: Vec::from_iter(from_prompt),
            source: TitleSource { kind: kind.to_owned() },
        }));
    }

    /// What to keep with the next attempt to be settled.
    pub fn set_annex(&mut self, annex: Option<String>) {
        self.next_annex = annex;
    }

    /// Ends an attempt, and returns the seq of its event.
    pub fn settle(&mut self, settled: &Settled<'_>) -> u64 {
        self.unsaved.settles_attempt = true;
        self.unsaved
            .annexes
            .extend(self.next_annex.take().map(|annex| (self.state.next_seq, annex)));
        let attempt = Attempt {
            at: self.state.at,
            message: settled.message.cloned().map(Arc::new),
            interrupted: settled.interrupted,
            usage: settled.usage.cloned(),
            stream: settled.stream.to_vec(),
            stream_fault: None,
        };
        self.write(match settled.event_type() {
            EventType::AssistantMessage => Event::AssistantMessage(attempt),
            _ => Event::AssistantAttempt(attempt),
        })
    }

    /// Enters a call to a model in the usage ledger, with the next commit.
    pub fn charge(&mut self, provider: &str, model: &str, used: Used) {
        let day = day_of(self.frozen_time.unwrap_or_else(now_ms));
        let (provider, model) = (provider.to_owned(), model.to_owned());
        self.unsaved.charges.push(Charge { day, provider, model, used });
    }

    /// The same for an attempt of the open step, before it is settled.
    pub fn charge_attempt(&mut self, stream: &[Record]) {
        let used = Used::by_attempt(stream, || self.state.estimated_prompt());
        let route = self.state.request_header.as_ref().map(|request| request.header.config.clone());
        let route = route.unwrap_or_default();
        self.charge(&route.provider, &route.model, used);
    }

    /// Records that a call is about to run.
    pub fn tool_call(&mut self, call: &ToolCall, executor: Option<Executor>) -> u64 {
        let Position { turn, step } = self.state.at;
        let ToolCall { id: call_id, name, arguments } = call.clone();
        self.write(Event::ToolCall(CallStarted { turn, step, call_id, name, arguments, executor }))
    }

    /// Answers an open call. `error` is the name and code of a failure that is not the tool's own.
    pub fn tool_result(&mut self, message: &Message, error: Option<(&str, &str)>) {
        let call_id = message.tool_call_id.as_ref();
        let open =
            self.state.open_calls.iter().find(|open| Some(&open.call.id) == call_id).cloned();
        let cites =
            open.map(|open| open.logged_at.unwrap_or_else(|| self.tool_call(&open.call, None)));
        let result = ToolResult {
            turn: self.state.at.turn,
            step: self.state.at.step,
            message: Arc::new(message.clone()),
            error: error.map(|(name, code)| CallError { name: name.into(), code: code.into() }),
        };
        self.write_citing(
            Event::ToolResult(result),
            Some(SurfaceOp::Append),
            Vec::from_iter(cites),
        );
    }

    /// Ends the open step, if any, first giving each call that has no result one that says so.
    pub fn end_step(&mut self) {
        self.close_step("interrupted");
    }

    fn close_step(&mut self, cause: &str) {
        if self.state.step_open {
            self.close_open_calls(cause);
            self.write(Event::StepEnd(self.state.at));
        }
    }

    pub(crate) fn forget_open_calls(&mut self) {
        self.state.open_calls.clear();
    }

    pub(crate) fn close_open_calls(&mut self, cause: &str) {
        for open in self.state.open_calls.clone() {
            self.close_call(&open, cause);
        }
    }

    /// Answers a call that may have run. `cause` starts the id of the result.
    pub fn close_call(&mut self, open: &OpenCall, cause: &str) {
        const UNKNOWN: &str = "This call was cut off before its result was recorded. It may or \
                               may not have taken effect; check before repeating it.";
        let mut result = Message::tool_result(&open.call.id, vec![Block::text(UNKNOWN)], true);
        let seq = self.state.next_seq + u64::from(open.logged_at.is_none());
        result.id = format!("{cause}-tool-result-{}-{seq}", open.call.id);
        self.tool_result(&result, Some(("ToolOutcomeUnknownError", "TOOL_OUTCOME_UNKNOWN")));
    }

    /// Ends the open turn, if any, and its step.
    pub fn end_turn(&mut self, end: &TurnEnd) {
        if self.state.turn_open {
            self.close_step(if *end == TurnEnd::Forked { "forked" } else { "interrupted" });
            self.write(Event::TurnEnd(TurnEnded { turn: self.state.at.turn, reason: end.clone() }));
        }
    }

    /// Gives up a summary that was left open, since none may cross the end of a turn.
    pub(crate) fn void_summary(&mut self) {
        if self.state.open_summary.is_some() {
            self.write(Event::EndSeed(EndSeed { inherited: false }));
        }
    }

    /// Closes whatever a crash left open. `rescued` is the attempt that was in flight.
    pub fn repair(&mut self, rescued: &[Record]) {
        self.freeze_time(Some(last_chunk_time(rescued).unwrap_or(self.state.last_time)));
        if self.state.step_open && !rescued.is_empty() {
            self.charge_attempt(rescued);
            self.settle(&Settled::failed(rescued));
        }
        self.void_summary();
        self.end_turn(&TurnEnd::Interrupted);
        self.freeze_time(None);
    }

    /// Marks everything so far as inherited by a fork, which starts idle.
    pub(crate) fn end_inheritance(&mut self) {
        self.freeze_time((self.state.next_seq > 0).then_some(self.state.last_time));
        self.write(Event::EndSeed(EndSeed { inherited: true }));
        self.end_turn(&TurnEnd::Forked);
        // The parent answers the prompts that were waiting; the fork must not do so again.
        for inbox in [Inbox::NextTurn, Inbox::NextStep] {
            self.withdraw(inbox, 0..self.state.inbox(inbox).len());
        }
    }
}
