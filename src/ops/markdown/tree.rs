//! Changes to the parsed document, so that it is safe and says what the model meant.

use comrak::nodes::{LineColumn, NodeValue};
use comrak::{Arena, Node};
use linkify::{LinkFinder, LinkKind, Span};
use math_core::MathDisplay;

use super::formulas::{Formulas, mathml};
use super::{code, escaped};

pub(super) struct Editor<'a, 'b> {
    pub arena: &'a Arena<'a>,
    /// Of the text that was parsed.
    pub lines: Vec<&'b str>,
    pub formulas: &'b Formulas<'b>,
    pub highlight_budget: &'b mut usize,
}

fn may_be_followed(url: &str) -> bool {
    let scheme = url.split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
    matches!(scheme.as_deref(), Some("http" | "https" | "mailto"))
}

fn with_title(url: &str, title: &str) -> String {
    if title.is_empty() { url.to_owned() } else { format!("{url} \"{title}\"") }
}

/// Marks that were put back may be part of a URL.
fn join_following_texts(node: Node<'_>) {
    let mut data = node.data_mut();
    let NodeValue::Text(text) = &mut data.value else { return };
    while let Some(next) = node.next_sibling() {
        let NodeValue::Text(more) = &mut next.data_mut().value else { return };
        text.to_mut().push_str(&std::mem::take(more));
        next.detach();
    }
}

/// It looks only so far, since a document may be nested very deeply.
fn is_in_link(node: Node<'_>) -> bool {
    node.ancestors().skip(1).take(8).any(|above| matches!(above.data().value, NodeValue::Link(_)))
}

/// A bare URL ends at the first character that is not ASCII, since Chinese puts no space after it.
fn with_links(text: &str, formulas: &Formulas<'_>) -> String {
    let mut finder = LinkFinder::new();
    finder.kinds(&[LinkKind::Url]).url_can_be_iri(false);
    let html = |span: Span<'_>| {
        let text = span.as_str();
        if span.kind().is_none() || !may_be_followed(text) {
            return formulas.typeset(text);
        }
        let (url, rest) =
            text.split_at(text.find(|letter: char| !letter.is_ascii()).unwrap_or(text.len()));
        format!("<a href=\"{0}\">{0}</a>{1}", escaped(url), formulas.typeset(rest))
    };
    finder.spans(text).map(html).collect()
}

impl<'a> Editor<'a, '_> {
    pub fn edit(&mut self, root: Node<'a>) {
        let nodes = Vec::from_iter(root.descendants());
        for node in nodes {
            self.keep_meant_marks(node);
            self.spell_out_dead_link(node);
        }
        for node in Vec::from_iter(root.descendants()) {
            join_following_texts(node);
            let value = std::mem::replace(&mut node.data_mut().value, NodeValue::Document);
            let value = self.safe(node, value);
            node.data_mut().value = value;
        }
    }

    fn text(&self, text: &str) -> Node<'a> {
        self.arena.alloc(NodeValue::Text(text.to_owned().into()).into())
    }

    /// Puts its children in its place, between these marks.
    fn unwrap(&self, node: Node<'a>, opening: &str, closing: &str) {
        node.insert_before(self.text(opening));
        Vec::from_iter(node.children()).into_iter().for_each(|child| node.insert_before(child));
        node.insert_before(self.text(closing));
        node.detach();
    }

    /// `2*3*4`, `x**2 + y**2`, `*.js`, `__init__` and `3~5 or 7~9` mean their marks.
    fn keep_meant_marks(&self, node: Node<'a>) {
        let width = match node.data().value {
            NodeValue::Emph(_) | NodeValue::Strikethrough(_) => 1,
            NodeValue::Strong(_) => 2,
            _ => return,
        };
        let span = node.data().sourcepos;
        let split = |line: usize, column: usize| {
            self.lines.get(line.checked_sub(1)?)?.split_at_checked(column)
        };
        let opening = split(span.start.line, span.start.column.saturating_sub(1));
        let (Some((before, from)), Some((_, after))) =
            (opening, split(span.end.line, span.end.column))
        else {
            return;
        };
        let Some((mark, inside)) = from.split_at_checked(width) else { return };
        let multiplies = |is_operand: fn(char) -> bool| {
            let starts = |text: &str| text.starts_with(is_operand) || text.starts_with(['(', '[']);
            (before.ends_with(is_operand) || before.ends_with([')', ']']))
                && starts(inside)
                && starts(after)
        };
        let is_name_in = |case: fn(&u8) -> bool| {
            inside.split("__").next().is_some_and(|name| {
                name.bytes().all(|it| case(&it) || it == b'_' || it.is_ascii_digit())
            })
        };
        let is_meant = match mark {
            "*" => {
                multiplies(char::is_alphanumeric)
                    || inside.starts_with(['.', '/', ')'])
                    || inside.starts_with("*/")
            }
            "**" => multiplies(|letter| letter.is_ascii_alphanumeric()) || inside.starts_with("/*"),
            "__" => is_name_in(u8::is_ascii_lowercase) || is_name_in(u8::is_ascii_uppercase),
            "_" => before.ends_with('/'),
            "~" => !inside.starts_with('~'),
            _ => false,
        };
        if is_meant {
            self.unwrap(node, mark, mark);
        }
    }

    /// `handlers[name](args)` is no link, and a path or a script must not become one.
    fn spell_out_dead_link(&self, node: Node<'a>) {
        let (opening, link) = match &node.data().value {
            NodeValue::Link(link) if !may_be_followed(&link.url) => ("[", link.clone()),
            NodeValue::Image(link) if !may_be_followed(&link.url) => ("![", link.clone()),
            _ => return,
        };
        let span = node.data().sourcepos;
        if self.source(span.start, span.end).is_some_and(|source| source.starts_with('<')) {
            return self.unwrap(node, "<", ">");
        }
        let before_closing = match node.last_child() {
            Some(last) => last.data().sourcepos.end,
            None => LineColumn { column: span.start.column + opening.len() - 1, ..span.start },
        };
        let start = LineColumn { column: before_closing.column + 1, ..before_closing };
        let written = self
            .source(start, span.end)
            .filter(|it| it.starts_with(']') && it.ends_with([']', ')']));
        let rebuilt = match &link.reference {
            Some(label) => format!("][{label}]"),
            None => format!("]({})", with_title(&link.url, &link.title)),
        };
        self.unwrap(node, opening, written.unwrap_or(&rebuilt));
    }

    /// `None` unless both ends, which it includes, are on one line.
    fn source(&self, start: LineColumn, end: LineColumn) -> Option<&str> {
        let line = self.lines.get(start.line.checked_sub(1)?).filter(|_| start.line == end.line)?;
        line.get(start.column.checked_sub(1)?..end.column)
    }

    fn safe(&mut self, node: Node<'a>, value: NodeValue) -> NodeValue {
        let formulas = self.formulas;
        match value {
            NodeValue::LinkReferenceDefinition(it) => {
                let span = node.data().sourcepos;
                let rebuilt = format!("[{}]: {}", it.label, with_title(&it.url, &it.title));
                // As it was written, a URL may hold escapes, and would then lead elsewhere.
                let is_usable = |written: &&str| {
                    written.starts_with('[')
                        && (!may_be_followed(&it.url) || written.contains(&it.url))
                };
                let line = self.source(span.start, span.end).filter(is_usable).unwrap_or(&rebuilt);
                NodeValue::Raw(format!("<p>{}</p>\n", with_links(line.trim_end(), formulas)))
            }
            NodeValue::HtmlInline(tag)
                if ["<br>", "<br/>", "<br />"].contains(&&tag.to_ascii_lowercase()[..]) =>
            {
                NodeValue::Raw("<br />".to_owned())
            }
            NodeValue::Text(text) if is_in_link(node) => NodeValue::Raw(formulas.typeset(&text)),
            NodeValue::Text(text) => NodeValue::Raw(with_links(&text, formulas)),
            NodeValue::HtmlInline(markup) => NodeValue::Raw(formulas.typeset(&markup)),
            NodeValue::HtmlBlock(block) => NodeValue::Raw(format!(
                "<p>{}</p>\n",
                formulas.typeset(block.literal.trim_end()).replace('\n', "<br />\n")
            )),
            NodeValue::Code(span) => NodeValue::Raw(format!(
                "<code>{}</code>",
                escaped(&formulas.restored(&span.literal))
            )),
            NodeValue::CodeBlock(block) => {
                let (info, text) =
                    (formulas.restored(&block.info), formulas.restored(&block.literal));
                let language = info.split_whitespace().next().unwrap_or_default();
                let formula =
                    (language == "math").then(|| mathml(&text, MathDisplay::Block)).flatten();
                NodeValue::Raw(
                    formula.unwrap_or_else(|| code::block(language, &text, self.highlight_budget)),
                )
            }
            // Fetching an image could tell its host what the conversation holds, so it is only linked.
            NodeValue::Link(mut link) | NodeValue::Image(mut link) => {
                (link.url, link.title) =
                    (formulas.restored(&link.url), formulas.restored(&link.title));
                if node.first_child().is_none() {
                    node.append(self.arena.alloc(NodeValue::Raw(escaped(&link.url)).into()));
                }
                NodeValue::Link(link)
            }
            other => other,
        }
    }
}
