mod rescue;

use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use dsh_storage::interchange::{
    Conflicts, FailureCode, ImportOptions, Outcome, Source, Status, discover,
};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::task::block_in_place;

use super::args::{Global, Import};
use super::backend::{Access, Backend};
use super::terminal::{Terminal, note, size};
use rescue::rescued;

/// Without a terminal to draw a bar on, progress is a line this often.
const REPORT_EVERY: Duration = Duration::from_secs(5);

pub async fn run(global: &Global, args: Import, out: &mut Terminal) -> anyhow::Result<()> {
    let options = ImportOptions {
        dry_run: args.dry_run,
        salvage: args.salvage,
        new_id: args.new_id,
        sync: false,
    };
    let (sources, failures) = discover(&args.paths);
    let total = sources
        .iter()
        .filter_map(|source| source.path.metadata().ok())
        .map(|file| file.len())
        .sum();
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(total).with_style(style);
    let mut report = Report { out, bar: bar.clone(), counts: [0; 5], dry_run: args.dry_run };
    failures.into_iter().for_each(|failure| report.add(&failure));

    let opened = |source: &Source| {
        let is_stdin = source.path == Path::new("-");
        let name =
            if is_stdin { "standard input".to_owned() } else { source.path.display().to_string() };
        let input: io::Result<Box<dyn Read + Send>> = if is_stdin {
            Ok(Box::new(io::stdin()))
        } else if source.is_store() {
            rescued(&source.path, args.salvage).map(|bundle| Box::new(bundle) as _)
        } else {
            source.open().map(|file| Box::new(file) as _)
        };
        (name, input.map(|input| Progress { input, bar: bar.clone(), reported: Instant::now() }))
    };
    let backend =
        Backend::open(global, if args.dry_run { Access::Read } else { Access::Write }).await?;
    block_in_place(|| {
        let (mut conflicts, (parents, reported_parents)) = (Conflicts::default(), mpsc::channel());
        let mut imports = backend.imports(options, |outcome| {
            report.add(&outcome);
            if let Some(parent) = outcome.as_parent() {
                parents.send(parent).ok();
            }
        })?;
        for source in &sources {
            let (parent, home) = (conflicts.parent_of(source), source.home.as_deref());
            match opened(source) {
                (name, Ok(input)) => imports.import(&name, input, home, parent),
                (name, Err(error)) => imports.fail(&name, error),
            }
            reported_parents.try_iter().for_each(|parent| conflicts.record(source, parent));
        }
        imports.finish();
        anyhow::Ok(())
    })?;
    report.finish()
}

pub(super) fn print(outcome: &Outcome, dry_run: bool, out: &mut Terminal) {
    let Outcome { source, events, .. } = outcome;
    let id = outcome.session_id.as_deref().unwrap_or_default();
    let verb = match (outcome.status, dry_run) {
        (Status::Imported, false) => "imported",
        (Status::Imported, true) => "would import",
        (Status::Extended, false) => "extended",
        (Status::Extended, true) => "would extend",
        (Status::Replaced, _) => "replaced",
        (Status::Unchanged | Status::Failed, _) => "unchanged",
    };
    // A closed pipe must not stop an import half way.
    if out.json || (outcome.error.is_none() && outcome.unlisted.is_none()) {
        out.result(outcome, format_args!("{verb} {id} ({events} events)"))
            .and_then(|()| out.flush())
            .ok();
    }
    let missing =
        outcome.missing_attachments.iter().map(|id| format!("attachment {id} was not found"));
    let error = outcome.error.as_ref().map(|error| format!("{error}{}", advice(outcome.code)));
    for text in outcome.notes.iter().cloned().chain(missing).chain(error) {
        note(format_args!("{source}: {text}"));
    }
}

fn advice(code: Option<FailureCode>) -> &'static str {
    match code {
        Some(FailureCode::Damaged) => " (--salvage keeps what can be kept)",
        Some(FailureCode::Differs) => " (--new-id imports it beside that one)",
        Some(FailureCode::Other) | None => "",
    }
}

struct Progress {
    input: Box<dyn Read + Send>,
    bar: ProgressBar,
    reported: Instant,
}

impl Read for Progress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.bar.inc(len as u64);
        if self.reported.elapsed() >= REPORT_EVERY && !io::stderr().is_terminal() {
            self.reported = Instant::now();
            note(format_args!("read {}", size(self.bar.position())));
        }
        Ok(len)
    }
}

struct Report<'a> {
    out: &'a mut Terminal,
    bar: ProgressBar,
    /// By [`Status`].
    counts: [u64; 5],
    dry_run: bool,
}

impl Report<'_> {
    fn add(&mut self, outcome: &Outcome) {
        self.counts[outcome.status as usize] += outcome.unlisted.unwrap_or(1);
        self.bar.suspend(|| print(outcome, self.dry_run, self.out));
    }

    fn finish(self) -> anyhow::Result<()> {
        self.bar.finish_and_clear();
        let [imported, extended, _, unchanged, failed] = self.counts;
        let suffix = if self.dry_run { " (dry run: nothing was stored)" } else { "" };
        let summary = format!(
            "{imported} imported, {extended} extended, {unchanged} unchanged, {failed} failed{suffix}"
        );
        ensure!(failed == 0, summary);
        note(summary);
        Ok(())
    }
}
