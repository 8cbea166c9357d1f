//! One column, compressed by whichever method makes it smallest.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zstd::zstd_safe::CParameter;

use super::Undecodable;
use crate::limits;
use crate::stop::Stop;

const PPMD_ORDER: u32 = 16;

/// Part of the format: both directions must agree. Setting the memory up costs more than coding a
/// small column, so it follows the column's length.
fn ppmd_memory(plain_len: u64) -> u32 {
    plain_len.saturating_mul(48).clamp(64 << 10, 64 << 20) as u32
}

/// How hard events are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Effort {
    /// Not at all: how events are first written.
    Plain,
    /// Fast enough for imports and for sealing.
    Quick,
    /// The smallest that still reads as fast.
    Strong,
    /// Smaller again, but tens of times slower to read.
    Archive,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Compressed {
    method: Method,
    pub plain_len: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Method {
    Stored,
    Zstd,
    Ppmd,
}

pub(super) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("stored types have known lengths")
}

pub(super) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Undecodable> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(Undecodable),
    }
}

fn write_unless_stopped(encoder: &mut impl Write, plain: &[u8], stop: &Stop) -> io::Result<()> {
    plain
        .chunks(128 << 10)
        .try_for_each(|piece| stop.check().and_then(|()| encoder.write_all(piece)))
}

impl Compressed {
    pub fn text(plain: &[u8], effort: Effort, stop: &Stop) -> io::Result<Self> {
        let plain_len = plain.len() as u64;
        let mut smallest = Self { method: Method::Stored, plain_len, bytes: plain.to_vec() };
        if effort <= Effort::Quick {
            smallest.prefer(Method::Zstd, zstd::bulk::compress(plain, 8)?);
            return Ok(smallest);
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 19)?;
        encoder.set_pledged_src_size(Some(plain_len))?;
        write_unless_stopped(&mut encoder, plain, stop)?;
        smallest.prefer(Method::Zstd, encoder.finish()?);
        if effort == Effort::Archive {
            let mut encoder =
                ppmd_rust::Ppmd7Encoder::new(Vec::new(), PPMD_ORDER, ppmd_memory(plain_len))
                    .map_err(io::Error::other)?;
            write_unless_stopped(&mut encoder, plain, stop)?;
            smallest.prefer(Method::Ppmd, encoder.finish(false)?);
        }
        Ok(smallest)
    }

    /// Repeats among small numbers are mostly chance, and matching them costs more than it saves.
    pub fn numbers(plain: &[u8], effort: Effort, stop: &Stop) -> io::Result<Self> {
        let mut entropy_coder = zstd::bulk::Compressor::new(1)?;
        entropy_coder.set_parameter(CParameter::MinMatch(7))?;
        entropy_coder.set_parameter(CParameter::HashLog(6))?;
        let mut smallest = Self::text(plain, effort, stop)?;
        smallest.prefer(Method::Zstd, entropy_coder.compress(plain)?);
        Ok(smallest)
    }

    fn prefer(&mut self, method: Method, bytes: Vec<u8>) {
        if bytes.len() < self.bytes.len() {
            (self.method, self.bytes) = (method, bytes);
        }
    }

    pub fn expand(self) -> Result<Vec<u8>, Undecodable> {
        let len = usize::try_from(self.plain_len).map_err(|_| Undecodable)?;
        match self.method {
            _ if len > 2 * limits::LINE_BYTES => Err(Undecodable),
            Method::Stored => Ok(self.bytes),
            Method::Zstd => zstd::bulk::decompress(&self.bytes, len).map_err(|_| Undecodable),
            Method::Ppmd => self.expand_first(len),
        }
    }

    pub fn expand_first(&self, len: usize) -> Result<Vec<u8>, Undecodable> {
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
