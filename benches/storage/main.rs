//! What the same sessions take in each way of storing them.
//!
//! There are three workloads. The long sessions are seeded, or with `-- DIR` are logs of your own.
//! The chats and the sub-agents' logs are made from their text.

mod chart;
mod chats;
mod layouts;
mod live;
mod material;
#[path = "../shared/mod.rs"]
mod shared;
mod subagents;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Parser;
use dsh::storage::Store;
use dsh::storage::codec::{Effort, Streams};
use dsh::storage::interchange::{Format, ImportOptions, Importer, Selection, discover, export};
use dsh::storage::store::PageRequest;
use live::Script;
use material::Material;
use shared::workload::Workload;

#[derive(Parser)]
struct Args {
    /// Logs, or directories of them
    paths: Vec<PathBuf>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Also play the long sessions through a server's API, all at once
    #[arg(long)]
    live: bool,
    /// Also write the result for the long sessions as an SVG chart
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// The size of one workload in each layout.
type Rows = Vec<(&'static str, u64)>;

fn main() -> anyhow::Result<()> {
    let (mut args, scratch) = (Args::parse(), tempfile::tempdir()?);
    rlimit::increase_nofile_limit(1 << 16)?;
    let dir = |name: &str| scratch.path().join(name);
    if args.paths.is_empty() {
        let mut workload = Workload::new(args.seed);
        let logs = (1..=8).map(|number| workload.log(&format!("generated-{number}"), 60, 900));
        args.paths.push(write_logs(&dir("long logs"), logs)?);
    }
    let mut rng = fastrand::Rng::with_seed(args.seed);

    let mut rows = import_and_rest(&args.paths, &dir("long"))?;
    let (material, scripts) = {
        let store = Store::open_for_reading(&dir("long"))?;
        let ids = all_ids(&store)?;
        let scripts: Result<Vec<_>, _> = ids.iter().map(|id| Script::of(&store, id)).collect();
        (Material::of(&store, &ids)?, scripts?)
    };
    if args.live {
        rows.push(("dsh, played live, then idle", live::play(scripts, &dir("live"))?));
    }
    let (rows, deltas) = report("long sessions", &dir("long"), rows)?;
    if let Some(path) = args.chart {
        std::fs::write(path, chart::draw(&rows, deltas))?;
    }
    ensure!(!material.output_lines.is_empty(), "the other workloads need logs with tool output");

    let idle = live::play(chats::scripts(&material, &mut rng), &dir("chats"))?;
    report("chats", &dir("chats"), vec![("dsh, played live, then idle", idle)])?;

    let logs = write_logs(&dir("sub-agents' logs"), subagents::logs(&material, &mut rng))?;
    let rows = import_and_rest(&[logs], &dir("sub-agents"))?;
    report("sub-agents' logs", &dir("sub-agents"), rows).map(drop)
}

fn write_logs(dir: &Path, logs: impl IntoIterator<Item = String>) -> anyhow::Result<PathBuf> {
    std::fs::create_dir(dir)?;
    for (number, log) in logs.into_iter().enumerate() {
        std::fs::write(dir.join(format!("{number}.jsonl")), log)?;
    }
    Ok(dir.to_owned())
}

fn all_ids(store: &Store) -> anyhow::Result<Vec<String>> {
    let ids = Selection { all: true, ..Selection::default() }.resolve(store)?;
    ensure!(!ids.is_empty(), "no log could be imported");
    Ok(ids)
}

/// Imports as the command does, and then leaves the store open as a server does.
fn import_and_rest(paths: &[PathBuf], dir: &Path) -> anyhow::Result<Rows> {
    let (store, started) = (Store::open(dir)?, Instant::now());
    let mut importer = Importer::new(&store, ImportOptions::default(), |outcome| {
        outcome.error.iter().for_each(|error| eprintln!("left out {}: {error}", outcome.source));
    });
    for source in discover(paths).0 {
        importer.import(&source.path.display().to_string(), File::open(&source.path)?, None);
    }
    importer.finish();
    store.reclaim()?;
    let (time, imported) = (started.elapsed(), shared::disk_bytes(dir)?);
    println!("\nImport: {:.0} MB/s of JSONL.", speed(store.stats()?.storage.jsonl, time));
    Ok(vec![("dsh, after import", imported), ("dsh, imported, then idle", size_when_idle(dir)?)])
}

/// Waits until an open store has stopped changing its size.
fn size_when_idle(dir: &Path) -> anyhow::Result<u64> {
    const STEADY_FOR: Duration = Duration::from_secs(12);
    let mut size = shared::disk_bytes(dir)?;
    loop {
        std::thread::sleep(STEADY_FOR);
        let before = std::mem::replace(&mut size, shared::disk_bytes(dir)?);
        if size == before {
            return Ok(size);
        }
    }
}

fn speed(bytes: u64, time: Duration) -> f64 {
    bytes as f64 / 1e6 / time.as_secs_f64()
}

/// Compacts the store and prints its table. Returns all the rows, and the number of deltas.
fn report(workload: &str, dir: &Path, before_compaction: Rows) -> anyhow::Result<(Rows, u64)> {
    let store = Store::open(dir)?;
    let ids = all_ids(&store)?;
    let sizes = layouts::measure(&store, &ids)?;
    let mut rows = [sizes.rows(), before_compaction].concat();
    store.compact(Effort::Archive)?;
    let archived = store.stats()?.file_bytes;
    store.compact(Effort::Strong)?;
    let stats = store.stats()?;
    rows.extend([
        ("dsh, after compact", stats.file_bytes),
        ("dsh, after compact --archive", archived),
    ]);
    drop(store);

    println!("\n{} {workload}, {} deltas\n", ids.len(), sizes.deltas);
    println!("| stored as | bytes | bytes a delta | smaller than upstream |\n|---|--:|--:|--:|");
    for &(name, bytes) in &rows {
        let (per_delta, ratio) =
            (bytes as f64 / sizes.deltas as f64, sizes.upstream_frames as f64 / bytes as f64);
        println!("| {name} | {bytes} | {per_delta:.2} | {ratio:.2}× |");
    }
    println!("\nAfter compact: {:?}, overhead {}", stats.storage, stats.database_overhead);
    time_reads(dir, &ids, sizes.jsonl)?;
    Ok((rows, sizes.deltas))
}

/// Each read is the first of a store that has just been opened, so it decompresses its pack.
fn time_reads(dir: &Path, ids: &[String], jsonl: u64) -> anyhow::Result<()> {
    let last_page =
        PageRequest { before: None, max_messages: 50, max_bytes: 1 << 20, streams: Streams::Omit };
    let mut times = Vec::new();
    for id in ids.iter().step_by(ids.len().div_ceil(40)) {
        let (store, started) = (Store::open_for_reading(dir)?, Instant::now());
        store.session(id)?.page(last_page)?;
        times.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    let (store, started) = (Store::open_for_reading(dir)?, Instant::now());
    export(&store, ids, Format::Jsonl, std::io::sink())?;
    println!(
        "Last page: median {:.1} ms, longest {:.1} ms. Export: {:.0} MB/s.",
        shared::percentile(&mut times, 0.5),
        shared::percentile(&mut times, 1.0),
        speed(jsonl, started.elapsed())
    );
    Ok(())
}
