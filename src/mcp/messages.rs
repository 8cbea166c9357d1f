//! Mends what a server sends before rmcp reads it. rmcp drops or refuses a whole message for one odd
//! part, and so would lose the result of a tool that has run, or all of a server's tools.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use dsh_storage::json;
use parking_lot::Mutex;
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, ClientRequest, ErrorCode, JsonRpcMessage,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::results;
use crate::limits;

/// As much as a client may send as the result of its own tool.
pub(super) const MESSAGE_BYTES: usize = limits::BODY_BYTES;
/// A schema must still be readable inside a message, and inside an event of the log.
const SCHEMA_NESTING: usize = 80;

pub(super) fn too_large() -> io::Error {
    io::Error::other(format!("its message is larger than {} MiB", MESSAGE_BYTES >> 20))
}

/// The next line with its end, or as much of it as a message may hold. Empty at the end of `input`.
pub(super) async fn read_line(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    // A flood of short lines must let the thread's other tasks run.
    tokio::task::coop::consume_budget().await;
    let mut line = Vec::new();
    input.take(MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await?;
    Ok(line)
}

/// A JSON object whose members are left as text, so that no depth or number in one spoils the others.
#[derive(Default, Deserialize)]
pub(super) struct Members<'a>(#[serde(borrow)] BTreeMap<String, &'a RawValue>);

impl<'a> Members<'a> {
    pub fn of(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    /// `None` for null too.
    pub fn raw(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|value| value.get()).filter(|json| *json != "null")
    }

    pub fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    pub fn has_only(&self, keys: &[&str]) -> bool {
        self.0.keys().all(|key| keys.contains(&key.as_str()))
    }
}

#[derive(Clone, Copy)]
enum Asked {
    Call,
    List,
}

/// Remembers what each open request asked for, since a tool's value can look like any other result.
#[derive(Clone, Default)]
pub(super) struct Mender(Arc<Mutex<HashMap<String, Asked>>>);

impl Mender {
    /// Returns the id of a request that is now remembered.
    pub fn note_sent(&self, message: &ClientJsonRpcMessage) -> Option<String> {
        if let JsonRpcMessage::Notification(sent) = message
            && let ClientNotification::CancelledNotification(cancelled) = &sent.notification
        {
            self.forget(&json!(cancelled.params.request_id).to_string());
        }
        let JsonRpcMessage::Request(sent) = message else { return None };
        let asked = match sent.request {
            ClientRequest::CallToolRequest(_) => Asked::Call,
            ClientRequest::ListToolsRequest(_) => Asked::List,
            _ => return None,
        };
        self.0.lock().insert(sent.id.to_string(), asked);
        Some(sent.id.to_string())
    }

    pub fn forget(&self, id: &str) {
        self.take(id);
    }

    /// Some servers return a numeric id as a string.
    fn take(&self, id: &str) -> Option<Asked> {
        self.0.lock().remove(id.trim_matches('"'))
    }

    pub fn mend(&self, message: &[u8]) -> String {
        let text = String::from_utf8_lossy(message);
        let text = json::well_formed(text.trim_start_matches('\u{feff}').trim());
        let text = only_item(&text).unwrap_or(&text);
        if let Some(members) = Members::of(text) {
            return self.mend_response(&members).unwrap_or_else(|| text.to_owned());
        }
        let text = match answer_after_junk(text) {
            Some(answer) => answer.to_owned(),
            None if text.starts_with('{') => strict_json(text),
            None => return text.to_owned(),
        };
        Members::of(&text).and_then(|members| self.mend_response(&members)).unwrap_or(text)
    }

    /// `None` for a message that is left as it is.
    fn mend_response(&self, message: &Members<'_>) -> Option<String> {
        let id = message.raw("id")?;
        if let (None, Some(error)) = (message.raw("result"), message.raw("error")) {
            self.forget(id);
            return Some(format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{}}}"#, mend_error(error)));
        }
        let result = message.0.get("result")?.get();
        let mended = match (self.take(id)?, Members::of(result)) {
            (Asked::List, list) => mend_tool_list(&list?)?,
            (Asked::Call, Some(members)) if is_unfinished(&members) => return None,
            (Asked::Call, Some(members)) if results::is_tool_result(&members) => {
                results::mend(&members)
            }
            (Asked::Call, _) => results::of_bare_value(result),
        };
        Some(format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{mended}}}"#))
    }
}

/// A server that prints a progress bar leaves it on the line of its next message. But a line may as
/// well log some other message, so only a result in the protocol's own shape is believed.
fn answer_after_junk(line: &str) -> Option<&str> {
    const MOST_TRIES: usize = 8;
    const MARKS: [&str; 4] = ["content", "structuredContent", "tools", "capabilities"];
    let is_answer = |end: &&str| {
        let result = Members::of(end).and_then(|message| Members::of(message.raw("result")?));
        result.is_some_and(|result| MARKS.iter().any(|mark| result.raw(mark).is_some()))
    };
    line.match_indices("{\"").take(MOST_TRIES).map(|(start, _)| &line[start..]).find(is_answer)
}

/// The message in a batch of one. We send no batches, so no answer comes in a longer one.
fn only_item(batch: &str) -> Option<&str> {
    serde_json::from_str::<[&RawValue; 1]>(batch).ok().map(|[item]| item.get())
}

/// rmcp takes only an object with a numeric code and a message. Any other error becomes the message.
fn mend_error(json: &str) -> Value {
    let error = Members::of(json).unwrap_or_default();
    match (error.get::<i32>("code"), error.get::<String>("message")) {
        (Some(code), Some(message)) => {
            json!({"code": code, "message": message, "data": error.get::<Value>("data")})
        }
        _ => json!({"code": ErrorCode::INTERNAL_ERROR, "message": results::as_text(json)}),
    }
}

fn is_unfinished(result: &Members<'_>) -> bool {
    matches!(result.get("resultType"), Some("input_required" | "task"))
}

/// Keeps only what we use of each tool.
fn mend_tool_list(list: &Members<'_>) -> Option<Value> {
    let mend_tool = |tool: &RawValue| {
        let tool = Members::of(tool.get())?;
        let schema = tool.get::<Value>("inputSchema");
        let schema = schema.filter(|it| it.is_object() && nesting(it) <= SCHEMA_NESTING);
        Some(json!({
            "name": tool.get::<String>("name")?,
            "description": tool.get::<String>("description"),
            "inputSchema": schema.unwrap_or_else(|| json!({"type": "object"})),
        }))
    };
    let tools: Vec<_> = list.get::<Vec<_>>("tools")?.into_iter().filter_map(mend_tool).collect();
    let cursor = list.get::<String>("nextCursor").filter(|cursor| !cursor.is_empty());
    Some(json!({
        "resultType": "complete",
        "tools": tools,
        "nextCursor": cursor,
        "ttlMs": 0,
        "cacheScope": "private",
    }))
}

fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

/// Escapes control characters in strings, and makes null of Python's `NaN` and `Infinity`.
fn strict_json(mut text: &str) -> String {
    let (mut strict, mut in_string, mut is_escaped) = (String::new(), false, false);
    while let Some(next) = text.chars().next() {
        let after_word =
            || ["NaN", "Infinity", "-Infinity"].iter().find_map(|w| text.strip_prefix(w));
        if !in_string && let Some(rest) = after_word() {
            strict += "null";
            text = rest;
            continue;
        }
        if in_string && next < ' ' {
            strict += &format!("\\u{:04x}", u32::from(next));
        } else {
            strict.push(next);
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        text = &text[next.len_utf8()..];
    }
    strict
}
