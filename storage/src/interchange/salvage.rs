//! `--salvage`: decides which rows of a damaged log to keep. A sound log comes out unchanged.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::lines::{Container, Line, Lines, spooled};
use super::mend::Mender;
use super::reports::Notes;
use super::spool::Spool;
use super::weight::Weight;
use super::{attachments, extras, frames, heavy, ledger, left_out};
use crate::log::{Header, LineError, Row, RowClass, Version, unpack};
use crate::store::Extras;
use crate::{codec, limits};

/// The input as a sound bundle, and the changes made, by the position of the log in it.
pub(super) fn salvage(
    container: Container,
    input: impl Read,
    notes: &mut Notes,
) -> io::Result<(tempfile::SpooledTempFile, HashMap<usize, Vec<String>>)> {
    let input = spooled(input)?;
    let _permit = heavy::permit();
    let mut lines = match container {
        Container::Zstd => Lines::plain(frames::rescue(input, notes)?),
        _ => Lines::plain(input),
    };
    let (mut out, mut log) = (Salvaged::default(), None::<DamagedLog>);
    let (mut bad_headers_in_a_row, mut unreadable_lines) = (0, 0);
    while let Some(line) = lines.next().map_err(io::Error::other)? {
        match (line.parse(), &mut log) {
            (Ok((text, envelope)), _) if envelope.is_bare("session") => {
                if let Some(previous) = log.take() {
                    previous.write(&mut out, notes)?;
                }
                let next = log.insert(DamagedLog::new(text));
                bad_headers_in_a_row =
                    if next.version.is_none() { bad_headers_in_a_row + 1 } else { 0 };
                // The import gives up here, and says why.
                if bad_headers_in_a_row > limits::FAILURES_IN_A_ROW {
                    break;
                }
            }
            (Ok((text, envelope)), _) if envelope.is_bare(left_out::LINE_TYPE) => {
                notes.push(left_out::note(text));
            }
            (Ok((text, envelope)), _) if envelope.is_bare(ledger::LINE_TYPE) => {
                match ledger::from_line(text) {
                    Ok(_) => writeln!(out.bundle, "{text}")?,
                    Err(cause) => notes.push(format!("dropped line {}: {cause}", line.number)),
                }
            }
            (Err(_), _) if unreadable_lines == limits::UNREADABLE_LINES => {
                return Err(too_damaged(format!(
                    "more than {unreadable_lines} lines cannot be read"
                )));
            }
            (parsed, Some(log)) => {
                unreadable_lines += u64::from(parsed.is_err());
                log.add(&line, notes)?;
            }
            (_, None) if line.number > LINES_BEFORE_HEADER => break,
            (_, None) => {
                notes.push(format!("dropped line {}: it comes before the header", line.number))
            }
        }
    }
    if let Some(last) = log {
        last.write(&mut out, notes)?;
    }
    Ok((out.bundle.into_reader()?, out.repairs))
}

fn too_damaged(cause: String) -> io::Error {
    io::Error::other(format!("it cannot be salvaged: {cause}"))
}

#[derive(Default)]
struct Salvaged {
    bundle: Spool,
    logs: usize,
    repairs: HashMap<usize, Vec<String>>,
    /// How many bytes mending has added.
    growth: u64,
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
    spool: Spool,
    rows: Vec<Spooled>,
    /// Extras and attachments.
    others: Vec<Spooled>,
}

impl DamagedLog {
    fn new(header_line: &str) -> Self {
        Self {
            header_line: header_line.to_owned(),
            version: Header::parse_incoming(header_line).ok().map(|header| header.version),
            spool: Spool::default(),
            rows: Vec::new(),
            others: Vec::new(),
        }
    }

    fn add(&mut self, line: &Line<'_>, notes: &mut Notes) -> io::Result<()> {
        let Some(version) = self.version else { return Ok(()) };
        if self.rows.len() + self.others.len() == limits::SALVAGED_LINES {
            return Err(too_damaged(format!(
                "a log has more than {} lines",
                limits::SALVAGED_LINES
            )));
        }
        let checked = line.parse().and_then(|(text, envelope)| {
            if envelope.is_bare(attachments::LINE_TYPE) {
                return attachments::from_line(text).map(|_| (text, None));
            }
            if extras::is_extra(&envelope) {
                return Extras::default().add_line(text, &envelope).map(|()| (text, None));
            }
            let row = envelope.into_row(text)?;
            if row.class == RowClass::Packed && !Version(version).has_chunk_events() {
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
                let other = self.spool(line.number, 0..0, text)?;
                self.others.push(other);
            }
            Err(_) if line.unterminated => {
                notes.push(format!("torn tail: dropped line {}", line.number))
            }
            Err(cause) => notes.push(format!("dropped line {}: {cause}", line.number)),
        }
        Ok(())
    }

    fn spool(&mut self, line: u64, seqs: Range<u64>, text: &str) -> io::Result<Spooled> {
        let start = self.spool.len();
        self.spool.write_all(text.as_bytes())?;
        Ok(Spooled { line, seqs, bytes: start..self.spool.len() })
    }

    fn text(&mut self, row: &Spooled) -> io::Result<String> {
        let mut bytes = vec![0; (row.bytes.end - row.bytes.start) as usize];
        self.spool.read(row.bytes.clone())?.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    /// The rows to keep, with rising seqs, and whether they were all in order as found.
    fn choose_rows(&mut self, notes: &mut Notes) -> io::Result<(Vec<Spooled>, bool)> {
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
                notes.push(format!(
                    "line {line}: took seq {found} to be {expected}, as its neighbours show"
                ));
                kept.push(Spooled { seqs: expected..expected + end - found, ..row.clone() });
            } else if next == Some(expected) && end != expected {
                notes.push(format!("dropped line {line}: a stray event with seq {found}"));
            } else if found > expected {
                notes.push(format!(
                    "line {line}: seqs {expected} to {} are lost; later ones move up",
                    found - 1
                ));
                kept.push(row.clone());
            } else {
                notes.push(format!(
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

    fn write(mut self, out: &mut Salvaged, notes: &mut Notes) -> io::Result<()> {
        writeln!(out.bundle, "{}", self.header_line)?;
        let (rows, in_order) = self.choose_rows(notes)?;
        match self.version {
            Some(version) if !in_order => {
                self.write_mended(&rows, Mender::new(version), out, notes)?
            }
            _ => self.write_unchanged(&rows, out)?,
        }
        let others = std::mem::take(&mut self.others);
        self.write_unchanged(&others, out)?;
        let repairs = notes.take();
        if !repairs.is_empty() {
            out.repairs.insert(out.logs, repairs);
        }
        out.logs += 1;
        Ok(())
    }

    fn write_unchanged(&mut self, lines: &[Spooled], out: &mut Salvaged) -> io::Result<()> {
        lines.iter().try_for_each(|line| writeln!(out.bundle, "{}", self.text(line)?))
    }

    fn write_mended(
        &mut self,
        rows: &[Spooled],
        mut mender: Mender,
        out: &mut Salvaged,
        notes: &mut Notes,
    ) -> io::Result<()> {
        if rows.iter().map(|row| row.bytes.end - row.bytes.start).sum::<u64>()
            > limits::MENDED_BYTES
        {
            let limit = limits::MENDED_BYTES >> 20;
            return Err(too_damaged(format!("a log that has lost events is over {limit} MiB")));
        }
        for row in rows {
            let (text, start) = (self.text(row)?, out.bundle.len());
            if Weight::of(&text).values > limits::LINE_VALUES {
                return Err(too_damaged(format!("line {} is too large to renumber", row.line)));
            }
            for line in mender.mend(row.line, row.seqs.start, &text, notes) {
                writeln!(out.bundle, "{line}")?;
            }
            out.growth += (out.bundle.len() - start).saturating_sub(text.len() as u64 + 1);
            if out.growth > limits::MENDING_GROWTH_BYTES {
                let limit = limits::MENDING_GROWTH_BYTES >> 20;
                return Err(too_damaged(format!("over {limit} MiB of events would be made up")));
            }
        }
        Ok(())
    }
}
