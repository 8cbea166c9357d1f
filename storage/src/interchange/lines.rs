//! An input file as numbered lines, without its compression and framing.

use std::io::{self, BufRead, BufReader, Read, Write};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::heavy;
use super::spool::Spool;
use super::weight::parse_bounded;
use super::window::{Decoder, LIGHT_WINDOW_LOG, WIDE_WINDOW_LOG};
use super::{FailureCode, Problem};
use crate::limits;
use crate::log::{Envelope, LineError};

const COMPRESSED_BUFFER_BYTES: usize = 128 << 10;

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
    pub bytes: &'a [u8],
    /// The input ended before this line did, so it may be only the start of one.
    pub unterminated: bool,
}

impl<'a> Line<'a> {
    pub fn parse(&self) -> Result<(&'a str, Envelope<'a>), LineError> {
        let text = str::from_utf8(self.bytes).map_err(|_| "not valid UTF-8")?;
        Ok((text, parse_bounded(text)?))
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
    /// Held from reading a long line until the next is asked for, which covers the work on it.
    line_permit: Option<heavy::Permit>,
    /// Held throughout, for a wide zstd window.
    _window_permit: Option<heavy::Permit>,
}

impl<'a> Lines<'a> {
    pub fn new(container: Container, mut input: impl Read + 'a) -> io::Result<Self> {
        if container != Container::Zstd {
            return Ok(Self::plain(input));
        }
        let mut frame_header = Vec::new();
        input.by_ref().take(32).read_to_end(&mut frame_header)?;
        let is_light = fits_light_window(&frame_header)?;
        let input = io::Cursor::new(frame_header).chain(input);
        if is_light {
            let decoder = decoder(input, LIGHT_WINDOW_LOG)?;
            return Ok(Self { compressed: true, ..Self::plain(decoder) });
        }
        let decoder = decoder(spooled(input)?, WIDE_WINDOW_LOG)?;
        Ok(Self { compressed: true, _window_permit: Some(heavy::permit()), ..Self::plain(decoder) })
    }

    pub fn plain(input: impl Read + 'a) -> Self {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Self {
            input: Box::new(BufReader::with_capacity(64 << 10, text)),
            compressed: false,
            line: Vec::new(),
            number: 0,
            blank_lines: 0,
            bytes: 0,
            torn: false,
            line_permit: None,
            _window_permit: None,
        }
    }

    /// Lines that were set aside from line `first` on, of a file that may have been `torn`.
    pub fn resumed(input: impl Read + 'a, first: u64, torn: bool) -> Self {
        Self { number: first - 1, torn, ..Self::plain(input) }
    }

    /// The next line that is not blank. Nothing can be read after an error.
    pub fn next(&mut self) -> Result<Option<Line<'_>>, Problem> {
        loop {
            self.number += 1;
            self.read_line().map_err(|problem| problem.at_line(self.number))?;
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

    fn read_line(&mut self) -> Result<(), Problem> {
        self.line.clear();
        if self.line_permit.is_some() {
            self.line.shrink_to_fit();
            self.line_permit = None;
        }
        if !self.read_piece()? {
            self.read_long_line()?;
        }
        self.bytes += self.line.len() as u64;
        if without_framing(&self.line).len() > limits::LINE_BYTES {
            Err(too_long().into())
        } else if self.bytes > limits::DECOMPRESSED_BYTES {
            Err(too_large().into())
        } else if self.blank_lines > limits::BLANK_LINES {
            Err(format!("more than the limit of {} blank lines", limits::BLANK_LINES).into())
        } else {
            Ok(())
        }
    }

    /// Reads as much of a line as any import may hold, and returns whether the line has ended.
    fn read_piece(&mut self) -> Result<bool, Problem> {
        const PIECE_BYTES: usize = limits::LIGHT_LINE_BYTES;
        match self.input.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut self.line) {
            Ok(len) => Ok(len < PIECE_BYTES || self.line.ends_with(b"\n")),
            Err(error) if self.compressed && error.kind() == io::ErrorKind::UnexpectedEof => {
                self.torn = true;
                self.input = Box::new(io::empty());
                Ok(true)
            }
            Err(error) if self.compressed && error.kind() != io::ErrorKind::OutOfMemory => {
                Err(Problem {
                    code: FailureCode::Damaged,
                    message: format!("bad zstd frame: {error}"),
                })
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Spools the rest of the line, and only then waits for a permit to hold all of it.
    fn read_long_line(&mut self) -> Result<(), Problem> {
        const FRAMING_BYTES: usize = "\u{feff}\r\n".len();
        let (mut spool, mut has_ended) = (Spool::default(), false);
        while !has_ended {
            spool.write_all(&self.line)?;
            self.line.clear();
            has_ended = self.read_piece()?;
            if spool.len() as usize + self.line.len() > limits::LINE_BYTES + FRAMING_BYTES {
                return Err(too_long().into());
            }
        }
        spool.write_all(&self.line)?;
        self.line_permit = Some(heavy::permit());
        self.line = vec![0; spool.len() as usize];
        Ok(spool.into_reader()?.read_exact(&mut self.line)?)
    }
}

fn decoder<R: Read>(input: R, window_log: u32) -> io::Result<Decoder<BufReader<R>>> {
    Decoder::new(BufReader::with_capacity(COMPRESSED_BUFFER_BYTES, input), window_log)
}

/// A decoder refuses a window that is too wide as soon as it has read the frame's header.
fn fits_light_window(frame_header: &[u8]) -> io::Result<bool> {
    let mut decoder = zstd::Decoder::new(frame_header)?;
    decoder.window_log_max(LIGHT_WINDOW_LOG)?;
    Ok(match decoder.read(&mut [0]) {
        Ok(_) => true,
        Err(error) => error.kind() == io::ErrorKind::UnexpectedEof,
    })
}

/// All of `input`, so that reading it no longer waits for whoever is sending it.
pub(super) fn spooled(input: impl Read) -> io::Result<tempfile::SpooledTempFile> {
    let mut spool = Spool::default();
    if spool.append(input.take(limits::DECOMPRESSED_BYTES + 1))?.end > limits::DECOMPRESSED_BYTES {
        return Err(io::Error::other(too_large()));
    }
    spool.into_reader()
}

fn too_long() -> String {
    format!("the line is longer than the limit of {} MiB", limits::LINE_BYTES >> 20)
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
