//! The stored form of consecutive rows: plain columns for a new event, compressed ones once sealed.

use std::io::{self, Read, Write};
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zstd::zstd_safe::CParameter;

use super::{Columns, Rows, Undecodable, text};
use crate::{ContentId, limits};

const PPMD_ORDER: u32 = 16;

/// Part of the format: both directions must agree. Setting the memory up costs more than coding a
/// small column, so it follows the column's length.
fn ppmd_memory(plain_len: u64) -> u32 {
    plain_len.saturating_mul(48).clamp(64 << 10, 64 << 20) as u32
}

/// How hard a segment is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Effort {
    /// Not at all: how events are first written.
    Plain,
    /// Fast enough for imports and for sealing in the background.
    Quick,
    /// The smallest that still reads as fast.
    Strong,
    /// Smaller again, but tens of times slower to read.
    Archive,
}

/// One postcard record of the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub seqs: Range<u64>,
    /// The values to pass to [`Self::into_rows`], in order.
    pub shared: Vec<ContentId>,
    body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Body {
    Plain(Columns),
    Sealed {
        effort: Effort,
        skeleton: Packed,
        tokens: Packed,
        strings: Packed,
        gaps: Packed,
        times: Packed,
        counts: Packed,
    },
}

/// One compressed column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Packed {
    method: Method,
    plain_len: u64,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Method {
    Stored,
    Zstd,
    Ppmd,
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
    pub(super) fn plain(seqs: Range<u64>, shared: Vec<ContentId>, columns: Columns) -> Self {
        Self { seqs, shared, body: Body::Plain(columns) }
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
                skeleton: Packed::text(&columns.skeleton, effort)?,
                tokens: Packed::text(&columns.tokens, effort)?,
                strings: Packed::text(&columns.strings, effort)?,
                gaps: Packed::numbers(&to_bytes(&columns.gaps), effort)?,
                times: Packed::numbers(&to_bytes(&columns.times), effort)?,
                counts: Packed::numbers(&to_bytes(&columns.counts), effort)?,
            },
            body => body,
        };
        Ok(Self { body, ..self })
    }

    pub fn into_rows(self, shared: Vec<Vec<u8>>) -> Result<Rows, Undecodable> {
        let columns = match self.body {
            Body::Plain(columns) => columns,
            Body::Sealed { skeleton, tokens, strings, gaps, times, counts, .. } => Columns {
                skeleton: skeleton.unpack()?,
                tokens: tokens.unpack()?,
                strings: strings.unpack()?,
                gaps: from_bytes(&gaps.unpack()?)?,
                times: from_bytes(&times.unpack()?)?,
                counts: from_bytes(&counts.unpack()?)?,
            },
        };
        Rows::new(self.seqs, columns, shared)
    }

    pub fn sizes(&self) -> Result<Sizes, Undecodable> {
        const SAMPLE: usize = 32 << 10;
        let (tokens_len, share, times) = match &self.body {
            Body::Plain(Columns { tokens, gaps, times, .. }) => {
                let share = boundary_share(tokens, <[u8]>::len);
                (tokens.len(), share, to_bytes(&(gaps, times)).len())
            }
            Body::Sealed { tokens, gaps, times, .. } => {
                let sample = tokens.unpack_first(SAMPLE)?;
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

fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("stored types have known lengths")
}

fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Undecodable> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(Undecodable),
    }
}

impl Packed {
    fn text(plain: &[u8], effort: Effort) -> io::Result<Self> {
        let level = if effort == Effort::Quick { 8 } else { 19 };
        let mut packed = Self::stored(plain);
        packed.prefer(Method::Zstd, zstd::bulk::compress(plain, level)?);
        if effort == Effort::Archive {
            let mut encoder = ppmd_rust::Ppmd7Encoder::new(
                Vec::new(),
                PPMD_ORDER,
                ppmd_memory(plain.len() as u64),
            )
            .map_err(io::Error::other)?;
            encoder.write_all(plain)?;
            packed.prefer(Method::Ppmd, encoder.finish(false)?);
        }
        Ok(packed)
    }

    /// Repeats among small numbers are mostly chance, and matching them costs more than it saves.
    fn numbers(plain: &[u8], effort: Effort) -> io::Result<Self> {
        let mut entropy_coder = zstd::bulk::Compressor::new(1)?;
        entropy_coder.set_parameter(CParameter::MinMatch(7))?;
        entropy_coder.set_parameter(CParameter::HashLog(6))?;
        let mut packed = Self::text(plain, effort)?;
        packed.prefer(Method::Zstd, entropy_coder.compress(plain)?);
        Ok(packed)
    }

    fn stored(plain: &[u8]) -> Self {
        Self { method: Method::Stored, plain_len: plain.len() as u64, bytes: plain.to_vec() }
    }

    fn prefer(&mut self, method: Method, bytes: Vec<u8>) {
        if bytes.len() < self.bytes.len() {
            (self.method, self.bytes) = (method, bytes);
        }
    }

    fn unpack(self) -> Result<Vec<u8>, Undecodable> {
        let len = usize::try_from(self.plain_len).map_err(|_| Undecodable)?;
        match self.method {
            _ if len > 2 * limits::LINE_BYTES => Err(Undecodable),
            Method::Stored => Ok(self.bytes),
            Method::Zstd => zstd::bulk::decompress(&self.bytes, len).map_err(|_| Undecodable),
            Method::Ppmd => self.unpack_first(len),
        }
    }

    fn unpack_first(&self, len: usize) -> Result<Vec<u8>, Undecodable> {
        let bytes = &self.bytes[..];
        let reader: Box<dyn Read> = match self.method {
            Method::Stored => Box::new(bytes),
            Method::Zstd => Box::new(zstd::Decoder::with_buffer(bytes).map_err(|_| Undecodable)?),
            Method::Ppmd => Box::new(
                ppmd_rust::Ppmd7Decoder::new(bytes, PPMD_ORDER, ppmd_memory(self.plain_len))
                    .map_err(|_| Undecodable)?,
            ),
        };
        let mut plain = Vec::new();
        let wanted = self.plain_len.min(len as u64);
        reader.take(wanted).read_to_end(&mut plain).map_err(|_| Undecodable)?;
        Ok(plain)
    }
}
