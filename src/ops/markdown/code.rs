//! Highlighting, as classes that the page's style sheet colours.

use std::sync::LazyLock;

use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};
use syntect::util::LinesWithEndings;

use super::escaped;

/// The grammars backtrack, which on a long line takes too long.
const LONGEST_LINE_BYTES: usize = 500;

static GRAMMARS: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);

/// The grammars' kinds of text, each with its class. The first that fits holds.
static CLASSES: LazyLock<Vec<(Scope, &str)>> = LazyLock::new(|| {
    let classes = [
        ("comment", "comment"),
        ("string", "string"),
        ("markup.inserted", "string"),
        ("markup.deleted", "deleted"),
        ("constant", "constant"),
        ("keyword.operator", ""),
        ("keyword", "keyword"),
        ("storage", "keyword"),
        ("entity", "name"),
        ("support", "name"),
    ];
    classes.map(|(kind, class)| (Scope::new(kind).expect("it is valid"), class)).into()
});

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
    let (mut parser, mut scopes, mut runs) =
        (ParseState::new(grammar), ScopeStack::new(), Vec::<(&str, String)>::new());
    for line in LinesWithEndings::from(code) {
        let changes = parser.parse_line(line, &GRAMMARS).ok()?;
        for (text, change) in ScopeRegionIterator::new(&changes, line) {
            scopes.apply(change).ok()?;
            let class_of =
                |scope: &Scope| CLASSES.iter().find(|(kind, _)| kind.is_prefix_of(*scope));
            let class =
                scopes.as_slice().iter().rev().find_map(class_of).map_or("", |(_, class)| class);
            match runs.last_mut() {
                Some((last, run)) if *last == class || text.trim().is_empty() => run.push_str(text),
                _ => runs.push((class, text.to_owned())),
            }
        }
    }
    let html = |(class, text): (&str, String)| match class {
        "" => escaped(&text),
        class => format!("<span class=\"hl-{class}\">{}</span>", escaped(&text)),
    };
    Some(runs.into_iter().map(html).collect())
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
