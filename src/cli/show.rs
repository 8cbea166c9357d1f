//! A transcript: what was said, in order, without the summaries that later replaced it, and
//! without what a retry took back.

use dsh_storage::codec::Streams;
use dsh_storage::log::Row;
use dsh_storage::model::{Block, Message};
use dsh_storage::view::{Entry, Reader, Transcript};
use serde_json::json;

use super::Global;
use super::backend::{Access, Backend};
use super::terminal::{Style, Terminal, excerpt};
use crate::ops::History;
use crate::passage::{Passage, is_background, mention, speaker};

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
    match Passage::of(entry) {
        Some(Passage::Message(message)) => print_message(entry, message, out),
        Some(Passage::Remark(remark)) => print_remark(entry, &remark, out),
        None => Ok(()),
    }
}

fn print_remark(entry: &Entry, remark: &str, out: &mut Terminal) -> std::io::Result<()> {
    if out.json {
        out.json_line(&json!({"seq": entry.seq, "time": entry.time, "remark": remark}))
    } else {
        out.styled(Style::Dim, &format!("[{remark}]\n\n"))
    }
}

fn print_message(entry: &Entry, message: &Message, out: &mut Terminal) -> std::io::Result<()> {
    if out.json {
        return out.json_line(&json!({"seq": entry.seq, "time": entry.time, "role": message.role, "message": message}));
    }
    if message.content.is_empty() {
        return Ok(());
    }
    out.styled(Style::Bold, speaker(message))?;
    out.styled(Style::Dim, &format!(" #{}\n", entry.seq))?;
    for block in &message.content {
        match block {
            Block::Text { text } if is_background(message) => {
                out.styled(Style::Dim, &excerpt(text, CONTEXT_CHARS))?
            }
            Block::Text { text } => out.text(text)?,
            Block::Reasoning { text } => out.styled(Style::Dim, &format!("(thinking) {text}"))?,
            Block::ToolCall(call) => out.text(&format!("→ {} {}", call.name, call.arguments))?,
            Block::Image { attachment, .. } | Block::File { attachment } => {
                out.text(&format!("[{}]", mention(attachment)))?;
            }
            Block::ToolResult { .. } | Block::Other(_) => {
                out.styled(Style::Dim, &excerpt(&json!(block).to_string(), CONTEXT_CHARS))?
            }
        }
        out.end_line()?;
    }
    out.text("\n")
}
