//! Export in the layout of upstream's ZIP archives.

use std::cell::Cell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::rc::Rc;

use zip::write::{SimpleFileOptions, StreamWriter};

use super::attachments::Kind;
use super::home::{EXTRAS_NAME, log_name};
use super::parcel::Attachment;
use super::spool::Spool;
use super::{LeftOut, Parcel, ledger, left_out};
use crate::ContentId;

/// A larger entry needs ZIP64, which readers that stream do not expect of a small one. This is under
/// 4 GiB by more than deflate can add.
const ZIP32_BYTES: u64 = 4000 << 20;

fn safe_id(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

/// What upstream calls a session's archive, less the `.zip`. Safe in a path or a header.
pub fn zip_name(id: &str) -> String {
    format!("dsh-session-{:.200}", safe_id(id))
}

pub(super) struct ZipWriter<W: Write> {
    /// Comes before `zip`, so that it is dropped first.
    _switch: OffWhenDropped,
    zip: zip::ZipWriter<StreamWriter<Switched<W>>>,
    folders: HashSet<String>,
    /// Attachments follow all the logs, and wait in `spool` until then.
    attachments: BTreeMap<ContentId, Attachment>,
    spool: Spool,
    left_out: String,
}

fn options() -> SimpleFileOptions {
    // Deflate takes nearly all the time of this export, so it runs at a fast level.
    SimpleFileOptions::default().compression_level(Some(2)).unix_permissions(0o600)
}

impl<W: Write> ZipWriter<W> {
    pub fn new(out: W) -> Self {
        let is_on = Rc::new(Cell::new(true));
        Self {
            _switch: OffWhenDropped(is_on.clone()),
            zip: zip::ZipWriter::new_stream(Switched { out, is_on }),
            folders: HashSet::new(),
            attachments: BTreeMap::new(),
            spool: Spool::default(),
            left_out: String::new(),
        }
    }

    pub fn add(&mut self, mut parcel: Parcel) -> io::Result<()> {
        let folder = self.new_folder(parcel.id());
        let name = format!("{folder}{}", log_name(parcel.header.version));
        let is_large = parcel.log.end - parcel.log.start > ZIP32_BYTES;
        self.zip.start_file(name, options().large_file(is_large))?;
        io::copy(&mut parcel.spool.read(parcel.log)?, &mut self.zip)?;
        if !parcel.extras.is_empty() {
            self.zip.start_file(format!("{folder}{EXTRAS_NAME}"), options())?;
            self.zip.write_all(parcel.extras.as_bytes())?;
        }
        for attachment in parcel.attachments {
            if let Entry::Vacant(place) = self.attachments.entry(attachment.id) {
                let bytes = self.spool.append(parcel.spool.read(attachment.bytes)?)?;
                place.insert(Attachment { bytes, ..attachment });
            }
        }
        Ok(())
    }

    /// The start of the names of a session's entries. The first session lies at the root.
    fn new_folder(&mut self, id: &str) -> String {
        if self.folders.insert(String::new()) {
            return String::new();
        }
        let mut folder = safe_id(id);
        // Ids that differ only in unsafe characters must not share an entry.
        while !self.folders.insert(folder.clone()) {
            folder.push('_');
        }
        format!("subagents/{folder}/")
    }

    pub fn add_ledger(&mut self, lines: &str) -> io::Result<()> {
        self.zip.start_file(ledger::FILE_NAME, options())?;
        self.zip.write_all(lines.as_bytes())
    }

    pub fn leave_out(&mut self, left_out: &LeftOut) {
        self.left_out += &left_out.to_line();
    }

    pub fn finish(mut self) -> io::Result<()> {
        let (images, files): (Vec<_>, Vec<_>) =
            self.attachments.values().partition(|file| matches!(file.kind, Kind::Image { .. }));
        for Attachment { id, kind, bytes } in images.into_iter().chain(files) {
            let name = match kind {
                Kind::Image { extension } => format!("media/{id}.{extension}"),
                Kind::File { name } => format!("files/{0:.2}/{0}/{name}", id.hex()),
            };
            self.zip.start_file(name, options())?;
            io::copy(&mut self.spool.read(bytes.clone())?, &mut self.zip)?;
        }
        if !self.left_out.is_empty() {
            self.zip.start_file(left_out::ZIP_ENTRY, options())?;
            self.zip.write_all(self.left_out.as_bytes())?;
        }
        self.zip.finish()?.flush()
    }
}

/// The `zip` crate finishes an archive that is dropped, which would make an export that failed
/// look whole. So the output is switched off first.
struct OffWhenDropped(Rc<Cell<bool>>);

impl Drop for OffWhenDropped {
    fn drop(&mut self) {
        self.0.set(false);
    }
}

struct Switched<W> {
    out: W,
    is_on: Rc<Cell<bool>>,
}

impl<W: Write> Write for Switched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_on.get() { self.out.write(bytes) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.is_on.get() { self.out.flush() } else { Ok(()) }
    }
}
