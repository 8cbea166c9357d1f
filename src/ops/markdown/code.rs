//! Highlighting, as classes that the page's style sheet colours.

use std::sync::LazyLock;

use syntect::html::{ClassStyle, ClassedHTMLGenerator};
use syntect::parsing::SyntaxSet;
use syntect::util::LinesWithEndings;

use super::escaped;

/// The grammars backtrack, which on a long line takes too long.
const LONGEST_LINE_BYTES: usize = 500;

static GRAMMARS: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);

/// The nearest grammar, for names that have none of their own.
fn grammar_name(language: &str) -> &str {
    match language {
        "ts" | "tsx" | "typescript" | "jsx" | "mjs" | "jsonc" | "json5" => "js",
        "shell" | "console" => "sh",
        "kotlin" | "kt" | "dart" => "java",
        "csharp" => "cs",
        "golang" => "go",
        "jsonl" => "json",
        "vue" | "svelte" => "html",
        other => other,
    }
}

fn highlighted(language: &str, code: &str) -> Option<String> {
    let grammar = GRAMMARS.find_syntax_by_token(grammar_name(&language.to_ascii_lowercase()))?;
    let style = ClassStyle::SpacedPrefixed { prefix: "hl-" };
    let mut html = ClassedHTMLGenerator::new_with_class_style(grammar, &GRAMMARS, style);
    for line in LinesWithEndings::from(code) {
        html.parse_html_for_line_which_includes_newline(line).ok()?;
    }
    Some(html.finalize())
}

/// A block as HTML. It is highlighted if it fits `budget`, in bytes, which it then uses up.
pub(super) fn block(language: &str, code: &str, budget: &mut usize) -> String {
    if language.is_empty() {
        return format!("<pre><code>{}</code></pre>\n", escaped(code));
    }
    let mut html = None;
    if code.len() <= *budget && code.lines().all(|line| line.len() <= LONGEST_LINE_BYTES) {
        *budget -= code.len();
        html = highlighted(language, code);
    }
    let html = html.unwrap_or_else(|| escaped(code));
    format!("<pre><code class=\"language-{}\">{html}</code></pre>\n", escaped(language))
}
