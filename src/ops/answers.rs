//! Waiting for a turn's answer, in the call that set it going.

use std::pin::pin;
use std::time::Duration;

use dsh_storage::model::Usage;
use dsh_storage::view::{Entry, Event, Splice, TurnEnd};
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Context, Waiting, WaitingCall};
use crate::agent::{Action, Receipt, shutting_down};
use crate::session::{News, news};
use crate::{ApiError, ErrorCode};

/// How long the last events of a service that has stopped may take to be read.
const LAST_NEWS_WITHIN: Duration = Duration::from_millis(250);

/// The call's effect is on disk. With `wait`, the members of the answer follow.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Prompted {
    pub accepted: bool,
    /// The id of the prompt's message, or of the one that marks a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub prompt_id: Option<String>,
    #[serde(flatten)]
    pub answer: Answer,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = TurnAnswer)]
pub struct Answer {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub turn: Option<u64>,
    /// As in `turn/end`, or of the kind `tool-calls` while the turn waits for `calls`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub reason: Option<TurnEnd>,
    /// Of the turn's last answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub text: Option<String>,
    /// Of all the turn's answers so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub calls: Option<Vec<WaitingCall>>,
}

/// Follows a prompt from its queue into its turn.
pub(super) struct PromptWatch {
    /// `None` once the turn has begun.
    awaited: Option<String>,
    is_queued: bool,
    /// Some prompt has been taken out unanswered since this one was queued.
    may_be_withdrawn: bool,
}

impl PromptWatch {
    /// With no prompt, the turn is the one that is already open.
    pub fn new(prompt_id: Option<String>) -> Self {
        Self { awaited: prompt_id, is_queued: false, may_be_withdrawn: false }
    }

    /// Whether `news` is part of the prompt's turn. Fails if the prompt will never get one.
    pub fn has_begun(&mut self, news: &News) -> Result<bool, ApiError> {
        let Some(id) = &self.awaited else { return Ok(true) };
        let is_gone = |waiting: &Waiting| waiting.prompts.iter().all(|it| it.prompt_id != *id);
        match news {
            News::Event(entry) => match &entry.event {
                Event::Splice(Splice { inserted, outcome, .. }) => {
                    self.may_be_withdrawn |= self.is_queued && outcome.is_some();
                    self.is_queued |= inserted.iter().any(|it| it.id == *id)
                }
                event if event.message().is_some_and(|message| message.id == *id) => {
                    self.awaited = None
                }
                _ => {}
            },
            News::Joined { waiting, .. } | News::Waiting(waiting)
                if self.may_be_withdrawn && is_gone(waiting) =>
            {
                return Err(ErrorCode::PromptNotWaiting.because("the prompt was withdrawn"));
            }
            _ => {}
        }
        Ok(self.awaited.is_none())
    }
}

fn add(sum: &mut Usage, more: &Usage) {
    for (sum, more) in [
        (&mut sum.input_tokens, more.input_tokens),
        (&mut sum.output_tokens, more.output_tokens),
        (&mut sum.cache_read_tokens, more.cache_read_tokens),
        (&mut sum.cache_write_tokens, more.cache_write_tokens),
        (&mut sum.reasoning_tokens, more.reasoning_tokens),
        (&mut sum.total_tokens, more.total_tokens),
    ] {
        *sum = sum.iter().copied().chain(more).reduce(u64::saturating_add);
    }
}

impl Answer {
    fn take_event(&mut self, Entry { event, .. }: Entry) {
        match event {
            Event::AssistantMessage(attempt) => {
                self.turn = Some(attempt.at.turn);
                self.text = attempt.message.map(|message| message.text());
                add(self.usage.get_or_insert_default(), &attempt.usage.unwrap_or_default());
            }
            Event::TurnEnd(ended) => {
                (self.turn, self.reason) = (Some(ended.turn), Some(ended.reason))
            }
            _ => {}
        }
    }
}

impl Context {
    /// Carries out an action that sets a turn going and, with `wait`, sees that turn through.
    pub(super) async fn prompt(
        self,
        session_id: String,
        action: Action,
        wait: Option<bool>,
    ) -> Result<Prompted, ApiError> {
        let receipt = self.submit(&session_id, action).await?;
        self.see_through(session_id, receipt, wait).await
    }

    pub(super) async fn see_through(
        mut self,
        session_id: String,
        receipt: Receipt,
        wait: Option<bool>,
    ) -> Result<Prompted, ApiError> {
        self.payload_memory = None;
        let prompt_id = receipt.prompt_id.clone();
        let answer = if wait == Some(true) {
            self.answer(session_id, receipt).await?
        } else {
            Answer::default()
        };
        Ok(Prompted { accepted: true, prompt_id, answer })
    }

    async fn answer(&self, session_id: String, receipt: Receipt) -> Result<Answer, ApiError> {
        let mut news = pin!(self.news(session_id, receipt.first_seq));
        let mut watch = PromptWatch::new(receipt.prompt_id);
        let mut answer = Answer {
            text: Some(String::new()),
            usage: Some(Usage::default()),
            ..Answer::default()
        };
        while answer.reason.is_none() {
            let news = news.next().await.ok_or_else(shutting_down)??;
            match news {
                _ if !watch.has_begun(&news)? => {}
                News::Event(entry) => answer.take_event(*entry),
                News::Joined { waiting, .. } | News::Waiting(waiting)
                    if !waiting.calls.is_empty() =>
                {
                    answer.reason = Some(TurnEnd::Other(json!({"kind": "tool-calls"})));
                    answer.calls = Some(waiting.calls);
                }
                _ => {}
            }
        }
        Ok(answer)
    }

    /// What happens in a session from `first_seq` on. An error says that the token has lapsed, that
    /// the service has stopped, or that the session has gone.
    pub(super) fn news(
        &self,
        session_id: String,
        first_seq: u64,
    ) -> impl Stream<Item = Result<News, ApiError>> + use<> {
        let (lapse, stopped) = (self.caller.clone().lapse(), self.ops.agents.stopped.clone());
        let ending = async move {
            tokio::select! {
                error = lapse => Err(error),
                () = async { stopped.cancelled().await; tokio::time::sleep(LAST_NEWS_WITHIN).await } => Err(shutting_down()),
            }
        };
        stream::select(
            news(self.ops.hub.clone(), self.caller.clone(), session_id, first_seq),
            stream::once(ending),
        )
    }
}
