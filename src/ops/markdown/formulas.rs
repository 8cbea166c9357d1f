//! Mathematics is taken out before the Markdown is parsed, which would read its `*`, `|`, `\` and `=`
//! as its own. A stand-in holds each formula's place.

use std::ops::Range;
use std::sync::LazyLock;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use regex::Regex;

use super::escaped;

/// Unicode keeps these two for a program's own use. A formula's number goes between them.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// The typesetter recurses, so these bound its stack.
const LONGEST_BYTES: usize = 4096;
pub(super) const STACK_BYTES: usize = 64 << 20;

/// Code and escapes come first, so that nothing in them starts a formula.
static CANDIDATE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x) ^(?:
          ``.*?`` | `[^`\n]*`
        | \$\$ (?<dollars> [^`]+? ) \$\$
        | \\\[ (?<brackets> (?: [^`\\] | \\[^\[`] )+? ) \\\]
        | \\\( (?<parentheses> (?: [^`\\\n] | \\[^(`\n] )+? ) \\\)
        | (?<environment> \\begin\{ (?:align|equation|gather)\*? \} [^`]+? \\end\{ (?:align|equation|gather)\*? \} )
        | \\.
        | \$ (?<dollar> (?: [^`$\\\n] | \\. )+ ) \$ )";
    Regex::new(pattern).expect("it is valid")
});

static TYPESETTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    // Models use these, and the typesetter lacks them.
    let macros = [
        ("boxed", r"\begin{array}{|c|} \hline \displaystyle #1 \\ \hline \end{array}"),
        ("substack", r"\begin{subarray}{c} #1 \end{subarray}"),
        ("tag", r"\qquad (\mathrm{#1})"),
        ("textcolor", r"{\color{#1} #2}"),
    ];
    let macros = macros.map(|(name, meaning)| (name.to_owned(), meaning.to_owned())).into();
    LatexToMathML::new(MathCoreConfig { macros, ..MathCoreConfig::default() })
        .expect("they are valid")
});

/// The typesetter passes some text on unescaped, as in `\operatorname`, so its output is checked.
static HARMLESS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x) ^ <math (?: \ display="block" )? > (?: [^<] | </?
        (?: m(?: i|n|o|text|row|frac|sqrt|root|su[bp]|subsup|under|over|underover|multiscripts|prescripts
               |table|t[rd]|space|padded|phantom|enclose ) | b | i | em | code | span )
        (?: \ (?: accent|accentunder|displaystyle|form|height|largeop|linethickness|[lr]space|mathvariant
               |m(?:ax|in)size|movablelimits|notation|scriptlevel|stretchy|symmetric|width ) = "[^"<>]*"
          | \ class="(?: math-core|menclose )[-a-z]*"
          | \ style="(?: \ ? (?: color|width|justify-items|text-align|margin-left|(?:border|padding|font)[-a-z]* )
                        : [-a-zA-Z0-9.%\#\ ]+ ;? )*"
        )* \ ?/?> )* </math> $"#;
    Regex::new(pattern).expect("it is valid")
});

struct Formula<'a> {
    /// With its delimiters.
    source: &'a str,
    latex: &'a str,
    display: MathDisplay,
}

#[derive(Default)]
pub(super) struct Formulas<'a>(Vec<Formula<'a>>);

/// Prices and shell variables have dollar signs too.
fn is_between_dollars(before: &str, latex: &str, after: &str) -> bool {
    let is_word = |letter: char| letter.is_ascii_alphanumeric();
    let spacing = match (latex.starts_with(' '), latex.ends_with(' ')) {
        (false, false) => true,
        (true, true) => {
            latex.contains(['\\', '^', '_', '='])
                || latex.trim().len() == 1 && latex.contains(char::is_alphabetic)
        }
        _ => false,
    };
    let is_prose = !latex.contains('\\') && latex.contains(['，', '。', '、', '；']);
    spacing && !is_prose && !before.ends_with(is_word) && !after.starts_with(is_word)
}

impl<'a> Formulas<'a> {
    /// The text with stand-ins, and what they stand for. `code` is in order, and is left alone.
    pub fn take_from(text: &'a str, code: &[Range<usize>]) -> (String, Self) {
        let (mut masked, mut formulas, mut start) = (String::new(), Self::default(), 0);
        if text.contains([OPEN, CLOSE]) {
            return (text.to_owned(), formulas);
        }
        for block in code.iter().cloned().chain(std::iter::once(text.len()..text.len())) {
            formulas.mask(&text[start..block.start], &mut masked);
            start = block.end;
            masked.push_str(&text[block]);
        }
        (masked, formulas)
    }

    fn mask(&mut self, prose: &'a str, masked: &mut String) {
        let (mut copied, mut searched) = (0, 0);
        while searched < prose.len() {
            let Some(next) = prose[searched..].find(['$', '\\', '`']) else { break };
            searched += next;
            // Without a limit, many openings with no closing would each read to the end.
            let reach = prose.floor_char_boundary(searched + LONGEST_BYTES);
            let Some(found) = CANDIDATE.captures(&prose[searched..reach]) else {
                searched += 1;
                continue;
            };
            let source = found.get_match().as_str();
            let end = searched + source.len();
            let (before, after) = (&prose[..searched], &prose[end..]);
            let part = |name| found.name(name).map(|part| part.as_str());
            let (latex, display) = if let Some(latex) = part("dollar") {
                if !is_between_dollars(before, latex, after) {
                    searched += 1;
                    continue;
                }
                (Some(latex), MathDisplay::Inline)
            } else if let Some(latex) = part("brackets") {
                // `\[1\]` is how Markdown writes a bracket that starts no link.
                let is_math = latex.contains(['\\', '^', '_', '=', '+', '<', '\n']);
                (is_math.then_some(latex), MathDisplay::Block)
            } else if let Some(latex) = part("parentheses") {
                (Some(latex), MathDisplay::Inline)
            } else {
                (part("dollars").or(part("environment")), MathDisplay::Block)
            };
            if let Some(latex) = latex {
                masked.push_str(&prose[copied..searched]);
                masked.push_str(&format!("{OPEN}{}{CLOSE}", self.0.len()));
                self.0.push(Formula { source, latex, display });
                copied = end;
            }
            searched = end;
        }
        masked.push_str(&prose[copied..]);
    }

    fn replace(
        &self,
        text: &str,
        plain: impl Fn(&str) -> String,
        of: impl Fn(&Formula<'_>) -> String,
    ) -> String {
        let mut pieces = text.split(OPEN);
        let mut whole = plain(pieces.next().unwrap_or_default());
        for piece in pieces {
            let found = piece.split_once(CLOSE).and_then(|(number, rest)| {
                Some((self.0.get(number.parse::<usize>().ok()?)?, rest))
            });
            whole += &match found {
                Some((formula, rest)) => of(formula) + &plain(rest),
                None => plain(&format!("{OPEN}{piece}")),
            };
        }
        whole
    }

    /// The text as it was written.
    pub fn restored(&self, text: &str) -> String {
        self.replace(text, str::to_owned, |formula| formula.source.to_owned())
    }

    /// The text as HTML, with its formulas typeset.
    pub fn typeset(&self, text: &str) -> String {
        self.replace(text, escaped, |Formula { source, latex, display }| {
            // A formula in a quotation has the quotation's mark on each line.
            let is_quoted = latex.lines().skip(1).all(|line| line.trim_start().starts_with('>'));
            let mut lines = latex.lines();
            let first = lines.next();
            let rest = lines
                .map(|line| if is_quoted { line.trim_start_matches(['>', ' ']) } else { line });
            let latex = Vec::from_iter(first.into_iter().chain(rest)).join("\n");
            mathml(&latex, *display).unwrap_or_else(|| format!("<code>{}</code>", escaped(source)))
        })
    }
}

/// `None` if it cannot be typeset whole.
pub(super) fn mathml(latex: &str, display: MathDisplay) -> Option<String> {
    // To LaTeX the rest of the line would be a comment, but a model means per cent.
    let latex = latex.replace(r"\%", "%").replace('%', r"\%").replace("{split}", "{aligned}");
    if latex.len() > LONGEST_BYTES {
        return None;
    }
    let converted = TYPESETTER.convert_with_local_state(&latex, display).ok()?;
    HARMLESS.is_match(&converted.mathml).then_some(converted.mathml)
}
