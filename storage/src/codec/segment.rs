//! The stored form of consecutive rows: plain columns for a new event, compressed ones once sealed.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::column::{Compressed, from_bytes, to_bytes};
use super::{Columns, Effort, Rows, Undecodable, text};

/// One postcard record of the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub seqs: Range<u64>,
    body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Body {
    Plain(Columns),
    Sealed {
        effort: Effort,
        skeleton: Compressed,
        tokens: Compressed,
        strings: Compressed,
        gaps: Compressed,
        times: Compressed,
        counts: Compressed,
        ids: Compressed,
    },
}

/// Where a segment's bytes go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sizes {
    pub text: u64,
    /// An estimate, since boundaries are compressed together with the text.
    pub boundaries: u64,
    pub times: u64,
    pub other: u64,
}

impl Segment {
    pub(super) fn plain(seqs: Range<u64>, columns: Columns) -> Self {
        Self { seqs, body: Body::Plain(columns) }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_bytes(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Undecodable> {
        from_bytes(bytes)
    }

    pub fn effort(&self) -> Effort {
        match self.body {
            Body::Plain(_) => Effort::Plain,
            Body::Sealed { effort, .. } => effort,
        }
    }

    /// About how many bytes the columns take uncompressed.
    pub fn plain_len(&self) -> u64 {
        match &self.body {
            Body::Plain(Columns { skeleton, tokens, strings, gaps, .. }) => {
                (skeleton.len() + tokens.len() + strings.len() + gaps.len()) as u64
            }
            Body::Sealed { skeleton, tokens, strings, gaps, .. } => {
                [skeleton, tokens, strings, gaps].iter().map(|column| column.plain_len).sum()
            }
        }
    }

    pub(super) fn compress(self, effort: Effort) -> io::Result<Self> {
        let body = match self.body {
            Body::Plain(columns) if effort != Effort::Plain => Body::Sealed {
                effort,
                skeleton: Compressed::text(&columns.skeleton, effort)?,
                tokens: Compressed::text(&columns.tokens, effort)?,
                strings: Compressed::text(&columns.strings, effort)?,
                gaps: Compressed::numbers(&to_bytes(&columns.gaps), effort)?,
                times: Compressed::numbers(&to_bytes(&columns.times), effort)?,
                counts: Compressed::numbers(&to_bytes(&columns.counts), effort)?,
                ids: Compressed::text(&columns.ids, effort)?,
            },
            body => body,
        };
        Ok(Self { body, ..self })
    }

    pub fn into_rows(self) -> Result<Rows, Undecodable> {
        let columns = match self.body {
            Body::Plain(columns) => columns,
            Body::Sealed { skeleton, tokens, strings, gaps, times, counts, ids, .. } => Columns {
                ids: ids.expand()?,
                skeleton: skeleton.expand()?,
                tokens: tokens.expand()?,
                strings: strings.expand()?,
                gaps: from_bytes(&gaps.expand()?)?,
                times: from_bytes(&times.expand()?)?,
                counts: from_bytes(&counts.expand()?)?,
            },
        };
        Rows::new(self.seqs, columns, Vec::new())
    }

    pub fn sizes(&self) -> Result<Sizes, Undecodable> {
        const SAMPLE: usize = 32 << 10;
        let (tokens_len, share, times) = match &self.body {
            Body::Plain(Columns { tokens, gaps, times, .. }) => {
                let share = boundary_share(tokens, <[u8]>::len);
                (tokens.len(), share, to_bytes(&(gaps, times)).len())
            }
            Body::Sealed { tokens, gaps, times, .. } => {
                let sample = tokens.expand_first(SAMPLE)?;
                let squeezed = |text: &[u8]| zstd::bulk::compress(text, 3).map_or(0, |z| z.len());
                let share = boundary_share(&sample, squeezed);
                (tokens.bytes.len(), share, gaps.bytes.len() + times.bytes.len())
            }
        };
        let boundaries = (tokens_len as f64 * share) as u64;
        let other = (self.to_bytes().len() - tokens_len - times) as u64;
        Ok(Sizes { text: tokens_len as u64 - boundaries, boundaries, times: times as u64, other })
    }
}

/// The part of the size of `tokens` that goes away with their boundaries.
fn boundary_share(tokens: &[u8], size: impl Fn(&[u8]) -> usize) -> f64 {
    let mut joined = Vec::new();
    text::join(tokens, &mut joined);
    let with_boundaries = size(tokens);
    with_boundaries.saturating_sub(size(&joined)) as f64 / with_boundaries.max(1) as f64
}
