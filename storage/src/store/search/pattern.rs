//! What a search looks for.

use std::borrow::Cow;

use regex::bytes::Regex;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind};

use crate::store::{Result, StoreError};
use crate::{json, limits};

/// How much an excerpt has on either side of the match, and of the match.
const CONTEXT_BYTES: usize = 80;
const MATCH_BYTES: usize = 400;
/// Bounds the time that each byte of text can take.
const COMPILED_BYTES: usize = 2 << 20;

pub struct Pattern {
    exact: Regex,
    /// Without `^`, `$` and `\b`, which mean nothing where several texts run together.
    loose: Regex,
}

fn without_anchors(hir: &Hir) -> Hir {
    match hir.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Repetition(repeated) => {
            Hir::repetition(repeated.with(without_anchors(&repeated.sub)))
        }
        HirKind::Capture(group) => without_anchors(&group.sub),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(without_anchors).collect()),
        HirKind::Alternation(cases) => {
            Hir::alternation(cases.iter().map(without_anchors).collect())
        }
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => hir.clone(),
    }
}

impl Pattern {
    /// It ignores case. In a regular expression, `^` and `$` are the ends of lines.
    pub fn new(query: &str, is_regex: bool) -> Result<Self> {
        if !(1..=limits::QUERY_BYTES).contains(&query.len()) {
            return Err(StoreError::Invalid(format!(
                "a query must be 1 to {} bytes long",
                limits::QUERY_BYTES
            )));
        }
        let invalid = |error: &dyn std::error::Error| {
            StoreError::Invalid(format!("the query cannot be used: {error}"))
        };
        let source = if is_regex { query.to_owned() } else { regex::escape(query) };
        let mut parser = ParserBuilder::new().case_insensitive(true).multi_line(true).build();
        let hir = parser.parse(&source).map_err(|error| invalid(&error))?;
        let compile = |hir: &Hir| {
            let built = regex::bytes::RegexBuilder::new(&hir.to_string())
                .size_limit(COMPILED_BYTES)
                .build();
            built.map_err(|error| invalid(&error))
        };
        Ok(Self { exact: compile(&hir)?, loose: compile(&without_anchors(&hir))? })
    }

    /// False only if no string in this JSON text has an [`Self::excerpt`].
    pub(super) fn may_be_in(&self, escaped: &[u8]) -> bool {
        let text = json::unescaped(escaped);
        self.loose.is_match(&text)
            || matches!(json::unescaped(&text), Cow::Owned(inner) if self.loose.is_match(&inner))
    }

    /// The first match, with what is around it. A text that `may_be_json` is also read without its escapes.
    pub(super) fn excerpt(&self, text: &str, may_be_json: bool) -> Option<String> {
        let Some(found) = self.exact.find(text.as_bytes()) else {
            let Cow::Owned(inner) = json::unescaped(may_be_json.then_some(text)?.as_bytes()) else {
                return None;
            };
            return self.excerpt(&String::from_utf8_lossy(&inner), false);
        };
        let start = text.floor_char_boundary(found.start().saturating_sub(CONTEXT_BYTES));
        let end =
            text.ceil_char_boundary(found.end().min(found.start() + MATCH_BYTES) + CONTEXT_BYTES);
        let [before, after] =
            [start > 0, end < text.len()].map(|is_cut| if is_cut { "…" } else { "" });
        Some(format!("{before}{}{after}", &text[start..end]))
    }
}
