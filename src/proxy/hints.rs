//! What known clients say of the conversation that a request belongs to.

use axum::http::HeaderMap;
use dsh_storage::json;
use serde_json::Value;

use crate::exchange::{Asked, Entry};

/// Claude Code has no header for a summary, only these words in its prompt.
const ASKS_FOR_SUMMARY: &str = "detailed summary of the conversation";

#[derive(Default)]
pub struct Hints {
    /// The client's name for the session, and for the one that it works for.
    pub session: Option<String>,
    pub parent: Option<String>,
    /// A coding agent, which keeps one conversation under that name even when its history starts afresh.
    pub is_agent: bool,
    /// A title or a summary, which is no part of the conversation.
    pub is_aside: bool,
}

impl Hints {
    pub fn of(headers: &HeaderMap, asked: &Asked) -> Self {
        let text = |name: &str| {
            headers
                .get(name)
                .filter(|it| !it.is_empty())
                .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
        };
        let agent = |session, parent, is_aside| Self {
            session: Some(session),
            parent,
            is_agent: true,
            is_aside,
        };
        let has_no_tools = asked.tools.is_empty();
        if let Some(session) = text("x-dsh-session") {
            Self { session: Some(session), ..Self::default() }
        } else if let Some(session) = text("x-claude-code-session-id") {
            let mut newest = asked.entries.iter().rev().take_while(|entry| !entry.is_the_models());
            let is_aside = has_no_tools
                || newest
                    .any(|it| matches!(it, Entry::User(text) if text.contains(ASKS_FOR_SUMMARY)));
            match text("x-claude-code-agent-id") {
                Some(own) => agent(format!("{session}/{own}"), Some(session), is_aside),
                None => agent(session, None, is_aside),
            }
        } else if let Some(thread) = text("thread-id") {
            let turn = text("x-codex-turn-metadata").and_then(|it| json::parse::<Value>(&it).ok());
            let is_summary = turn.is_some_and(|turn| turn["request_kind"] == "compaction");
            agent(thread, text("x-codex-parent-thread-id"), is_summary || asked.wants_no_answer)
        } else if let Some(session) = text("x-opencode-session-id") {
            agent(session, text("x-parent-session-id"), has_no_tools)
        } else if let Some(session) = text("x-deepseek-harness-session-id") {
            let is_summary = headers.contains_key("x-deepseek-harness-compact");
            agent(session, asked.parent_session.clone(), is_summary || has_no_tools)
        } else if let Some(conversation) = asked.conversation.clone() {
            agent(conversation, None, false)
        } else {
            Self { session: text("x-session-id"), ..Self::default() }
        }
    }
}
