//! An input file as numbered lines, without its compression and framing.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::limits;
use crate::log::{Envelope, LineError};

pub(super) const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Container {
    Plain,
    Zstd,
    Zip,
}

/// Tells what `input` is by its first bytes, and returns it unread.
pub(super) fn sniff<'a>(mut input: impl Read + 'a) -> io::Result<(Container, impl Read + 'a)> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let container = match magic[..] {
        // The second is a skippable frame, which parallel compressors put first.
        [0x28, 0xB5, 0x2F, 0xFD] | [0x50..=0x5F, 0x2A, 0x4D, 0x18] => Container::Zstd,
        [b'P', b'K', 3, 4] | [b'P', b'K', 5, 6] => Container::Zip,
        _ => Container::Plain,
    };
    Ok((container, io::Cursor::new(magic).chain(input)))
}

pub(super) struct Line<'a> {
    pub number: u64,
    bytes: &'a [u8],
    /// The input ended before this line did, so it may be only the start of one.
    pub unterminated: bool,
}

impl<'a> Line<'a> {
    pub fn parse(&self) -> Result<(&'a str, Envelope<'a>), LineError> {
        let text = str::from_utf8(self.bytes).map_err(|_| "not valid UTF-8")?;
        Ok((text, Envelope::parse(text)?))
    }
}

pub(super) struct Lines<'a> {
    input: Box<dyn BufRead + 'a>,
    compressed: bool,
    line: Vec<u8>,
    number: u64,
    blank_lines: u64,
    bytes: u64,
    /// The input ended inside a zstd frame.
    pub torn: bool,
}

impl<'a> Lines<'a> {
    pub fn new(container: Container, input: impl Read + 'a) -> io::Result<Self> {
        let compressed = container == Container::Zstd;
        let plain: Box<dyn Read> =
            if compressed { Box::new(zstd::Decoder::new(input)?) } else { Box::new(input) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let input = Box::new(BufReader::with_capacity(64 << 10, text));
        Ok(Self {
            input,
            compressed,
            line: Vec::new(),
            number: 0,
            blank_lines: 0,
            bytes: 0,
            torn: false,
        })
    }

    /// The next line that is not blank. Nothing can be read after an error.
    pub fn next(&mut self) -> Result<Option<Line<'_>>, String> {
        loop {
            self.number += 1;
            self.read_line().map_err(|cause| format!("line {}: {cause}", self.number))?;
            if self.line.is_empty() {
                return Ok(None);
            }
            if !without_framing(&self.line).trim_ascii().is_empty() {
                let (bytes, unterminated) =
                    (without_framing(&self.line), !self.line.ends_with(b"\n"));
                return Ok(Some(Line { number: self.number, bytes, unterminated }));
            }
            self.blank_lines += 1;
        }
    }

    fn read_line(&mut self) -> Result<(), String> {
        self.line.clear();
        if self.torn {
            return Ok(());
        }
        match self
            .input
            .by_ref()
            .take(limits::LINE_BYTES as u64 + 2)
            .read_until(b'\n', &mut self.line)
        {
            Ok(_) => {}
            Err(error) if self.compressed && error.kind() == io::ErrorKind::UnexpectedEof => {
                self.torn = true
            }
            Err(error) if self.compressed => {
                return Err(format!("bad zstd frame: {error} (--salvage keeps the other frames)"));
            }
            Err(error) => return Err(error.to_string()),
        }
        self.bytes += self.line.len() as u64;
        if without_framing(&self.line).len() > limits::LINE_BYTES {
            Err(format!("the line is longer than the limit of {} MiB", limits::LINE_BYTES >> 20))
        } else if self.bytes > limits::DECOMPRESSED_BYTES {
            Err(too_large())
        } else if self.blank_lines > limits::BLANK_LINES {
            Err(format!("more than the limit of {} blank lines", limits::BLANK_LINES))
        } else {
            Ok(())
        }
    }
}

pub(super) fn too_large() -> String {
    format!("the file holds more than the limit of {} GiB", limits::DECOMPRESSED_BYTES >> 30)
}

/// Files joined with `cat` have a byte-order mark at the start of each.
fn without_framing(line: &[u8]) -> &[u8] {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let end =
        line.iter().rposition(|byte| !matches!(byte, b'\n' | b'\r')).map_or(0, |last| last + 1);
    &line[..end]
}
