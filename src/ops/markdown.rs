//! Markdown for the web page. What a model writes stays text: it can neither run nor fetch.

use std::fmt;

use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, html};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ApiError, ErrorCode, limits};

/// The parser's tree can take fifty times its text, so a longer text is shown as it is.
const PARSED_BYTES: usize = 1 << 20;
/// The parser pads every row to the width of its table, so a short text can ask for millions.
const TABLE_CELLS: usize = 250_000;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Rendered {
    pub html: String,
    /// How much of the text it covers, in UTF-16 units.
    pub length: usize,
}

fn parser(text: &str) -> Parser<'_> {
    let mut options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    options.set(Options::ENABLE_TABLES, most_table_cells(text) <= TABLE_CELLS);
    Parser::new_ext(text, options)
}

/// Takes each line to be a row as wide as the widest since the last blank line.
fn most_table_cells(text: &str) -> usize {
    let (mut width, mut cells) = (0, 0);
    for line in text.replace("\r\n", "\n").split(['\n', '\r']) {
        let is_blank = line.trim_matches([' ', '\t']).is_empty();
        width = if is_blank { 0 } else { width.max(line.matches('|').count()) };
        cells += width;
    }
    cells
}

/// HTML that refuses to grow past the room that is left.
struct BoundedHtml<'a> {
    html: String,
    room: &'a mut usize,
}

impl fmt::Write for BoundedHtml<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        *self.room = self.room.checked_sub(text.len()).ok_or(fmt::Error)?;
        self.html.write_str(text)
    }
}

/// With `partial`, each text stops before its last block, which more text could still change.
pub fn render_all(texts: &[String], partial: bool) -> Result<Vec<Rendered>, ApiError> {
    let too_large = |what: &str, limit: usize| {
        ErrorCode::TooLarge
            .because(format!("one call may {what} {} MiB; send fewer texts", limit >> 20))
    };
    if texts.len() > limits::MARKDOWN_TEXTS {
        return Err(ErrorCode::TooLarge
            .because(format!("one call may render {} texts", limits::MARKDOWN_TEXTS)));
    }
    if texts.iter().map(String::len).sum::<usize>() > limits::MARKDOWN_BYTES {
        return Err(too_large("render Markdown of", limits::MARKDOWN_BYTES));
    }
    let mut room = limits::HTML_BYTES;
    let documents: Result<_, _> =
        texts.iter().map(|text| render(text, partial, &mut room)).collect();
    documents.map_err(|fmt::Error| too_large("give HTML of", limits::HTML_BYTES))
}

fn render(text: &str, partial: bool, room: &mut usize) -> Result<Rendered, fmt::Error> {
    let mut out = BoundedHtml { html: String::new(), room };
    let text = if text.len() > PARSED_BYTES {
        let start = Event::Start(Tag::CodeBlock(CodeBlockKind::Indented));
        let verbatim = [start, Event::Text(text.into()), Event::End(TagEnd::CodeBlock)];
        html::write_html_fmt(&mut out, verbatim.into_iter())?;
        text
    } else {
        let text = if partial { &text[..start_of_last_block(text)] } else { text };
        html::write_html_fmt(&mut out, safe_events(text))?;
        text
    };
    Ok(Rendered { html: out.html, length: text.encode_utf16().count() })
}

fn safe_events(text: &str) -> impl Iterator<Item = Event<'_>> {
    let mut kept_links = Vec::new();
    let safe = move |event| match event {
        Event::Html(markup) | Event::InlineHtml(markup) => Some(Event::Text(markup)),
        Event::Start(Tag::HtmlBlock) => Some(Event::Start(Tag::Paragraph)),
        Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::Paragraph)),
        // Alignment would need a style attribute, which the page's policy forbids.
        Event::Start(Tag::Table(columns)) => {
            Some(Event::Start(Tag::Table(vec![pulldown_cmark::Alignment::None; columns.len()])))
        }
        // Fetching an image could tell its host what the conversation holds, so it is only linked.
        Event::Start(
            Tag::Link { link_type, dest_url, title, id }
            | Tag::Image { link_type, dest_url, title, id },
        ) => {
            let scheme = dest_url.split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
            let keep = link_type == LinkType::Email
                || matches!(scheme.as_deref(), Some("http" | "https" | "mailto"));
            kept_links.push(keep);
            keep.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
        }
        Event::End(TagEnd::Link | TagEnd::Image) => {
            kept_links.pop()?.then_some(Event::End(TagEnd::Link))
        }
        event => Some(event),
    };
    parser(text).filter_map(safe)
}

fn start_of_last_block(text: &str) -> usize {
    // An unfinished line such as `2` may yet turn out to continue the list before it.
    let whole_lines = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
    let (mut depth, mut start) = (0, 0);
    for (event, range) in parser(whole_lines).into_offset_iter() {
        if depth == 0 {
            start = range.start;
        }
        depth +=
            i32::from(matches!(event, Event::Start(_))) - i32::from(matches!(event, Event::End(_)));
    }
    text[..start].rfind('\n').map_or(0, |end| end + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(text: &str, partial: bool) -> Rendered {
        render_all(&[text.to_owned()], partial).unwrap().remove(0)
    }

    #[test]
    fn a_small_text_cannot_ask_for_a_large_document() {
        let table =
            |rows| ["|a".repeat(500), "|-".repeat(500), "b\n".repeat(rows)].join("\n") + "\n";
        assert!(render(&table(3), false).html.starts_with("<table>"));
        assert!(render(&table(400).repeat(100), false).html.starts_with("<p>"));
        let refusal = render_all(&vec![table(400); 100], false).unwrap_err();
        assert_eq!(refusal.code, ErrorCode::TooLarge);
        assert!(
            render(&"*<a>* ".repeat(200_000), false).html.starts_with("<pre><code>*&lt;a&gt;* ")
        );
    }

    #[test]
    fn markup_links_and_images_cannot_run_or_fetch() {
        for (text, html) in [
            ("<script>alert(1)</script>", "<p>&lt;script&gt;alert(1)&lt;/script&gt;</p>\n"),
            ("a <img src=x onerror=y>", "<p>a &lt;img src=x onerror=y&gt;</p>\n"),
            ("[a](JaVaScRiPt:alert(1)) [b](data:text/html,x) [c](/api/x)", "<p>a b c</p>\n"),
            (
                "![a](https://example.com/?secret)",
                "<p><a href=\"https://example.com/?secret\">a</a></p>\n",
            ),
        ] {
            assert_eq!(render(text, false).html, html);
        }
    }

    #[test]
    fn a_partial_text_is_rendered_up_to_its_last_block() {
        let rendered = render("# 😀\n\n```\na\n\nb\nc", true);
        assert_eq!((&rendered.html[..], rendered.length), ("<h1>😀</h1>\n", 6));
    }
}
