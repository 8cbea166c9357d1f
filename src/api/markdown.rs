//! Markdown for the web page. What a model writes stays text: it can neither run nor fetch.

use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd, html};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Rendered {
    pub html: String,
    /// How much of the text it covers, in UTF-16 units.
    pub length: usize,
}

fn parser(text: &str) -> Parser<'_> {
    Parser::new_ext(
        text,
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS,
    )
}

/// With `partial`, stops before the last block, which more text could still change.
pub fn render(text: &str, partial: bool) -> Rendered {
    let text = if partial { &text[..start_of_last_block(text)] } else { text };
    let mut kept_links = Vec::new();
    let safe = |event| match event {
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
    let mut html = String::new();
    html::push_html(&mut html, parser(text).filter_map(safe));
    Rendered { html, length: text.encode_utf16().count() }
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
