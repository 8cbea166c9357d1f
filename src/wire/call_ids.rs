//! The ids of tool calls, on their way into the log and on their way back to a model.
//!
//! Some providers call the first tool of every answer `call_0`. A client names a call by its id
//! alone, so a repeated result would then land on a later call. The log therefore gets an id that is
//! unique in the session, and the provider's own is kept in the answer's replay state.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dsh_storage::model::{Block, Chunk, Message, ToolCall};
use serde_json::{Map, Value};

use super::facts::CallIds;
use super::portable_name;

/// The member of a replay state's `response` that maps logged ids to the provider's own.
const PROVIDER_IDS: &str = "providerCallIds";

pub(super) fn new_call_id() -> String {
    format!("call_{}", dsh_storage::log::short_id())
}

/// The id that the provider gave to one of an answer's calls.
pub(crate) fn given_id<'a>(answer: &'a Message, call: &'a ToolCall) -> &'a str {
    let replaced =
        answer.source.replay_state.as_ref().map(|state| &state["response"][PROVIDER_IDS]);
    replaced.and_then(|ids| ids[&call.id].as_str()).unwrap_or(&call.id)
}

/// Replaces the ids in one attempt's chunks that the session has used already.
#[derive(Default)]
pub(crate) struct LoggedIds {
    in_session: Arc<HashSet<String>>,
    in_attempt: HashSet<String>,
    /// The logged id, by block and by the id that the provider gave.
    chosen: HashMap<(u64, String), String>,
}

impl LoggedIds {
    pub fn new(in_session: Arc<HashSet<String>>) -> Self {
        Self { in_session, ..Self::default() }
    }

    pub fn make_unique(&mut self, chunk: &mut Chunk) {
        match chunk {
            // A call's first deltas may come before its id does.
            Chunk::ToolCallDelta { index, id, .. } if !id.is_empty() => self.replace(*index, id),
            Chunk::BlockEnd { index, block } => {
                if let Block::ToolCall(call) = &mut **block {
                    self.replace(*index, &mut call.id);
                }
            }
            Chunk::Finish { replay_state: Some(state), .. } => self.keep_provider_ids(state),
            _ => {}
        }
    }

    fn replace(&mut self, block: u64, id: &mut String) {
        let logged =
            self.chosen.entry((block, std::mem::take(id))).or_insert_with_key(|(_, own)| {
                let is_free = !own.is_empty()
                    && !self.in_session.contains(own)
                    && self.in_attempt.insert(own.clone());
                if is_free { own.clone() } else { new_call_id() }
            });
        id.clone_from(logged);
    }

    fn keep_provider_ids(&self, replay_state: &mut Value) {
        let replaced: Map<_, _> = self
            .chosen
            .iter()
            .filter(|((_, own), logged)| !own.is_empty() && own != *logged)
            .map(|((_, own), logged)| (logged.clone(), own.as_str().into()))
            .collect();
        if let Some(Value::Object(response)) = replay_state.get_mut("response")
            && !replaced.is_empty()
        {
            response.insert(PROVIDER_IDS.to_owned(), replaced.into());
        }
    }
}

/// Chooses the id that each call of a history is sent under.
pub(super) struct SentIds {
    form: CallIds,
    sent: HashSet<String>,
    /// Never goes back, so the search for a free id ends.
    serial: u64,
}

impl SentIds {
    pub fn new(form: CallIds) -> Self {
        Self { form, sent: HashSet::new(), serial: 0 }
    }

    /// A model gets its own ids back as it gave them, repeats included. Another model's are made
    /// unique, in the form that this one needs. `replay_state` is null for those.
    pub fn for_call(&mut self, replay_state: &Value, call: &ToolCall) -> String {
        let own = replay_state["response"][PROVIDER_IDS][&call.id].as_str().unwrap_or(&call.id);
        let is_nine = own.len() == 9 && own.bytes().all(|byte| byte.is_ascii_alphanumeric());
        // An id of the model's own answer may be one that we made up, which Mistral would refuse.
        if !replay_state.is_null() && !own.is_empty() && (is_nine || self.form != CallIds::Mistral)
        {
            self.sent.insert(own.to_owned());
            return own.to_owned();
        }
        let portable = portable_name(&call.id);
        let mut id = match self.form {
            // Chat allows 40 characters.
            CallIds::Portable => format!("{portable:.40}"),
            CallIds::Mistral if is_nine => own.to_owned(),
            CallIds::Mistral | CallIds::Kimi => self.next(&portable, call),
        };
        while !self.sent.insert(id.clone()) {
            id = self.next(&portable, call);
        }
        id
    }

    fn next(&mut self, portable: &str, call: &ToolCall) -> String {
        let serial = self.serial;
        self.serial += 1;
        match self.form {
            CallIds::Portable => format!("{portable:.28}_{}", serial + 2),
            CallIds::Mistral => format!("c{serial:08}"),
            CallIds::Kimi => format!("functions.{}:{serial}", portable_name(&call.name)),
        }
    }
}
