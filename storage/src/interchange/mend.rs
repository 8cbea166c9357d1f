//! Makes the surviving rows of a damaged log into one that loads: renumbered, with the turns,
//! steps and tool calls that were lost put back, and without events that have lost their meaning.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::reports::Notes;
use crate::codec::Streams;
use crate::json::{self, Object};
use crate::log::{Event, EventType, Row, RowClass, SurfaceOp, Version};
use crate::model::Message;
use crate::view::{Inbox, Journal, Position, Reader, State, TurnEnd};

/// A turn or step number further ahead than this is itself damage.
const MOST_FILLED: u64 = 10_000;

/// Why an event is dropped.
type Unplaceable = &'static str;

pub(super) struct Mender {
    version: Version,
    journal: Journal,
    /// The old seqs of each kept row, and its new first seq.
    moved: Vec<(Range<u64>, u64)>,
    /// The latest retry of each chain.
    retries: HashMap<String, u64>,
    /// The open summary has its text.
    has_summary: bool,
}

impl Mender {
    pub fn new(version: u8) -> Self {
        let journal = Journal::new("", State::default());
        Self {
            version: Version(version),
            journal,
            moved: Vec::new(),
            retries: HashMap::new(),
            has_summary: false,
        }
    }

    /// The lines that take the place of the row whose first event had `old_seq`.
    pub fn mend(&mut self, line: u64, old_seq: u64, text: &str, notes: &mut Notes) -> Vec<String> {
        let (Ok(row), Some(mut event)) = (Row::parse(text), Object::parse(text)) else {
            return Vec::new();
        };
        self.journal.freeze_time(Some(row.time));
        let placed = self.make_room(&row, &mut event).and_then(|()| self.remap(&row, &mut event));
        for added in &self.journal.unsaved().lines {
            let kind = Row::parse(added).map(|added| added.kind).unwrap_or_default();
            notes.push(format!("line {line}: added a {kind} before it, in place of a lost one"));
        }
        match placed {
            Ok(()) => {
                let seq = self.journal.state().next_seq;
                event.set(if row.class == RowClass::Packed { "seq0" } else { "seq" }, &seq);
                self.moved.push((old_seq..old_seq + row.span, seq));
                self.journal.push_line(json::to_string(&event));
            }
            Err(cause) => notes.push(format!("dropped line {line} ({}): {cause}", row.kind)),
        }
        // Only v4 results can be made up; readers of older logs cope with an unanswered call.
        if !self.version.is_current() {
            self.journal.forget_open_calls();
        }
        self.journal.take().lines
    }

    /// Writes whatever must come before the row.
    fn make_room(&mut self, row: &Row<'_>, event: &mut Object) -> Result<(), Unplaceable> {
        let at: Position = json::parse(row.data).unwrap_or_default();
        let replaces = matches!(row.surface_op, Some(SurfaceOp::Replace { .. }));
        let in_step = at.step > 0 && at.turn > 0;
        match Reader::new(Streams::Omit).event(row) {
            Event::TurnStart(started) => self.before_turn(started.turn),
            Event::TurnEnd(_) => {
                self.open_turn(at.turn)?;
                self.journal.end_step();
                self.journal.void_summary();
                Ok(())
            }
            Event::StepStart(_) => self.before_step(at),
            Event::StepEnd(_) => {
                self.open_step(at).map(|()| self.journal.close_open_calls("interrupted"))
            }
            Event::UserMessage(prompt) => {
                self.before_user_message(&prompt.0);
                Ok(())
            }
            Event::SystemMessage(_) | Event::DeveloperMessage(_) => self.open_step(at),
            Event::ToolResult(_) if replaces => Ok(()),
            Event::ToolResult(result) => {
                self.open_step(at)?;
                self.before_tool_result(&result.message, event)
            }
            Event::AssistantMessage(_) | Event::AssistantAttempt(_) => {
                self.open_step(at).map(|()| self.begin_surface())
            }
            Event::ToolCall(call) => {
                self.open_step(at)?;
                let calls = &self.journal.state().open_calls;
                let is_pending = calls
                    .iter()
                    .any(|open| open.call.id == call.call_id && open.logged_at.is_none());
                require(
                    is_pending || !self.version.is_current(),
                    "the message that made the call is lost",
                )
            }
            Event::Splice(splice) => {
                let queued = self.journal.state().inbox(splice.target).len();
                let end = splice.start.saturating_add(splice.removed_count.unwrap_or(0));
                require(end <= queued, "the prompt that it takes is lost")
            }
            Event::RequestHeader(_) | Event::RequestContext(_) => {
                require(self.journal.state().turn_open, "its turn is lost")
            }
            Event::Retry(retry) => {
                self.open_step(at)?;
                self.check_retry(retry.retry_id, retry.retry, 1)
            }
            Event::RetryStarted(started) => {
                self.open_step(at)?;
                self.check_retry(started.retry_id, started.retry, 0)
            }
            Event::SummaryStart(_) => {
                self.journal.void_summary();
                self.has_summary = false;
                Ok(())
            }
            Event::Summary(_) => {
                self.require_open_summary()?;
                self.has_summary = true;
                Ok(())
            }
            Event::SummaryEnd(_) => {
                self.require_open_summary()?;
                if !self.has_summary {
                    mark_summary_lost(event);
                }
                self.has_summary = false;
                Ok(())
            }
            Event::Prune(_) => {
                self.has_summary = false;
                Ok(())
            }
            _ if in_step && row.class.is_stream() => self.open_step(at),
            _ => Ok(()),
        }
    }

    fn before_turn(&mut self, turn: u64) -> Result<(), Unplaceable> {
        let ahead = turn.saturating_sub(self.journal.state().at.turn);
        require((1..=MOST_FILLED).contains(&ahead), "its turn is out of order")?;
        self.journal.void_summary();
        self.journal.end_turn(&TurnEnd::Interrupted);
        for _ in 1..ahead {
            self.journal.start_turn();
            self.journal.end_turn(&TurnEnd::Interrupted);
        }
        Ok(())
    }

    fn open_turn(&mut self, turn: u64) -> Result<(), Unplaceable> {
        let state = self.journal.state();
        if !state.turn_open || state.at.turn != turn {
            self.before_turn(turn)?;
            self.journal.start_turn();
        }
        Ok(())
    }

    fn before_step(&mut self, at: Position) -> Result<(), Unplaceable> {
        self.open_turn(at.turn)?;
        let ahead = at.step.saturating_sub(self.journal.state().at.step);
        require((1..=MOST_FILLED).contains(&ahead), "its step is out of order")?;
        self.journal.end_step();
        for _ in 1..ahead {
            self.journal.start_step();
            self.journal.end_step();
        }
        Ok(())
    }

    fn open_step(&mut self, at: Position) -> Result<(), Unplaceable> {
        let state = self.journal.state();
        if !state.step_open || state.at != at {
            self.before_step(at)?;
            self.journal.start_step();
        }
        Ok(())
    }

    /// From v3 on, the first message must be the system's.
    fn begin_surface(&mut self) {
        if self.version.has_system_messages() && self.journal.state().surface().is_empty() {
            if !self.journal.state().turn_open {
                self.journal.start_turn();
            }
            if !self.journal.state().step_open {
                self.journal.start_step();
            }
            self.journal.set_system_prompt("");
        }
    }

    /// A prompt left in its queue would be answered a second time.
    fn before_user_message(&mut self, message: &Message) {
        for inbox in [Inbox::NextTurn, Inbox::NextStep] {
            if let Some(at) =
                self.journal.state().inbox(inbox).iter().position(|queued| queued.id == message.id)
            {
                self.journal.remove_prompts(inbox, at..at + 1, None);
            }
        }
        self.begin_surface();
    }

    fn before_tool_result(
        &mut self,
        message: &Message,
        event: &mut Object,
    ) -> Result<(), Unplaceable> {
        if !self.version.is_current() {
            return Ok(());
        }
        let calls = &self.journal.state().open_calls;
        let open = calls.iter().find(|open| Some(&open.call.id) == message.tool_call_id.as_ref());
        let open = open.cloned().ok_or("the message that made the call is lost")?;
        if open.logged_at.is_none() {
            let call = self.journal.tool_call(&open.call, None);
            // Stands in for the old seq, which `remap` would find lost.
            let old_seq = self.moved.last().map_or(0, |(seqs, _)| seqs.end);
            self.moved.push((old_seq..old_seq + 1, call));
            event.set("sourceEventSeqs", &[old_seq]);
        }
        Ok(())
    }

    /// The event's `number` must be `ahead` of the latest in its chain.
    fn check_retry(&mut self, chain: String, number: u64, ahead: u64) -> Result<(), Unplaceable> {
        let latest = self.retries.entry(chain).or_default();
        let follows = number > 0 && number == *latest + ahead;
        let has_request = self.journal.state().request_header.is_some();
        require(has_request && follows, "an earlier event of its retry is lost")?;
        *latest = number;
        Ok(())
    }

    fn require_open_summary(&self) -> Result<(), Unplaceable> {
        require(self.journal.state().open_summary.is_some(), "the start of its summary is lost")
    }

    fn new_seq(&self, old: u64) -> Option<u64> {
        let (seqs, first) =
            self.moved.get(self.moved.partition_point(|(seqs, _)| seqs.end <= old))?;
        seqs.contains(&old).then(|| first + old - seqs.start)
    }

    /// Points the event's references at the new seqs.
    fn remap(&self, row: &Row<'_>, event: &mut Object) -> Result<(), Unplaceable> {
        const LOST: Unplaceable = "an event that it refers to is lost";
        if let Some(old) = event.get::<Value>("sourceEventSeqs") {
            match self.remap_list(&old) {
                new if new.is_empty() && !self.version.has_chunk_events() => {
                    event.remove("sourceEventSeqs")
                }
                new if old != Value::from(&new[..]) => event.set("sourceEventSeqs", &new),
                _ => {}
            }
        }
        if let (Some(SurfaceOp::Replace { start, end }), Some(mut op)) =
            (row.surface_op, event.get::<Value>("surfaceOp"))
        {
            let bounds = self.new_seq(start).zip(self.new_seq(end));
            if bounds.and_then(|(start, end)| self.journal.state().span_of(start, end)).is_some() {
                self.remap_members(&mut op, &["start", "end", "startSeq", "endSeq"]).ok_or(LOST)?;
            } else {
                require(!row.is(EventType::ToolResult), LOST)?;
                op = "append".into();
            }
            event.set("surfaceOp", &op);
        }
        let Some(mut data) = event.object("data") else { return Ok(()) };
        for key in [
            "messageSeqs",
            "shadowedSeqs",
            "shadowedRange",
            "sourceEventSeq",
            "headerSeq",
            "throughSeq",
            "targets",
        ] {
            let Some(mut value) = data.get::<Value>(key) else { continue };
            match (key, &mut value) {
                ("targets", Value::Array(targets)) => {
                    targets
                        .iter_mut()
                        .try_for_each(|target| self.remap_members(target, &["seq"]))
                        .ok_or(LOST)?;
                }
                (_, Value::Array(old)) if !old.is_empty() => {
                    let new = self.remap_list(&value);
                    require(!new.is_empty(), LOST)?;
                    value = new.into();
                }
                (_, Value::Number(old)) => {
                    value = old.as_u64().and_then(|old| self.new_seq(old)).ok_or(LOST)?.into()
                }
                _ => self.remap_members(&mut value, &["start", "end"]).ok_or(LOST)?,
            }
            data.set(key, &value);
            event.set("data", &data);
        }
        Ok(())
    }

    /// A list of seqs and `[first, last]` pairs as a flat one, without those that are lost.
    fn remap_list(&self, list: &Value) -> Vec<u64> {
        let range = |item: &Value| {
            Some(
                item.as_u64().or(item[0].as_u64())?
                    ..item.as_u64().or(item[1].as_u64())?.saturating_add(1),
            )
        };
        let ranges = list.as_array().into_iter().flatten().filter_map(range);
        let within = |range: Range<u64>| {
            let first = self.moved.partition_point(|(seqs, _)| seqs.end <= range.start);
            let rows =
                self.moved[first..].iter().take_while(move |(seqs, _)| seqs.start < range.end);
            rows.flat_map(move |(seqs, new)| {
                (seqs.start.max(range.start)..seqs.end.min(range.end))
                    .map(move |old| new + old - seqs.start)
            })
        };
        // Ranges that repeat could name far more events than there are.
        ranges.flat_map(within).take(self.journal.state().next_seq as usize).collect()
    }

    fn remap_members(&self, object: &mut Value, keys: &[&str]) -> Option<()> {
        for key in keys {
            if let Some(member) = object.get_mut(key) {
                *member = self.new_seq(member.as_u64()?)?.into();
            }
        }
        Some(())
    }
}

/// Upstream accepts the end of a summary that has no text only if it gives an error.
fn mark_summary_lost(event: &mut Object) {
    if let Some(mut data) = event.object("data") {
        let error = data.get("error").unwrap_or_else(|| Value::from("the summary was lost"));
        data.set("error", &error);
        event.set("data", &data);
    }
}

fn require(holds: bool, otherwise: Unplaceable) -> Result<(), Unplaceable> {
    if holds { Ok(()) } else { Err(otherwise) }
}
