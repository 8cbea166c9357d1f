//! Mathematics is taken out before the Markdown is parsed, which would read its `*`, `|`, `\` and `=`
//! as its own. A stand-in holds each formula's place.

use std::ops::Range;
use std::sync::LazyLock;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use regex::Regex;

use super::delimiters::{self, Found};
use super::escaped;

/// Unicode keeps these two for a program's own use. A formula's number goes between them.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// The typesetter recurses, so these bound its stack.
const LONGEST_BYTES: usize = 4096;
pub(super) const STACK_BYTES: usize = 64 << 20;

/// So much of the text before a mark decides what it is.
const CONTEXT_BYTES: usize = 256;

static TYPESETTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    // Models use these, and the typesetter lacks them.
    let macros = [
        ("boxed", r"\bcancel{#1}"),
        ("substack", r"\begin{subarray}{c} #1 \end{subarray}"),
        ("tag", r"\qquad (\mathrm{#1})"),
        ("textcolor", r"{\color{#1} #2}"),
    ];
    let macros = macros.map(|(name, meaning)| (name.to_owned(), meaning.to_owned())).into();
    LatexToMathML::new(MathCoreConfig { macros, ..MathCoreConfig::default() })
        .expect("they are valid")
});

/// As in `\\[6pt]`, which the typesetter would print.
static ROW_SPACE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\\\\[[-0-9.]+ ?[a-z]{2}\]").expect("it is valid"));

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
    /// `None` for text that is only to be kept from the parser.
    latex: Option<(&'a str, MathDisplay)>,
}

#[derive(Default)]
pub(super) struct Formulas<'a>(Vec<Formula<'a>>);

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
            let before =
                &prose[prose.ceil_char_boundary(searched.saturating_sub(CONTEXT_BYTES))..searched];
            let (found, length) = delimiters::find(before, &prose[searched..reach]);
            let (start, source) = (searched, &prose[searched..searched + length]);
            searched += length;
            let latex = match found {
                Found::Formula(latex, display) => Some((latex, display)),
                Found::Verbatim => None,
                Found::Other => continue,
            };
            masked.push_str(&prose[copied..start]);
            masked.push_str(&format!("{OPEN}{}{CLOSE}", self.0.len()));
            self.0.push(Formula { source, latex });
            copied = searched;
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
        self.replace(text, escaped, |Formula { source, latex }| {
            let Some((latex, display)) = latex else { return escaped(source) };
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
    let latex = ROW_SPACE.replace_all(&latex, r"\\");
    let mut mathml = TYPESETTER.convert_with_local_state(&latex, display).ok()?.mathml;
    // A box is typeset as another kind of enclosure, so a formula cannot have both.
    match (latex.contains(r"\boxed"), latex.contains(r"\bcancel")) {
        (true, true) => return None,
        (true, false) => mathml = mathml.replace("=\"downdiagonalstrike", "=\"box"),
        (false, _) => {}
    }
    HARMLESS.is_match(&mathml).then_some(mathml)
}
