//! A transcript as Markdown. Whatever renders it, what was said cannot become HTML, an image or a
//! link that hides its target, or get out of its quotation.

use std::io::Write;

use dsh_storage::Session;
use dsh_storage::codec::Streams;
use dsh_storage::model::{Block, Message, Role};
use dsh_storage::view::Transcript;

use super::ShareError;
use crate::passage::{Passage, is_background, mention, speaker};

pub(super) fn write(session: &Session<'_>, out: &mut dyn Write) -> Result<(), ShareError> {
    let (info, mut transcript) = (session.info(), Transcript::default());
    session.entries(0..u64::MAX, Streams::Omit, |entry| transcript.push(entry))?;
    write!(
        out,
        "# {}\n\nSession {}\n\n",
        inline(info.title.as_deref().unwrap_or("Untitled")),
        inline(&info.id)
    )?;
    for passage in transcript.entries.iter().filter_map(Passage::of) {
        match passage {
            Passage::Message(message) if message.content.is_empty() => {}
            Passage::Message(message) => {
                let model =
                    message.source.model.as_ref().map(|model| format!(" ({})", inline(model)));
                write!(out, "## {}{}\n\n", speaker(message), model.unwrap_or_default())?;
                message
                    .content
                    .iter()
                    .try_for_each(|block| write!(out, "{}\n\n", of_block(block, message)))?;
            }
            Passage::Remark(remark) => write!(out, "*{}*\n\n", inline(&remark))?,
        }
    }
    Ok(())
}

fn of_block(block: &Block, message: &Message) -> String {
    match block {
        Block::Text { text } if is_background(message) || message.role == Role::Tool => {
            fenced(text)
        }
        Block::Text { text } => prose(text),
        Block::Reasoning { text } => {
            format!("*Reasoning:*\n\n{}\n\n*End of reasoning.*", prose(text))
        }
        Block::ToolCall(call) => {
            format!("*Calls {}:*\n\n{}", inline(&call.name), fenced(&call.arguments))
        }
        Block::Image { attachment, .. } | Block::File { attachment } => {
            format!("*{}*", inline(&mention(attachment)))
        }
        Block::ToolResult { .. } | Block::Other(_) => fenced(&dsh_storage::json::to_string(block)),
    }
}

/// Renderers disagree on where code ends, so a text that could hold any of those anywhere is shown as it is.
fn prose(text: &str) -> String {
    if ["<", "](", "]:", "![", "{:"].iter().any(|start| text.contains(start)) {
        return fenced(text);
    }
    let text = text.trim_end().replace("\r\n", "\n");
    Vec::from_iter(text.split(['\n', '\r']).map(|line| format!("> {line}"))).join("\n")
}

fn fenced(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}text\n{}\n{fence}", text.trim_end())
}

/// On one line, with nothing that has a meaning.
fn inline(text: &str) -> String {
    let shown = |character: char| match character {
        '<' | '&' | '[' | '*' | '_' | '`' | '\\' | '~' | '{' | '$' | '#' => {
            format!("&#{};", u32::from(character))
        }
        _ if character.is_control() => " ".to_owned(),
        _ => character.to_string(),
    };
    text.trim().chars().map(shown).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use pulldown_cmark::{Event, Parser, Tag};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_text_gets_out_of_its_place(text in r"(<b>|```|~~~|\n|\r|# |\[a\]|\(x\)|: x|!|\\|    |a){0,12}") {
            let document = format!("# {}\n\n{}\n\n{}\n\n# End", inline(&text), prose(&text), fenced(&text));
            let (mut depth, mut outermost) = (0, 0);
            for event in Parser::new(&document) {
                let is_live = matches!(event, Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Link { .. } | Tag::Image { .. }));
                prop_assert!(!is_live, "{}", document);
                outermost += i32::from(depth == 0);
                depth += i32::from(matches!(event, Event::Start(_))) - i32::from(matches!(event, Event::End(_)));
            }
            prop_assert_eq!(outermost, 4);
        }
    }
}
