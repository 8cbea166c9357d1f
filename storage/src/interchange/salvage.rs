//! `--salvage`: decides which rows of a damaged log to keep. A sound log comes out unchanged.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::lines::{Container, Line, Lines};
use super::mend::Mender;
use super::{attachments, frames};
use crate::codec;
use crate::log::{Header, LineError, Row, RowClass, unpack};

/// The input as a sound bundle, and for each log in it the changes made.
pub(super) fn salvage(
    container: Container,
    input: impl Read,
) -> Result<(File, Vec<Vec<String>>), String> {
    let run = || {
        let (mut lines, mut notes) = match container {
            Container::Zstd => {
                let (plain, notes) = frames::rescue(input)?;
                (Lines::new(Container::Plain, plain)?, notes)
            }
            _ => (Lines::new(container, input)?, Vec::new()),
        };
        let (mut out, mut all_notes) = (BufWriter::new(tempfile::tempfile()?), Vec::new());
        let mut log: Option<DamagedLog> = None;
        while let Some(line) = lines.next().map_err(io::Error::other)? {
            match (line.parse(), &mut log) {
                (Ok((text, envelope)), _) if envelope.is_bare("session") => {
                    all_notes.extend(log.take().map(|log| log.write(&mut out)).transpose()?);
                    log = Some(DamagedLog::new(text, std::mem::take(&mut notes))?);
                }
                (_, Some(log)) => log.add(&line)?,
                (_, None) if line.number > LINES_BEFORE_HEADER => break,
                (_, None) => {
                    notes.push(format!("dropped line {}: it comes before the header", line.number))
                }
            }
        }
        all_notes.extend(log.map(|log| log.write(&mut out)).transpose()?);
        let mut out = out.into_inner()?;
        out.rewind()?;
        Ok((out, all_notes))
    };
    run().map_err(|error: io::Error| error.to_string())
}

/// A file with no header by then is not a log.
const LINES_BEFORE_HEADER: u64 = 100;

/// A line that parsed, and where its text is in the spool.
#[derive(Clone)]
struct Spooled {
    line: u64,
    seqs: Range<u64>,
    bytes: Range<u64>,
}

struct DamagedLog {
    header_line: String,
    /// `None` if the header cannot be read, which the import will report.
    version: Option<u8>,
    spool: BufWriter<File>,
    spooled: u64,
    rows: Vec<Spooled>,
    attachments: Vec<Spooled>,
    notes: Vec<String>,
}

impl DamagedLog {
    fn new(header_line: &str, notes: Vec<String>) -> io::Result<Self> {
        Ok(Self {
            header_line: header_line.to_owned(),
            version: Header::parse(header_line).ok().map(|header| header.version),
            spool: BufWriter::new(tempfile::tempfile()?),
            spooled: 0,
            rows: Vec::new(),
            attachments: Vec::new(),
            notes,
        })
    }

    fn add(&mut self, line: &Line<'_>) -> io::Result<()> {
        let Some(version) = self.version else { return Ok(()) };
        let checked = line.parse().and_then(|(text, envelope)| {
            if envelope.is_bare(attachments::LINE_TYPE) {
                return attachments::from_line(text).map(|_| (text, None));
            }
            let row = envelope.into_row(text)?;
            if row.class == RowClass::Packed && version >= 2 {
                return Err(LineError::from("packed rows belong to formats v0 and v1"));
            }
            codec::check(&row).map(|()| (text, Some(row.seq..row.end())))
        });
        match checked {
            Ok((text, Some(seqs))) => {
                let row = self.spool(line.number, seqs, text)?;
                self.rows.push(row);
            }
            Ok((text, None)) => {
                let attachment = self.spool(line.number, 0..0, text)?;
                self.attachments.push(attachment);
            }
            Err(_) if line.unterminated => {
                self.notes.push(format!("torn tail: dropped line {}", line.number))
            }
            Err(cause) => self.notes.push(format!("dropped line {}: {cause}", line.number)),
        }
        Ok(())
    }

    fn spool(&mut self, line: u64, seqs: Range<u64>, text: &str) -> io::Result<Spooled> {
        self.spool.write_all(text.as_bytes())?;
        let start = self.spooled;
        self.spooled += text.len() as u64;
        Ok(Spooled { line, seqs, bytes: start..self.spooled })
    }

    fn text(&mut self, row: &Spooled) -> io::Result<String> {
        self.spool.flush()?;
        let mut bytes = vec![0; (row.bytes.end - row.bytes.start) as usize];
        self.spool.get_ref().read_exact_at(&mut bytes, row.bytes.start)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    /// The rows to keep, with rising seqs, and whether they were all in order as found.
    fn choose_rows(&mut self) -> io::Result<(Vec<Spooled>, bool)> {
        let rows = std::mem::take(&mut self.rows);
        let (mut kept, mut in_order) = (Vec::<Spooled>::new(), true);
        for (position, row) in rows.iter().enumerate() {
            let expected = kept.last().map_or(0, |last| last.seqs.end);
            let (line, Range { start: found, end }) = (row.line, row.seqs.clone());
            let next = rows.get(position + 1).map(|next| next.seqs.start);
            in_order &= found == expected;
            if found == expected {
                kept.push(row.clone());
            } else if next == Some(expected + end - found) {
                self.notes.push(format!(
                    "line {line}: took seq {found} to be {expected}, as its neighbours show"
                ));
                kept.push(Spooled { seqs: expected..expected + end - found, ..row.clone() });
            } else if next == Some(expected) && end != expected {
                self.notes.push(format!("dropped line {line}: a stray event with seq {found}"));
            } else if found > expected {
                self.notes.push(format!(
                    "line {line}: seqs {expected} to {} are lost; later ones move up",
                    found - 1
                ));
                kept.push(row.clone());
            } else {
                self.notes.push(format!(
                    "line {line}: seq rewinds to {found}; kept this later branch, and dropped seqs {found} to {} of the earlier one",
                    expected - 1
                ));
                self.rewind(&mut kept, found)?;
                kept.push(row.clone());
            }
        }
        Ok((kept, in_order))
    }

    /// Drops the kept events from `seq` on. A packed row that spans it keeps its earlier members.
    fn rewind(&mut self, kept: &mut Vec<Spooled>, seq: u64) -> io::Result<()> {
        kept.truncate(kept.partition_point(|row| row.seqs.start < seq));
        if let Some(packed) = kept.pop_if(|row| row.seqs.end > seq) {
            let events = Row::parse(&self.text(&packed)?)
                .and_then(|row| unpack(&row))
                .map_err(io::Error::other)?;
            for (seq, event) in (packed.seqs.start..seq).zip(events) {
                kept.push(self.spool(packed.line, seq..seq + 1, &event)?);
            }
        }
        Ok(())
    }

    fn write(mut self, out: &mut impl Write) -> io::Result<Vec<String>> {
        writeln!(out, "{}", self.header_line)?;
        let (rows, in_order) = self.choose_rows()?;
        let mut mender = self.version.filter(|_| !in_order).map(Mender::new);
        for row in rows {
            let text = self.text(&row)?;
            let lines = match &mut mender {
                Some(mender) => mender.mend(row.line, row.seqs.start, &text, &mut self.notes),
                None => vec![text],
            };
            lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;
        }
        for attachment in std::mem::take(&mut self.attachments) {
            writeln!(out, "{}", self.text(&attachment)?)?;
        }
        Ok(self.notes)
    }
}
