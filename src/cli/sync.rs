//! `dsh sync`. It has the store only while there is something to bring in, so that a watch keeps no
//! server or other command from starting.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dsh_storage::interchange::{ImportOptions, Outcome, Status, find_logs, in_order};
use dsh_storage::store::Stamps;
use tokio::task::block_in_place;

use super::args::{Global, Sync};
use super::backend::{Access, Backend};
use super::import::print;
use super::signals::stop_signal;
use super::terminal::{Terminal, note};
use crate::ops::{CheckStamps, NoteStamps};

const STAMPS_PER_CALL: usize = 10_000;
const LEAST_PAUSE: Duration = Duration::from_millis(300);
/// A watch rests this many times as long as it took to look.
const REST_FACTOR: u32 = 10;
const RETRY_AFTER: Duration = Duration::from_secs(5);

struct Syncer<'a> {
    global: &'a Global,
    out: &'a mut Terminal,
    paths: Vec<PathBuf>,
    /// Of the files that have been dealt with, well or not.
    seen: Stamps,
    /// Those whose last reading failed, and when.
    failed: HashMap<String, Instant>,
    /// What a watch has complained of, which it does once.
    told: HashSet<(String, String)>,
}

pub async fn run(global: &Global, args: Sync, out: &mut Terminal) -> anyhow::Result<()> {
    let found = |path: &PathBuf| {
        path.canonicalize().with_context(|| format!("cannot read {}", path.display()))
    };
    let paths = args.paths.iter().map(found).collect::<anyhow::Result<_>>()?;
    let mut syncer = Syncer {
        global,
        out,
        paths,
        seen: Stamps::new(),
        failed: HashMap::new(),
        told: HashSet::new(),
    };
    if !args.watch {
        let stamps = syncer.look();
        if stamps.is_empty() && syncer.told.is_empty() {
            note("There are no session logs there.");
        }
        syncer.bring_in(stamps).await?;
        ensure!(
            syncer.told.is_empty(),
            "{} logs or folders could not be synced",
            syncer.told.len()
        );
        return Ok(());
    }
    let mut stopped = std::pin::pin!(stop_signal(true)?);
    loop {
        let started = Instant::now();
        let stamps = syncer.look();
        let pause = (started.elapsed() * REST_FACTOR).max(LEAST_PAUSE);
        // The server may be restarting.
        if let Err(error) = syncer.bring_in(stamps).await {
            syncer.report(&Outcome::failed("dsh", None, format!("{error:#}")));
        }
        if tokio::time::timeout(pause, &mut stopped).await.is_ok() {
            return Ok(());
        }
    }
}

/// It is taken before the file is read, so that what is written meanwhile is read the next time.
fn stamp_of(path: &Path) -> Option<(String, String)> {
    let file = path.metadata().ok()?;
    let stamp = format!("{} {} {}.{}", file.len(), file.ino(), file.ctime(), file.ctime_nsec());
    Some((path.display().to_string(), stamp))
}

impl Syncer<'_> {
    /// The files that are new to this command, have changed, or are due another try.
    fn look(&mut self) -> HashMap<String, (PathBuf, String)> {
        let (mut logs, mut failures) = (Vec::new(), Vec::new());
        for path in &self.paths {
            logs.extend(if path.is_dir() {
                find_logs(path, &mut failures)
            } else {
                vec![path.clone()]
            });
        }
        failures.iter().for_each(|failure| self.report(failure));
        let is_due = |name: &String, stamp: &String| {
            self.seen.get(name) != Some(stamp)
                || self.failed.get(name).is_some_and(|at| at.elapsed() > RETRY_AFTER)
        };
        let stamped = logs
            .into_iter()
            .filter_map(|path| stamp_of(&path).map(|(name, stamp)| (name, (path, stamp))));
        stamped.filter(|(name, (_, stamp))| is_due(name, stamp)).collect()
    }

    async fn bring_in(&mut self, files: HashMap<String, (PathBuf, String)>) -> anyhow::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let stamps_of = |names: &[String]| {
            Stamps::from_iter(names.iter().map(|name| (name.clone(), files[name].1.clone())))
        };
        let (names, mut changed) = (Vec::from_iter(files.keys().cloned()), Vec::new());
        let reader = Backend::open(self.global, Access::Read).await?;
        for names in names.chunks(STAMPS_PER_CALL) {
            changed.extend(reader.call(CheckStamps { stamps: stamps_of(names) }).await?.changed);
        }
        drop(reader);
        if !changed.is_empty() {
            let backend = Backend::open(self.global, Access::Write).await?;
            changed.sort_unstable();
            let paths = changed.iter().map(|name| files[name].0.clone()).collect();
            block_in_place(|| self.import(&backend, paths))?;
            changed.retain(|name| !self.failed.contains_key(name));
            for names in changed.chunks(STAMPS_PER_CALL) {
                backend.call(NoteStamps { stamps: stamps_of(names) }).await?;
            }
        }
        self.seen.extend(stamps_of(&names));
        Ok(())
    }

    fn import(&mut self, backend: &Backend, paths: Vec<PathBuf>) -> anyhow::Result<()> {
        let sources = in_order(paths);
        let names = Vec::from_iter(sources.iter().map(|source| source.path.display().to_string()));
        for name in &names {
            self.failed.remove(name);
        }
        let options = ImportOptions { sync: true, ..ImportOptions::default() };
        let mut imports = backend.imports(options, |outcome| {
            if outcome.status == Status::Failed {
                // A log in an archive is named after the archive. Where no file fits, any may be meant.
                let named = names.iter().find(|name| {
                    outcome
                        .source
                        .strip_prefix(*name)
                        .is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
                });
                let meant = named.map_or(&names[..], std::slice::from_ref);
                self.failed.extend(meant.iter().map(|name| (name.clone(), Instant::now())));
            }
            self.report(&outcome);
        })?;
        for (source, name) in sources.iter().zip(&names) {
            match source.open() {
                Ok(file) => imports.import(name, file, source.home.as_deref(), None),
                Err(error) => imports.fail(name, error),
            }
        }
        imports.finish();
        Ok(())
    }

    fn report(&mut self, outcome: &Outcome) {
        let is_news = match &outcome.error {
            Some(error) => self.told.insert((outcome.source.clone(), error.clone())),
            None => outcome.status != Status::Unchanged,
        };
        if is_news {
            print(outcome, false, self.out);
        }
    }
}
