//! One input of an import: finds the logs in it, and hands each to the store.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use super::attachments::find_in_home;
use super::home::EXTRAS_NAME;
use super::incoming::{Incoming, Refusal, Verdict};
use super::lineage::Lineage;
use super::lines::{Container, Line, Lines, sniff};
use super::reports::{Reports, clip};
use super::waiting::{WaitingLog, WaitingRoom};
use super::zip_reader::ZipReader;
use super::{
    EarlierParent, FailureCode, Fate, ImportOptions, Outcome, Problem, ledger, left_out, salvage,
};
use crate::log::{Envelope, Header, LineError};
use crate::view::LedgerRow;
use crate::{Commit, Store, limits};

/// The file, or the entry of an archive, that a log is in.
#[derive(Clone)]
pub(super) struct Origin {
    /// What reports call it.
    label: String,
    /// The archive's entry for the file beside it.
    extras: Option<usize>,
}

/// Where the reading of one file stands.
enum Reading<'s> {
    BeforeHeader,
    Log(Box<Incoming<'s>>),
    Waiting(WaitingLog),
    /// The log was refused; a later one in the bundle may still be good.
    Skipping,
    /// After a line of the usage ledger.
    BetweenLogs,
}

/// The changes that salvage made, by the position of the log in its file.
type Repairs = HashMap<usize, Vec<String>>;

pub(super) struct Input<'a, 's> {
    store: &'s Store,
    options: ImportOptions,
    reports: &'a mut Reports<'s>,
    home: Option<&'a Path>,
    archive: Option<ZipReader>,
    earlier_parent: Option<&'a EarlierParent>,
    lineage: Lineage,
    /// `None` while the logs that waited are being imported, so that they do not wait again.
    waiting: Option<WaitingRoom>,
    unreadable_lines: u64,
    /// Rows of the usage ledger that are not stored yet.
    usage: Vec<LedgerRow>,
}

impl<'a, 's> Input<'a, 's> {
    pub fn new(
        store: &'s Store,
        options: ImportOptions,
        reports: &'a mut Reports<'s>,
        home: Option<&'a Path>,
        earlier_parent: Option<&'a EarlierParent>,
    ) -> Self {
        Self {
            store,
            options,
            reports,
            home,
            archive: None,
            earlier_parent,
            lineage: Lineage::default(),
            waiting: Some(WaitingRoom::default()),
            unreadable_lines: 0,
            usage: Vec::new(),
        }
    }

    pub fn import(mut self, source: &str, input: impl Read) {
        let origin = Origin { label: clip(source), extras: None };
        let read = match sniff(input) {
            Ok((Container::Zip, input)) => self.read_archive(source, input),
            Ok((container, input)) => self.read_file(&origin, container, input),
            Err(error) => Err(error.into()),
        };
        self.import_waiting();
        if let Err(error) = read.and(self.store_usage()) {
            self.reports.give_up(Outcome::refused(source, None, error));
        }
        self.reports.end_input(source);
        if self.lineage.has_conflicts() {
            self.reports.confirm();
        }
    }

    fn add_usage(&mut self, line: &str) -> Result<(), Problem> {
        const ROWS_PER_COMMIT: usize = 1000;
        self.usage.push(ledger::from_line(line).map_err(Refusal::Damage)?);
        if self.usage.len() < ROWS_PER_COMMIT { Ok(()) } else { self.store_usage() }
    }

    fn store_usage(&mut self) -> Result<(), Problem> {
        let rows = std::mem::take(&mut self.usage);
        if !rows.is_empty() && !self.options.dry_run {
            self.store.merge_ledger(rows).wait().map_err(Refusal::Store)?;
        }
        Ok(())
    }

    fn check_worth_reading(&self) -> Result<(), Problem> {
        if self.unreadable_lines >= limits::UNREADABLE_LINES {
            let lines = self.unreadable_lines;
            return Err(format!("{lines} lines cannot be read, so the rest was not read").into());
        }
        self.reports.check_worth_reading()?;
        Ok(self.lineage.check_size()?)
    }

    fn read_archive(&mut self, source: &str, input: impl Read) -> Result<(), Problem> {
        let (mut archive, logs) =
            ZipReader::open(input).map_err(|error| format!("bad ZIP archive: {error}"))?;
        self.archive = Some(archive.clone());
        for log in logs {
            self.check_worth_reading()?;
            // `Source::open` wraps a log in an archive, under the name that it has already.
            let label = if Path::new(source).ends_with(&log.name) {
                clip(source)
            } else {
                clip(&format!("{source}:{}", log.name))
            };
            let origin = Origin { label, extras: archive.extras_of(&log) };
            let read = match archive.entry(log.index).and_then(sniff) {
                Ok((Container::Zip, _)) => {
                    Err("an archive inside an archive is not read; unpack it first"
                        .to_owned()
                        .into())
                }
                Ok((container, input)) => self.read_file(&origin, container, input),
                Err(error) => Err(error.into()),
            };
            if let Err(error) = read {
                self.reports.fail(Outcome::refused(&origin.label, None, error));
            }
        }
        let Some(index) = archive.left_out() else { return Ok(()) };
        let mut lines = Lines::plain(archive.entry(index)?);
        while let Some(line) = lines.next()? {
            let (text, _) =
                line.parse().map_err(|error| format!("{}: {error}", left_out::ZIP_ENTRY))?;
            self.reports.notes.push(left_out::note(text));
        }
        Ok(())
    }

    fn read_file(
        &mut self,
        origin: &Origin,
        container: Container,
        input: impl Read,
    ) -> Result<(), Problem> {
        if self.options.salvage {
            let (mended, repairs) = salvage::salvage(container, input, &mut self.reports.notes)?;
            return self.read_logs(origin, Lines::plain(mended), repairs);
        }
        let lines = Lines::new(container, input)?;
        self.read_logs(origin, lines, Repairs::new())
    }

    fn read_logs(
        &mut self,
        origin: &Origin,
        mut lines: Lines<'_>,
        mut repairs: Repairs,
    ) -> Result<(), Problem> {
        let (mut reading, mut position) = (Reading::BeforeHeader, 0);
        loop {
            let line = match (lines.next(), &reading) {
                (Ok(Some(line)), _) => line,
                (Ok(None), Reading::BeforeHeader) => {
                    return Err("it holds no session header".to_owned().into());
                }
                (Ok(None), _) => break,
                (Err(error), Reading::Log(log)) => {
                    self.refuse(origin, log, error);
                    return Ok(());
                }
                (Err(error), _) => return Err(error),
            };
            reading = match line.parse() {
                Ok((text, envelope)) if envelope.is_bare("session") => {
                    self.end_log(origin, reading);
                    self.check_worth_reading()?;
                    let notes = repairs.remove(&position).unwrap_or_default();
                    position += 1;
                    self.start_log(origin, &line, text, notes)?
                }
                Ok((text, envelope)) if envelope.is_bare(left_out::LINE_TYPE) => {
                    self.reports.notes.push(left_out::note(text));
                    reading
                }
                Ok((text, envelope)) if envelope.is_bare(ledger::LINE_TYPE) => {
                    self.end_log(origin, reading);
                    self.add_usage(text).map_err(|problem| problem.at_line(line.number))?;
                    Reading::BetweenLogs
                }
                parsed => self.continue_log(origin, reading, &line, parsed)?,
            };
        }
        match &mut reading {
            Reading::Log(log) if lines.torn => log.note_torn_tail(),
            Reading::Waiting(log) => log.torn = lines.torn,
            _ => {}
        }
        self.end_log(origin, reading);
        Ok(())
    }

    fn start_log(
        &mut self,
        origin: &Origin,
        line: &Line<'_>,
        text: &str,
        notes: Vec<String>,
    ) -> Result<Reading<'s>, Problem> {
        let header = match Header::parse_incoming(text) {
            Ok(header) => header,
            Err(cause) => {
                let error = Problem::from(cause.to_string()).at_line(line.number);
                self.reports.fail(Outcome::refused(&origin.label, None, error));
                return Ok(Reading::Skipping);
            }
        };
        let mut parent_fate = Fate::Kept;
        if let Some(parent) = &header.parent {
            self.reports.confirm_session(parent);
            if let Some(fate) = self.lineage.fate_of(parent) {
                parent_fate = fate.clone();
            } else if let Some(room) = &self.waiting
                && self.store.session(parent).is_ok()
            {
                let mut log = room.start(origin, line.number, &header.id, parent);
                log.notes = notes;
                return self.set_aside(log, line);
            } else if let Some(earlier) = self.earlier_parent
                && earlier.id == *parent
            {
                parent_fate = earlier.fate.clone();
            }
        }
        self.reports.confirm_session(&header.id);
        if let Fate::Renamed(parent) = &parent_fate {
            self.reports.confirm_session(parent);
        }
        let mut log = Box::new(Incoming::new(self.store, self.options, header, notes));
        match log.compare_header(&parent_fate, &origin.label) {
            Ok(Verdict::Read) => return Ok(Reading::Log(log)),
            Ok(Verdict::PassOver) => {
                self.reports.succeed(log.passed_over(&origin.label), Commit::ready(Ok(())), 0)
            }
            Err(refusal) => self.refuse(origin, &log, Problem::from(refusal).at_line(line.number)),
        }
        Ok(Reading::Skipping)
    }

    fn continue_log(
        &mut self,
        origin: &Origin,
        reading: Reading<'s>,
        line: &Line<'_>,
        parsed: Result<(&str, Envelope<'_>), LineError>,
    ) -> Result<Reading<'s>, Problem> {
        if parsed.is_err() {
            self.unreadable_lines += 1;
            self.check_worth_reading()?;
        }
        match reading {
            Reading::Skipping => Ok(Reading::Skipping),
            Reading::Waiting(log) => self.set_aside(log, line),
            Reading::BeforeHeader | Reading::BetweenLogs => {
                let cause = parsed.err().map(|cause| format!(" ({cause})")).unwrap_or_default();
                let number = line.number;
                Err(format!("line {number}: not a session log, which starts with a header{cause}")
                    .into())
            }
            Reading::Log(mut log) => {
                let added = match parsed {
                    Ok((text, envelope)) => log.add(text, envelope, &mut self.reports.notes),
                    Err(_) if line.unterminated => {
                        log.note_torn_tail();
                        Ok(())
                    }
                    Err(cause) => Err(Refusal::Damage(cause)),
                };
                let Err(refusal) = added else { return Ok(Reading::Log(log)) };
                self.refuse(origin, &log, Problem::from(refusal).at_line(line.number));
                Ok(Reading::Skipping)
            }
        }
    }

    fn set_aside(&mut self, mut log: WaitingLog, line: &Line<'_>) -> Result<Reading<'s>, Problem> {
        if let Some(room) = &mut self.waiting {
            room.add_line(&mut log, line)?;
        }
        Ok(Reading::Waiting(log))
    }

    fn end_log(&mut self, origin: &Origin, reading: Reading<'s>) {
        match (reading, &mut self.waiting) {
            (Reading::Log(log), _) => self.publish(origin, *log),
            (Reading::Waiting(log), Some(room)) => {
                room.admit(log);
                if room.is_full() {
                    self.import_waiting();
                }
            }
            _ => {}
        }
    }

    fn import_waiting(&mut self) {
        let Some(mut room) = self.waiting.take() else { return };
        for mut log in room.take_logs() {
            let repairs = Repairs::from([(0, std::mem::take(&mut log.notes))]);
            let read = room.text(&log).map_err(Problem::from).and_then(|text| {
                self.read_logs(&log.origin, Lines::resumed(text, log.first_line, log.torn), repairs)
            });
            if let Err(error) = read {
                self.reports.fail(Outcome::refused(&log.origin.label, None, error));
            }
        }
        self.waiting = Some(WaitingRoom::default());
    }

    fn publish(&mut self, origin: &Origin, mut log: Incoming<'s>) {
        if let Err(error) = self.read_extras(origin, &mut log) {
            let error = format!("{EXTRAS_NAME}: {error}");
            if !self.options.salvage {
                let problem = Problem { code: FailureCode::Damaged, message: error };
                return self.refuse(origin, &log, problem);
            }
            self.reports.notes.push(format!("dropped the rest of {error}"));
        }
        let (archive, home) = (&mut self.archive, self.home);
        let find = |id| {
            let packed = archive.as_mut().and_then(|archive| archive.attachment(id));
            packed.or_else(|| find_in_home(home?, id))
        };
        let (id, bytes) = (log.original_id().to_owned(), log.bytes());
        let differs_from = log.differs_from().map(str::to_owned);
        match log.finish(&origin.label, find, &mut self.reports.notes) {
            Ok((outcome, commit)) => {
                self.record_fate(&id, &outcome);
                self.reports.succeed(outcome, commit, bytes);
            }
            Err(refusal) => {
                let failure = Outcome::refused(&origin.label, Some(&id), refusal.into());
                let failure = Outcome { differs_from, ..failure };
                self.record_fate(&id, &failure);
                self.reports.fail(failure);
            }
        }
    }

    /// Reads the file beside a log as if its lines had followed the log.
    fn read_extras(&mut self, origin: &Origin, log: &mut Incoming<'s>) -> io::Result<()> {
        let (Some(archive), Some(index)) = (&mut self.archive, origin.extras) else {
            return Ok(());
        };
        let mut lines = Lines::plain(archive.entry(index)?);
        while let Some(line) = lines.next().map_err(io::Error::other)? {
            line.parse()
                .and_then(|(text, envelope)| log.add_extra(text, &envelope))
                .map_err(|cause| io::Error::other(format!("line {}: {cause}", line.number)))?;
        }
        Ok(())
    }

    fn refuse(&mut self, origin: &Origin, log: &Incoming<'s>, problem: Problem) {
        let failure = log.failure(&origin.label, problem);
        self.record_fate(log.original_id(), &failure);
        self.reports.fail(failure);
    }

    fn record_fate(&mut self, id: &str, outcome: &Outcome) {
        self.lineage.record(id, outcome.as_parent().map_or(Fate::Kept, |parent| parent.fate));
    }
}
