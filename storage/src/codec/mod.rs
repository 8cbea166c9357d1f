//! Rows as columns, and back to the same bytes.
//!
//! The codec cuts the parts that take room (tokens, gaps, times, long strings) out of a row's JSON
//! text and leaves a marker for each in the *skeleton*. Valid JSON holds no control bytes below
//! tab, so these serve as markers and separators. Text stays escaped as it came, and whatever the
//! codec does not recognise stays in the skeleton: unfamiliar data costs space, never fidelity.
//! `docs/storage.md` gives the layout.

mod column;
mod decode;
mod encode;
pub(crate) mod format1;
mod ids;
mod pack;
mod pack_builder;
mod scan;
mod segment;
mod sieve;
mod text;

pub use column::Effort;
pub use decode::{RowIndex, Rows, Streams};
pub use encode::{Encoded, Encoder};
pub use pack::Pack;
pub use pack_builder::PackBuilder;
pub use segment::{Segment, Sizes};
pub use sieve::{Sieve, TextTest};

use serde::{Deserialize, Serialize};

/// Ends each token. Beside its text, a boundary costs a fifth of what a column of lengths does.
const TOKEN_END: u8 = 1;
/// Ends each entry of the two text columns.
const ENTRY_END: u8 = 0;
/// Starts a postcard-encoded [`Marker`] in the skeleton.
const MARKER: u8 = 2;

/// What was cut out of the skeleton at one place. Postcard is positional: only append variants.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Marker {
    /// Starts a row. A packed row takes its span from the counts column.
    Row(crate::log::RowClass),
    /// The row's own seq.
    Seq,
    /// The previous time plus the next entry of the times column.
    Time,
    /// Takes the length of the coming run from the counts column. Without it, that is the span.
    Count,
    /// One gap fewer than the run's length.
    Gaps,
    /// The next tokens of a block, named relative to the block last mentioned.
    Tokens(i64),
    /// All of a block's tokens as one string.
    Joined(i64),
    /// The same, less the white space between JSON values.
    Minified(i64),
    /// The next entry of the strings column.
    String,
    /// The entry this far back in the strings column.
    StringAgain(u32),
    /// Only in store format 1: the next of the values that were kept outside the segment.
    Shared,
    /// Consecutive seqs: the counts column gives how far back they start, and how many.
    SeqRun,
    /// Readers that want no token streams leave out what lies between these two.
    StreamStart,
    StreamEnd,
    /// The next entry of the ids column.
    Id,
    /// The entry this far back in the ids column.
    IdAgain(u32),
    /// The rest of the row is not part of its line, but JSON that the store keeps with it.
    Annex,
}

/// The typed form of one or more rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Columns {
    #[serde(with = "serde_bytes")]
    skeleton: Vec<u8>,
    /// One entry for each streamed block, made of its tokens.
    #[serde(with = "serde_bytes")]
    tokens: Vec<u8>,
    /// One entry for each other long string, and for each list of tools.
    #[serde(with = "serde_bytes")]
    strings: Vec<u8>,
    // Unsigned, so that gaps up to 127 ms take one byte. A clock that steps back wraps around.
    gaps: Vec<u64>,
    times: Vec<i64>,
    counts: Vec<u64>,
    /// Random ids, which would spoil the regularity of the skeleton.
    #[serde(with = "serde_bytes")]
    ids: Vec<u8>,
}

impl Columns {
    /// About how many bytes they take. Times and counts are too few to matter.
    fn plain_len(&self) -> usize {
        self.skeleton.len()
            + self.tokens.len()
            + self.strings.len()
            + self.gaps.len()
            + self.ids.len()
    }
}

/// Where each entry of a text column lies, without its end mark.
fn entries(column: &[u8]) -> Vec<std::ops::Range<usize>> {
    let mut start = 0;
    let ends = memchr::memchr_iter(ENTRY_END, column);
    ends.map(|end| std::mem::replace(&mut start, end + 1)..end).collect()
}

/// Stored bytes that no encoder wrote.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the record cannot be decoded")]
pub struct Undecodable;

/// Checks that [`Encoder::push`] would take the row.
pub(crate) fn check(row: &crate::log::Row<'_>) -> Result<(), crate::log::LineError> {
    scan::scan(row).map(drop)
}

/// The attachments that a row names.
pub(crate) fn attachments(row: &crate::log::Row<'_>) -> Vec<crate::ContentId> {
    if !row.line.contains("attachmentId") {
        return Vec::new();
    }
    scan::scan(row).map(|found| found.attachments).unwrap_or_default()
}
