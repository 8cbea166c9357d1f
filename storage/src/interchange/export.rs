//! Sessions as a stream of bytes: a JSONL bundle, the same in zstd frames, or a ZIP archive.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;

use super::attachments::{self, Kind, Named};
use super::home::log_name;
use crate::codec::Streams;
use crate::{Session, Store, StoreError};

/// Lines are gathered to about this size before they are written or compressed.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// Writes the sessions in order. In a ZIP the first is the root and the others are its subagents.
pub fn export(
    store: &Store,
    ids: &[String],
    format: Format,
    out: impl Write,
) -> Result<(), ExportError> {
    match format {
        Format::Jsonl => write_bundle(store, ids, Plain(out)),
        Format::Zstd => write_bundle(store, ids, Zstd::new(out)?),
        Format::Zip => write_zip(store, ids, out),
    }
}

/// Which sessions to export.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub ids: Vec<String>,
    /// Every session, oldest first, so that an import meets parents before their forks.
    pub all: bool,
    /// Follow each of `ids` with its forks and subagents, depth first.
    pub descendants: bool,
}

impl Selection {
    /// The ids in order, none repeated. It fails if one of them does not exist.
    pub fn resolve(&self, store: &Store) -> Result<Vec<String>, StoreError> {
        if self.all {
            let mut sessions = store.list(None, usize::MAX)?.sessions;
            sessions.sort_unstable_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
            return Ok(sessions.into_iter().map(|info| info.id).collect());
        }
        let mut found = indexmap::IndexSet::new();
        let mut next: Vec<String> = self.ids.iter().rev().cloned().collect();
        while let Some(id) = next.pop() {
            store.session(&id)?;
            if found.insert(id.clone()) && self.descendants {
                next.extend(store.children(&id)?.into_iter().rev());
            }
        }
        Ok(found.into_iter().collect())
    }
}

fn safe_id(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

/// What upstream calls a session's archive, less the `.zip`. Safe in a path or a header.
pub fn zip_name(id: &str) -> String {
    format!("dsh-session-{:.200}", safe_id(id))
}

/// Takes batches of whole lines.
pub(super) trait Sink {
    fn write_batch(&mut self, lines: &[u8]) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
}

pub(super) struct Plain<W>(pub W);

impl<W: Write> Sink for Plain<W> {
    fn write_batch(&mut self, lines: &[u8]) -> io::Result<()> {
        self.0.write_all(lines)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// One checksummed frame for each batch.
pub(super) struct Zstd<W>(zstd::bulk::Compressor<'static>, W);

impl<W> Zstd<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        compressor.include_checksum(true)?;
        Ok(Self(compressor, out))
    }
}

impl<W: Write> Sink for Zstd<W> {
    fn write_batch(&mut self, lines: &[u8]) -> io::Result<()> {
        self.1.write_all(&self.0.compress(lines)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// Writes one log, and returns the attachments that it names.
pub(super) fn write_log(session: &Session<'_>, sink: &mut impl Sink) -> Result<Named, ExportError> {
    // Upstream requires the header to be a frame of its own.
    sink.write_batch(format!("{}\n", session.header_line()).as_bytes())?;
    let (mut cursor, mut named) = (session.cursor(Streams::Include), Named::default());
    let (mut batch, mut seq) = (Vec::new(), 0);
    while seq < session.info().events {
        let line = cursor.line(seq)?;
        named.add_from(line.text);
        batch.extend_from_slice(line.text.as_bytes());
        batch.push(b'\n');
        seq = line.seqs.end;
        if batch.len() >= BATCH_BYTES || seq == session.info().events {
            sink.write_batch(&batch)?;
            batch.clear();
        }
    }
    sink.flush()?;
    Ok(named)
}

fn write_bundle(store: &Store, ids: &[String], mut sink: impl Sink) -> Result<(), ExportError> {
    for id in ids {
        for attachment in write_log(&store.session(id)?, &mut sink)?.0.into_keys() {
            if let Some(content) = store.attachment(attachment)? {
                sink.write_batch((attachments::to_line(attachment, &content) + "\n").as_bytes())?;
            }
        }
    }
    Ok(sink.flush()?)
}

fn write_zip(store: &Store, ids: &[String], out: impl Write) -> Result<(), ExportError> {
    let mut zip = zip::ZipWriter::new_stream(out);
    // Deflate takes nearly all the time of this export, so it runs at a fast level.
    let options = SimpleFileOptions::default().compression_level(Some(2)).unix_permissions(0o600);
    let (mut named, mut folders) = (Named::default(), HashSet::new());
    for (position, id) in ids.iter().enumerate() {
        let session = store.session(id)?;
        let mut entry = log_name(session.info().version);
        if position > 0 {
            let mut folder = safe_id(id);
            // Ids that differ only in unsafe characters must not share an entry.
            while !folders.insert(folder.clone()) {
                folder.push('_');
            }
            entry = format!("subagents/{folder}/{entry}");
        }
        zip.start_file(entry, options.large_file(true)).map_err(io::Error::from)?;
        named.0.append(&mut write_log(&session, &mut Plain(&mut zip))?.0);
    }
    let (images, files): (Vec<_>, Vec<_>) =
        named.0.into_iter().partition(|(_, kind)| matches!(kind, Kind::Image { .. }));
    for (id, kind) in images.into_iter().chain(files) {
        let Some(content) = store.attachment(id)? else { continue };
        let entry = match kind {
            Kind::Image { extension } => format!("media/{id}.{extension}"),
            Kind::File { name } => format!("files/{0:.2}/{0}/{name}", id.hex()),
        };
        zip.start_file(entry, options).map_err(io::Error::from)?;
        zip.write_all(&content)?;
    }
    Ok(zip.finish().map_err(io::Error::from)?.flush()?)
}
