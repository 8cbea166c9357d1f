//! Reads an input of any kind, and hands each log in it to the store.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use zip::ZipArchive;

use super::attachments::{self, find_in_home, read_matching};
use super::incoming::{Incoming, Refusal};
use super::lines::{Container, Line, Lines, sniff, too_large};
use super::sources::{is_named_like_a_log, newest_generations};
use super::{ImportOptions, Outcome, Status, salvage};
use crate::log::{Header, LineError};
use crate::{Commit, ContentId, Store, limits};

/// Small sessions share a sync: this many, or this many bytes of them, may await their commit.
const UNCONFIRMED_SESSIONS: usize = 256;
const UNCONFIRMED_BYTES: u64 = 32 << 20;

/// Looks for an attachment beside the log.
type Finder<'a> = &'a mut dyn FnMut(ContentId) -> Option<Vec<u8>>;

/// Imports any number of inputs, and reports each log's [`Outcome`] once it is on disk.
pub struct Importer<'s> {
    store: &'s Store,
    options: ImportOptions,
    report: Box<dyn FnMut(Outcome) + 's>,
    unconfirmed: Vec<(Outcome, Option<Commit<()>>)>,
    unconfirmed_bytes: u64,
}

/// Where the reading of one file stands.
enum Reading<'s> {
    BeforeHeader,
    Log(Box<Incoming<'s>>),
    /// The log was refused; a later one in the bundle may still be good.
    Skipping,
}

impl<'s> Importer<'s> {
    pub fn new(store: &'s Store, options: ImportOptions, report: impl FnMut(Outcome) + 's) -> Self {
        Self {
            store,
            options,
            report: Box::new(report),
            unconfirmed: Vec::new(),
            unconfirmed_bytes: 0,
        }
    }

    /// Imports a log, a bundle or an archive. `home` is an upstream home to find attachments in.
    pub fn import(&mut self, source: &str, input: impl Read, home: Option<&Path>) {
        let outcome =
            sniff(input).map_err(|error| error.to_string()).and_then(|(container, input)| {
                match container {
                    Container::Zip => self
                        .import_zip(source, input)
                        .map_err(|error| format!("bad ZIP archive: {error}")),
                    _ => self
                        .import_logs(source, container, input, &mut |id| find_in_home(home?, id)),
                }
            });
        if let Err(error) = outcome {
            self.fail(source, error);
        }
    }

    /// Reports an input that cannot be read, in its place among the others.
    pub fn fail(&mut self, source: &str, error: impl ToString) {
        self.unconfirmed.push((Outcome::failed(source, None, error), None));
    }

    /// Waits for everything to be on disk, and reports it.
    pub fn finish(mut self) {
        self.confirm();
    }

    fn confirm(&mut self) {
        self.unconfirmed_bytes = 0;
        for (mut outcome, commit) in self.unconfirmed.drain(..) {
            if let Some(Err(error)) = commit.map(Commit::wait) {
                (outcome.status, outcome.error) = (Status::Failed, Some(error.to_string()));
            }
            // An earlier log of this import may have brought them.
            let is_missing = |id: &String| {
                ContentId::parse(id).is_none_or(|id| self.store.has_attachment(id) != Ok(true))
            };
            outcome.missing_attachments.retain(is_missing);
            (self.report)(outcome);
        }
    }

    /// Entry names only ever label reports and pick entries; they never become paths.
    fn import_zip(&mut self, source: &str, input: impl Read) -> io::Result<()> {
        // The index is at the end, and the input may be a pipe.
        let mut spool = tempfile::NamedTempFile::new()?;
        io::copy(&mut input.take(limits::DECOMPRESSED_BYTES), &mut spool)?;
        let open = || -> io::Result<ZipArchive<BufReader<File>>> {
            Ok(ZipArchive::new(BufReader::new(spool.reopen()?))?)
        };
        let (mut archive, mut beside) = (open()?, open()?);
        drop(spool);

        let (mut logs, mut attached, mut size) = (Vec::new(), HashMap::new(), 0u64);
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index)?;
            let name = entry.name()?.into_owned();
            size = size.saturating_add(entry.size());
            match attachment_named(&name) {
                _ if entry.is_dir() => {}
                Some(id) => drop(attached.insert(id, index)),
                None if is_named_like_a_log(Path::new(&name)) => logs.push((index, name)),
                None => {}
            }
        }
        if size > limits::DECOMPRESSED_BYTES {
            return Err(io::Error::other(too_large()));
        }
        if logs.is_empty() {
            return Err(io::Error::other("it holds no session log"));
        }
        let mut find = |id| read_matching(beside.by_index(*attached.get(&id)?).ok()?, id);
        for (index, name) in newest_generations(logs, |(_, name)| Path::new(name)) {
            let source = format!("{source}:{name}");
            let entry = archive.by_index(index).map_err(io::Error::from).and_then(sniff);
            let outcome =
                entry.map_err(|error| error.to_string()).and_then(|(container, input)| {
                    match container {
                        Container::Zip => {
                            Err("an archive inside an archive is not read; unpack it first"
                                .to_owned())
                        }
                        _ => self.import_logs(&source, container, input, &mut find),
                    }
                });
            if let Err(error) = outcome {
                self.fail(&source, error);
            }
        }
        Ok(())
    }

    fn import_logs(
        &mut self,
        source: &str,
        container: Container,
        input: impl Read,
        find: Finder<'_>,
    ) -> Result<(), String> {
        let (lines, notes) = if self.options.salvage {
            let (mended, notes) = salvage::salvage(container, input)?;
            (Lines::new(Container::Plain, mended), notes)
        } else {
            (Lines::new(container, input), Vec::new())
        };
        let (mut lines, mut notes) = (lines.map_err(|error| error.to_string())?, notes.into_iter());
        let mut reading = Reading::BeforeHeader;
        loop {
            let line = match (lines.next(), &reading) {
                (Ok(Some(line)), _) => line,
                (Ok(None), Reading::BeforeHeader) => {
                    return Err("it holds no session header".to_owned());
                }
                (Ok(None), _) => break,
                (Err(error), Reading::Log(log)) => {
                    self.unconfirmed.push((Outcome::failed(source, Some(log.id()), error), None));
                    return Ok(());
                }
                (Err(error), _) => return Err(error),
            };
            match (line.parse(), &mut reading) {
                (Ok((text, envelope)), _) if envelope.is_bare("session") => {
                    self.end_log(std::mem::replace(&mut reading, Reading::Skipping), source, find);
                    reading = self.start_log(source, &line, text, notes.next().unwrap_or_default());
                }
                (_, Reading::Skipping) => {}
                (parsed, Reading::BeforeHeader) => {
                    let cause = parsed.err().map(|cause| format!(" ({cause})")).unwrap_or_default();
                    return Err(format!(
                        "line {}: not a session log, which starts with a header{cause}",
                        line.number
                    ));
                }
                (Err(_), Reading::Log(log)) if line.unterminated => log.note_torn_tail(),
                (parsed, Reading::Log(log)) => {
                    let added = parsed.map_err(Refusal::Damage).and_then(|(text, envelope)| {
                        if envelope.is_bare(attachments::LINE_TYPE) {
                            return log.attach(&attachments::from_line(text)?);
                        }
                        log.push(&envelope.into_row(text)?)
                    });
                    if let Err(refusal) = added {
                        let error = format!("line {}: {refusal}", line.number);
                        self.unconfirmed
                            .push((Outcome::failed(source, Some(log.id()), error), None));
                        reading = Reading::Skipping;
                    }
                }
            }
        }
        if let (Reading::Log(log), true) = (&mut reading, lines.torn) {
            log.note_torn_tail();
        }
        self.end_log(reading, source, find);
        Ok(())
    }

    fn start_log(
        &mut self,
        source: &str,
        line: &Line<'_>,
        text: &str,
        notes: Vec<String>,
    ) -> Reading<'s> {
        let failed = |id, error| {
            (Outcome::failed(source, id, format!("line {}: {error}", line.number)), None)
        };
        let header = match Header::parse(text) {
            Ok(header) => header,
            Err(LineError(error)) => {
                self.unconfirmed.push(failed(None, error));
                return Reading::Skipping;
            }
        };
        let is_needed = |(earlier, _): &(Outcome, _)| {
            earlier
                .session_id
                .as_ref()
                .is_some_and(|id| *id == header.id || Some(id) == header.parent.as_ref())
        };
        if self.unconfirmed.iter().any(is_needed) {
            self.confirm();
        }
        match Incoming::new(self.store, self.options, header.clone(), notes) {
            Ok(log) => return Reading::Log(Box::new(log)),
            Err(refusal) => self.unconfirmed.push(failed(Some(&header.id), refusal.to_string())),
        }
        Reading::Skipping
    }

    fn end_log(&mut self, reading: Reading<'s>, source: &str, find: Finder<'_>) {
        if let Reading::Log(log) = reading {
            let id = log.id().to_owned();
            self.unconfirmed_bytes += log.bytes();
            self.unconfirmed.push(match log.finish(source, find) {
                Ok((outcome, commit)) => (outcome, Some(commit)),
                Err(refusal) => (Outcome::failed(source, Some(&id), refusal), None),
            });
        }
        if self.unconfirmed.len() >= UNCONFIRMED_SESSIONS
            || self.unconfirmed_bytes >= UNCONFIRMED_BYTES
        {
            self.confirm();
        }
    }
}

/// The hash in the name of an archive's attachment, in an export's layout or a home's.
fn attachment_named(name: &str) -> Option<ContentId> {
    let mut parts = name.split(['/', ':', '_', '.']);
    parts.find(|part| ["media", "files", "objects", "file-objects"].contains(part))?;
    parts.find_map(ContentId::from_hex)
}
