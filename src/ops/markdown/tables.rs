//! The parser drops the cells that a row has beyond its table's width. A model means such a `|` as
//! text, as in `P(A|B)`, so it is escaped first.

use comrak::nodes::NodeValue;
use comrak::{Arena, Options};

use super::{extent, line_starts};

/// The positions of the pipes that the row has too many of.
fn spare_pipes(row: &str, columns: usize) -> Vec<usize> {
    let (start, end) =
        (row.len() - row.trim_start_matches([' ', '\t', '>']).len(), row.trim_end().len());
    let (mut pipes, mut is_in_code, bytes) = (Vec::new(), false, row.as_bytes());
    for at in start..end {
        is_in_code ^= bytes[at] == b'`';
        if bytes[at] == b'|' && at > start && at + 1 < end && bytes[at - 1] != b'\\' {
            let is_tight = bytes[at - 1] != b' ' && bytes[at + 1] != b' ';
            pipes.push((is_in_code, is_tight, at));
        }
    }
    // The likeliest borders first.
    pipes.sort_unstable();
    pipes.into_iter().skip(columns.saturating_sub(1)).map(|(.., at)| at).collect()
}

pub(super) fn with_every_cell(text: &str, options: &Options<'_>) -> String {
    if !text.contains("-|")
        && !text.contains("- |")
        && !text.contains(":|")
        && !text.contains(": |")
    {
        return text.to_owned();
    }
    let (arena, starts, mut spare) = (Arena::new(), line_starts(text), Vec::new());
    for row in comrak::parse_document(&arena, text, options).descendants() {
        let is_body = row.previous_sibling().is_some();
        if is_body && matches!(row.data().value, NodeValue::TableRow(_)) {
            let line = extent(row, &starts);
            spare.extend(
                spare_pipes(&text[line.clone()], row.children().count())
                    .iter()
                    .map(|at| line.start + at),
            );
        }
    }
    spare.sort_unstable();
    let cuts = Vec::from_iter([0].into_iter().chain(spare).chain([text.len()]));
    Vec::from_iter(cuts.windows(2).map(|piece| &text[piece[0]..piece[1]])).join("\\")
}
