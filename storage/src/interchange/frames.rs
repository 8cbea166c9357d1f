//! Rescues the sound frames of a damaged zstd file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use super::lines::too_large;
use super::reports::Notes;
use super::window::{Decoder, WIDE_WINDOW_LOG, ZSTD_MAGIC};
use crate::limits;

/// Decompresses what can be trusted into a temporary file, and says what could not.
pub(super) fn rescue(input: impl Read + Seek, notes: &mut Notes) -> io::Result<File> {
    let (mut compressed, mut plain) = (BufReader::new(input), tempfile::tempfile()?);
    let len = compressed.seek(SeekFrom::End(0))?;
    compressed.rewind()?;
    let mut decoder = Decoder::new(compressed, WIDE_WINDOW_LOG)?;
    let mut start = 0;
    while start < len {
        let kept = plain.stream_position()?;
        let room = limits::DECOMPRESSED_BYTES + 1 - kept;
        let outcome = io::copy(&mut decoder.frame()?.take(room), &mut plain);
        if plain.stream_position()? > limits::DECOMPRESSED_BYTES {
            return Err(io::Error::other(too_large()));
        }
        let Err(error) = outcome else {
            start = decoder.input.stream_position()?;
            continue;
        };
        if error.raw_os_error().is_some() {
            return Err(error);
        }
        let next = next_frame(&mut decoder.input, start + 1)?;
        if next.is_none() && error.kind() == io::ErrorKind::UnexpectedEof {
            notes.push(format!("torn tail: the file ends inside the zstd frame at byte {start}"));
            break;
        }
        // What it decoded to may be wrong anywhere, so none of it is kept.
        plain.set_len(kept)?;
        plain.seek(SeekFrom::Start(kept))?;
        notes.push(format!("dropped the zstd frame at byte {start}: {error}"));
        start = next.unwrap_or(len);
    }
    plain.rewind()?;
    Ok(plain)
}

/// Moves to the next magic number at or after `from`.
fn next_frame(file: &mut BufReader<impl Read + Seek>, from: u64) -> io::Result<Option<u64>> {
    file.seek(SeekFrom::Start(from))?;
    while file.skip_until(ZSTD_MAGIC[0])? > 0 {
        let mut rest = Vec::new();
        file.take(3).read_to_end(&mut rest)?;
        if rest == ZSTD_MAGIC[1..] {
            return file.seek(SeekFrom::Current(-4)).map(Some);
        }
        file.seek_relative(-(rest.len() as i64))?;
    }
    Ok(None)
}
