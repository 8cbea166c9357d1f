//! Segments as store format 1 holds them. These types are released bytes, and never change.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;

use super::column::{Compressed, from_bytes};
use super::{Columns, Effort, Rows, Undecodable};
use crate::ContentId;

#[derive(Deserialize)]
pub struct Segment {
    pub seqs: Range<u64>,
    /// System prompts and tool lists, which were blobs. [`Self::into_rows`] needs them in order.
    pub shared: Vec<ContentId>,
    body: Body,
}

#[derive(Deserialize)]
enum Body {
    Plain {
        #[serde(with = "serde_bytes")]
        skeleton: Vec<u8>,
        #[serde(with = "serde_bytes")]
        tokens: Vec<u8>,
        #[serde(with = "serde_bytes")]
        strings: Vec<u8>,
        gaps: Vec<u64>,
        times: Vec<i64>,
        counts: Vec<u64>,
    },
    Sealed(Effort, [Compressed; 6]),
}

impl Segment {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Undecodable> {
        from_bytes(bytes)
    }

    pub fn into_rows(self, shared: Vec<Arc<[u8]>>) -> Result<Rows, Undecodable> {
        let columns = match self.body {
            Body::Plain { skeleton, tokens, strings, gaps, times, counts } => {
                Columns { skeleton, tokens, strings, gaps, times, counts, ids: Vec::new() }
            }
            Body::Sealed(_effort, [skeleton, tokens, strings, gaps, times, counts]) => Columns {
                skeleton: skeleton.expand()?,
                tokens: tokens.expand()?,
                strings: strings.expand()?,
                gaps: from_bytes(&gaps.expand()?)?,
                times: from_bytes(&times.expand()?)?,
                counts: from_bytes(&counts.expand()?)?,
                ids: Vec::new(),
            },
        };
        Rows::new(self.seqs, columns, shared)
    }
}
