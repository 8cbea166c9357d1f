//! The stored form of consecutive rows: plain columns for a new event, compressed ones once sealed.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::column::{Compressed, from_bytes, to_bytes};
use super::{Columns, Effort, Rows, Undecodable, text};
use crate::stop::Stop;

/// One postcard record of the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub seqs: Range<u64>,
    body: Box<Body>,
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
        Self { seqs, body: Box::new(Body::Plain(columns)) }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        to_bytes(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Undecodable> {
        from_bytes(bytes)
    }

    pub fn effort(&self) -> Effort {
        match *self.body {
            Body::Plain(_) => Effort::Plain,
            Body::Sealed { effort, .. } => effort,
        }
    }

    /// About how many bytes the columns take uncompressed.
    pub fn plain_len(&self) -> u64 {
        match &*self.body {
            Body::Plain(columns) => columns.plain_len() as u64,
            Body::Sealed { skeleton, tokens, strings, gaps, ids, .. } => {
                [skeleton, tokens, strings, gaps, ids].iter().map(|column| column.plain_len).sum()
            }
        }
    }

    pub(super) fn compress(self, effort: Effort) -> io::Result<Self> {
        let stop = &Stop::default();
        let body = match *self.body {
            Body::Plain(columns) if effort != Effort::Plain => Body::Sealed {
                effort,
                skeleton: Compressed::text(&columns.skeleton, effort, stop)?,
                tokens: Compressed::text(&columns.tokens, effort, stop)?,
                strings: Compressed::text(&columns.strings, effort, stop)?,
                gaps: Compressed::numbers(&to_bytes(&columns.gaps), effort, stop)?,
                times: Compressed::numbers(&to_bytes(&columns.times), effort, stop)?,
                counts: Compressed::numbers(&to_bytes(&columns.counts), effort, stop)?,
                ids: Compressed::text(&columns.ids, effort, stop)?,
            },
            body => body,
        };
        Ok(Self { seqs: self.seqs, body: Box::new(body) })
    }

    pub fn into_rows(self) -> Result<Rows, Undecodable> {
        Rows::new(self.seqs.clone(), self.into_columns()?, Vec::new())
    }

    pub fn into_plain(self) -> Result<Self, Undecodable> {
        Ok(Self::plain(self.seqs.clone(), self.into_columns()?))
    }

    pub(super) fn plain_columns(&self) -> Option<&Columns> {
        match &*self.body {
            Body::Plain(columns) => Some(columns),
            Body::Sealed { .. } => None,
        }
    }

    pub(super) fn into_columns(self) -> Result<Columns, Undecodable> {
        Ok(match *self.body {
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
        })
    }

    pub fn sizes(&self) -> Result<Sizes, Undecodable> {
        let (tokens_len, share, times) = match &*self.body {
            Body::Plain(Columns { tokens, gaps, times, .. }) => {
                let share = boundary_share(tokens, <[u8]>::len);
                (tokens.len(), share, to_bytes(&(gaps, times)).len())
            }
            Body::Sealed { tokens, gaps, times, .. } => {
                let share = compressed_boundary_share(&tokens.expand_first(SAMPLE)?);
                (tokens.bytes.len(), share, gaps.bytes.len() + times.bytes.len())
            }
        };
        let boundaries = (tokens_len as f64 * share) as u64;
        let other = (self.to_bytes().len() - tokens_len - times) as u64;
        Ok(Sizes { text: tokens_len as u64 - boundaries, boundaries, times: times as u64, other })
    }
}

/// So much of the tokens is enough to estimate the share of their boundaries.
const SAMPLE: usize = 32 << 10;

pub(super) fn compressed_boundary_share(tokens: &[u8]) -> f64 {
    let squeezed = |text: &[u8]| zstd::bulk::compress(text, 3).map_or(0, |z| z.len());
    boundary_share(&tokens[..tokens.len().min(SAMPLE)], squeezed)
}

/// The part of the size of `tokens` that goes away with their boundaries.
fn boundary_share(tokens: &[u8], size: impl Fn(&[u8]) -> usize) -> f64 {
    let mut joined = Vec::new();
    text::join(tokens, &mut joined);
    let with_boundaries = size(tokens);
    with_boundaries.saturating_sub(size(&joined)) as f64 / with_boundaries.max(1) as f64
}
