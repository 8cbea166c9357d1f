//! Tells formulas from prices, shell variables and escaped brackets, which use the same marks.

use std::sync::LazyLock;

use math_core::MathDisplay;
use regex::Regex;

/// What may start at a `$`, a backslash or a backtick. Code and escapes are matched too, so that
/// nothing in them starts a formula.
static CANDIDATE: LazyLock<Regex> = LazyLock::new(|| {
    let names = "align align\\* aligned equation equation\\* gather gather\\* cases array matrix pmatrix bmatrix vmatrix";
    let environment = |name| format!(r"\\begin\{{{name}\}} [^`]+? \\end\{{{name}\}}");
    let environments = Vec::from_iter(names.split(' ').map(environment)).join("|");
    let pattern = format!(
        r"(?x) ^(?:
          ``.*?`` | `[^`\n]*`
        | \$\$ (?<dollars> [^`]+? ) \$\$
        | \\\[ (?<brackets> (?: [^`\\] | \\[^\[`] )+? ) \\\]
        | \\\( (?<parentheses> (?: [^`\\] | \\[^(`] )+? ) \\\)
        | (?<environment> {environments} )
        | \\.
        | \$ (?<dollar> (?: [^`$\\\n] | \\. )+ ) \$ )"
    );
    Regex::new(&pattern).expect("it is valid")
});
static PROSE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[A-Za-z]{2,} [A-Za-z]{2,} [A-Za-z]{2,}|[，。、；]|^ \| .* \| $|^\{[A-Za-z_]{2}|^[0-9.,]+ (?:or|to|and) [0-9]|^[0-9.,]+(?:\|$|[^\x00-\x7f]{2})")
        .expect("it is valid")
});

pub(super) enum Found<'a> {
    Formula(&'a str, MathDisplay),
    /// It is to be shown as it is, though Markdown would take it for an escape.
    Verbatim,
    /// It is left to Markdown.
    Other,
}

fn is_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn is_prose(latex: &str) -> bool {
    !latex.contains(char::is_alphanumeric) || (!latex.contains('\\') && PROSE.is_match(latex))
}

/// It has TeX's own signs, or letters that are all alone, as in `f(x)`.
fn looks_like_math(latex: &str) -> bool {
    let longest_word =
        latex.split(|letter: char| !letter.is_alphabetic()).map(|word| word.chars().count()).max();
    latex.contains(['\\', '^', '_', '=']) || longest_word == Some(1)
}

fn is_inline(before: &str, latex: &str, after: &str) -> bool {
    let is_spaced_well = match (latex.starts_with(' '), latex.ends_with(' ')) {
        (false, false) => true,
        (true, true) => looks_like_math(latex),
        _ => false,
    };
    let touches_a_word = before.ends_with(is_word) || after.starts_with(is_word);
    let may_touch = latex.starts_with(['_', '^', '\\'])
        || (latex.len() == 1
            && latex.contains(char::is_alphabetic)
            && after.starts_with(char::is_lowercase));
    let is_one_sign = matches!(latex, "<" | ">" | "=" | "+" | "*");
    // As in `$PATH:$(pwd)` and `${a}${b}`.
    let is_shell = after.starts_with(['(', '{'])
        && (latex.starts_with(['(', '{']) || latex.ends_with([':', '/']));
    !is_shell
        && is_spaced_well
        && (is_one_sign || !is_prose(latex))
        && (may_touch || !touches_a_word)
}

fn is_display(line_before: &str, latex: &str) -> bool {
    let starts_line = line_before
        .trim_matches(|mark: char| " \t>-*.".contains(mark) || mark.is_ascii_digit())
        .is_empty();
    let may_span_lines =
        starts_line || (latex.starts_with(['\n', '\r', '\\']) && !latex.contains("\n\n"));
    (may_span_lines || !latex.contains('\n')) && !latex.starts_with('$') && !is_prose(latex)
}

/// What `rest` starts with, and its length. `before` is the end of the text before it.
pub(super) fn find<'a>(before: &str, rest: &'a str) -> (Found<'a>, usize) {
    let line = before.rsplit('\n').next().unwrap_or_default();
    let word = line.rsplit(|letter: char| !letter.is_ascii_graphic()).next().unwrap_or_default();
    let (may_be_label, may_be_path) = match word.trim_start_matches(['(', '"', '*']).as_bytes() {
        [b'A'..=b'Z', b':'] => (true, true),
        [b'A'..=b'Z', b':', b'\\', ..] => (word.contains(r"\)") || word.contains(r"\]"), true),
        _ => (false, false),
    };
    let found = if word.contains("://") { (Found::Other, 1) } else { formula_at(line, rest) };
    let is_escape = matches!(
        rest.as_bytes(),
        [b'\\', b'.' | b'_' | b'$' | b'*' | b'(' | b')' | b'[' | b']', ..]
    );
    match found {
        // As in `A:\(x\)`, which only starts like a path.
        (Found::Formula(..), _) if may_be_label => found,
        _ if may_be_path && is_escape => (Found::Verbatim, 1),
        _ => found,
    }
}

fn formula_at<'a>(line: &str, rest: &'a str) -> (Found<'a>, usize) {
    let Some(found) = CANDIDATE.captures(rest) else { return (Found::Other, 1) };
    let (length, part) = (found.get_match().len(), |name| Some(found.name(name)?.as_str()));
    let formula = |latex, display| (Found::Formula(latex, display), length);
    if let Some(latex) = part("dollar") {
        if is_inline(line, latex, &rest[length..]) {
            formula(latex, MathDisplay::Inline)
        } else {
            (Found::Other, 1)
        }
    } else if let Some(latex) = part("dollars") {
        if is_display(line, latex) { formula(latex, MathDisplay::Block) } else { (Found::Other, 2) }
    } else if let Some(latex) = part("brackets").filter(|latex| {
        latex.starts_with(char::is_whitespace)
            || latex.contains(['\\', '^', '_', '=', '+', '<', '('])
    }) {
        formula(latex, MathDisplay::Block)
    } else if let Some(latex) = part("parentheses").filter(|latex| !latex.contains("\n\n")) {
        formula(latex, MathDisplay::Inline)
    } else {
        part("environment")
            .map_or((Found::Other, length), |latex| formula(latex, MathDisplay::Block))
    }
}
