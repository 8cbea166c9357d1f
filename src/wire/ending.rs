//! How an answer ended: what a provider's finish word means, and whether the answer can be kept.

use dsh_storage::model::{Block, Chunk, Failure, FinishReason};
use serde_json::{Value, json};

use super::decode::{Finish, Out};
use super::failure;
use super::history::is_blank;
use super::known::FinishWords;

/// The member of a replay state's `response` that keeps a finish word other than the usual ones.
const KEPT_WORD: &str = "stopReason";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Whole,
    CutOff,
    Refused,
    Failed,
    /// A word on none of the lists. The answer is kept, and the user is told the word.
    Unknown,
}

impl Ending {
    pub fn of(word: &str) -> Self {
        // Gemini joins two words, as in `content_filter: RECITATION`.
        let (word, words) = (word.to_lowercase(), FinishWords::get());
        let parts: Vec<_> =
            word.split(':').map(|part| part.trim().replace(['-', ' '], "_")).collect();
        [
            (&words.refused, Self::Refused),
            (&words.failed, Self::Failed),
            (&words.cut_off, Self::CutOff),
            (&words.whole, Self::Whole),
        ]
        .into_iter()
        .find_map(|(list, ending)| parts.iter().any(|part| list.contains(part)).then_some(ending))
        .unwrap_or(Self::Unknown)
    }

    /// Fails if `word` says that the answer is not to be kept.
    pub fn check(word: &str, explanation: &str) -> Result<Self, Failure> {
        match Self::of(word) {
            Self::Refused => Err(failure::refused(explanation)),
            Self::Failed => Err(Failure::new(
                failure::SERVER,
                format!("the provider stopped with the reason {word:?}"),
            )),
            ending => Ok(ending),
        }
    }
}

/// What the finished blocks of an answer amount to.
#[derive(Default)]
pub(super) struct Substance {
    text: bool,
    reasoning: bool,
    calls: bool,
    nameless_call: bool,
}

impl Substance {
    pub fn end_block(&mut self, index: u64, block: Block, out: &mut Out) {
        match &block {
            Block::Text { text } => self.text |= !is_blank(text),
            Block::ToolCall(call) if is_blank(&call.name) => self.nameless_call = true,
            Block::ToolCall(_) => self.calls = true,
            _ => self.reasoning = true,
        }
        out.push_back(Chunk::BlockEnd { index, block: block.into() });
    }

    /// The blocks decide between a stop and tool calls, since servers often give the wrong word.
    pub fn reason(&self, ending: Ending) -> Result<FinishReason, Failure> {
        match self {
            _ if ending == Ending::CutOff => Ok(FinishReason::MaxTokens),
            Self { nameless_call: true, .. } => Err(failure::nameless_call()),
            Self { calls: true, .. } => Ok(FinishReason::ToolCalls),
            Self { text: true, .. } => Ok(FinishReason::Stop),
            Self { reasoning: true, .. } => Err(failure::only_reasoning()),
            _ => Err(failure::empty()),
        }
    }
}

impl Finish {
    /// `kind` marks which adapter can read the replay state.
    pub fn new(reason: FinishReason, kind: &str, model: &str, word: &str) -> Self {
        let mut response = json!({"kind": kind, "version": 1, "model": model});
        if word == "pause_turn" || Ending::of(word) == Ending::Unknown {
            response[KEPT_WORD] = word.chars().take(100).collect::<String>().into();
        }
        Self { reason, replay_state: json!({"response": response}) }
    }

    /// Keeps something that is to go back to the model, unless it is null or an empty list.
    pub fn keeping(mut self, member: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        if !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()) {
            self.replay_state["response"][member] = value;
        }
        self
    }
}

/// The provider's finish word, if it is one that we do not know.
pub(crate) fn unknown_word(replay_state: &Value) -> Option<&str> {
    replay_state["response"][KEPT_WORD].as_str().filter(|word| Ending::of(word) == Ending::Unknown)
}
