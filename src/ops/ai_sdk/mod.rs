//! The server's side of the AI SDK's `useChat`. A chat is a session. Of the history that the client
//! posts, only the last message is read, and only for what is new in it.

mod messages;
mod post;
mod reloads;
mod reply;

use std::pin::Pin;

use dsh_storage::codec::Streams;
use dsh_storage::log::{EventType, RowClass};
use dsh_storage::view::{Entry, Event, Reader, Transcript};
use dsh_storage::{Session, StoreError};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

pub use post::ChatPost;
use reloads::Loaded;
pub use reloads::Reloads;
use reply::Reply;

use super::Context;
use super::answers::PromptWatch;
use crate::agent::shutting_down;
use crate::session::gossip::Report;
use crate::{ApiError, ErrorCode};

/// Server-sent events, each piece holding one or more whole chunks.
pub type ChatStream = Pin<Box<dyn Stream<Item = String> + Send>>;

/// The transcript from the last prompt on, and the seq that comes next.
fn last_exchange(session: &Session<'_>) -> Result<(Vec<Entry>, u64), StoreError> {
    let (mut cursor, end) = (session.cursor(Streams::Omit), session.info().events);
    let mut start = end;
    while start > 0 {
        let found = cursor.locate(start - 1)?;
        start = found.seqs.start;
        if found.class == RowClass::Message {
            let row = cursor.row(start)?;
            let is_prompt = || {
                Reader::new(Streams::Omit).event(&row).message().is_some_and(|it| it.is_prompt())
            };
            if row.is(EventType::UserMessage) && is_prompt() {
                break;
            }
        }
    }
    let mut transcript = Transcript::default();
    session.entries(start..end, Streams::Omit, |entry| transcript.push(entry))?;
    Ok((transcript.entries, end))
}

impl Context {
    /// The chat's messages, as `useChat` takes them.
    pub(crate) async fn chat_messages(&self, id: String) -> Result<Vec<Value>, ApiError> {
        self.caller.session(&self.ops.store, &id)?;
        let (was_running, waiting) =
            (self.ops.hub.is_running(&id), self.ops.hub.waiting(&id).await.unwrap_or_default());
        let (caller, session_id) = (self.caller.clone(), id.clone());
        let read = move |store: &_| {
            let conversation = messages::Conversation::read(&caller.session(store, &session_id)?)?;
            Ok((conversation.last_prompt(), conversation.into_messages(&caller, &waiting)))
        };
        let (last_prompt, messages) = self.ops.store.read(read).await?;
        self.ops.hub.gossip.tell_all(|| Report::Loaded {
            session_id: id.clone(),
            prompt: last_prompt,
            was_running,
        });
        self.ops.reloads.note(id, last_prompt, was_running);
        Ok(messages)
    }

    /// The answer under way, from its start. `None` if there is none.
    pub(crate) async fn resume_chat(&self, id: String) -> Result<Option<ChatStream>, ApiError> {
        let is_own = self.caller.session(&self.ops.store, &id).is_ok();
        let is_running = self.ops.hub.is_running(&id);
        if !is_own || !(is_running || self.ops.reloads.is_noted(&id)) {
            return Ok(None);
        }
        let (entries, end) = match self.read_last_exchange(&id).await {
            Err(error) if error.code == ErrorCode::SessionNotFound => return Ok(None),
            read => read?,
        };
        let prompt = entries.first().filter(|it| it.said().is_some_and(|it| it.is_prompt()));
        let prompt = prompt.map(|entry| entry.seq);
        self.ops.hub.gossip.tell_all(|| Report::FollowedUp { session_id: id.clone(), prompt });
        match self.ops.reloads.follow_up(&id, prompt) {
            Loaded::EarlierPrompt => return Err(messages::moved_on().into()),
            Loaded::Unknown if !is_running => return Ok(None),
            Loaded::Unknown | Loaded::LatestPrompt => {}
        }
        let queued = self.ops.hub.waiting(&id).await.and_then(|it| it.prompts.into_iter().next());
        let mut reply = Reply::new(self.caller.clone());
        if let Some(prompt) = queued.filter(|_| !is_open(&entries)) {
            return Ok(Some(self.stream_reply(id, end, Some(prompt.prompt_id), reply)));
        }
        reply.replay(entries, &[]);
        Ok(Some(self.stream_reply(id, end, None, reply)))
    }

    async fn read_last_exchange(&self, id: &str) -> Result<(Vec<Entry>, u64), ApiError> {
        let (caller, id) = (self.caller.clone(), id.to_owned());
        self.ops.store.read(move |store| last_exchange(&caller.session(store, &id)?)).await
    }

    /// Goes on with `reply` from event `first_seq`, once the prompt that is `awaited` has its turn.
    fn stream_reply(
        &self,
        id: String,
        first_seq: u64,
        awaited: Option<String>,
        reply: Reply,
    ) -> ChatStream {
        let state = (Box::pin(self.news(id, first_seq)), PromptWatch::new(awaited), reply);
        let pieces = stream::unfold(state, async |(mut news, mut watch, mut reply)| {
            loop {
                if let Some(piece) = reply.take_unsent() {
                    return Some((piece, (news, watch, reply)));
                }
                if reply.is_over() {
                    return None;
                }
                let next = news.next().await.unwrap_or_else(|| Err(shutting_down()));
                match next.and_then(|news| Ok(watch.has_begun(&news)?.then_some(news))) {
                    Ok(news) => news.into_iter().for_each(|news| reply.take(news)),
                    Err(error) => reply.fail(&error.message),
                }
            }
        });
        Box::pin(pieces)
    }
}

/// Whether the exchange's last turn has yet to end.
fn is_open(exchange: &[Entry]) -> bool {
    let mut latest = exchange.iter().rev();
    let last =
        latest.find(|it| matches!(it.event, Event::TurnEnd(_)) || it.event.message().is_some());
    last.is_some_and(|entry| entry.event.message().is_some())
}
