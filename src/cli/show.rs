//! A transcript: what was said, in order, without the summaries that later replaced it, and
//! without what a retry took back.

use dsh_storage::codec::Streams;
use dsh_storage::log::{Row, SurfaceOp};
use dsh_storage::model::{Block, Message, Role};
use dsh_storage::view::{Entry, Event, Reader, Transcript, TurnEnd};
use serde_json::json;

use super::Global;
use super::backend::{Access, Backend};
use super::terminal::{Style, Terminal, excerpt};
use crate::ops::History;

/// Prompts and injected context can run to pages, and are not the conversation.
const CONTEXT_CHARS: usize = 200;

pub async fn run(global: &Global, id: &str, all: bool, out: &mut Terminal) -> anyhow::Result<()> {
    let backend = Backend::open(global, Access::Read).await?;
    let session_id = backend.find(id).await?.session_id;
    let (mut reader, mut after_seq) = (Reader::new(Streams::Omit), -1);
    let mut transcript = Transcript::default();
    loop {
        let history = History {
            session_id: session_id.clone(),
            after_seq: Some(after_seq),
            ..History::default()
        };
        let page = backend.call(history).await?;
        for item in &page.events {
            reader.push(&Row::parse(item.event.get())?, |entry| transcript.push(entry));
        }
        if !page.has_more {
            break;
        }
        after_seq = page.last_seq;
    }
    let Transcript { mut entries, taken_back } = transcript;
    if all {
        entries.extend(taken_back);
        entries.sort_by_key(|entry| entry.seq);
    }
    for entry in &entries {
        if let Some(start) = entry.rewinds_to().filter(|_| all) {
            print_remark(entry, &format!("a retry took back everything from #{start}"), out)?;
        }
        print(entry, out)?;
    }
    Ok(())
}

fn print(entry: &Entry, out: &mut Terminal) -> std::io::Result<()> {
    let seq = entry.seq;
    let is_appended = entry.op == SurfaceOp::Append;
    if let Some(message) = entry.said().filter(|message| !message.is_retry_mark()) {
        return print_message(entry, message, out);
    }
    let remark = match &entry.event {
        Event::AssistantAttempt(_) if is_appended => {
            format!("an attempt gave no answer; replay it with --seq {seq}")
        }
        Event::Notice(notice) => notice.message.clone(),
        Event::Unreadable { kind } => {
            format!("event {seq} ({kind}) cannot be read here; an export has it")
        }
        Event::TurnEnd(ended) => match ending(&ended.reason) {
            Some(ending) => ending,
            None => return Ok(()),
        },
        _ => return Ok(()),
    };
    print_remark(entry, &remark, out)
}

fn print_remark(entry: &Entry, remark: &str, out: &mut Terminal) -> std::io::Result<()> {
    if out.json {
        out.json_line(&json!({"seq": entry.seq, "time": entry.time, "remark": remark}))
    } else {
        out.styled(Style::Dim, &format!("[{remark}]\n\n"))
    }
}

/// A turn's end in plain words, unless it simply completed.
pub fn ending(reason: &TurnEnd) -> Option<String> {
    Some(match reason {
        TurnEnd::Completed => return None,
        TurnEnd::Error(failure) => format!("{}: {}", failure.code, failure.message),
        TurnEnd::MaxTokens => "the answer was cut off at the output cap".to_owned(),
        TurnEnd::Cancelled => "stopped".to_owned(),
        TurnEnd::Interrupted => "interrupted before it finished".to_owned(),
        TurnEnd::Forked | TurnEnd::Other(_) => format!("the turn ended: {}", reason.kind()),
    })
}

fn print_message(entry: &Entry, message: &Message, out: &mut Terminal) -> std::io::Result<()> {
    if out.json {
        return out.json_line(&json!({"seq": entry.seq, "time": entry.time, "role": message.role, "message": message}));
    }
    let (label, is_context) = match message.role {
        _ if message.content.is_empty() => return Ok(()),
        Role::User if message.is_prompt() => ("user", false),
        Role::Assistant => ("assistant", false),
        Role::Tool if message.is_error == Some(true) => ("tool error", false),
        Role::Tool => ("tool", false),
        Role::System => ("system", true),
        Role::User | Role::Developer => ("context", true),
    };
    out.styled(Style::Bold, label)?;
    out.styled(Style::Dim, &format!(" #{}\n", entry.seq))?;
    for block in &message.content {
        match block {
            Block::Text { text } if is_context => {
                out.styled(Style::Dim, &excerpt(text, CONTEXT_CHARS))?
            }
            Block::Text { text } => out.text(text)?,
            Block::Reasoning { text } => out.styled(Style::Dim, &format!("(thinking) {text}"))?,
            Block::ToolCall(call) => out.text(&format!("→ {} {}", call.name, call.arguments))?,
            Block::Image { attachment, .. } | Block::File { attachment } => {
                out.text(&format!(
                    "[attachment {}]",
                    attachment.name.as_ref().unwrap_or(&attachment.attachment_id)
                ))?;
            }
            Block::ToolResult { .. } | Block::Other(_) => {
                out.styled(Style::Dim, &excerpt(&json!(block).to_string(), CONTEXT_CHARS))?
            }
        }
        out.end_line()?;
    }
    out.text("\n")
}
