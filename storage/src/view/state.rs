//! Where a conversation stands after some prefix of its log.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Entry, estimate};
use crate::log::{
    Adjustment, CallStarted, EndSeed, Event, ImagePlace, Inbox, Notice, Position, RequestHeader,
    Splice, StepMessage, SummaryEdge, SurfaceOp, ToolResult, TurnEnd, TurnStarted, UserMessage,
};
use crate::model::{Failure, Message, Role, ToolCall};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub next_seq: u64,
    pub last_time: i64,
    /// The latest turn and step, open or not.
    pub at: Position,
    pub turn_open: bool,
    /// The seq of the latest turn's first event.
    pub turn_started_at: u64,
    pub step_open: bool,
    /// The open step has had its answer.
    pub step_answered: bool,
    /// The open step's latest retry at each provider: the id of its chain, and its number.
    pub retries: HashMap<String, (String, u64)>,
    /// The open step's tool calls that have no result yet.
    pub open_calls: Vec<OpenCall>,
    pub title: Option<String>,
    /// The latest one.
    pub request_header: Option<RequestHeader>,
    /// The first event that changes what the model sees in a way that we cannot read.
    pub unreadable: Option<(u64, String)>,
    /// Those in force, each with the seq of its notice.
    pub adjustments: Vec<(u64, Adjustment)>,
    /// Every image that an adjustment has left out, in force or not.
    pub refused_images: HashSet<ImagePlace>,
    /// Why the latest turn to end did so, if it failed.
    pub last_failure: Option<Failure>,
    /// The latest event that changed what the model sees other than at its end.
    pub rewritten_at: u64,
    /// The seq of the latest answer that has usage, and how many tokens its prompt had.
    pub counted_prompt: Option<(u64, u64)>,
    /// The seq and the data of the event that began a summary which has not ended.
    pub(crate) open_summary: Option<(u64, SummaryEdge)>,
    /// Roughly how many tokens of messages were read for this state, only to be replaced.
    #[serde(skip)]
    pub(crate) replaced_tokens: u64,
    next_turn: Vec<Message>,
    next_step: Vec<Message>,
    surface: Vec<(u64, Arc<Message>)>,
    /// For the first message that each retry took back, the seq of the event in its place.
    stand_ins: HashMap<u64, u64>,
    rpc_ids: HashMap<String, EarlierPrompt>,
    call_ids: Arc<HashSet<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenCall {
    pub call: ToolCall,
    /// The seq of its `tool/call` event, once there is one.
    pub logged_at: Option<u64>,
}

/// The prompt or the retry that an `rpcId` was first used for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EarlierPrompt {
    pub id: String,
    /// The first event that holds it.
    pub seq: u64,
    /// `None` for a retry.
    fingerprint: Option<u64>,
}

impl EarlierPrompt {
    pub fn is(&self, inbox: Inbox, prompt: &Message) -> bool {
        self.fingerprint == Some(fingerprint(inbox, prompt))
    }

    pub fn is_retry(&self) -> bool {
        self.fingerprint.is_none()
    }
}

/// Tells prompts apart without keeping them. Another build may hash differently.
pub(super) fn fingerprint(inbox: Inbox, prompt: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    (inbox, &prompt.content).hash(&mut hasher);
    hasher.finish()
}

impl State {
    pub fn inbox(&self, inbox: Inbox) -> &[Message] {
        match inbox {
            Inbox::NextTurn => &self.next_turn,
            Inbox::NextStep => &self.next_step,
        }
    }

    pub fn waiting_prompts(&self) -> usize {
        self.next_turn.len() + self.next_step.len()
    }

    pub fn earlier_use(&self, rpc_id: Option<&String>) -> Option<&EarlierPrompt> {
        self.rpc_ids.get(rpc_id?)
    }

    /// Where on the surface event `seq` is or, if a retry began there, whatever took its place.
    pub fn position_of(&self, seq: u64) -> Option<usize> {
        let latest =
            std::iter::successors(Some(seq), |seq| self.stand_ins.get(seq).copied()).last();
        self.surface.iter().rposition(|(seq, _)| Some(*seq) == latest)
    }

    /// Whether a retry has gone back to before event `seq`.
    pub fn was_taken_back(&self, seq: u64) -> bool {
        self.stand_ins.iter().any(|(first, retry)| *first < seq && seq < *retry)
    }

    /// The id of every tool call so far, inherited and replaced ones included.
    pub fn call_ids(&self) -> &Arc<HashSet<String>> {
        &self.call_ids
    }

    /// The messages that the model sees, each with its seq, after replacements.
    pub fn surface(&self) -> &[(u64, Arc<Message>)] {
        &self.surface
    }

    /// The system prompt in force. Up to v2 it is part of the request header.
    pub fn system_prompt(&self) -> String {
        let latest = self.surface.iter().rev().find(|(_, message)| message.role == Role::System);
        match (latest, &self.request_header) {
            (Some((_, message)), _) => message.text(),
            (None, Some(request)) => request.header.system.clone().unwrap_or_default(),
            (None, None) => String::new(),
        }
    }

    pub fn apply(&mut self, entry: Entry) {
        self.note_retry(&entry);
        let Entry { seq, time, op, event } = entry;
        self.next_seq = seq + 1;
        self.last_time = time;
        match event {
            Event::TurnStart(TurnStarted { turn }) => {
                self.at = Position { turn, step: 0 };
                (self.turn_open, self.turn_started_at) = (true, seq);
            }
            Event::TurnEnd(ended) => {
                self.last_failure = match ended.reason {
                    TurnEnd::Error(failure) => Some(failure),
                    _ => None,
                };
                self.close_step();
                self.turn_open = false;
            }
            Event::StepStart(at) => {
                self.at.step = at.step;
                self.step_open = true;
            }
            Event::StepEnd(_) => self.close_step(),
            Event::UserMessage(UserMessage(message))
            | Event::SystemMessage(StepMessage { message, .. })
            | Event::DeveloperMessage(StepMessage { message, .. })
            | Event::ToolResult(ToolResult { message, .. }) => {
                if op == SurfaceOp::Append {
                    self.close_call_answered_by(&message);
                }
                self.place(seq, message, op);
            }
            Event::AssistantMessage(attempt) | Event::AssistantAttempt(attempt) => {
                let Some(message) = attempt.message else { return };
                self.step_answered = true;
                if let Some(tokens) = attempt.usage.and_then(|usage| usage.prompt_tokens()) {
                    self.counted_prompt = Some((seq, tokens));
                }
                for call in message.tool_calls() {
                    Arc::make_mut(&mut self.call_ids).insert(call.id.clone());
                    self.open_calls.push(OpenCall { call: call.clone(), logged_at: None });
                }
                self.place(seq, message, op);
            }
            Event::ToolCall(CallStarted { call_id, .. }) => {
                let mut calls = self.open_calls.iter_mut().filter(|open| open.logged_at.is_none());
                if let Some(open) = calls.find(|open| open.call.id == call_id) {
                    open.logged_at = Some(seq);
                }
            }
            Event::RequestHeader(header) => self.set_header(seq, header),
            Event::Notice(Notice { adjustment, .. }) => {
                if let Some(adjustment) = adjustment {
                    if let Adjustment::Images { images } = &adjustment {
                        self.refused_images.extend(images.iter().cloned());
                    }
                    self.rewritten_at = seq;
                    self.adjustments.push((seq, adjustment));
                }
            }
            Event::Splice(splice) => self.splice(seq, splice),
            Event::Title(named) => self.title = Some(named.title),
            Event::ImageOffload(offload) => {
                self.rewritten_at = seq;
                for target in offload.targets {
                    self.offload(target.seq, &target.image_indexes);
                }
            }
            Event::SummaryStart(start) => self.open_summary = Some((seq, start)),
            Event::SummaryEnd(_) => self.open_summary = None,
            Event::Retry(retry) => {
                self.retries.insert(retry.provider, (retry.retry_id, retry.retry));
            }
            Event::EndSeed(EndSeed { inherited }) => {
                self.open_summary = None;
                // A prompt sent to the parent is a new prompt to its fork.
                if inherited {
                    self.rpc_ids.clear();
                }
            }
            Event::Unreadable { kind } => {
                self.unreadable.get_or_insert((seq, kind));
            }
            Event::RequestContext(_)
            | Event::RequestSent(_)
            | Event::ResponseReceived(_)
            | Event::RetryStarted(_)
            | Event::Summary(_)
            | Event::Prune(_)
            | Event::Other => {}
        }
    }

    fn note_retry(&mut self, entry: &Entry) {
        let Some(message) = entry.event.message() else { return };
        let start = entry.rewinds_to();
        self.stand_ins.extend(start.filter(|start| *start < entry.seq).map(|it| (it, entry.seq)));
        if let Some(rpc_id) = &message.source.rpc_id
            && (start.is_some() || message.is_retry_mark())
        {
            let retry = EarlierPrompt { id: message.id.clone(), seq: entry.seq, fingerprint: None };
            self.rpc_ids.entry(rpc_id.clone()).or_insert(retry);
        }
    }

    /// Another model or other settings may take what was refused, so adjustments end here.
    fn set_header(&mut self, seq: u64, new: RequestHeader) {
        let before = self.adjustments.len();
        self.adjustments.retain(|(_, it)| matches!(it, Adjustment::Messages { .. }));
        let shows_the_same = self.request_header.as_ref().is_some_and(|old| {
            old.header.tools == new.header.tools && old.header.system == new.header.system
        });
        if !shows_the_same || self.adjustments.len() < before {
            self.rewritten_at = seq;
        }
        self.request_header = Some(new);
    }

    fn close_step(&mut self) {
        (self.step_open, self.step_answered) = (false, false);
        self.retries.clear();
        self.open_calls.clear();
    }

    fn close_call_answered_by(&mut self, message: &Message) {
        if let Some(id) = &message.tool_call_id
            && let Some(position) = self.open_calls.iter().position(|open| open.call.id == *id)
        {
            self.open_calls.remove(position);
        }
    }

    /// The positions that a replacement covers, if both of its ends are on the surface.
    pub(crate) fn span_of(&self, start: u64, end: u64) -> Option<std::ops::RangeInclusive<usize>> {
        let first = self.surface.iter().position(|(seq, _)| *seq == start)?;
        let len = self.surface[first..].iter().position(|(seq, _)| *seq == end)?;
        Some(first..=first + len)
    }

    fn place(&mut self, seq: u64, message: Arc<Message>, op: SurfaceOp) {
        let span = match op {
            SurfaceOp::Replace { start, end } => self.span_of(start, end),
            SurfaceOp::Append => None,
        };
        let is_rewind = (message.is_prompt() || message.is_retry_mark())
            && span.as_ref().is_some_and(|span| span.end() + 1 == self.surface.len());
        if (span.is_some() && !is_rewind) || message.role == Role::System {
            self.rewritten_at = seq;
        }
        match span {
            Some(span) => {
                let replaced: Vec<_> = self.surface.splice(span, [(seq, message)]).collect();
                self.replaced_tokens =
                    self.replaced_tokens.saturating_add(estimate::of_surface(&replaced));
            }
            // A replacement of something that is not there must not shorten the history.
            None => self.surface.push((seq, message)),
        }
    }

    fn splice(&mut self, seq: u64, Splice { target, start, removed_count, inserted, .. }: Splice) {
        for prompt in &inserted {
            if let Some(rpc_id) = prompt.source.rpc_id.clone() {
                self.rpc_ids.entry(rpc_id).or_insert_with(|| EarlierPrompt {
                    id: prompt.id.clone(),
                    seq,
                    fingerprint: Some(fingerprint(target, prompt)),
                });
            }
        }
        let queue = match target {
            Inbox::NextTurn => &mut self.next_turn,
            Inbox::NextStep => &mut self.next_step,
        };
        let end = start.saturating_add(removed_count.unwrap_or(0)).min(queue.len());
        queue.splice(start.min(end)..end, inserted);
    }

    fn offload(&mut self, target: u64, positions: &[usize]) {
        if let Some((_, message)) = self.surface.iter_mut().find(|(seq, _)| *seq == target) {
            Arc::make_mut(message).offload_images(positions);
        }
    }
}
