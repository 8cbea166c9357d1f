//! Decompresses zstd in bounded memory.
//!
//! A frame declares a window: how far back in its output it may refer, which the decoder must hold.
//! `zstd --long=30` declares 1 GiB for anything that it reads from a pipe. A frame cannot refer back
//! past its own start, so a narrower window reads it just as well until its output has filled that.

use std::io::{self, BufRead, Read};

use zstd::stream::raw::{self, DParameter, Operation};

/// Windows are powers of two. This is 8 MiB, the most that levels up to 19 use.
pub(super) const LIGHT_WINDOW_LOG: u32 = 23;
/// 128 MiB, as `--ultra` and a plain `--long` use.
pub(super) const WIDE_WINDOW_LOG: u32 = 27;

pub(super) const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
/// The magic number, the flags and the window (RFC 8878, 3.1.1.1). Every frame is longer.
const HEADER_BYTES: u64 = 6;
/// With this flag a frame has no window byte, and its whole content is the window.
const SINGLE_SEGMENT: u8 = 1 << 5;

/// Fails with `OutOfMemory` at a frame that needs a wider window, and `UnexpectedEof` inside one.
pub(super) struct Decoder<R> {
    pub input: R,
    raw: raw::Decoder<'static>,
    window_log: u32,
    /// The start of the frame, as far as `raw` has yet to read it.
    header: Vec<u8>,
    /// How much more the frame may give. `None` between frames.
    room: Option<u64>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R, window_log: u32) -> io::Result<Self> {
        let mut raw = raw::Decoder::new()?;
        raw.set_parameter(DParameter::WindowLogMax(window_log))?;
        Ok(Self { input, raw, window_log, header: Vec::new(), room: None })
    }

    /// The frame that starts where `input` stands, whatever became of the one before.
    pub fn frame(&mut self) -> io::Result<impl Read> {
        self.start_frame()?;
        Ok(Frame(self))
    }

    fn start_frame(&mut self) -> io::Result<()> {
        self.raw.reinit()?;
        self.header.clear();
        self.input.by_ref().take(HEADER_BYTES).read_to_end(&mut self.header)?;
        let widest = (self.window_log as u8 - 10) << 3;
        self.room = match &mut self.header[..] {
            [] => None,
            [magic @ .., flags, window]
                if *magic == ZSTD_MAGIC && *flags & SINGLE_SEGMENT == 0 && *window > widest =>
            {
                *window = widest;
                Some(1 << self.window_log)
            }
            _ => Some(u64::MAX),
        };
        Ok(())
    }

    /// Gives nothing at the end of the frame.
    fn read_in_frame(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(room) = self.room.filter(|_| !out.is_empty()) {
            let source = if self.header.is_empty() { self.input.fill_buf()? } else { &self.header };
            let has_ended = source.is_empty();
            let status = self.raw.run_on_buffers(source, out).map_err(|error| {
                // The library gives its errors only as text.
                if error.to_string().contains("too much memory") { self.too_wide() } else { error }
            })?;
            if self.header.is_empty() {
                self.input.consume(status.bytes_read);
            } else {
                self.header.drain(..status.bytes_read);
            }
            let room =
                room.checked_sub(status.bytes_written as u64).ok_or_else(|| self.too_wide())?;
            self.room = (status.remaining > 0).then_some(room);
            if status.bytes_written > 0 {
                return Ok(status.bytes_written);
            }
            if has_ended && self.room.is_some() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "incomplete frame"));
            }
        }
        Ok(0)
    }

    fn too_wide(&self) -> io::Error {
        let message = format!(
            "a zstd frame needs a window of more than {} MiB; decompress the file with \
             `zstd -d --long=31`, and import that",
            1 << (self.window_log - 20)
        );
        io::Error::new(io::ErrorKind::OutOfMemory, message)
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.read_in_frame(out)?;
            if len > 0 || out.is_empty() || self.input.fill_buf()?.is_empty() {
                return Ok(len);
            }
            self.start_frame()?;
        }
    }
}

struct Frame<'a, R>(&'a mut Decoder<R>);

impl<R: BufRead> Read for Frame<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read_in_frame(out)
    }
}
