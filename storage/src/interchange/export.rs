//! Sessions as a stream of bytes: a JSONL bundle, the same in zstd frames, or a ZIP archive.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::zip_writer::ZipWriter;
use super::{Item, Parcel, attachments};
use crate::{Store, StoreError};

/// Lines are gathered to about this size before they are written or compressed.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Jsonl,
    Zstd,
    Zip,
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Output(#[from] io::Error),
    #[error("{} exists already, and is never overwritten", .0.display())]
    WouldOverwrite(PathBuf),
}

/// Writes the sessions in order, and fails if any one cannot be read. To save whatever can be
/// saved, give an [`Exporter`] the items of [`super::Selection::read`].
pub fn export(
    store: &Store,
    ids: &[String],
    format: Format,
    out: impl Write,
) -> Result<(), ExportError> {
    let mut exporter = Exporter::new(format, out)?;
    for id in ids {
        exporter.add(Item::Whole(Box::new(Parcel::read(store, id)?)))?;
    }
    Ok(exporter.finish()?)
}

/// Writes one file. In a ZIP the first session is the root, and the others are its subagents.
pub struct Exporter<W: Write>(Layout<W>);

enum Layout<W: Write> {
    Bundle(LineWriter<W>),
    Zip(Box<ZipWriter<W>>),
}

impl<W: Write> Exporter<W> {
    pub fn new(format: Format, out: W) -> io::Result<Self> {
        Ok(Self(match format {
            Format::Jsonl => Layout::Bundle(LineWriter::plain(out)),
            Format::Zstd => Layout::Bundle(LineWriter::compressed(out)?),
            Format::Zip => Layout::Zip(Box::new(ZipWriter::new(out))),
        }))
    }

    pub fn add(&mut self, item: Item) -> io::Result<()> {
        match (&mut self.0, item) {
            (Layout::Bundle(lines), Item::Whole(mut parcel)) => lines.write_session(&mut parcel),
            (Layout::Bundle(lines), Item::LeftOut(left_out)) => {
                lines.write_batch(left_out.to_line().as_bytes())
            }
            (Layout::Bundle(lines), Item::Ledger(usage)) => lines.write_batch(usage.as_bytes()),
            (Layout::Zip(zip), Item::Ledger(usage)) => zip.add_ledger(&usage),
            (Layout::Zip(zip), Item::Whole(parcel)) => zip.add(*parcel),
            (Layout::Zip(zip), Item::LeftOut(left_out)) => {
                zip.leave_out(&left_out);
                Ok(())
            }
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self.0 {
            Layout::Bundle(mut lines) => lines.out.flush(),
            Layout::Zip(zip) => zip.finish(),
        }
    }
}

/// Writes batches of whole lines, each as it is or as one checksummed zstd frame.
pub(super) struct LineWriter<W> {
    out: W,
    compressor: Option<zstd::bulk::Compressor<'static>>,
}

impl<W: Write> LineWriter<W> {
    pub fn plain(out: W) -> Self {
        Self { out, compressor: None }
    }

    pub fn compressed(out: W) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        compressor.include_checksum(true)?;
        Ok(Self { out, compressor: Some(compressor) })
    }

    fn write_batch(&mut self, lines: &[u8]) -> io::Result<()> {
        match &mut self.compressor {
            _ if lines.is_empty() => Ok(()),
            Some(compressor) => self.out.write_all(&compressor.compress(lines)?),
            None => self.out.write_all(lines),
        }
    }

    /// Writes the log alone, which is upstream's file.
    pub fn write_log(&mut self, parcel: &mut Parcel) -> io::Result<()> {
        let mut log = BufReader::new(parcel.spool.read(parcel.log.clone())?);
        let mut batch = Vec::new();
        // Upstream requires the header to be a frame of its own.
        log.read_until(b'\n', &mut batch)?;
        while !batch.is_empty() {
            self.write_batch(&batch)?;
            batch.clear();
            log.by_ref().take(BATCH_BYTES as u64).read_to_end(&mut batch)?;
            if !batch.ends_with(b"\n") {
                log.read_until(b'\n', &mut batch)?;
            }
        }
        Ok(())
    }

    fn write_session(&mut self, parcel: &mut Parcel) -> io::Result<()> {
        self.write_log(parcel)?;
        self.write_batch(parcel.extras.as_bytes())?;
        for attachment in &parcel.attachments {
            let content = parcel.spool.read(attachment.bytes.clone())?;
            attachments::write_line(attachment.id, content, |piece| self.write_batch(piece))?;
        }
        Ok(())
    }
}
