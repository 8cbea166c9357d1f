//! Where a conversation stands after some prefix of its log.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde_json::Value;

use super::{Body, Entry, Inbox, Position, Splice};
use crate::log::SurfaceOp;
use crate::model::{Block, Message, Role, ToolCall};

#[derive(Clone, Debug, Default)]
pub struct State {
    pub next_seq: u64,
    pub last_time: i64,
    /// The latest turn and step, open or not.
    pub at: Position,
    pub turn_open: bool,
    pub step_open: bool,
    /// The open step's tool calls that have no result yet.
    pub open_calls: Vec<OpenCall>,
    pub title: Option<String>,
    /// The `data` of the latest `request/header`.
    pub request_header: Option<Value>,
    /// The first event that changes what the model sees in a way that we cannot read.
    pub unreadable: Option<(u64, String)>,
    pub(crate) compaction_open: bool,
    next_turn: Vec<Message>,
    next_step: Vec<Message>,
    surface: Vec<(u64, Arc<Message>)>,
    /// The fingerprint of the prompt that each `rpcId` was first used for.
    rpc_ids: HashMap<String, u64>,
    call_ids: Arc<HashSet<String>>,
}

#[derive(Clone, Debug)]
pub struct OpenCall {
    pub call: ToolCall,
    /// The seq of its `tool/call` event, once there is one.
    pub logged_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RpcIdUse {
    Unused,
    SamePrompt,
    OtherPrompt,
}

/// Tells prompts apart without keeping them. It is never stored, so the hash may change.
fn fingerprint(inbox: Inbox, prompt: &Message) -> u64 {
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

    /// What the prompt's `rpcId` has been used for.
    pub fn earlier_use(&self, inbox: Inbox, prompt: &Message) -> RpcIdUse {
        match prompt.source.rpc_id.as_ref().and_then(|rpc_id| self.rpc_ids.get(rpc_id)) {
            None => RpcIdUse::Unused,
            Some(earlier) if *earlier == fingerprint(inbox, prompt) => RpcIdUse::SamePrompt,
            Some(_) => RpcIdUse::OtherPrompt,
        }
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
        latest.map(|(_, message)| message.text()).unwrap_or_else(|| {
            let system = self.request_header.as_ref().map(|data| &data["header"]["system"]);
            system.and_then(Value::as_str).unwrap_or_default().to_owned()
        })
    }

    pub fn apply(&mut self, Entry { seq, time, body }: Entry) {
        (self.next_seq, self.last_time) = (seq + 1, time);
        match body {
            Body::TurnStart { turn } => {
                (self.at, self.turn_open) = (Position { turn, step: 0 }, true)
            }
            Body::StepStart(at) => (self.at.step, self.step_open) = (at.step, true),
            Body::StepEnd(_) | Body::TurnEnd { .. } => {
                self.turn_open &= matches!(body, Body::StepEnd(_));
                self.step_open = false;
                self.open_calls.clear();
            }
            Body::Message { message, op } => {
                if let (Some(id), SurfaceOp::Append) = (&message.tool_call_id, op)
                    && let Some(open) = self.open_calls.iter().position(|open| open.call.id == *id)
                {
                    self.open_calls.remove(open);
                }
                self.place(seq, message, op);
            }
            Body::Attempt(attempt) => {
                let Some(message) = attempt.message else { return };
                for call in message.tool_calls() {
                    Arc::make_mut(&mut self.call_ids).insert(call.id.clone());
                    self.open_calls.push(OpenCall { call: call.clone(), logged_at: None });
                }
                self.place(seq, message, attempt.op);
            }
            Body::ToolCall { call_id } => {
                let mut calls = self.open_calls.iter_mut().filter(|open| open.logged_at.is_none());
                if let Some(open) = calls.find(|open| open.call.id == call_id) {
                    open.logged_at = Some(seq);
                }
            }
            Body::RequestHeader(data) => self.request_header = Some(data),
            Body::Splice(splice) => self.splice(splice),
            Body::Title(title) => self.title = Some(title),
            Body::ImageOffload(targets) => {
                targets.iter().for_each(|(seq, images)| self.offload(*seq, images));
            }
            Body::Compaction { open } => self.compaction_open = open,
            Body::EndSeed { inherited } => {
                self.compaction_open = false;
                // A prompt sent to the parent is a new prompt to its fork.
                if inherited {
                    self.rpc_ids.clear();
                }
            }
            Body::Unreadable { kind } => {
                self.unreadable.get_or_insert((seq, kind));
            }
            Body::Other => {}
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
        match span {
            Some(span) => drop(self.surface.splice(span, [(seq, message)])),
            // A replacement of something that is not there must not shorten the history.
            None => self.surface.push((seq, message)),
        }
    }

    fn splice(&mut self, Splice { target, start, removed_count, inserted, .. }: Splice) {
        for prompt in &inserted {
            if let Some(rpc_id) = prompt.source.rpc_id.clone() {
                self.rpc_ids.entry(rpc_id).or_insert_with(|| fingerprint(target, prompt));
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
        let Some((_, message)) = self.surface.iter_mut().find(|(seq, _)| *seq == target) else {
            return;
        };
        let flags = Arc::make_mut(message).content.iter_mut().filter_map(|block| match block {
            Block::Image { offloaded, .. } => Some(offloaded),
            _ => None,
        });
        flags.enumerate().for_each(|(position, flag)| *flag |= positions.contains(&position));
    }
}
